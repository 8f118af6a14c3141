"""Many token sequences in flat arrays, and the few ways in which they are cut and joined."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from h5store.format.runs import Runs, firsts_of
from h5store.hashing import Indices

Ids = NDArray[np.integer[Any]]  # uint32 while they are prepared, and read in their stored type

# The bits of a token's flags
TARGET, START, SECOND = 1, 2, 4  # SECOND is token type 1
FLAG_OF = {"loss_mask": TARGET, "doc_start": START, "token_type_ids": SECOND}  # by stored field


class Tokens(NamedTuple):
    ids: Ids
    flags: NDArray[np.uint8]
    lengths: Indices

    @staticmethod
    def of(ids: ArrayLike, lengths: ArrayLike, flags: int = 0) -> "Tokens":
        ids = np.asarray(ids, np.uint32)
        return Tokens(ids, np.full(len(ids), flags, np.uint8), np.asarray(lengths, np.int64))

    @staticmethod
    def join(parts: Sequence["Tokens"]) -> "Tokens":
        if len(parts) == 1:
            return parts[0]
        return Tokens(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    @property
    def starts(self) -> Indices:
        return firsts_of(self.lengths)

    def runs(self, starts: Indices, lengths: Indices) -> "Tokens":
        """Return the given runs of the flat arrays, each as a sequence."""
        ids, flags = Runs(starts, lengths).take_each(self.ids, self.flags)
        return Tokens(ids, flags, lengths)

    def head(self, most: int) -> "Tokens":
        return self.runs(self.starts, np.minimum(self.lengths, most))

    def take(self, sequences: Indices) -> "Tokens":
        if len(sequences) == len(self.lengths) and (sequences == np.arange(len(sequences))).all():
            return self
        return self.runs(self.starts[sequences], self.lengths[sequences])

    def wrapped(
        self,
        which: NDArray[np.bool_],
        before: Sequence[int],
        after: Sequence[int],
        flags: ArrayLike,
    ) -> "Tokens":
        """Put ids around some sequences. `flags` has one value for each of those ids."""
        added = [*before, *after]
        if not added or not which.any():
            return self
        starts = self.starts[which]
        edges = [starts] * len(before) + [starts + self.lengths[which]] * len(after)
        places = np.stack(edges, axis=1).ravel()
        return Tokens(
            np.insert(self.ids, places, np.tile(added, len(starts))),
            np.insert(self.flags, places, np.tile(flags, len(starts))),
            self.lengths + which * len(added),
        )

    def each(self, chosen: NDArray[np.bool_]) -> Indices:
        """Return for each sequence how many of its tokens are chosen."""
        places = np.flatnonzero(chosen)
        return np.diff(np.searchsorted(places, np.cumsum(self.lengths)), prepend=0)
