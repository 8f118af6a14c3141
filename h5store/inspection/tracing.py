"""From a step to its samples, their source lines and their text, without replaying the run."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from h5store.core.samples import Fields
from h5store.core.schema import Json
from h5store.display.sample import column_texts, decoder_of, sample_tokens
from h5store.errors import StateError, UsageError
from h5store.opening import open_store
from h5store.order import state as states
from h5store.order.sharding import positions_at
from h5store.order.stream import Stream
from h5store.order.timeline import Timeline
from h5store.source import Source, Stores
from h5store.storage.folder import Location
from h5store.validation import integer
from h5store.views.recipes import rebuild
from h5store.views.view import View

STATE_FILE = "h5store_loader.json"  # its name in the checkpoints of RestartableTrainer

_DISTRIBUTED_CHECKPOINT = """\
{folder} was saved by torch.distributed.checkpoint. Its files are pickled, so h5store does not \
open them. If you trust them, take the loader's state out with these lines, and trace state.json. \
They need memory for the whole checkpoint, and "loader" is the key that you saved the loader under.
  import json, torch
  from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
  dcp_to_torch_save({folder!r}, "whole.pt")
  with open("state.json", "w") as file:
      json.dump(torch.load("whole.pt", weights_only=False)["loader"], file)"""


def trace(
    state: Json | Location,
    stores: Stores,
    step: int,
    *,
    accumulation: int | None = None,
    world_size: int | None = None,
) -> list[Json]:
    """Describe each sample of a step, from a saved loader state and the stores that the run read.

    `state` is the dict, a JSON file that holds it at any depth, or a folder with
    h5store_loader.json. The stores may come in any order. With `accumulation`, `step` counts
    optimizer steps of that many batches; with `world_size`, each sample names its rank.
    """
    stream, timeline, _ = states.load(state if isinstance(state, Mapping) else read_state(state))
    given = list(stores) if isinstance(stores, list | tuple) else [stores]
    known = {part.fingerprint: part for store in given for part in open_store(store).leaves}
    ranks = None if world_size is None else integer("world_size", world_size, 1)
    accumulation = None if accumulation is None else integer("accumulation", accumulation, 1)
    steps = timeline.update_steps(integer("step", step), accumulation)
    views = {}
    for name in _sources(stream, timeline, steps):
        source = stream.sources[name]
        if source.recipe is not None:
            views[name] = rebuild(source.recipe, known, source.size)
    return samples_of(stream, timeline, views, steps, ranks)


def read_state(path: Location) -> Json:
    file = Path(path) / STATE_FILE if os.path.isdir(path) else Path(path)
    if not file.exists() and any(Path(path).glob("*.distcp")):
        raise StateError(_DISTRIBUTED_CHECKPOINT.format(folder=os.fspath(path)))
    try:
        level = [json.loads(file.read_bytes())]
    except OSError as error:
        raise StateError(f"Cannot read {file}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        advice = "Save the state with json.dump(loader.state_dict(), file)."
        raise StateError(f"{file} is not JSON. {advice}") from None
    while level:
        dicts: list[Json] = [value for value in level if isinstance(value, dict)]
        for value in dicts:
            if "history" in value and "order" in value:
                return value
        level = [inner for value in dicts for inner in value.values()]
    raise StateError(f"{file} holds no h5store loader state.")


def _sources(stream: Stream, timeline: Timeline, steps: list[int]) -> set[str]:
    start, stop = timeline.at(steps[0]).start, timeline.at(steps[-1]).stop
    if stream.length_groups:  # a step takes its samples from anywhere in a window
        reach = 2 * stream.length_groups.size * stream.length_groups.window
        start, stop = max(0, start - reach), stop + reach
    stages = [stream.stage_at(start), *(s for s in stream.stages if start < s.position < stop)]
    return {name for stage in stages for name in stage.names}


def samples_of(
    stream: Stream,
    timeline: Timeline,
    views: Mapping[str, View],
    steps: list[int],
    world_size: int | None,
) -> list[Json]:
    """Describe each sample of some steps. Of a source with no view, only the index is known."""
    described = []
    if stream.window or stream.length_groups:
        gone = _sources(stream, timeline, steps) - views.keys()
        if gone:
            raise UsageError(f"That step read from {min(gone)!r}, which is no longer a source.")
    for number in steps:
        place = timeline.at(number)
        size = place.stop - place.start
        positions = positions_at(stream, np.array([place.start]), np.arange(size), size)
        samples: list[Json] = [
            {"step": number, "epoch": place.epoch, "position": position, "rank": None}
            | {"skipped": timeline.settle(number) != number}
            for position in positions.tolist()
        ]
        if world_size:
            for rank, part in enumerate(np.array_split(np.arange(size), world_size)):
                for slot in part:
                    samples[slot]["rank"] = rank
        for name, (slots, indices) in stream.draw(positions, views).items():
            view = views.get(name)
            rows = view.rows(indices).tolist() if view else []
            for at, slot in enumerate(slots):
                samples[slot] |= {"source": name or None, "index": int(indices[at])}
                samples[slot] |= (
                    _stored(view.store, rows[at])
                    if view
                    else {"store": None, "row": None, "origins": [], "text": None}
                )
        described += samples
    return described


def _stored(store: Source, row: int) -> Json:
    store, row = store.locate(row)
    sample = {"store": store.path, "row": row, "origins": store.origin(row)}
    sample["text"] = text(store, row)
    columns = column_texts(store.kept_columns(row))
    if columns:
        sample["columns"] = dict(columns)
    return sample


def text(store: Source, row: int) -> str | None:
    """Return a sample's sequences as text without the padding, if the store can decode them."""
    sequences = sample_tokens(store.read(np.array([row]), Fields()), store.layout, store.width)
    decode = decoder_of(store) if sequences else None
    return "\n".join(decode(tokens.ids.tolist()) for tokens in sequences) if decode else None
