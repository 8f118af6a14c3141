"""Open whatever store is at a path. `FORMATS` has an entry for each file format."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from h5store.errors import StoreError, UsageError
from h5store.format import manifest
from h5store.interop.modelzoo.folders import holds_shards, open_folders
from h5store.interop.modelzoo.rows import is_model_zoo, understood
from h5store.interop.token_files import megatron
from h5store.interop.token_files.finding import megatron_indexes
from h5store.shards.opening import open_hdf5
from h5store.source import Source, Store, Stores
from h5store.storage.cache import Cache, parse_size
from h5store.storage.folder import WORK, Folder, Location, StorageOptions
from h5store.storage.locations import folder_at
from h5store.storage.publish import read_manifest
from h5store.tokenizer import NamedTokenizer
from h5store.urls import is_url, redact
from h5store.validation import integer
from h5store.views.joined import Joined
from h5store.views.packed import Packed, pack, recut
from h5store.views.view import View


class OpenOptions(NamedTuple):
    seq_len: int | None
    features: Sequence[str] | None
    tokenizer: Location | None
    cache: Cache | None


class FileFormat(NamedTuple):
    holds: str  # for messages
    # Returns what `open` needs of one path, or None if the path is not in this format.
    detect: Callable[[Folder], Any]
    # Opens neighbouring paths of a list, from what `detect` returned for each.
    open: Callable[[list[Any], OpenOptions], list[Source]]
    takes: tuple[str, ...] = ()  # the options that say what its files do not
    joins: bool = True  # whether it can be read as one with stores of other formats


def _detect_native(folder: Folder) -> tuple[Folder, manifest.Manifest] | None:
    if os.path.isfile(folder.root):
        return None
    described = read_manifest(folder)
    if described:
        return folder, described
    names = folder.sizes()
    if WORK in names or any(re.fullmatch(manifest.SHARD, name) for name in names):
        raise StoreError(
            f"{folder.shown} is unfinished: it has no {manifest.NAME}. "
            "Run the same prepare or import command again to finish it."
        )
    return None


def _open_native(detected: list[Any], options: OpenOptions) -> list[Source]:
    stores = [open_hdf5(folder, described, options.cache) for folder, described in detected]
    return [understood(store) if is_model_zoo(store.schema) else store for store in stores]


def _detect_model_zoo(folder: Folder) -> Folder | None:
    return folder if holds_shards(folder) else None


def _open_model_zoo(folders: list[Folder], options: OpenOptions) -> list[Source]:
    return [open_folders(folders, options.seq_len, options.features, options.cache)]


def _detect_megatron(folder: Folder) -> list[str] | None:
    if type(folder) is Folder:
        return megatron_indexes(folder.shown) or None
    return [folder.shown] if folder.shown.endswith(megatron.INDEX) else None


def _open_megatron(detected: list[list[str]], options: OpenOptions) -> list[Source]:
    paths = [path for some in detected for path in some]
    if options.cache:
        raise UsageError(
            f"{paths[0]} has no checksums, so it cannot be cached. Convert it with "
            "`h5store import`, or leave cache_dir out."
        )
    [(commonest, count)] = Counter(paths).most_common(1)
    if count > 1:
        raise UsageError(
            f"{commonest} is named twice, perhaps once by its .bin, so its documents would repeat. "
            "Name each pair once. To repeat data, use a Mixture with epochs=."
        )
    tokenizer = None if options.tokenizer is None else NamedTokenizer(options.tokenizer)
    return [megatron.open_megatron(path, tokenizer) for path in paths]


NATIVE = FileFormat("an h5store store", _detect_native, _open_native)
MODEL_ZOO = FileFormat(
    "Model Zoo shards", _detect_model_zoo, _open_model_zoo, ("features", "seq_len"), joins=False
)
MEGATRON = FileFormat("Megatron's files", _detect_megatron, _open_megatron, ("tokenizer",))
FORMATS = (NATIVE, MODEL_ZOO, MEGATRON)


def detect(folder: Folder) -> tuple[FileFormat, Any]:
    """Return the first format that knows a path, and what its `open` needs."""
    for file_format in FORMATS:
        detected = file_format.detect(folder)
        if detected is None:
            continue
        if file_format is not NATIVE and type(folder) is not Folder:
            raise UsageError(
                f"{folder.shown} holds {file_format.holds}, which are read only from a file "
                "system. Download them all, and `h5store import` them to read them from anywhere."
            )
        return file_format, detected
    if os.path.isfile(folder.root):
        verb = "import" if folder.root.endswith((".bin", ".npy", ".ds")) else "prepare"
        raise StoreError(f"{folder.shown} is a file. A store is a folder: make one with {verb}.")
    folders = sorted(name for name, size in folder.sizes().items() if size < 0)
    inner = [folder.show(name) for name in folders[:20] if (folder / name).read(manifest.NAME)]
    hint = f" Did you mean {' or '.join(inner)}?" if inner else ""
    raise StoreError(f"There is no store at {folder.shown}.{hint}")


def open(
    path: Stores,
    *,
    seq_len: int | None = None,
    features: Sequence[str] | None = None,
    tokenizer: Location | None = None,
    cache_dir: Location | None = None,
    cache_size: int | str = "50GB",
    storage_options: StorageOptions | None = None,
) -> Source:
    """Open a store, a Model Zoo folder, Megatron's .idx, or a list of them as one.

    A store's path may be an fsspec URL. `seq_len` packs documents, or cuts a `concat` store or a
    Model Zoo corpus, into rows of that length. `features` names the features of Model Zoo shards
    that lack data_params.json, and `tokenizer` the tokenizer of Megatron's files. With
    `cache_dir`, whole shards are copied there as they are needed, up to `cache_size`.
    """
    given = list(path) if isinstance(path, list | tuple) else [path]
    if not given or not all(isinstance(item, str | os.PathLike | Store) for item in given):
        raise UsageError(f"A store is a path or a list of paths, not {redact(repr(path)):.60}.")
    if seq_len is not None:
        seq_len = integer("seq_len", seq_len, 1)
    if cache_dir is not None and is_url(os.fspath(cache_dir)):
        raise UsageError(f"cache_dir must be a local folder, not {redact(os.fspath(cache_dir))}.")
    cache = None if cache_dir is None else Cache(folder_at(cache_dir), parse_size(cache_size))
    options = OpenOptions(seq_len, features, tokenizer, cache)
    stores = _open_each(given, options, storage_options)
    if seq_len is not None:
        if len(stores) > 1 and all(store.width is None for store in stores):
            stores = [Joined(stores)]  # a row may then go on from one store into the next
        stores = list(map(_with_seq_len, stores, [seq_len] * len(stores)))
    return stores[0] if len(stores) == 1 else Joined(stores)


open_store = open  # for modules that need the built-in too


def _open_each(
    given: list[Any], options: OpenOptions, storage_options: StorageOptions | None
) -> list[Source]:
    paths: list[tuple[FileFormat | None, Any]] = []  # a store that is open has no format
    shown: dict[FileFormat | None, str] = {}  # the first path of each format
    for item in given:
        if isinstance(item, Source):
            paths.append((None, item))
            shown.setdefault(None, item.path)
        else:
            folder = folder_at(item, storage_options)
            paths.append(detect(folder))
            shown.setdefault(paths[-1][0], folder.shown)
    _check_formats(shown, options)
    stores: list[Source] = []
    for file_format, neighbours in groupby(paths, lambda path: path[0]):
        detected = [what for _, what in neighbours]
        stores += file_format.open(detected, options) if file_format else detected
    return stores


def _check_formats(shown: Mapping[FileFormat | None, str], options: OpenOptions) -> None:
    for file_format, path in shown.items():
        others = [other for other_format, other in shown.items() if other_format != file_format]
        if file_format and others and not file_format.joins:
            raise UsageError(
                f"{path} holds {file_format.holds} and {others[0]} does not, so they cannot be "
                "read as one. Use a Mixture."
            )
    for name, value in [("features", options.features), ("tokenizer", options.tokenizer)]:
        takers = [file_format for file_format in FORMATS if name in file_format.takes]
        if value is not None and not any(file_format in shown for file_format in takers):
            first = next(iter(shown.values()))
            raise UsageError(f"{name}= is for {takers[0].holds}. {first} names its own.")


def _with_seq_len(store: Source, seq_len: int) -> Source:
    if store.width is None:
        return pack(View(store), seq_len, stacklevel=5)
    widths = store.width or [field.shape[-1] for field in store.schema.fields if field.shape] or [0]
    if seq_len == widths[0]:
        return store
    if is_model_zoo(store.schema):
        raise UsageError(
            f"{store.path} has rows of {widths[0]}. Import it again with --seq-len {seq_len}."
        )
    if isinstance(store, Joined):
        return Joined([_with_seq_len(child, seq_len) for child in store.children])
    if not isinstance(store, Packed):
        return recut(store, seq_len)
    if store.child.width:
        return recut(store.child, seq_len)
    overlong = None if store.fit.refuses_long else store.fit.overlong
    return pack(store.view, seq_len, store.fit.packing, overlong, store.seed, stacklevel=5)
