"""Stores as the inputs of `prepare`: which they are, and the parts that tasks read of them."""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

from h5store.errors import Error, UsageError
from h5store.format import manifest
from h5store.format.layouts import layout_of
from h5store.format.schema import Schema
from h5store.hashing import digest
from h5store.interop.token_files import megatron
from h5store.interop.token_files.store import TokenFileStore
from h5store.io.locations import folder_at
from h5store.opening import open_store
from h5store.preprocess.stages.documents import rules_for
from h5store.preprocess.tokenize import tokenizer as tokenizers
from h5store.shards.store import HDF5Store
from h5store.source import Source, TokenSource
from h5store.urls import is_url

_SIGNATURE = re.compile(rb'\s*\{\s*"format":\s*"h5store"')
_SHUFFLED_TOKENS = 1 << 27  # a task that shuffles takes several shards, to mix more documents


@dataclass(frozen=True)
class StorePiece:
    """Some samples of a store, which hold whole documents."""

    input: int
    store: Source
    first: int
    stop: int
    tokens: int
    lines_before: int  # in the files that the earlier stores came from

    @property
    def name(self) -> str:
        return self.store.path

    @property
    def size(self) -> int:
        return self.tokens * _id_size(self.store)

    def digest(self) -> str:
        """What the stores hold is part of the job's identity, so only the place is needed."""
        return digest(self.first, self.stop)


def find_stores(
    inputs: Any, tokenizer: str, storage_options: Mapping[str, Any]
) -> list[Source] | None:
    """Open the stores that `inputs` names, or return None if it names other things."""
    items = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if any(isinstance(getattr(item, "store", None), Source) for item in items[:1]):
        raise UsageError(
            "A dataset or a view cannot be prepared. Pass its store, and choose among the "
            "documents with where= or splits=."
        )
    if not items or not isinstance(items[0], Source | str | os.PathLike):
        return None
    # Asking a server about each of many files would be slow, so the first decides.
    first = _stores_named(items[0], storage_options)
    named = [first] + [
        _stores_named(item, storage_options if first else None) for item in items[1:]
    ]
    if not any(named):
        return None
    if not all(named):
        store, other = next(filter(None, named))[0], items[named.index([])]
        raise UsageError(
            f"{getattr(store, 'path', store)} is a store and {other!s:.200} is not. Prepare the "
            "other inputs first, and then pass both stores."
        )
    stores: list[Source] = []
    for item in (item for some in named for item in some):
        for_ids = tokenizer if tokenizer and _is_megatron(item) else None
        stores += _parts(open_store(item, tokenizer=for_ids, storage_options=storage_options))
    for store in stores:
        _check_usable(store)
    return stores


def _stores_named(item: Any, storage_options: Mapping[str, Any] | None) -> list[Any]:
    """Return the stores that one input stands for. Without options, URLs are not looked at."""
    if isinstance(item, Source):
        return [item]
    if not isinstance(item, str | os.PathLike):
        return []
    path = os.fspath(item)
    if is_url(path):
        may_be_folder = "*" not in path and "." not in path.rpartition("/")[2][-8:]
        asked = storage_options is not None and may_be_folder
        return [path] if asked and _has_manifest(path, storage_options) else []
    paths: Iterable[str] = [path]
    if glob.has_magic(path) and not os.path.exists(path):
        paths = glob.iglob(os.path.expanduser(path))
    stores = []
    for one in paths:
        if not _is_megatron(one) and not _has_manifest(one, None):
            return []
        stores.append(one)
    return sorted(stores)


def _is_megatron(item: Any) -> bool:
    if not isinstance(item, str) or not item.endswith(megatron.INDEX):
        return False
    return os.path.isfile(item.removesuffix(megatron.INDEX) + ".bin")


def _has_manifest(path: str, storage_options: Mapping[str, Any] | None) -> bool:
    """A folder of data may have a manifest.json of its own."""
    with contextlib.suppress(Error, ValueError):  # whoever reads it as files says what is wrong
        return bool(_SIGNATURE.match(folder_at(path, storage_options).read(manifest.NAME) or b""))
    return False


