"""Which machine, rank and micro-batch take each sample of a global batch.

The gradient is the samples' sum, so this choice is free, and no part of a state. Every rank works
out the same one, from lengths and shard numbers alone.
"""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from h5store.batching.pipeline import Pipeline
from h5store.batching.request import DEFAULT_PADDING, Padding
from h5store.core.runs import Partition, firsts_of, groups
from h5store.hashing import Indices, derive, key
from h5store.order.sharding import BatchShape, SampleBlock, Sharding
from h5store.order.stream import Window
from h5store.packing.plans import best_fit

_ATTENTION_LENGTH = 24576  # where attention costs as much as the rest of a model of width 4,096


class Limit(NamedTuple):
    """The most that a micro-batch holds: so many samples, or else so many tokens."""

    samples: int
    tokens: int
    padding: Padding
    pipelines: Mapping[str, Pipeline] | None  # the loader's, if they all have lengths


def costs_of(extents: Indices) -> Indices:
    """Return the work on each sample, from `Source.extents`. Even an empty one is some."""
    costs: Indices = (extents[:, 0] + extents[:, 1] // _ATTENTION_LENGTH).sum(axis=1) + 1
    return costs


def balanced(costs: Indices, room: list[int]) -> Indices:
    """Return a bin for each cost: the greatest first, to the emptiest bin that has `room` left.

    The costs [5, 1, 3, 2] with the room [2, 2] go to the bins [0, 0, 1, 1].
    """
    order, room, count, chosen = np.argsort(-costs, kind="stable"), list(room), len(room), []
    # An entry is load * count + number, since the heap compares numbers faster than pairs.
    heap = [number for number, left in enumerate(room) if left]
    for step in (costs[order] * count).tolist():
        number = heap[0] % count
        chosen.append(number)
        room[number] -= 1
        if room[number]:
            heapq.heapreplace(heap, heap[0] + step)
        else:
            heapq.heappop(heap)
    bins = np.empty(len(costs), np.int64)
    bins[order] = chosen
    return bins


def shard_owners(window: Window, shard_rows: Indices, machines: int) -> Indices:
    """Return the machine that downloads each shard of a window. All get about as many samples."""
    owners = balanced(shard_rows[window.shards], [len(window.shards)] * machines)
    return (owners + int(key("owners", window.start)) % machines) % machines


def nearest(owners: Indices, room: Indices) -> Indices:
    """Return a machine for each sample: its owner while that has `room`, and else any that has."""
    order, counts = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=len(room))
    places = np.arange(len(owners)) - firsts_of(counts).repeat(counts)
    machines = owners.copy()
    spare = np.arange(len(room)).repeat(np.maximum(room - counts, 0))
    machines[order[places >= room.repeat(counts)]] = spare
    return machines


def fewest_batches(widths: Indices, most: int, varlen: bool) -> tuple[Indices, Indices]:
    """Group samples, whose widths are [samples, 2], into batches of at most so many tokens.

    Return the samples in the order of their batches, and how many each batch has.
    """
    totals = widths[:, 0] + widths[:, 1]
    if varlen:
        totals = np.maximum(totals, 1)
        return best_fit(totals, min(most, int(totals.sum()) + 1))
    order, sizes, sources, targets = (-totals).argsort(kind="stable"), [0], 0, 0
    for source, target in widths[order].tolist():
        sources = source if source > sources else sources
        targets = target if target > targets else targets
        if (sizes[-1] + 1) * (sources + targets) > most:
            sizes.append(0)
            sources, targets = source, target
        sizes[-1] += 1
    return order, np.array(sizes)


class _Measured(NamedTuple):
    """What decides where samples go. Each array has an entry for every sample."""

    indices: Indices
    positions: Indices
    costs: Indices
    widths: Indices  # [samples, 2]: of each sequence, in a batch of just that sample
    owners: Indices  # the machines that have their shards

    def take(self, slots: Indices) -> "_Measured":
        return _Measured(*(values[slots] for values in self))


