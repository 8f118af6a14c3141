"""From a step to its samples, their source lines and their text, without replaying the run."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from h5store import layouts
from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.store import Store
from h5store.stream import Stream
from h5store.timeline import Timeline
from h5store.validation import integer
from h5store.views import View


def trace(
    stream: Stream,
    timeline: Timeline,
    views: Mapping[str, View],
    step: int,
    accumulation: int | None,
    world_size: int | None,
) -> list[dict[str, Any]]:
    """Describe each sample of a step. Of a source with no view, only the index is known."""
    found = []
    for number in timeline.update_steps(integer("step", step), accumulation):
        place = timeline.at(number)
        positions = np.arange(place.start, place.stop)
        sources = stream.stage_at(place.start).names + stream.stage_at(place.stop - 1).names
        shard_rows = _shard_rows(views, sources) if stream.window else {}
        samples: list[dict[str, Any]] = [
            {"step": number, "epoch": place.epoch, "position": position, "rank": None}
            | {"skipped": timeline.settle(number) != number}
            for position in positions.tolist()
        ]
        if world_size:
            for rank, part in enumerate(np.array_split(positions - place.start, world_size)):
                for slot in part:
                    samples[slot]["rank"] = rank
        for name, (slots, indices) in stream.draw(positions, shard_rows).items():
            view = views.get(name)
            rows = view.rows(indices).tolist() if view else []
            for at, slot in enumerate(slots):
                samples[slot] |= {"source": name or None, "index": int(indices[at])}
                samples[slot] |= _stored(view.store, rows[at]) if view else _unknown()
        found += samples
    return found


def _shard_rows(views: Mapping[str, View], sources: list[str]) -> dict[str, Indices]:
    if absent := sorted(set(sources) - views.keys()):
        raise UsageError(f"That step read from {absent[0]!r}, which is no longer a source.")
    return {name: view.shard_rows() for name, view in views.items()}


def _unknown() -> dict[str, Any]:
    return {"store": None, "row": None, "origins": [], "text": None}


def _stored(store: Store, row: int) -> dict[str, Any]:
    store, row = store._leaf(row)
    return {"store": store.path, "row": row, "origins": store.origin(row), "text": text(store, row)}


def text(store: Store, row: int) -> str | None:
    """Return a row's sequences as text without the padding, if the store can decode them."""
    sample = store[row]
    prefixes = layouts.SEQUENCES.get(store._schema.layout, ())
    ids = [sample[f"{prefix}input_ids"][: sample[f"{prefix}length"]] for prefix in prefixes]
    try:
        return "\n".join(map(store.decode, ids)) if ids else None
    except UsageError:
        return None
