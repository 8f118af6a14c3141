"""The functions of `portable.py`, done in C. Here their results are allocated."""

import ctypes
import importlib
from functools import lru_cache

import numpy as np

import h5store.kernel.native as native
from h5store.core.runs import Array, Runs
from h5store.core.samples import FLAG_OF, Tokens
from h5store.format.blocks import Records
from h5store.hashing import Indices
from h5store.kernel import portable
from h5store.kernel.arguments import OpenIds, OpenShards, RowForm, Rows

READING_THREADS = 2
_LARGEST = (1 << 31) - 1
_NO_EDGES = np.zeros(0, np.int32)
_ID_TYPES = np.dtype("<u2"), np.dtype("<u4")


def _hash_address() -> int:
    """Find XXH3 in the xxhash package. Its first name there chooses vector instructions."""
    try:
        library = ctypes.CDLL(importlib.import_module("xxhash._xxhash").__file__)
    except (ImportError, AttributeError, OSError):
        return 0
    for name in ("XXH3_64bits_withSeed_dispatch", "XXH3_64bits_withSeed"):
        if hasattr(library, name):
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    return 0


HASH = _hash_address()


def read_blocks(shards: OpenShards, dtype: np.dtype[np.void], blocks: Indices) -> Records | None:
    # To the C code, a whole block is a run of one wide id.
    fields = np.array([dtype.itemsize, 1, dtype.itemsize, 0, -1, -1, -1, -1])
    out, ones = np.empty(len(blocks), dtype), np.ones(len(blocks), np.int64)
    size = native.read_runs(*shards, HASH, fields, _numbers(blocks), out, None, ones)
    return None if size < 0 else out


def read_runs(shards: OpenShards, dtype: np.dtype[np.void], runs: Runs) -> Tokens | None:
    fields, id_type = fields_of(dtype, "")
    ids, flags, lengths = out = _room_for(runs, id_type)
    size = native.read_runs(*shards, HASH, fields, _numbers(runs.starts), *out)
    if size == len(ids):
        return out
    return None if size < 0 else Tokens(ids[:size], flags[:size], lengths)


def read_ids(file: OpenIds, runs: Runs) -> Tokens | None:
    if not file.dtype.isnative or file.dtype.itemsize not in (2, 4):
        return None
    # Read as unsigned, a negative id is larger than any that its own type holds.
    limit = min(file.id_limit, np.iinfo(file.dtype).max + 1)
    out = _room_for(runs, _ID_TYPES[file.dtype.itemsize == 4])
    source = file.descriptor, file.offset, file.dtype.itemsize, limit, file.edges
    return None if native.read_ids(*source, _numbers(runs.starts), *out) < 0 else out


def unpack(blocks: Records, prefix: str, runs: Runs) -> Tokens:
    fields, id_type = fields_of(blocks.dtype, prefix)
    out, edges = _room_for(runs, id_type), np.array([0, len(blocks) * fields[1]])
    size = native.read_runs(blocks, edges, 0, 0, fields, _numbers(runs.starts), *out)
    return out if size == len(out.ids) else portable.unpack(blocks, prefix, runs)


def build_batch(tokens: Tokens, form: RowForm) -> Rows:
    ids, flags, lengths = tokens
    width, pad_id, padded, left, shifted, isolated = form
    shape = len(lengths), width
    if not padded:
        shape = 1, len(ids) if len(ids) <= width else int(np.minimum(lengths, width).sum())
    size = shape[0] * shape[1]
    if ids.dtype not in _ID_TYPES or max(size, width) > _LARGEST:
        return portable.build_batch(tokens, form)
    has_mask, has_positions = shifted or not isolated, shifted or isolated or left
    wide = np.empty((2 + has_mask + has_positions, *shape), np.int64)
    narrow = np.empty((1 if padded else 2) * size + 1, np.int32) if isolated else _NO_EDGES
    source = ids, flags, _numbers(lengths), ids.itemsize
    count, longest = native.build_batch(
        *source, shifted, isolated, padded, left, width, pad_id, wide, narrow
    )
    arrays = wide[0], wide[1], wide[2] if has_mask else None, wide[-1] if has_positions else None
    if not isolated:
        return Rows(*arrays)
    return Rows(*arrays, narrow[: count + 1], longest, None if padded else narrow[None, size + 1 :])


def best_fit(lengths: Indices, longest_first: Indices, width: int) -> tuple[Indices, Indices]:
    order, counts = np.empty((2, len(lengths)), np.int64)
    rows = native.best_fit(_numbers(lengths), longest_first, width, order, counts)
    return order, counts[:rows]


@lru_cache(maxsize=256)
def fields_of(dtype: np.dtype[np.void], prefix: str) -> tuple[Indices, np.dtype[np.integer]]:
    """Describe one sequence of a block as kernel.h's `Fields`, and give the type of its ids."""
    fields, ids = dict(dtype.fields or {}), dtype[f"{prefix}input_ids"]
    names = [prefix + name for name in ("input_ids", *FLAG_OF, "length")]
    offsets = [fields[name][1] if name in fields else -1 for name in names]
    return np.array([dtype.itemsize, ids.shape[0], ids.base.itemsize, *offsets]), ids.base


def _numbers(values: Array) -> Indices:
    return np.ascontiguousarray(values, np.int64)


def _room_for(runs: Runs, id_type: np.dtype[np.integer]) -> Tokens:
    size = sum(runs.lengths.tolist())  # for a batch, faster than numpy's sum
    return Tokens(np.empty(size, id_type), np.empty(size, np.uint8), runs.lengths.astype(np.int64))
