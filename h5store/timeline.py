"""From a step, which is one global batch, to its epoch and its positions in the stream."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

from h5store.errors import UsageError


class Pace(NamedTuple):
    """How positions are cut into batches and epochs."""

    batch_size: int
    epoch_size: int
    drop_last: bool

    def steps(self, positions: int) -> int:
        return positions // self.batch_size if self.drop_last else -(-positions // self.batch_size)


class Leg(NamedTuple):
    """A pace, and where it took effect."""

    step: int
    epoch: int
    epoch_start: int
    position: int
    pace: Pace

    @property
    def first_epoch_end(self) -> int:
        return max(self.position, self.epoch_start + self.pace.epoch_size)

    @property
    def first_epoch_steps(self) -> int:
        return self.pace.steps(self.first_epoch_end - self.position)


class Place(NamedTuple):
    """One step. It holds the positions from `start` up to `stop`."""

    epoch: int
    epoch_start: int
    start: int
    stop: int


@dataclass(frozen=True)
class Timeline:
    """Every pace of a run, and the positions it leaves out. Skipped steps keep their numbers."""

    legs: tuple[Leg, ...] = ()
    skips: tuple[tuple[int, int], ...] = ()

    def paced(self, step: int, pace: Pace) -> "Timeline":
        """Return the timeline that goes at `pace` from `step` on."""
        if not self.legs:
            return replace(self, legs=(Leg(0, 0, 0, 0, pace),))
        if self.legs[-1].step <= step and self.legs[-1].pace == pace:
            return self
        place = self.at(step)
        legs = tuple(leg for leg in self.legs if leg.step < step)
        if not legs or legs[-1].pace != pace:
            legs += (Leg(step, place.epoch, place.epoch_start, place.start, pace),)
        return replace(self, legs=legs)

    def at(self, step: int) -> Place:
        leg = self.legs[bisect_right(self.legs, step, key=lambda leg: leg.step) - 1]
        batch_size, epoch_size, _ = leg.pace
        steps, end = step - leg.step, leg.first_epoch_end
        if steps < leg.first_epoch_steps:
            start = leg.position + steps * batch_size
            return Place(leg.epoch, leg.epoch_start, start, min(start + batch_size, end))
        epochs, steps = divmod(steps - leg.first_epoch_steps, leg.pace.steps(epoch_size))
        epoch_start = end + epochs * epoch_size
        start = epoch_start + steps * batch_size
        stop = min(start + batch_size, epoch_start + epoch_size)
        return Place(leg.epoch + 1 + epochs, epoch_start, start, stop)

    def first_step(self, epoch: int) -> int:
        for leg in reversed(self.legs):
            if leg.epoch < epoch:
                whole = (epoch - leg.epoch - 1) * leg.pace.steps(leg.pace.epoch_size)
                return leg.step + leg.first_epoch_steps + whole
        return 0

    def without(self, steps: range) -> "Timeline":
        """Leave steps out. Their positions are kept, so another batch size skips them too."""
        added = (self.at(steps[0]).start, self.at(steps[-1]).stop)
        return replace(self, skips=tuple(sorted({*self.skips, added})))

    @cached_property
    def skipped(self) -> list[range]:
        """The steps that hold a skipped position, by their first step."""
        return [
            range(
                bisect_right(range(stop), start, key=lambda step: self.at(step).stop),
                bisect_left(range(stop), stop, key=lambda step: self.at(step).start),
            )
            for start, stop in self.skips
        ]

    def settle(self, step: int) -> int:
        """Return the first step from `step` on that is not skipped."""
        for skipped in self.skipped:
            if step in skipped:
                step = skipped.stop
        return step

    def runs(self, start: int, stop: int) -> Iterator[range]:
        """Yield the unbroken runs of steps that are not skipped, from `start` up to `stop`."""
        while (start := self.settle(start)) < stop:
            end = min(
                [stop] + [steps.start for steps in self.skipped if steps and steps[0] > start]
            )
            yield range(start, end)
            start = end

    def update_steps(self, update: int, accumulation: int | None) -> list[int]:
        """Return the steps behind one optimizer step, or just that step without `accumulation`.

        As in the common trainers, only batches that were handed out count, and the end of an
        epoch closes a short window.
        """
        if update < 0:
            raise UsageError(f"Steps count from 0, so there is no step {update}.")
        if accumulation is None:
            return [update]
        if accumulation < 1:
            raise UsageError(f"accumulation must be at least 1, not {accumulation}.")
        for epoch in count():
            runs = list(self.runs(self.first_step(epoch), self.first_step(epoch + 1)))
            updates = -(-sum(map(len, runs)) // accumulation)
            if update < updates:
                break
            update -= updates
        steps: list[int] = []
        before = update * accumulation
        for run in runs:
            steps += run[before : before + accumulation - len(steps)]
            before = max(0, before - len(run))
        return steps
