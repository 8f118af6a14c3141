"""Runs of consecutive numbers, and a range of numbers that is cut into parts."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from h5store.hashing import Indices

Array = NDArray[Any]  # of a type that only the data knows
Mask = NDArray[np.bool_]
Scalar = TypeVar("Scalar", bound=np.generic)

_LONG_RUN = 96  # from this mean length on, a slice for each run beats an index for each value
_MANY = 1 << 15  # numbers, which is more than some batches look up
_WIDE_ROW = 384  # from here on, a slice for each row beats a mask over all of them


class Runs(NamedTuple):
    """`Runs([7, 2], [2, 3])` stands for the numbers 7, 8, 2, 3, 4."""

    starts: Indices
    lengths: Indices

    @staticmethod
    def of(numbers: Indices) -> "Runs":
        """Return some numbers, in their order, as the fewest runs."""
        firsts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1]) != 1)
        return Runs(numbers[firsts], np.diff(firsts, append=len(numbers)))

    @property
    def stops(self) -> Indices:
        return self.starts + self.lengths

    def numbers(self) -> Indices:
        numbers = np.repeat(self.starts - firsts_of(self.lengths), self.lengths)
        numbers += np.arange(len(numbers))
        return numbers

    def owners(self) -> Indices:
        """Return for each of the numbers the run that it belongs to."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    def merged(self) -> "Runs":
        """Return the same numbers in the same order, as the fewest runs. None of them is empty."""
        starts, lengths = self
        if not lengths.all():
            starts, lengths = starts[lengths > 0], lengths[lengths > 0]
        apart = starts[1:] != starts[:-1] + lengths[:-1]
        if apart.all():
            return Runs(starts, lengths)
        firsts = np.flatnonzero(np.append(True, apart))
        return Runs(starts[firsts], np.add.reduceat(lengths, firsts))

    def take(self, values: NDArray[Scalar]) -> NDArray[Scalar]:
        """Return these runs of an array, end to end."""
        return self.take_each(values)[0]

    def take_each(self, *arrays: Array) -> list[Array]:
        if self.lengths.sum() <= _LONG_RUN * len(self.starts):
            numbers = self.numbers()
            return [values[numbers] for values in arrays]
        slices = list(map(slice, self.starts.tolist(), self.stops.tolist()))
        return [np.concatenate([values[run] for run in slices]) for values in arrays]


class Pieces(NamedTuple):
    """Runs, cut where they cross from one part to the next. Each array has an entry a piece."""

    slots: Indices  # ascending: which of the runs it belongs to
    parts: Indices  # the document, shard or store that it lies in
    offsets: Indices  # within that part
    lengths: Indices

    @staticmethod
    def overlaps(runs: Runs, slots: Indices, parts: Indices, spans: Runs) -> "Pieces":
        """Return what each of some parts, which lies at `spans`, shares with the run in a slot."""
        lows = np.maximum(spans.starts, runs.starts[slots])
        lengths = np.minimum(spans.stops, runs.stops[slots]) - lows
        pieces = Pieces(slots, parts, lows - spans.starts, lengths)
        if lengths.min(initial=1) > 0:
            return pieces
        return Pieces(*(values[lengths > 0] for values in pieces))

    def totals(self, slots: int) -> Indices:
        """Return the sum of the lengths in each slot."""
        return np.bincount(self.slots, self.lengths, slots).astype(np.int64)


