"""What a run has handed out, worked out from its cursor."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from h5store.core.schema import Json
from h5store.hashing import Indices
from h5store.order import state
from h5store.order.selection import Listed
from h5store.source import Recipe, Source
from h5store.views.sharing import held_samples
from h5store.views.view import View

_AT_ONCE = 1 << 14  # samples, each of which may be a row of many documents


class Seen:
    """The documents of which a run has given any token. `difference` takes it, and it has a len."""

    def __init__(self, snapshot: state.Snapshot, sources: Mapping[str, View]) -> None:
        self._snapshot, self._sources = snapshot, sources

    def __len__(self) -> int:
        return sum(view.size for view in self.views)

    @property
    def stores(self) -> list[Source]:
        return [store for view in self._sources.values() for store in view.stores]

    @cached_property
    def views(self) -> list[View]:
        """The documents, in a view of each store on disk."""
        stores = {store.fingerprint: store for store in self.stores}
        masks = {name: np.zeros(len(store), bool) for name, store in stores.items()}
        for name, view in self._sources.items():
            rows = drawn_rows(self._snapshot, name, self._sources)
            for store, held in held_samples(view.store, rows).items():
                masks[store] |= held
        picks = {name: Listed(np.flatnonzero(mask), len(mask)) for name, mask in masks.items()}
        return [View(stores[name]).picked(pick) for name, pick in picks.items()]

    @property
    def recipe(self) -> Recipe:
        """The run's state, and beside it the recipes of its sources by fingerprint.

        Those of an earlier `Seen` join them, or each change of a run would double its state.
        """
        stream, table = self._snapshot.stream, dict[str, Recipe]()
        for view in self._sources.values():
            table[view.fingerprint] = _hoisted(view.recipe, table)
        sources = {name: replace(source, recipe=None) for name, source in stream.sources.items()}
        bare = replace(stream, sources=sources, without={}, removed=())
        return ["seen", state.dump(self._snapshot._replace(stream=bare)), [*self._sources], table]


def _hoisted(recipe: Recipe, table: Json) -> Recipe:
    match recipe:
        case ["seen", saved, names, inner]:
            table.update(inner)
            return ["seen", saved, names, {}]
        case list():
            return [_hoisted(part, table) for part in recipe]
    return recipe


def drawn_rows(snapshot: state.Snapshot, name: str, views: Mapping[str, View]) -> Iterator[Indices]:
    """Yield the stored rows that a source has given before the cursor. Some may come twice."""
    stream, view = snapshot.stream, views[name]
    for start, stop in snapshot.timeline.spans_before(snapshot.step):
        if stream.length_groups:  # only a whole window holds the samples that it would without
            low = min(stop, stream.length_groups.window_at(start).stop)
            high = max(low, stream.length_groups.window_at(stop - 1).start)
            ragged = stream.draw(np.r_[start:low, high:stop], views)
            if name in ragged:
                yield view.rows(ragged[name][1])
            start, stop = low, high
        first, last = stream.draws_at(start)[name], stream.draws_at(stop)[name]
        whole_pass = last - (first + -first % view.size) >= view.size
        draws = range(view.size) if whole_pass else range(first, last)
        for offset in range(draws.start, draws.stop, _AT_ONCE):
            numbers = np.arange(offset, min(offset + _AT_ONCE, draws.stop))
            yield view.rows(numbers if whole_pass else stream.indices(name, numbers, views))
        if whole_pass:
            return
