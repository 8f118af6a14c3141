"""Refuse an order that cannot be had, and warn of one that is likely a mistake."""

import warnings
from bisect import bisect_left

import numpy as np

from h5store.errors import UsageError
from h5store.loading.sources import Sources
from h5store.order.cursor import EpochPlan
from h5store.order.stream import Stream

_MANY_PASSES = 100
_STEPS_TRIED, _POSITIONS_TRIED = 512, 1 << 18
_TELLING_COUNT = 16  # a rank that should get so many of a source's samples cannot miss half by luck


def check_order(sources: Sources, shuffle: bool, window: int, group_by_length: bool) -> None:
    if window and not shuffle:
        raise UsageError("shuffle_window needs shuffle=True.")
    if window and not sources.all_ours:
        raise UsageError("shuffle_window needs shards, so the data must be an HDF5Dataset.")
    unpacked = all(view.store.width is None for view in sources.views.values())
    if group_by_length and not (sources.all_ours and unpacked):
        raise UsageError(
            "group_by_length needs unpacked documents: a store that was prepared without "
            "--seq-len, and no pack(). Rows all have one width."
        )
    if group_by_length and not all(view.store.layout.sequences for view in sources.views.values()):
        raise UsageError("group_by_length counts tokens, and fields of your own have none.")


def check_limits(sources: Sources, stream: Stream, end: int) -> None:
    """Raise if reading up to a position would pass over a source more than `max_epochs` allows."""
    over = _over_limit(sources, stream, end)
    if not over:
        return
    first = bisect_left(range(end + 1), True, key=lambda at: bool(_over_limit(sources, stream, at)))
    name = _over_limit(sources, stream, first)[0]
    size, draws = sources.sizes[name], stream.draws_at(end)[name]
    raise UsageError(
        f"{end:,} samples take {draws / size:,.3g} passes over {name!r}, and its max_epochs is "
        f"{sources.limits[name] / size:,.3g}, which lasts for {first - 1:,} samples of the "
        "mixture. Lower its weight, shorten the run, or raise max_epochs."
    )


def within_limits(sources: Sources, plan: EpochPlan, length_known: bool) -> list[range]:
    """Return the steps of a plan that `max_epochs` allows. Raise if the next one is not."""
    stream, timeline, runs = plan.stream, plan.timeline, plan.runs
    if not sources.limits:
        return runs
    check_limits(sources, stream, timeline.at(runs[-1][-1] if length_known else runs[0][0]).stop)

    def refused(step: int) -> bool:
        return bool(_over_limit(sources, stream, timeline.at(step).stop))

    allowed = [run[: bisect_left(run, True, key=refused)] for run in runs]
    return [run for run in allowed if run]


def _over_limit(sources: Sources, stream: Stream, position: int) -> list[str]:
    draws = stream.draws_at(position) if sources.limits else {}
    return [name for name, most in sources.limits.items() if draws[name] > most]


def warn_of_many_passes(sources: Sources, stream: Stream, epoch_size: int) -> None:
    if len(sources.sizes) == 1 or sources.planned_epoch:
        return
    for name, count in stream.draws_at(epoch_size).items():
        if name not in sources.limits and count > _MANY_PASSES * sources.sizes[name]:
            warnings.warn(
                f"One epoch passes {count / sources.sizes[name]:,.0f} times over {name!r}. If "
                "that is meant, say so with the Mixture's max_epochs.",
                stacklevel=3,
            )


def warn_of_uneven_ranks(plan: EpochPlan, batch_size: int, world_size: int) -> None:
    """A mixture's pattern can repeat with every batch, so that a rank always meets one source."""
    start, total = plan.timeline.at(plan.runs[0][0]).start, batch_size * world_size
    stage, steps = plan.stream.stage_at(start), min(_STEPS_TRIED, _POSITIONS_TRIED // total)
    mixed_anyway = plan.stream.permute_batch or plan.stream.length_groups
    if world_size == 1 or len(stage.names) == 1 or mixed_anyway or not steps:
        return
    drawn, _ = stage.blend.draw(start - stage.position + np.arange(steps * total))
    ranks = np.arange(steps * total) % total // batch_size
    counts = np.zeros((world_size, len(stage.names)), np.int64)
    np.add.at(counts, (ranks, drawn), 1)
    expected = counts.mean(axis=0)
    starved = np.argwhere((counts < expected / 2) & (expected >= _TELLING_COUNT))
    if len(starved):
        rank, source = starved[0]
        name = stage.names[source]
        warnings.warn(
            f"With {world_size} ranks and batches of {batch_size}, "
            f"{counts[rank, source] / (steps * batch_size):.0%} of rank {rank}'s samples come from "
            f"{name!r}, whose share is {stage.weights[name]:.0%}. Each global batch is right, but "
            "a rank's own loss and statistics are skewed. Pass permute_batch=True.",
            stacklevel=2,
        )