class Partition:
    """The numbers from 0, in consecutive parts. Part `p` begins at `edges[p]`, and may be empty."""

    def __init__(self, edges: Indices) -> None:
        self.edges, self.total = edges, int(edges[-1])

    @staticmethod
    def of(sizes: Iterable[int]) -> "Partition":
        return Partition(np.cumsum([0, *sizes]))

    @staticmethod
    def join(partitions: "Iterable[Partition]") -> "Partition":
        return Partition(np.cumsum(np.concatenate([[0], *(one.sizes for one in partitions)])))

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def sizes(self) -> Indices:
        return np.diff(self.edges)

    def parts(self, numbers: Indices) -> Indices:
        """Return the part of each number. One out of range gets the part at that end."""
        inner = self.edges[1:-1]
        if len(numbers) < _MANY:
            return inner.searchsorted(numbers, "right")
        # A scan's numbers lie in a few parts, however many there are.
        first, last = inner.searchsorted([numbers.min(), numbers.max()], "right").tolist()
        parts: Indices = first + inner[first:last].searchsorted(numbers, "right")
        return parts

    def locate(self, number: int) -> tuple[int, int]:
        """Return a number's part, and its offset there."""
        part = int(self.edges[1:-1].searchsorted(number, "right"))
        return part, number - int(self.edges[part])

    def split(self, numbers: Indices) -> Iterator[tuple[int, Indices, Indices]]:
        """Yield each part that holds some of the numbers, their slots, and their offsets there."""
        if len(self) == 1:
            yield 0, np.arange(len(numbers)), numbers
            return
        for part, slots in groups(self.parts(numbers)):
            yield part, slots, numbers[slots] - self.edges[part]

    def cut(self, runs: Runs) -> Pieces:
        """Cut runs that are in range at the edges. No piece is empty.

        With the edges [0, 4, 9], the run of 3 from 2 gives part 0 from 2, and part 1 from 0.
        """
        edges, firsts = self.edges, self.parts(runs.starts)
        if runs.lengths.all() and (runs.stops <= edges[firsts + 1]).all():
            return Pieces(np.arange(len(firsts)), firsts, runs.starts - edges[firsts], runs.lengths)
        touched = Runs(firsts, np.maximum(edges.searchsorted(runs.stops) - firsts, 0))
        parts = touched.numbers()
        spans = Runs(edges[parts], edges[parts + 1] - edges[parts])
        return Pieces.overlaps(runs, touched.owners(), parts, spans)


def firsts_of(lengths: Indices) -> Indices:
    """Return where each of some runs starts when they lie end to end."""
    firsts: Indices = lengths.cumsum() - lengths
    return firsts


def is_scan(numbers: Indices) -> bool:
    """Tell a pass through a store from the scattered lookups of some batches."""
    ascend = len(numbers) > 256 and bool((numbers[1:] >= numbers[:-1]).all())
    return ascend or len(numbers) > _MANY


def in_steps(start: int, stop: int, step: int) -> Iterator[Indices]:
    """Yield the numbers from `start` to `stop`, at most `step` at a time."""
    return (np.arange(first, min(first + step, stop)) for first in range(start, stop, step))


def groups(labels: Indices) -> list[tuple[int, Indices]]:
    """Return each label that occurs, with the ascending places where it does."""
    if not len(labels):
        return []
    lowest, highest = int(labels.min()), int(labels.max())
    if lowest == highest:
        return [(lowest, np.arange(len(labels)))]
    # numpy sorts 16-bit integers in linear time
    order = np.argsort(labels.astype(np.min_scalar_type(highest)), kind="stable")
    ascending = labels[order]
    stops = [*((ascending[1:] != ascending[:-1]).nonzero()[0] + 1).tolist(), len(order)]
    bounds = zip([0, *stops], stops, strict=False)
    return [(int(ascending[start]), order[start:stop]) for start, stop in bounds]


def pad_runs(
    values: Array,
    lengths: Indices,
    width: int,
    padding: int | Array,
    left: bool = False,
    dtype: DTypeLike | None = None,
) -> Array:
    """Put runs that lie end to end into a row each: from [values, ...] to [runs, width, ...]."""
    shape, dtype = (len(lengths), width, *values.shape[1:]), dtype or values.dtype
    if len(values) == len(lengths) * width:
        return values.astype(dtype).reshape(shape)
    rows = np.full(shape, padding, dtype)
    if width < _WIDE_ROW:
        columns = np.arange(width)
        rows[(columns[::-1] if left else columns) < lengths[:, None]] = values
        return rows
    start = 0
    for row, length in enumerate(lengths.tolist()):
        first = width - length if left else 0
        rows[row, first : first + length] = values[start : start + length]
        start += length
    return rows
