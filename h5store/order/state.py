"""The loader state: a flat dict of ints and strings, whose keys never change."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from h5store.errors import StateError
from h5store.hashing import canonical, digest
from h5store.order.grouping import LengthGroups
from h5store.order.stream import Removal, Source, Stage, Stream
from h5store.order.timeline import LAST, Segment, Timeline
from h5store.validation import explain

VERSION = 3  # a state has the lowest version that can hold it
ORDER = "feistel8-huffman"
_UNREAL = "This loader state is damaged: no run could have saved it."


class Snapshot(NamedTuple):
    """Where a run stands, and all that decides what it reads."""

    stream: Stream
    timeline: Timeline
    step: int  # the next one to hand out


class _History(BaseModel, extra="forbid", strict=True):
    """All that can grow. Checkpoint libraries lose nested keys, so it is saved as one string."""

    shuffle_window: int
    sources: dict[str, Source]
    stages: tuple[Stage, ...]
    legs: tuple[Segment, ...]
    skips: tuple[tuple[int, int], ...]
    # Version 2
    length_groups: LengthGroups | None = None
    permute_batch: bool = False
    without: dict[str, tuple[str, ...]] = {}
    # Version 3
    removed: tuple[Removal, ...] = ()


class _State(BaseModel, strict=True):
    version: int
    order: str
    seed: int
    shuffle: int
    step: int
    epoch: int
    epoch_start: int
    position: int
    history: str
    checksum: str


@lru_cache(maxsize=4)  # a training loop may ask for the state at every step
def _history(stream: Stream, timeline: Timeline) -> tuple[int, str]:
    """Return the lowest version that can hold a history, and its text."""
    history = {
        "shuffle_window": stream.window,
        "sources": {name: vars(source) for name, source in stream.sources.items()},
        "stages": [
            {"position": stage.position, "weights": stage.weights, "draws": stage.draws}
            for stage in stream.stages
        ],
        "legs": timeline.segments,
        "skips": timeline.skips,
    }
    newer = {
        "length_groups": stream.length_groups,
        "permute_batch": stream.permute_batch,
        "without": stream.without,
        "removed": stream.removed,
    }
    used = {name: value for name, value in newer.items() if value}
    version = 3 if stream.removed else 1 + bool(used)
    return version, canonical(history | used).decode()


def dump(snapshot: Snapshot) -> dict[str, Any]:
    stream, timeline, step = snapshot
    positions = timeline.at(step)
    version, history = _history(stream, timeline)
    state = {
        "version": version,
        "order": ORDER,
        "seed": stream.seed,
        "shuffle": int(stream.shuffle),
        "step": step,
        "epoch": positions.epoch,
        "epoch_start": positions.epoch_start,
        "position": positions.start,
        "history": history,
    }
    return state | {"checksum": digest(state)}


def load(saved: Mapping[str, Any]) -> Snapshot:
    if not isinstance(saved, Mapping):
        raise StateError(f"A loader state is the dict from state_dict(), not {saved!r:.60}.")
    if any(isinstance(value, int) and value.bit_length() > 4096 for value in saved.values()):
        raise StateError(_UNREAL)  # Python refuses even to print such a number
    version, order = saved.get("version"), saved.get("order")
    known = version in range(1, VERSION + 1) and order == ORDER
    if isinstance(version, int) and isinstance(order, str) and not known:
        raise StateError(
            f"This loader state has version {version} and order {order!r:.60}, and this h5store "
            f"reads up to version {VERSION} with order {ORDER!r}. Upgrade h5store."
        )
    try:
        state = _State.model_validate(dict(saved))
        if state.checksum != digest(state.model_dump(exclude={"checksum"})):
            raise StateError(
                "This loader state was edited or damaged: its checksum is wrong. "
                "To start at another step, call seek() on the loader."
            )
        history = _History.model_validate_json(state.history)
    except ValidationError as error:
        problem = f"{explain(error):.400}"
        raise StateError(f"This is not a whole h5store loader state: {problem}.") from None
    stream = Stream(
        state.seed,
        bool(state.shuffle),
        history.shuffle_window,
        history.sources,
        history.stages,
        history.length_groups,
        history.permute_batch,
        history.without,
        history.removed,
    )
    timeline = Timeline(history.legs, history.skips)
    if not (_real_stream(stream) and _real_timeline(timeline) and _real_step(state, timeline)):
        raise StateError(_UNREAL)
    return Snapshot(stream, timeline, state.step)


def _real_stream(stream: Stream) -> bool:
    stages = stream.stages
    return (
        bool(stages)
        and (stages[0].position, stages[0].draws) == (0, {})
        and 0 <= stream.window <= LAST
        and (stream.length_groups is None or stream.length_groups.is_possible())
        and stream.without.keys() <= stream.sources.keys()
        and all(0 < source.size <= LAST for source in stream.sources.values())
        and ("" not in stream.sources or len(stream.sources) == 1)
        and all(s.weights and s.weights.keys() <= stream.sources.keys() for s in stages)
        and all(0 < weight <= 1 for stage in stages for weight in stage.weights.values())
        and all(
            one.position < next_.position <= LAST and one.draws_at(next_.position) == next_.draws
            for one, next_ in pairwise(stages)
        )
    )


def _real_timeline(timeline: Timeline) -> bool:
    segments = timeline.segments
    edges = [-1, *(edge for skip in timeline.skips for edge in skip), LAST + 1]
    return (
        bool(segments)
        and segments[0][:4] == (0, 0, 0, 0)
        and all(0 < size <= LAST for segment in segments for size in segment.config[:2])
        and all(segment.config.steps(segment.config.epoch_size) for segment in segments)
        and all(
            one.step <= next_.step and Timeline((one,)).at(next_.step)[:3] == next_[1:4]
            for one, next_ in pairwise(segments)
        )
        and segments[-1].position <= LAST
        and all(one < next_ for one, next_ in pairwise(edges))
    )


def _real_step(state: _State, timeline: Timeline) -> bool:
    return (
        state.shuffle in (0, 1)
        and state.step >= 0
        and state.position <= LAST
        and timeline.at(state.step)[:3] == (state.epoch, state.epoch_start, state.position)
    )
