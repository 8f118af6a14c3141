"""From the paths that `import` is given to a store for each token file."""

import glob
import os
import re
import warnings
from collections.abc import Sequence
from itertools import filterfalse

import numpy as np
from numpy.typing import DTypeLike

from h5store.errors import StoreError, UsageError
from h5store.file_names import HELD_OUT, TRAINING, words_of
from h5store.interop.token_files import datatrove, megatron, olmo
from h5store.interop.token_files.flat import NO_EOS, EosIndex, open_flat
from h5store.interop.token_files.store import TokenFileStore
from h5store.tokenizer import NamedTokenizer
from h5store.urls import is_url, redact
from h5store.validation import integer

SUFFIXES = (megatron.INDEX, megatron.IDS, datatrove.IDS, ".npy")
_DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz", ".lz4", ".zip", ".npz")
_NOT_IDS = (
    *(".json", ".jsonl", ".csv", ".tsv", ".txt", ".md", ".yaml", ".py", ".log"),
    *(".parquet", ".arrow", ".pkl", ".pt", ".safetensors", ".h5", ".tar"),
)
_BESIDE_IDS = re.compile(r"(?<![a-z])(labels|mask|position_ids|lengths|offsets)[-_\d]*\.\w+$")
_TOKEN_FILE = re.compile(r"[^.].*\.(idx|bin|npy|ds|ds\.index)")  # macOS writes a hidden ._NAME
_BESIDE_DATATROVE = re.compile(r"(?<=\.ds)\.(index|loss|metadata)$")


def token_files(path: str) -> list[str]:
    """Return the files that a path names: as a file, a folder, a glob or Megatron's prefix."""
    local = os.path.expanduser(path)
    if os.path.isfile(local):
        return [path]
    if os.path.isdir(local):
        names = sorted(filter(_TOKEN_FILE.fullmatch, os.listdir(local)))
        return [os.path.join(path, name) for name in names]
    matches = glob.iglob(local, recursive=True)  # with broken links, which must be errors
    return megatron.index_paths(path) or sorted(filterfalse(os.path.isdir, matches))


def megatron_indexes(path: str) -> list[str]:
    """Return the indexes to read in place. A folder must not hold more or less than is meant."""
    files = token_files(path) if os.path.isdir(os.path.expanduser(path)) else []
    indexes = [file for file in files if file.endswith(megatron.INDEX)]
    if not indexes:
        return megatron.index_paths(path)
    _check_folder(path, indexes)
    _refuse_mixed_splits(path, indexes)
    for file in files:
        if file.endswith(megatron.IDS) and not megatron.index_paths(file):
            raise StoreError(
                f"{file} has no {megatron.INDEX} beside it, so it would be left out. Copy its "
                "index too, or name the files that you mean in a list."
            )
    return [index for index in indexes if not megatron.is_empty(index)] or indexes


def open_token_files(
    paths: Sequence[str],
    tokenizer: NamedTokenizer | None,
    dtype: DTypeLike | None,
    eos_id: int | None,
) -> list[TokenFileStore]:
    id_type = _id_type(dtype)
    if eos_id is not None:
        eos_id = integer("eos_id", eos_id, NO_EOS)
    files = [path for path in _main_files(paths) if not _is_empty(path)]
    if not files:
        raise StoreError(f"{paths[0]} holds no tokens.")
    stores = []
    for path in files:
        if path.endswith(megatron.INDEX):
            store = megatron.open_megatron(path, tokenizer)
        elif datatrove.has_index(path):
            store = datatrove.open_datatrove(path, tokenizer)
        else:
            _check_flat(path, eos_id)
            id_bytes = datatrove.stated_id_bytes(path)
            stated_type = np.dtype(f"<u{id_bytes}") if id_bytes else id_type
            store = open_flat(path, stated_type, eos_id, tokenizer)
        if id_type is not None and id_type.name != store.ids.dtype.name:
            raise UsageError(f"{path} says that it holds {store.ids.dtype.name}, not {id_type}.")
        stores.append(store)
    _refuse_lost_masks(stores)
    if eos_id is not None and all(store.format_name != "flat" for store in stores):
        warnings.warn("--eos-id is not used: an index says where the documents end.", stacklevel=3)
    # The last of several files may hold only the rest of a document.
    for store in stores[:-1] or stores:
        if isinstance(store.index, EosIndex) and not store.index.has_eos:
            raise UsageError(
                f"The id {store.index.eos_id} is nowhere in {store.path}, so its "
                f"{store.index.tokens:,} tokens would be one document. Check --eos-id and --dtype. "
                f"If each file is one document, pass --eos-id {NO_EOS}."
            )
    return stores


