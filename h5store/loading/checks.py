"""What speaks against an order, or against the sources that join a saved run."""

import os
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping

import numpy as np

from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.loading.spec import Sources
from h5store.order.cursor import EpochPlan
from h5store.order.resume import stores_in
from h5store.order.state import Snapshot
from h5store.order.stream import Stream
from h5store.views.contents import have_copies
from h5store.views.recipes import view_of
from h5store.views.removed import comes_back, left_in, removed_from
from h5store.views.seen import drawn_rows
from h5store.views.sharing import file_hashes, held_lines, held_views
from h5store.views.view import View

_MANY_PASSES = 100
_ALWAYS_COMPARED = 1 << 24  # samples of a source's stores. More need a file in common.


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


def check_machines(machines: int, world_size: int | None, window: int) -> None:
    if world_size and world_size % machines:
        raise UsageError(
            f"machines is {machines}, and {world_size} ranks cannot lie evenly on so many."
        )
    if machines > max(window, 1):
        raise UsageError(
            f"Each of {machines} machines needs its own shards of a window, so give shuffle=True "
            f"and a shuffle_window that is a multiple of {machines}, such as {4 * machines}."
        )


def check_removals(sources: Sources, stream: Stream) -> None:
    for name in sources.views.keys() & sources.active:
        back = left_in(stream.removed, sources.views[name])
        if back:
            raise UsageError(f"without() has missed a part of {name or 'the dataset'}: {back}.")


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


def problems_of_new(saved: Stream, run: Snapshot, sources: Sources) -> list[str]:
    sequel, position = run.stream, run.timeline.at(run.step).start
    draws, problems = sequel.draws_at(position), []
    coming = {name for weights in sequel.schedule_from(position).values() for name in weights}
    called = {name: sources.part_of(name)[0] for name in [*saved.sources, *draws]}
    planned = {called[name] for stage in saved.stages for name in stage.weights}
    new = {n: v for n, v in sources.views.items() if not draws[n] and called[n] not in planned}
    ways = (
        "as difference(loader.seen()) and split() make them, or build the Mixture with "
        "allow_repeats=True"
    )
    if sources.plan:
        ways = "as the keys `difference` and `where` make them, or say `allow_repeats: true`"
    old_views = (view for name, view in sources.views.items() if new and name not in new)
    removed = {*saved.removed, *(() if saved.removed else removed_from(old_views))}
    for name, view in new.items():
        back = comes_back(removed, view) if removed else ""
        if back:
            problems.append(f"source {name!r} is new, and {back}")
        if sources.allow_repeats or name not in coming:
            continue
        problems += [
            f"source {called[name]!r} is new, and shares documents with {called[old]!r}, so they "
            f"would repeat (give the two disjoint views, {ways})"
            for old, count in draws.items()
            if count and _overlap(run, old, old in coming, view, sources.views)
        ]
    return list(dict.fromkeys(problems))


def removed_but_back(saved: Stream, declared: Stream, sources: Sources) -> list[str]:
    """For a run's file, in which `without` may be worded anew as long as it removes no less."""
    problems = []
    for name, view in sources.views.items() if saved.removed else ():
        was, now = (
            (str(one.sources.get(name)), one.without.get(name)) for one in (saved, declared)
        )
        back = was != now and comes_back(saved.removed, view)
        if back:
            problems.append(f"source {sources.part_of(name)[0]!r} has changed, and {back}")
    return problems


def _overlap(run: Snapshot, name: str, goes_on: bool, new: View, views: Mapping[str, View]) -> bool:
    """Say whether a view has a record that another source has given, or will if it `goes_on`."""
    old = view_of(run.stream, name, views)
    if old is None:
        return bool(stores_in(run.stream.sources[name].recipe) & stores_in(new.recipe))
    is_large = any(sum(map(len, view.store.leaves)) > _ALWAYS_COMPARED for view in (old, new))
    if is_large and not _files(old) & _files(new):
        return False

    def old_rows() -> Iterator[Indices]:
        if goes_on:
            return (rows for _, rows in old.steps())
        return drawn_rows(run, name, {**views, name: old})

    def new_rows() -> Iterator[Indices]:
        return (rows for _, rows in new.steps())

    if old.store.fingerprint == new.store.fingerprint:  # rows that differ share no token
        read = np.zeros(len(old.store), bool)
        for rows in old_rows():
            read[rows] = True
        return any(read[rows].any() for rows in new_rows())
    theirs, ours = held_lines(old.store, old_rows()), held_lines(new.store, new_rows())
    if any((theirs[file] + ours[file] > 1).any() for file in theirs.keys() & ours.keys()):
        return True
    return have_copies(held_views(old.store, old_rows()), held_views(new.store, new_rows()))


def _files(view: View) -> set[str]:
    """Name a view's stores and their inputs, by content and, for those that were edited, name."""
    hashes = {name for leaf in view.store.leaves for name in file_hashes(leaf)}
    names = {os.path.basename(file.path) for leaf in view.store.leaves for file in leaf.inputs}
    return hashes | names | stores_in(view.recipe)