def _parts(store: Source) -> list[Source]:
    if len(store.children) > 1:
        return [part for inner in store.children for part in _parts(inner)]
    return [store]


def _check_usable(store: Source) -> None:
    if not layout_of(store.schema).sequences:
        raise UsageError(f"{store.path} holds no token documents, so prepare cannot read it.")
    concat = store.manifest and store.schema.packing == "concat"
    if not concat and store.width is not None:
        raise UsageError(
            f"{store.path} holds finished rows, whose documents may have been cut or dropped. "
            "Only a store of documents, or of concat rows as it lies on disk, can be an input. "
            "Prepare its source files again, without --seq-len."
        )


def document_schema(store: Source) -> Schema:
    """Return the schema of a store's whole documents."""
    schema = Schema(**{name: getattr(store.schema, name) for name in Schema.model_fields})
    if schema.unit == "documents":
        return schema
    assert schema.tokenizer
    # Rows do not record which special tokens truncation must keep, but their tokenizer knows.
    with tempfile.TemporaryDirectory() as folder:
        loaded = None
        for name, data in tokenizer_files(store).items():
            path = Path(folder, name.partition("/")[2])
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        if os.listdir(folder):
            loaded = tokenizers.load(folder, trust_remote_code=False)
        rules = rules_for(tokenizers.describe(loaded, schema.tokenizer.name), "text", plain=True)
    changes = {"unit": "documents", "packing": "none", "details": rules.details()}
    return schema.with_widths([1]).model_copy(update=changes)


def tokenizer_files(store: Source) -> dict[str, bytes]:
    """Return the files of a store's tokenizer, by their names in a store."""
    if isinstance(store, HDF5Store):
        names = [name for name in store.manifest.files if re.match(manifest.TOKENIZER, name)]
        return {name: store.side_file(name) for name in names}
    if isinstance(store, TokenFileStore) and store.tokenizer:
        return tokenizers.saved_files(store.tokenizer.load(), None)
    return {}


def content_digest(store: Source) -> str:
    """Name all that a store holds. Its fingerprint leaves out columns and origins."""
    if isinstance(store, HDF5Store):
        return digest([(shard.hash, shard.first_line) for shard in store.manifest.shards])
    return store.fingerprint


def origin_files(store: Source) -> tuple[manifest.InputFile, ...]:
    """Return the files that a store came from. If it names none, its documents are its lines."""
    if store.inputs:
        return store.inputs
    size = store.tokens * _id_size(store)
    return (
        manifest.InputFile(path=store.path, size=size, lines=len(store), hash=store.fingerprint),
    )


def plan(stores: Sequence[Source], shuffle: bool) -> Iterator[list[StorePiece]]:
    """Yield tasks. A task a shard keeps the cuts, and so the fingerprint of a plain copy."""
    task: list[StorePiece] = []
    tokens = 0
    for piece in _pieces(stores):
        if task and (not shuffle or tokens + piece.tokens > _SHUFFLED_TOKENS):
            yield task
            task, tokens = [], 0
        task.append(piece)
        tokens += piece.tokens
    yield task


def _pieces(stores: Sequence[Source]) -> Iterator[StorePiece]:
    lines = 0
    for number, store in enumerate(stores):
        samples = store.shards.edges.tolist()
        tokens = cast(TokenSource, store).token_shards.edges.tolist()
        cuts = list(range(len(samples)))
        if store.width and store.manifest:  # a document may go on in its task's next shard
            tasks = [shard.name.split("-")[1] for shard in store.manifest.shards]
            cuts = [0, *(n for n in cuts[1:-1] if tasks[n] != tasks[n - 1]), len(tasks)]
        for first, stop in pairwise(cuts):
            size = tokens[stop] - tokens[first]
            yield StorePiece(number, store, samples[first], samples[stop], size, lines)
        lines += sum(file.lines for file in origin_files(store))


def _id_size(store: Source) -> int:
    ids = layout_of(store.schema).id_fields(store.schema)[0]
    return ids.stored[1].itemsize
