"""The endless stream of samples that a run reads: which source and index stand at a position.

A plain dataset is a stream of one source, whose name is empty.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from h5store.core.runs import groups
from h5store.hashing import Indices, key
from h5store.order.blend import Blend
from h5store.order.grouping import LengthGroups
from h5store.order.shuffle import shard_order, shuffled, window_keys, windowed

Drawn = dict[str, tuple[Indices, Indices]]


class SourceData(Protocol):
    """What some orders need to know of a source, beyond its size. A view is one."""

    def shard_rows(self) -> Indices: ...

    def lengths(self, indices: Indices) -> Indices: ...


@dataclass(frozen=True)
class Source:
    fingerprint: str
    size: int
    salt: str  # gives each source its own order: its name when it joined the run
    recipe: Any = None  # how it was made from stores, for tracing
    shards: str = ""  # a digest of the rows per shard, on which a shuffle window depends

    def __str__(self) -> str:
        return f"{self.size:,} samples" + (f" ({self.fingerprint})" if self.fingerprint else "")

    def same_data(self, other: "Source") -> bool:
        return (self.fingerprint, self.size) == (other.fingerprint, other.size)


class Removal(NamedTuple):
    """A document that `without` blanked. With no line, all of a file's that `content` matches."""

    path: str
    file_hash: str
    line: int
    content: str  # a hash of its ids, if it was a sample by itself; with no line, an expression


class Window(NamedTuple):
    """A source's draws from `start` up to `stop` read these shards and no others."""

    start: int
    stop: int
    shards: Indices


@dataclass(frozen=True)
class Stage:
    """Weights, the position where they take effect, and each source's draws before it."""

    position: int
    weights: dict[str, float]
    draws: dict[str, int] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        return sorted(self.weights)

    @cached_property
    def blend(self) -> Blend:
        return Blend([self.weights[name] for name in self.names])

    def draws_at(self, position: int) -> dict[str, int]:
        counts = zip(self.names, self.blend.counts(position - self.position), strict=True)
        return self.draws | {name: self.draws.get(name, 0) + drawn for name, drawn in counts}


Schedule = Mapping[int, dict[str, float]]


def staged(schedule: Schedule, past: tuple[Stage, ...] = ()) -> tuple[Stage, ...]:
    """Continue the `past` stages with weights by position."""
    stages = list(past)
    for position, weights in sorted(schedule.items()):
        if not stages:
            stages.append(Stage(0, weights))
        elif weights != stages[-1].weights:
            stages.append(Stage(position, weights, stages[-1].draws_at(position)))
    return tuple(stages)


@dataclass(frozen=True, eq=False)
class Stream:
    seed: int
    shuffle: bool
    window: int  # shards shuffled at a time, or 0 for all
    sources: dict[str, Source]
    stages: tuple[Stage, ...]
    length_groups: LengthGroups | None = None
    permute_batch: bool = False  # it changes which rank gets a sample, and nothing else
    without: dict[str, tuple[str, ...]] = field(default_factory=dict)  # digests, by source
    removed: tuple[Removal, ...] = ()  # by those calls, to be looked for in new sources

    def draw(self, positions: Indices, data: Mapping[str, SourceData]) -> Drawn:
        """Return by source where it stands among some positions, and its indices there."""
        return self._samples(self.counted(positions, data), data)

    def counted(self, positions: Indices, data: Mapping[str, SourceData]) -> Drawn:
        """Like `draw`, but give for each sample how many its source had given before it."""
        if self.length_groups:
            lengths_at = partial(self._lengths, data)
            positions = self.length_groups.ungrouped(positions, self.seed, lengths_at)
        return self._counted(positions)

    def _samples(self, counted: Drawn, data: Mapping[str, SourceData]) -> Drawn:
        return {
            name: (slots, self.indices(name, draws, data))
            for name, (slots, draws) in counted.items()
        }

    def _counted(self, positions: Indices) -> Drawn:
        parts: dict[str, list[tuple[Indices, Indices]]] = {}
        stage_starts = [stage.position for stage in self.stages]
        for number, staged_slots in groups(np.searchsorted(stage_starts, positions, "right") - 1):
            stage = self.stages[number]
            sources, draws = stage.blend.draw(positions[staged_slots] - stage.position)
            for source, slots in groups(sources):
                name = stage.names[source]
                before = draws[slots] + stage.draws.get(name, 0)
                parts.setdefault(name, []).append((staged_slots[slots], before))
        return {
            name: (np.concatenate([p[0] for p in some]), np.concatenate([p[1] for p in some]))
            for name, some in parts.items()
        }

    def indices(self, name: str, draws: Indices, data: Mapping[str, SourceData]) -> Indices:
        """Return the sample that a source gives at each of its draws, counted from 0."""
        source = self.sources[name]
        if not self.shuffle:
            return draws % source.size
        order = key("order", self.seed, source.salt)
        if self.window:
            return windowed(draws, data[name].shard_rows(), self.window, order)
        return shuffled(draws, source.size, order)

    def windows(self, name: str, shard_rows: Indices, draw: int) -> Iterator[Window]:
        """Yield the shuffle window that holds one of a source's draws, and all later ones."""
        source, shards, size = self.sources[name], len(shard_rows), self.window or 1
        for number in count(draw // source.size):
            order = np.arange(shards)
            if self.shuffle:
                keys = window_keys(key("order", self.seed, source.salt), number, shards)
                order = shard_order(keys)
            starts = number * source.size + np.append(0, np.cumsum(shard_rows[order]))
            place = max(0, int(np.searchsorted(starts, draw, "right")) - 1)
            for first in range(place - place % size, shards, size):
                stop = min(first + size, shards)
                yield Window(int(starts[first]), int(starts[stop]), order[first:stop])

    def _lengths(self, data: Mapping[str, SourceData], positions: Indices) -> Indices:
        lengths = np.empty_like(positions)
        for name, (slots, indices) in self._samples(self._counted(positions), data).items():
            lengths[slots] = data[name].lengths(indices)
        return lengths

    def draws_at(self, position: int) -> dict[str, int]:
        """Return how many samples each source has given before a position."""
        return dict.fromkeys(self.sources, 0) | self.stage_at(position).draws_at(position)

    def stage_at(self, position: int) -> Stage:
        return self.stages[bisect_right(self.stages, position, key=lambda s: s.position) - 1]

    def schedule_from(self, position: int) -> Schedule:
        later = {s.position: s.weights for s in self.stages if s.position > position}
        return {position: self.stage_at(position).weights} | later
