"""Best-fit decreasing. Stores and saved states depend on how it breaks ties."""

import numpy as np

from h5store import kernel
from h5store.hashing import Indices

WINDOW = 16_384  # the documents that `pack` fits together


def best_fit(lengths: Indices, width: int) -> tuple[Indices, Indices]:
    """Put each document, longest first, in the fullest row with room for it.

    Return the documents in the order of their rows, and how many each row has. Rows, and the
    documents in each, go by input order, so that an unshuffled read is not sorted by length.
    """
    # numpy sorts 16-bit integers in linear time.
    room = (width - lengths).astype(np.min_scalar_type(width))
    longest_first = np.argsort(room, kind="stable")
    return kernel.loops.best_fit(lengths, longest_first, width)
