"""The C functions. Numbers are contiguous int64 arrays. Wrong sizes raise a ValueError."""

from typing import Any

from numpy.typing import NDArray

_Array = NDArray[Any]

def read_runs(
    source: _Array,
    token_edges: _Array,
    read_flags: int,
    hash_address: int,
    fields: _Array,
    starts: _Array,
    ids: _Array,
    flags: _Array | None,
    lengths: _Array,
    /,
) -> int:
    """Fill `ids` and `flags` with runs of tokens, correct `lengths`, and return their sum or -1.

    `source` is a table of shards, or with no hash, the checked blocks themselves.
    """

def read_ids(
    descriptor: int,
    offset: int,
    id_size: int,
    id_limit: int,
    document_edges: _Array,
    starts: _Array,
    ids: _Array,
    flags: _Array,
    lengths: _Array,
    /,
) -> int:
    """Fill `ids` and `flags` with runs of another program's ids, and return their number or -1."""

def build_batch(
    ids: _Array,
    flags: _Array,
    lengths: _Array,
    id_size: int,
    shifted: bool,
    isolated: bool,
    padded: bool,
    left: bool,
    width: int,
    pad_id: int,
    wide: _Array,
    narrow: _Array,
    /,
) -> tuple[int, int]:
    """Make a batch's arrays, and return the number of its documents and the longest.

    `wide` gets the ids, the labels, and then the mask, the positions or both. If `isolated`, the
    int32 `narrow` has room for an edge a token and one more, and unless `padded` for `seq_idx`.
    """

def best_fit(
    lengths: _Array, longest_first: _Array, width: int, order: _Array, counts: _Array, /
) -> int:
    """Write the documents by rows and each row's count, and return the number of rows."""