def _refuse_lost_masks(stores: list[TokenFileStore]) -> None:
    """A tool writes a loss mask for all the files of a folder, or for none."""
    masked = {os.path.dirname(store.path): store.path for store in stores if store.loss_mask}
    for store in stores:
        other = masked.get(os.path.dirname(store.path))
        if other and not store.loss_mask:
            raise StoreError(
                f"{other} has a loss mask beside it, and {store.path} has none, so all its tokens "
                "would be targets. Copy its mask too, or import it by itself."
            )


def _is_empty(path: str) -> bool:
    """A task that got no documents leaves empty files."""
    if path.endswith(megatron.INDEX):
        return megatron.is_empty(path)
    parts = [path, path + datatrove.INDEX] if datatrove.has_index(path) else [path]
    return not any(os.path.getsize(os.path.expanduser(part)) for part in parts)


def _check_flat(path: str, eos_id: int | None) -> None:
    """Any bytes can be read as ids, so a file's name is all that shows a mistake."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _COMPRESSED:
        raise UsageError(f"{path} is compressed. If it holds token ids, unpack it first.")
    if suffix in _NOT_IDS or _BESIDE_IDS.search(path):
        raise UsageError(
            f"{path} is no file of token ids, by its name. Name only the token files. For text, "
            "use prepare."
        )
    if path.endswith(datatrove.IDS) and eos_id is None:
        raise StoreError(
            f"{path + datatrove.INDEX} is missing. Copy it too. If datatrove wrote none, pass the "
            "id that ends each document as --eos-id."
        )


def _id_type(dtype: DTypeLike | None) -> np.dtype[np.integer] | None:
    if dtype is None:
        return None
    for name in _DTYPES:
        if dtype in (name, np.dtype(name).type) or dtype is np.dtype(name):
            return np.dtype(name).newbyteorder("<")
    raise UsageError(f"--dtype is one of {', '.join(_DTYPES)}, not {dtype!r:.60}.")


def _main_files(paths: Sequence[str]) -> list[str]:
    """Return one file of each group that belongs together, as NAME.idx and NAME.bin do."""
    by_real_path: dict[str, str] = {}
    for path in paths:
        if is_url(path):
            raise UsageError(f"Token files are read from a file system. Download {redact(path)}.")
        files = token_files(path)
        if not files:
            raise StoreError(f"There are no token files ({', '.join(SUFFIXES)}) at {path}.")
        if os.path.isdir(os.path.expanduser(path)):
            _check_folder(path, files)
        _refuse_mixed_splits(path, files)
        for file in files:
            is_metadata = file.endswith(datatrove.METADATA)
            file = olmo.ids_of(_BESIDE_DATATROVE.sub("", file))
            if not os.path.exists(os.path.expanduser(file)):
                if is_metadata:  # datatrove's merger writes one more, for all its files together
                    continue
                raise StoreError(f"{file} is missing. Copy it too.")
            if file.endswith(megatron.IDS):
                [file] = megatron.index_paths(file) or [file]
            by_real_path.setdefault(os.path.realpath(os.path.expanduser(file)), file)
    return list(by_real_path.values())


def _check_folder(folder: str, files: list[str]) -> None:
    # Only files of the same kinds count: Megatron keeps its cache of .npy files in a subfolder.
    suffixes = tuple({os.path.splitext(file)[1] for file in files})
    top = os.path.expanduser(folder)
    for name in glob.iglob("*", root_dir=top):
        stem, last = os.path.splitext(os.path.join(top, name))
        if last in _COMPRESSED and stem.endswith(suffixes) and not os.path.exists(stem):
            raise UsageError(f"{stem}{last} is compressed, and would be left out. Unpack it first.")
    for name in glob.iglob("*/**", root_dir=top, recursive=True):
        if name.endswith(suffixes):
            parent = os.path.join(top, os.path.dirname(name))
            raise UsageError(
                f"{parent} holds token files too, which would be left out. Name the files that you "
                f"mean, as in {os.path.join(folder, '*' + min(suffixes))} and "
                f"{os.path.join(parent, '*' + min(suffixes))}."
            )


def _refuse_mixed_splits(folder: str, files: list[str]) -> None:
    """nanoGPT and llm.c keep the validation tokens beside those for training."""
    words = {file: set(words_of(os.path.basename(file))) for file in files}
    held_out = [file for file in files if words[file] & HELD_OUT and not words[file] & TRAINING]
    training = sorted(set(files).difference(held_out))
    if training and held_out:
        raise UsageError(
            f"{folder} holds both {training[0]} and {held_out[0]}, and one store would mix them. "
            "Name the files that you mean."
        )
