"""What speaks against the sources that join a saved run: repeats, and removed documents."""

from collections.abc import Iterator, Mapping

import numpy as np

from h5store.errors import Error
from h5store.hashing import Indices
from h5store.loading.sources import Sources
from h5store.order.resume import stores_in
from h5store.order.stream import Stream
from h5store.views.recipes import rebuild
from h5store.views.removed import comes_back, removed_from
from h5store.views.sharing import file_hashes, held_lines
from h5store.views.view import View

_AT_ONCE = 1 << 17


def problems_of_new(saved: Stream, sequel: Stream, position: int, sources: Sources) -> list[str]:
    draws, problems = sequel.draws_at(position), []
    coming = {name for weights in sequel.schedule_from(position).values() for name in weights}
    planned = {name for stage in saved.stages for name in stage.weights}
    new = {n: view for n, view in sources.views.items() if not draws[n] and n not in planned}
    old_views = (view for name, view in sources.views.items() if new and name not in new)
    removed = {*saved.removed, *(() if saved.removed else removed_from(old_views))}
    for name, view in new.items():
        back = comes_back(removed, view) if removed else ""
        if back:
            problems.append(f"source {name!r} is new, and {back}")
        if sources.allow_repeats or name not in coming:
            continue
        problems += [
            f"source {name!r} is new, and shares documents with {old!r}, so they would repeat "
            "(give the two disjoint views, as where() and split() make them, or build the Mixture "
            "with allow_repeats=True)"
            for old, count in draws.items()
            if count
            and _overlap(sequel, old, None if old in coming else count, view, sources.views)
        ]
    return problems


def view_of(stream: Stream, name: str, views: Mapping[str, View]) -> View | None:
    """Return a source's view. One that has left the run is made again, if its stores are here."""
    if name in views:
        return views[name]
    stores = {leaf.fingerprint: leaf for view in views.values() for leaf in view.store.leaves}
    try:
        return rebuild(stream.sources[name].recipe, stores)
    except Error:
        return None


def _overlap(
    stream: Stream, name: str, draws: int | None, new: View, views: Mapping[str, View]
) -> bool:
    """Say whether a view has a record of another source, or of just that one's first `draws`."""
    old = view_of(stream, name, views)
    if old is None:
        return bool(stores_in(stream.sources[name].recipe) & stores_in(new.recipe))
    if not _files(old) & _files(new):
        return False

    def old_rows() -> Iterator[Indices]:
        count = old.size if draws is None else min(draws, old.size)
        for first in range(0, count, _AT_ONCE):
            numbers = np.arange(first, min(first + _AT_ONCE, count))
            yield old.rows(
                numbers if count == old.size else stream.indices(name, numbers, {name: old})
            )

    new_rows = (rows for _, rows in new.steps())
    if old.store.fingerprint == new.store.fingerprint:  # rows that differ share no token
        read = np.zeros(len(old.store), bool)
        for rows in old_rows():
            read[rows] = True
        return any(read[rows].any() for rows in new_rows)
    theirs, ours = held_lines(old.store, old_rows()), held_lines(new.store, new_rows)
    return any((theirs[file] & ours[file]).any() for file in theirs.keys() & ours.keys())


def _files(view: View) -> set[str]:
    return {name for leaf in view.store.leaves for name in file_hashes(leaf)} | stores_in(
        view.recipe
    )
