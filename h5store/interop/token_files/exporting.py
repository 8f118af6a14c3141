"""Write a store's documents as Megatron's files, or as one flat file of ids."""

import os
import warnings
from collections.abc import Iterator
from typing import IO

import numpy as np

from h5store.core.runs import firsts_of, in_steps
from h5store.core.samples import START, TARGET, Fields, Tokens
from h5store.core.schema import Json, layout_of
from h5store.errors import DataError, UsageError
from h5store.hashing import Indices
from h5store.interop.token_files import megatron
from h5store.opening import open_store
from h5store.source import Source, Stores
from h5store.storage.folder import Folder, Location, StorageOptions, export_folder, replace_file

_IDS, _INDEX = f"tokens{megatron.IDS}", f"tokens{megatron.INDEX}"
_BLOCK_TOKENS, _BLOCK_DOCUMENTS = 1 << 21, 1 << 16


def export_tokens(
    path: Stores,
    out: Location,
    to: str = "megatron",
    *,
    drop_loss_mask: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
) -> Json:
    """Write a store's text as `out`/tokens.bin, with tokens.idx if `to` is "megatron", not "bin".

    Neither format has a loss mask, so a store with one is refused unless `drop_loss_mask` is set.
    `out` is a local folder, which appears whole or not at all. Return the `path` that readers
    take, the `dtype` of the ids, and the numbers of `documents` and `tokens`.
    """
    if to not in ("megatron", "bin"):
        raise UsageError(f"to is 'megatron' or 'bin', not {to!r:.60}.")
    store = open_store(path, storage_options=storage_options)
    dtype = _dtype(store, to)
    with export_folder(out, overwrite, lambda _: (_IDS, _INDEX)) as draft:
        with replace_file(draft.path(_IDS)) as file:
            lengths, ending_in_eos = _write_ids(file, store, dtype, drop_loss_mask)
        if to == "megatron":
            with replace_file(draft.path(_INDEX)) as file:
                _write_index(file, lengths, dtype)
    if store.columns:
        warnings.warn(f"The export has no columns: {', '.join(store.columns)}.", stacklevel=2)
    if to == "bin" and store.schema.tokenizer and ending_in_eos < len(lengths):
        warnings.warn(
            f"{len(lengths) - ending_in_eos:,} of {len(lengths):,} documents do not end in the EOS "
            "id, so a flat file does not show where they end. Megatron's format keeps that.",
            stacklevel=2,
        )
    return {
        "path": Folder(os.fspath(out)).show(_INDEX if to == "megatron" else _IDS),
        "dtype": dtype.name,
        "documents": len(lengths),
        "tokens": int(lengths.sum()),
    }


def _dtype(store: Source, to: str) -> np.dtype[np.integer]:
    """Return the type of the ids in the export, if the store can be exported at all."""
    layout = layout_of(store.schema)
    if not layout.packable:
        raise UsageError(
            f"{store.path} has the layout {layout.name}. A token file holds only text documents."
        )
    if store.schema.images:
        raise UsageError(f"{store.path} has images, which a token file cannot hold.")
    [ids] = layout.id_fields(store.schema)
    if ids.dtype == "uint16":
        return np.dtype("<u2")
    return np.dtype("<i4" if to == "megatron" else "<u4")


def _write_ids(
    file: IO[bytes], store: Source, dtype: np.dtype[np.integer], drop_loss_mask: bool
) -> tuple[Indices, int]:
    """Return the length of each document, and how many of them end in the EOS id."""
    eos_id = store.schema.tokenizer and store.schema.tokenizer.eos_id
    starts: list[Indices] = []
    written, ending_in_eos, last_id = 0, 0, -1
    for first_sample, tokens, firsts in _blocks(store):
        if not drop_loss_mask:
            _refuse_loss_mask(store, first_sample, tokens, firsts)
        if tokens.ids.max(initial=0) > np.iinfo(dtype).max:
            raise DataError(f"{store.path} has the id {tokens.ids.max()}, too large for {dtype}.")
        file.write(tokens.ids.astype(dtype).data)
        starts.append(firsts + written)
        written += len(tokens.ids)
        # A document's last token is the one before the next document's first.
        ending_in_eos += int((tokens.ids[firsts[firsts > 0] - 1] == eos_id).sum())
        if last_id == eos_id:
            ending_in_eos += int((firsts == 0).sum())
        if len(tokens.ids):
            last_id = int(tokens.ids[-1])
    edges = np.append(np.concatenate(starts), written)
    return edges[1:] - edges[:-1], ending_in_eos + (last_id == eos_id)


def _refuse_loss_mask(store: Source, first_sample: int, tokens: Tokens, firsts: Indices) -> None:
    context = (tokens.flags & TARGET) == 0
    context[firsts[firsts < len(context)]] = False  # nothing predicts a document's first token
    if context.any():
        sample = first_sample + tokens.lengths.cumsum().searchsorted(context.argmax(), "right")
        raise UsageError(
            f"{store.path} has a loss mask: sample {sample:,} has tokens that are not trained on. "
            "A token file cannot say so, and a model would train on them all. To export it even "
            "so, pass --drop-loss-mask."
        )


def _blocks(store: Source) -> Iterator[tuple[int, Tokens, Indices]]:
    """Yield some samples at a time: the first one's number, their tokens, and where among those
    the documents start."""
    for samples in in_steps(0, len(store), _BLOCK_DOCUMENTS):
        lengths = np.full(len(samples), store.width[0]) if store.width else store.lengths(samples)
        cuts = np.flatnonzero(np.diff(lengths.cumsum() // _BLOCK_TOKENS)) + 1
        for block in np.split(samples, cuts):
            [tokens] = store.read(block, Fields()).sequences
            firsts = np.flatnonzero(tokens.flags & START) if store.width else tokens.starts
            yield int(block[0]), tokens, firsts


def _write_index(file: IO[bytes], lengths: Indices, dtype: np.dtype[np.integer]) -> None:
    """Each document is one sequence."""
    if lengths.max() > np.iinfo(np.int32).max:
        raise DataError(f"A document of {lengths.max():,} tokens is too long for Megatron's index.")
    code = next(code for code, name in megatron.DTYPES.items() if np.dtype(name) == dtype)
    count = len(lengths)
    file.write(megatron.HEADER.pack(megatron.MAGIC, megatron.VERSION, code, count, count + 1))
    file.write(lengths.astype("<i4").data)
    file.write((firsts_of(lengths) * dtype.itemsize).astype("<i8").data)
    file.write(np.arange(count + 1, dtype="<i8").data)
