"""What a loader asks a dataset for."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from h5store.hashing import Indices
from h5store.order.sharding import BatchShape, SampleBlock

_NO_ROWS: Indices = np.zeros(0, np.int64)
_PLAIN = BatchShape(0)


class Padding(NamedTuple):
    """How wide a batch is, and where its padding goes."""

    trim: bool = False  # cut rows to the longest in the batch, as documents always are
    multiple: int = 1
    side: str | None = None  # by default the right, and for prompts the left


DEFAULT_PADDING = Padding()


class BatchRequest(list[int]):
    """One rank's batch of indices, with all else that it takes to make the batch repeatably.

    It is a list, since that is what other libraries' loaders expect of a batch sampler.
    """

    def __init__(
        self,
        indices: Sequence[int],
        positions: Sequence[int],
        seed: int = 0,
        rows: Indices = _NO_ROWS,
        shape: BatchShape = _PLAIN,
        padding: Padding = DEFAULT_PADDING,
    ) -> None:
        super().__init__(indices)
        self.positions = positions  # in the stream; with the seed, they fix a sample's randomness
        self.seed = seed
        self.rows = rows  # in the store, once they are worked out
        self.shape, self.filler = shape, shape.filler
        self.padding = padding

    @staticmethod
    def of_rows(rows: Indices) -> "BatchRequest":
        return BatchRequest(rows.tolist(), rows.tolist(), rows=rows)

    def with_rows(self, rows: Indices) -> "BatchRequest":
        return BatchRequest(self, self.positions, self.seed, rows, self.shape, self.padding)

    def part(self, slots: Sequence[int], rows: Indices) -> "BatchRequest":
        """Return the request for some of the samples, in ascending slots, from another store."""
        positions = [self.positions[slot] for slot in slots]
        filler = sum(slot >= len(self) - self.filler for slot in slots)
        shape = self.shape._replace(filler=filler)
        return BatchRequest(rows.tolist(), positions, self.seed, rows, shape, self.padding)


def requests_of(
    block: SampleBlock, rows: Indices = _NO_ROWS, padding: Padding = DEFAULT_PADDING
) -> Iterator[BatchRequest]:
    """Cut a block into batches. `rows` has the store's row for each of its indices."""
    indices, positions, stop = block.indices.tolist(), block.positions.tolist(), 0
    for shape in block.batches:
        own = slice(stop, stop + shape.size)
        yield BatchRequest(indices[own], positions[own], block.seed, rows[own], shape, padding)
        stop = own.stop


def to_read(requests: Sequence[BatchRequest]) -> tuple[list[Indices], list[bool]]:
    """Return the rows of each request, and whether it may download their shards."""
    return [one.rows for one in requests], [one.shape.downloads for one in requests]
