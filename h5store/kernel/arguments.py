"""What the kernel's functions take and give."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5store.hashing import Indices


class OpenShards(NamedTuple):
    """Files of checked blocks."""

    table: Indices  # [shards, 3]: a descriptor or -1, the offset of the first block, and a seed
    edges: Indices  # [shards + 1]: the first token, or the first block, of each
    read_flags: int


class OpenIds(NamedTuple):
    """Another program's file of ids."""

    descriptor: int
    offset: int
    dtype: np.dtype[np.integer]
    id_limit: int
    edges: Indices  # [documents + 1]: the first token of each


class RowForm(NamedTuple):
    """How sequences become a model's input."""

    width: int  # a sequence may have one token more, which is only the target of its last
    pad_id: int
    padded: bool = True  # else they lie end to end in one row
    left: bool = False
    shifted: bool = False
    isolated: bool = False


class Rows(NamedTuple):
    """The int64 arrays of a batch, each [rows, columns], and its documents if they are isolated."""

    ids: Indices
    labels: Indices
    mask: Indices | None  # of the loss if shifted, else of attention. Isolated rows need none.
    positions: Indices | None
    edges: NDArray[np.int32] | None = None  # where documents start in the flattened batch
    longest: int = 0
    documents: NDArray[np.int32] | None = None  # each token's, if there is no padding
