"""What a run will read, stage by stage, worked out before it starts."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from h5store.core.schema import Json
from h5store.loading.sampler import Sampler
from h5store.loading.spec import RunStage
from h5store.order.stream import Stream
from h5store.views.view import View

_MOST_COUNTED = 1 << 22  # samples in a run whose tokens are counted one by one
_AT_ONCE = 1 << 16
_SUMMED = ["samples", "tokens", "padding", "passes"]
_SUMMED += ["dropped_documents", "truncated_documents", "cut_tokens"]


def forecast(sampler: Sampler) -> Json:
    """Return each stage's steps, and each source's samples, tokens, passes, padding and cuts.

    Tokens are without padding. Unless the result is `exact`, a part of a pass is counted by the
    mean sample. What is `cut` is counted once, over the documents that the run packs.
    """
    plan, views = sampler.sources.plan, sampler.sources.views
    assert plan
    exact, stages, tokens = sampler.num_samples <= _MOST_COUNTED, [], 0
    totals = {source: Counter[str](dict.fromkeys(_SUMMED, 0)) for source in plan.sources}
    for stage in plan.stages:
        sources: dict[str, Json] = {}
        for name, draws in _draws(sampler.declared, stage):
            view, (source, share) = views[name], plan.parts[name]
            count = _tokens(sampler.declared, name, view, draws, exact)
            padding = len(draws) * sum(view.store.width) - count if view.store.width else 0
            sources[source] = {"samples": len(draws), "tokens": count, "padding": padding}
            sources[source] |= {"passes": len(draws) / view.size * share}
            totals[source].update(sources[source])
        sources = {source: sources[source] for source in plan.sources if source in sources}
        own = sum(entry["tokens"] for entry in sources.values())
        stores = [views[name].store for name in stage.weights]
        packings = {store.schema.packing for store in stores if store.width}
        stages.append(
            {"first_step": stage.steps.start, "steps": len(stage.steps)}
            | {"global_batch_size": stage.batch_size, "seq_len": (stores[0].width or [None])[0]}
            | {"packing": ", ".join(sorted(packings)) or None, "samples": len(stage.positions)}
            | {"tokens": own, "sources": sources}
        )
        tokens += own
    for name, (source, _) in plan.parts.items():
        store = views[name].store
        if store.width and not store.leaves[0].width:  # the run has packed it
            totals[source].update(_cut(store.info()["summary"]))
    sources = {name: dict(total) for name, total in totals.items()}
    whole = {"steps": len(sampler), "samples": sampler.num_samples, "tokens": tokens}
    return whole | {"exact": exact, "stages": stages, "sources": sources}


def _draws(stream: Stream, stage: RunStage) -> Iterator[tuple[str, range]]:
    before, after = (stream.draws_at(at) for at in (stage.positions.start, stage.positions.stop))
    return ((name, range(before[name], after[name])) for name in stage.weights)


def _tokens(stream: Stream, name: str, view: View, draws: range, exact: bool) -> int:
    if not exact and view.mean_tokens:
        return round(len(draws) * view.mean_tokens)
    stored_rows, total = any(leaf.width for leaf in view.store.leaves), 0
    for first in draws[::_AT_ONCE]:
        numbers = np.arange(first, min(first + _AT_ONCE, draws.stop))
        rows = np.sort(view.rows(stream.indices(name, numbers, {name: view})))
        lengths = view.store.lengths(rows) if stored_rows else view.store.extents(rows)[:, 0]
        total += int(lengths.sum())
    return total


def _cut(counts: Json) -> dict[str, int]:
    """Return what packing has left out, from its `counts`."""
    return {
        "dropped_documents": sum(counts["dropped"].values()),
        "truncated_documents": counts["documents_truncated"],
        "cut_tokens": counts["tokens_in"] - counts["tokens"],
    }
