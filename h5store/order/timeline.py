"""From a step, which is one global batch, to its epoch and its positions in the stream."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from h5store.errors import StateError, UsageError

LAST = 1 << 61  # no position or size is larger, so that sums of them fit in 64 bits
_TRACED = 1 << 20


class BatchConfig(NamedTuple):
    """How positions are cut into batches and epochs."""

    batch_size: int
    epoch_size: int
    drop_last: bool

    def steps(self, positions: int) -> int:
        return positions // self.batch_size if self.drop_last else -(-positions // self.batch_size)


class Segment(NamedTuple):
    """A batch config, and where it took effect."""

    step: int
    epoch: int
    epoch_start: int
    position: int
    config: BatchConfig

    @property
    def first_epoch_end(self) -> int:
        return max(self.position, self.epoch_start + self.config.epoch_size)

    @property
    def first_epoch_steps(self) -> int:
        return self.config.steps(self.first_epoch_end - self.position)

    def counts_before(self, step: int) -> bool:
        """Say whether it has had an effect when `step` begins. Closing an epoch is one."""
        if self.step == step:
            return self.first_epoch_steps == 0
        return self.step < step


class StepRange(NamedTuple):
    """One step. It holds the positions from `start` up to `stop`."""

    epoch: int
    epoch_start: int
    start: int
    stop: int


@dataclass(frozen=True)
class Timeline:
    """A run's batch configs, and the positions it leaves out. Skipped steps keep their numbers."""

    segments: tuple[Segment, ...] = ()
    skips: tuple[tuple[int, int], ...] = ()

    def with_config(self, step: int, config: "BatchConfig | Timeline") -> "Timeline":
        """Return the timeline that follows `config` from `step` on, or a planned one throughout."""
        if isinstance(config, Timeline):
            return replace(self, segments=config.segments)
        if not self.segments:
            return replace(self, segments=(Segment(0, 0, 0, 0, config),))
        if self.segments[-1].step <= step and self.segments[-1].config == config:
            return self
        positions = self.at(step)
        segments = tuple(segment for segment in self.segments if segment.counts_before(step))
        if not segments or segments[-1].config != config:
            segments += (
                Segment(step, positions.epoch, positions.epoch_start, positions.start, config),
            )
        return replace(self, segments=segments)

    def at(self, step: int) -> StepRange:
        segment = self._last_segment("step", step)
        batch_size, epoch_size, _ = segment.config
        steps, end = step - segment.step, segment.first_epoch_end
        if steps < segment.first_epoch_steps:
            start = segment.position + steps * batch_size
            return StepRange(
                segment.epoch, segment.epoch_start, start, min(start + batch_size, end)
            )
        epochs, steps = divmod(steps - segment.first_epoch_steps, segment.config.steps(epoch_size))
        epoch_start = end + epochs * epoch_size
        start = epoch_start + steps * batch_size
        stop = min(start + batch_size, epoch_start + epoch_size)
        return StepRange(segment.epoch + 1 + epochs, epoch_start, start, stop)

    def config_at(self, step: int) -> BatchConfig:
        return self._last_segment("step", step).config

    def next_change(self, step: int) -> int:
        """Return the first later step at which a segment begins."""
        later = bisect_right(self.segments, step, key=attrgetter("step"))
        return self.segments[later].step if later < len(self.segments) else LAST

    def _last_segment(self, field: str, most: int) -> Segment:
        return self.segments[bisect_right(self.segments, most, key=attrgetter(field)) - 1]

    def first_step(self, epoch: int) -> int:
        before = bisect_left(self.segments, epoch, key=lambda segment: segment.epoch)
        if not before:
            return 0
        segment = self.segments[before - 1]
        whole = (epoch - segment.epoch - 1) * segment.config.steps(segment.config.epoch_size)
        return segment.step + segment.first_epoch_steps + whole

    def without(self, steps: Iterable[range]) -> "Timeline":
        """Leave steps out. Their positions are kept, so another batch size skips them too."""
        added = [self.span(some) for some in steps if some]
        return replace(self, skips=tuple(_merged([*self.skips, *added]))) if added else self

    def span(self, steps: range) -> tuple[int, int]:
        """Return the first position of some steps, and the one after their last."""
        return self.at(steps[0]).start, self.at(steps[-1]).stop

    def spans_before(self, step: int) -> list[tuple[int, int]]:
        """Return the spans of positions that were handed out: not skipped, and not dropped."""
        firsts = [*map(self.first_step, range(self.at(step).epoch + 1)), step]
        runs = (run for first, stop in pairwise(firsts) for run in self.runs(first, stop))
        return _merged(map(self.span, runs))

    def already_skipped(self, calls: Sequence[range]) -> set[range]:
        """Return the calls of `skip` that made this timeline's skips, under any of its configs.

        A script repeats its calls at each restart. After a change of batch size, the same step
        numbers name other positions, and those must not be left out as well.
        """
        if not self.skips:
            return set()
        earlier = [Timeline(self.segments[: count + 1]) for count in range(len(self.segments))]
        spans = [(call, *timeline.span(call)) for call in calls for timeline in earlier]
        spans = [span for span in spans if self._skips_all(*span[1:])]
        # Skips that touch are merged, so a call's edge is that of a skip or of another call.
        left_edges = {start for start, _ in self.skips} | {stop for _, _, stop in spans}
        right_edges = {stop for _, stop in self.skips} | {start for _, start, _ in spans}
        return {call for call, start, stop in spans if start in left_edges and stop in right_edges}

    def _skips_all(self, start: int, stop: int) -> bool:
        begun = bisect_right(self.skips, start, key=lambda skip: skip[0])
        return begun > 0 and stop <= self.skips[begun - 1][1]

    def _reaching(self, position: int) -> int:
        """Return the step that holds a position, or the next one if `drop_last` drops it."""
        segment = self._last_segment("position", position)
        batch_size, epoch_size, _ = segment.config
        if position < segment.first_epoch_end:
            return segment.step + (position - segment.position) // batch_size
        epochs, offset = divmod(position - segment.first_epoch_end, epoch_size)
        whole = segment.first_epoch_steps + epochs * segment.config.steps(epoch_size)
        return segment.step + whole + offset // batch_size

    @cached_property
    def _skipped(self) -> list[tuple[int, int]]:
        """The runs of steps that hold a skipped position, ascending and apart."""
        runs = []
        for start, stop in self.skips:
            last = self._reaching(stop - 1)
            end = last + 1 if self.at(last).start < stop else last
            runs.append((self._reaching(start), end))
        return _merged(runs)

    def settle(self, step: int) -> int:
        """Return the first step from `step` on that is not skipped."""
        if not self.skips:
            return step
        begun = bisect_right(self._skipped, step, key=lambda run: run[0])
        return max(step, self._skipped[begun - 1][1]) if begun else step

    def runs(self, start: int, stop: int) -> Iterator[range]:
        """Yield the unbroken runs of steps that are not skipped, from `start` up to `stop`."""
        start = self.settle(start)
        while start < stop:
            begun = bisect_right(self._skipped, start, key=lambda run: run[0])
            end = min(stop, self._skipped[begun][0]) if begun < len(self._skipped) else stop
            yield range(start, end)
            start = self.settle(end)

    def reachable(self, step: int) -> int:
        if self.at(step).stop > LAST:
            raise UsageError(f"Step {step:,} lies past the last position of a run, {LAST:,}.")
        return step

    def update_steps(self, update: int, accumulation: int | None) -> list[int]:
        """Return the steps behind one optimizer step, or just that step without `accumulation`.

        As in the common trainers, only batches that were handed out count, and the end of an
        epoch closes a short window.
        """
        if update < 0:
            raise UsageError(f"Steps count from 0, so there is no step {update}.")
        runs = self.window(update, accumulation) if accumulation else [range(update, update + 1)]
        self.reachable(runs[-1][-1])
        size = sum(stop - start for start, stop in map(self.span, runs))
        if size > _TRACED:
            raise StateError(f"That step has {size:,} samples, and at most {_TRACED:,} are traced.")
        return [step for run in runs for step in run]

    def window(self, update: int, accumulation: int, start: int = 0) -> list[range]:
        """Return the runs of steps behind an optimizer step, which is counted from step `start`."""
        epoch = self.at(start).epoch
        edges = {self.first_step(epoch + 1), *(segment.step for segment in self.segments)}
        changes = sorted(edges.union(*self._skipped))
        while True:
            first, stop = max(start, self.first_step(epoch)), self.first_step(epoch + 1)
            runs = list(self.runs(first, stop))
            updates = -(-sum(map(len, runs)) // accumulation)
            if update < updates:
                break
            # Epochs are alike up to the next change of config or edge of a skip, so jump over them.
            jumps = [update // updates] if updates else []
            later = bisect_right(changes, first)
            if later < len(changes):
                jumps.append(max(1, (changes[later] - first) // (stop - first)))
            epoch, update = epoch + min(jumps), update - min(jumps) * updates
        before, window = update * accumulation, []
        for run in runs:
            part = run[max(before, 0) : max(before + accumulation, 0)]
            if part:
                window.append(part)
            before -= len(run)
        return window


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        elif start < stop:
            merged.append((start, stop))
    return merged
