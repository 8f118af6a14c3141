"""The cursor: the only thing that changes while a run reads its data."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from h5store.errors import UsageError
from h5store.order.grouping import LengthGroups
from h5store.order.state import Snapshot
from h5store.order.stream import Stream
from h5store.order.timeline import BatchConfig, Timeline

T = TypeVar("T")
Config = BatchConfig | Timeline  # a run from a file has all its batch sizes planned


class _Move(NamedTuple):
    number: int
    in_epochs: bool


class _Moved(NamedTuple):
    """Where the moves lead under one batch config, before any new skip is applied."""

    config: Config
    timeline: Timeline
    step: int
    earliest: int  # of the steps on the way; what lies before it is the past, and stays as it is

    def then(self, move: _Move) -> "_Moved":
        step = self.timeline.first_step(move.number) if move.in_epochs else move.number
        timeline = self.timeline.with_config(self.timeline.reachable(step), self.config)
        return _Moved(self.config, timeline, step, min(step, self.earliest))


class Cursor:
    """The next step of a run. Any thread may read or move it.

    Trainers start their ranks late, and that changes what a step is. So each method takes the
    batch config of the moment, and moves and skips are kept as they were asked for, on top of
    the last snapshot that was loaded or handed out.
    """

    def __init__(self, stream: Stream, config: Config) -> None:
        self.restored = False  # loaded from a state, with no batch handed out since
        self._names = set(stream.sources)
        self._base = Snapshot(stream, Timeline().with_config(0, config), 0)
        self._begun = False
        self._moves: list[_Move] = []
        self._skips: list[range] = []
        self._loaded_skips: set[range] | None = set()  # calls that a loaded state holds already
        self._moved: _Moved | None = None
        self._current: tuple[Config, Snapshot] | None = None
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock())

    def current(self, config: Config) -> Snapshot:
        with self._lock:
            if self._current is None or self._current[0] != config:
                _, timeline, step, earliest = self._after_moves(config)
                ahead = (range(max(earliest, run.start), run.stop) for run in self._new_skips())
                timeline = timeline.without(ahead)
                snapshot = Snapshot(self._stream(config), timeline, timeline.settle(step))
                self._current = config, snapshot
            return self._current[1]

    def to_save(self, config: Config) -> Snapshot:
        """Return what a state should hold. Another batch size counts only from its first batch."""
        with self._lock:
            now, loaded = self.current(config), self._base
            untouched = not self._moves and now.timeline.skips == loaded.timeline.skips
            return loaded if self.restored and untouched else now

    def restore(self, snapshot: Snapshot) -> None:
        with self._lock:
            self._base, self._moves, self._moved, self._current = snapshot, [], None, None
            self.restored, self._begun, self._loaded_skips = True, True, None

    def move(self, config: Config, number: int, in_epochs: bool = False) -> None:
        """Go to a step, or to the first step of an epoch."""
        with self._lock:
            move = _Move(number, in_epochs)
            moved = self._after_moves(config).then(move)
            position = moved.timeline.at(moved.step).start
            for weights in self._base.stream.schedule_from(position).values():
                for name in sorted(weights.keys() - self._names):
                    raise UsageError(
                        f"From step {moved.step:,} on, this run read {name!r}, which is no longer "
                        "a source. Add it to the Mixture with weight 0, or load a state from that "
                        "time."
                    )
            self._moves.append(move)
            self._moved, self._current = moved, None

    def skip(self, config: Config, steps: range) -> None:
        with self._lock:
            self._after_moves(config).timeline.reachable(steps.stop)
            self._skips.append(steps)
            self._current = None
            if self.restored:
                self._loaded_skips = None
            elif self._loaded_skips:
                self._loaded_skips.discard(steps)

    def plan(self, config: Config, epoch: int) -> "EpochPlan | None":
        """Return the steps left of an epoch at this batch size, or None if it is another epoch."""
        snapshot = self.current(config)
        _, timeline, step = snapshot
        if timeline.at(step).epoch != epoch:
            return None
        stop = min(timeline.first_step(epoch + 1), timeline.next_change(step))
        runs = list(timeline.runs(step, stop))
        return EpochPlan(self, config, snapshot, runs)

    def stands_at(self, snapshot: Snapshot) -> bool:
        current = self._current
        return current is not None and current[1] is snapshot

    def advance(self, config: Config, expected: Snapshot, following: Snapshot) -> bool:
        """Go on to the following snapshot, unless someone else has moved the cursor."""
        with self._lock:
            if not self.stands_at(expected):
                return False
            self._base, self._moves, self._moved = following, [], None
            self._current = config, following
            self.restored, self._begun = False, True
            return True

    def _after_moves(self, config: Config) -> _Moved:
        if self._moved is None or self._moved.config != config:
            _, timeline, step = self._base
            moved = _Moved(config, timeline.with_config(step, config), step, step)
            for move in self._moves:
                moved = moved.then(move)
            self._moved = moved
        return self._moved

    def _new_skips(self) -> list[range]:
        if self._loaded_skips is None:
            self._loaded_skips = self._base.timeline.already_skipped(self._skips)
        return [steps for steps in self._skips if steps not in self._loaded_skips]

    def _stream(self, config: Config) -> Stream:
        stream = self._base.stream
        if stream.length_groups and not self._begun and isinstance(config, BatchConfig):
            return replace(stream, length_groups=LengthGroups.of(config))
        return stream


class EpochPlan:
    """The rest of an epoch. A loader may read ahead in it, and commits each batch it hands out."""

    def __init__(
        self, cursor: Cursor, config: Config, snapshot: Snapshot, runs: list[range]
    ) -> None:
        self.stream, self.timeline, _ = snapshot
        self.runs = runs
        self._cursor, self._config, self._snapshot = cursor, config, snapshot
        self._steps: Iterator[int] = chain.from_iterable(runs)

    def committed(self, batches: Iterable[T]) -> Iterator[T]:
        """Hand out a batch for each step and move the cursor past it, until another moves it."""
        for batch in batches:
            step = self.timeline.settle(next(self._steps) + 1)
            expected, self._snapshot = self._snapshot, Snapshot(self.stream, self.timeline, step)
            if not self._cursor.advance(self._config, expected, self._snapshot):
                return
            yield batch
            if not self._cursor.stands_at(self._snapshot):
                return
