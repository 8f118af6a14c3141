"""From steps to one rank's share of them, a block of steps at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from h5store.hashing import Indices, derive, key
from h5store.order.shuffle import permute
from h5store.order.stream import SourceData, Stream
from h5store.order.timeline import StepRange, Timeline

# Blocks start small for a quick first batch, and grow to spread numpy's cost per call.
_FIRST_BLOCK, _LAST_BLOCK, _GLOBAL_BLOCK = 1 << 10, 1 << 15, 1 << 20


class BatchShape(NamedTuple):
    size: int
    filler: int = 0  # how many of the last samples must carry no targets
    downloads: bool = True  # if not, some samples lie in shards that another machine downloads
    to_come: int | None = None  # of a micro-batch: how many more its step has


class SampleBlock(NamedTuple):
    """One rank's samples of several steps, and the batches that they make."""

    indices: Indices
    positions: Indices
    batches: list[BatchShape]
    seed: int = 0


def even_batches(samples: int, size: int, filler: int = 0) -> list[BatchShape]:
    """Return batches of one size. Only the last may be short, or hold filler."""
    whole = (samples - 1) // size
    return [BatchShape(size)] * whole + [BatchShape(samples - whole * size, filler)]


@dataclass(frozen=True)
class Sharding:
    """Gives each rank a slice of every global batch."""

    stream: Stream
    timeline: Timeline
    firsts: Mapping[str, int]  # each source's first index in the dataset
    data: Mapping[str, SourceData]
    rank: int
    world_size: int
    pad_last: bool = False  # fill a short batch up with filler

    sees_all_ranks = False  # a block takes work for the other ranks' samples too

    def blocks(self, runs: Iterable[range]) -> Iterator[SampleBlock]:
        """Yield this rank's samples for runs of steps that each have one epoch and batch size."""
        samples = _FIRST_BLOCK
        for run in runs:
            total = self.timeline.config_at(run[0]).batch_size
            while run:
                reach = samples if self.sees_all_ranks else samples * self.world_size
                steps = max(1, min(reach, _GLOBAL_BLOCK) // total)
                yield self._block(run[:steps])
                run, samples = run[steps:], min(4 * samples, _LAST_BLOCK)

    def _block(self, steps: range) -> SampleBlock:
        first, last = self.timeline.at(steps[0]), self.timeline.at(steps[-1])
        total = self.timeline.config_at(steps[0]).batch_size
        size, starts = -(-total // self.world_size), np.arange(first.start, last.start, total)
        positions, filler = self._last_positions(last, size)  # only the last step can be short
        if len(starts):
            slots = self.rank * size + np.arange(size)
            positions = np.append(positions_at(self.stream, starts, slots, total), positions)
        indices = np.empty_like(positions)
        for name, (slots, drawn) in self.stream.draw(positions, self.data).items():
            indices[slots] = drawn + self.firsts[name]
        batches = even_batches(len(indices), size, filler)
        return SampleBlock(indices, positions, batches, self.stream.seed)

    def _last_positions(self, step: StepRange, size: int) -> tuple[Indices, int]:
        total = step.stop - step.start
        share, extra = divmod(total, self.world_size)
        count = share + 1 if self.rank < extra else share
        if count:
            slots = self.rank * share + min(self.rank, extra) + np.arange(count)
        else:
            slots = np.array([self.rank % extra])  # every rank must take the step
        positions = positions_at(self.stream, np.array([step.start]), slots, total)
        if not self.pad_last:
            return positions, 0
        return np.pad(positions, (0, size - len(slots)), "edge"), size - count


def positions_at(stream: Stream, starts: Indices, slots: Indices, total: int) -> Indices:
    """Return the positions at some slots of each global batch of `total` samples."""
    if not stream.permute_batch:
        return (starts[:, None] + slots).ravel()
    each_start = np.repeat(starts, len(slots))
    keys = derive(key("batch", stream.seed), each_start)
    return each_start + permute(np.tile(slots, len(starts)), total, keys)