@dataclass(frozen=True)
class Assignment(Sharding):
    """Gives ranks equal work where lengths are known, and machines the samples of their shards.

    With a `limit`, a step is several micro-batches, and ranks may differ in their samples' number.
    """

    pipelines: Mapping[str, Pipeline] | None = None  # those of all sources, to go by lengths
    machines: int = 1
    limit: Limit | None = None

    sees_all_ranks = True

    def ranks(self, step: int) -> dict[int, int]:
        """Return the rank that takes each position of a step."""
        [samples] = self._measured(range(step, step + 1))
        return dict(zip(samples.positions.tolist(), self._ranks(samples).tolist(), strict=True))

    def _block(self, steps: range) -> SampleBlock:
        indices, positions, shapes = [], [], []
        machine = self.rank * self.machines // self.world_size
        for samples in self._measured(steps):
            batches = self._batches(samples, self._ranks(samples))
            for number, slots in enumerate(batches, 1):
                to_come = len(batches) - number if self.limit else None
                filler = int(bool(self.limit) and not len(slots))
                if not len(slots):  # every rank must take the step
                    slots = np.array([samples.costs.argmin()])
                at_hand = bool((samples.owners[slots] == machine).all())
                indices.append(samples.indices[slots])
                positions.append(samples.positions[slots])
                shapes.append(BatchShape(len(slots), filler, at_hand, to_come))
        seed = self.stream.seed
        return SampleBlock(np.concatenate(indices), np.concatenate(positions), shapes, seed)

    def _measured(self, steps: range) -> Iterator[_Measured]:
        """Yield each step's samples, in a random order: ties must not follow a mixture's beat."""
        positions = np.arange(*self.timeline.span(steps))
        indices, owners = np.zeros((2, len(positions)), np.int64)
        costs, widths = np.ones_like(positions), np.zeros((len(positions), 2), np.int64)
        padding = self.limit.padding if self.limit else DEFAULT_PADDING
        for name, (slots, draws) in self.stream.counted(positions, self.data).items():
            drawn = self.stream.indices(name, draws, self.data)
            indices[slots] = drawn + self.firsts[name]
            if self.machines > 1:
                owners[slots] = self._owners(name, draws, drawn)
            if self.pipelines:
                pipeline = self.pipelines[name]
                extents = pipeline.extents(pipeline.view.rows(drawn))
                costs[slots] = costs_of(extents)
                widths[slots, : extents.shape[2]] = pipeline.widths(extents[:, 0], padding)
        every = _Measured(indices, positions, costs, widths, owners)
        noise = derive(key("assign", self.stream.seed), positions)
        size = self.timeline.config_at(steps[0]).batch_size
        for start in range(0, len(positions), size):
            yield every.take(start + noise[start : start + size].argsort())

    def _owners(self, name: str, draws: Indices, indices: Indices) -> Indices:
        shard_rows = self.data[name].shard_rows()
        shards, owners = Partition.of(shard_rows).parts(indices), np.empty_like(draws)
        by_shard = np.zeros_like(shard_rows)
        for window in self.stream.windows(name, shard_rows, int(draws.min())):
            inside = (window.start <= draws) & (draws < window.stop)
            by_shard[window.shards] = shard_owners(window, shard_rows, self.machines)
            owners[inside] = by_shard[shards[inside]]
            if window.stop > draws.max():
                break
        return owners

    def _ranks(self, samples: _Measured) -> Indices:
        total, size = len(samples.costs), self._most_samples(samples)
        room = total // self.world_size + (np.arange(self.world_size) < total % self.world_size)
        room = room.reshape(self.machines, -1)
        machines, ranks = nearest(samples.owners, room.sum(axis=1)), np.empty(total, np.int64)
        if self.limit:  # as many as need no further micro-batch
            room[:] = -(-room.max() // size) * size if size else total
        for machine, slots in groups(machines):
            local_ranks = balanced(samples.costs[slots], room[machine].tolist())
            ranks[slots] = machine * room.shape[1] + local_ranks
        return ranks

    def _batches(self, samples: _Measured, ranks: Indices) -> list[Indices]:
        """Return the slots of this rank's batches. All ranks have as many, so some may be empty."""
        own = np.flatnonzero(ranks == self.rank)
        own = own[samples.positions[own].argsort()]
        if not self.limit:
            return [own]
        size = self._most_samples(samples)
        if size:
            count = -(-int(np.bincount(ranks).max()) // size)
            longest_first = np.argsort(-samples.widths[own].sum(axis=1), kind="stable")
            return np.array_split(own[longest_first], count)
        most, varlen = self.limit.tokens, self._varlen
        count = max(
            len(fewest_batches(samples.widths[slots], most, varlen)[1])
            for _, slots in groups(ranks)
        )
        if varlen:  # under FSDP, ranks wait for each other after every micro-batch
            bins = balanced(samples.costs[own], [len(own)] * count)
            if np.bincount(bins, samples.widths[own].sum(axis=1)).max(initial=0) <= most:
                return [own[bins == number] for number in range(count)]
        order, sizes = fewest_batches(samples.widths[own], most, varlen)
        batches = np.split(own[order], sizes.cumsum()[:-1])
        while len(batches) < count:
            fullest = max(range(len(batches)), key=lambda number: len(batches[number]))
            batches[fullest : fullest + 1] = np.array_split(batches[fullest], 2)
        return sorted(batches, key=lambda slots: -samples.costs[slots].sum())

    def _most_samples(self, samples: _Measured) -> int:
        """Return the samples that a micro-batch may hold, or 0 if that depends on which."""
        if not self.limit or self.limit.samples:
            return self.limit.samples if self.limit else 0
        alike = (samples.widths == samples.widths[0]).all()
        return self.limit.tokens // max(1, int(samples.widths[0].sum())) if alike else 0

    @property
    def _varlen(self) -> bool:
        return all(pipeline.style.varlen for pipeline in (self.pipelines or {}).values())
