"""The loader state: a flat dict of ints and strings, whose keys never change."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from h5store.errors import StateError
from h5store.hashing import digest
from h5store.stream import Source, Stage, Stream
from h5store.timeline import Leg, Timeline
from h5store.validation import explain

VERSION = 1
ORDER = "feistel8-huffman"


class Cursor(NamedTuple):
    stream: Stream
    timeline: Timeline
    step: int  # the next one to hand out


class _History(BaseModel, extra="forbid"):
    """All that can grow. Checkpoint libraries lose nested keys, so it is saved as one string."""

    shuffle_window: int
    sources: dict[str, Source]
    stages: tuple[Stage, ...]
    legs: tuple[Leg, ...]
    skips: tuple[tuple[int, int], ...]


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


KEYS = tuple(_State.model_fields)


@lru_cache(maxsize=4)  # a training loop may ask for the state at every step
def _history(stream: Stream, timeline: Timeline) -> str:
    history = _History.model_construct(
        shuffle_window=stream.window,
        sources=stream.sources,
        stages=stream.stages,
        legs=timeline.legs,
        skips=timeline.skips,
    )
    return json.dumps(history.model_dump(), sort_keys=True, separators=(",", ":"))


def dump(cursor: Cursor) -> dict[str, Any]:
    stream, timeline, step = cursor
    place = timeline.at(step)
    state = {
        "version": VERSION,
        "order": ORDER,
        "seed": stream.seed,
        "shuffle": int(stream.shuffle),
        "step": step,
        "epoch": place.epoch,
        "epoch_start": place.epoch_start,
        "position": place.start,
        "history": _history(stream, timeline),
    }
    return state | {"checksum": digest(state)}


def load(saved: Mapping[str, Any]) -> Cursor:
    if not isinstance(saved, Mapping):
        raise StateError(f"A loader state is the dict from state_dict(), not {saved!r:.60}.")
    version, order = saved.get("version"), saved.get("order")
    if isinstance(version, int) and isinstance(order, str) and (version, order) != (VERSION, ORDER):
        raise StateError(
            f"This loader state has version {version} and order {order!r}, and this h5store "
            f"reads version {VERSION} with order {ORDER!r}. Upgrade h5store."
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
        raise StateError(f"This is not a whole h5store loader state: {explain(error)}.") from None
    if state.step < 0 or not _sound(history):
        raise StateError("This loader state is damaged: its history is not one of a real run.")
    stream = Stream(
        state.seed, bool(state.shuffle), history.shuffle_window, history.sources, history.stages
    )
    return Cursor(stream, Timeline(history.legs, history.skips), state.step)


def _sound(history: _History) -> bool:
    legs, stages = history.legs, history.stages
    return (
        bool(legs and stages)
        and legs[0].step == stages[0].position == 0
        and all(leg.pace.batch_size > 0 and leg.pace.steps(leg.pace.epoch_size) > 0 for leg in legs)
        and all(s.weights and s.weights.keys() <= history.sources.keys() for s in stages)
        and all(0 < weight <= 1 for stage in stages for weight in stage.weights.values())
        and all(source.size > 0 for source in history.sources.values())
    )
