"""Views: some samples of some sources, in some order, with a fingerprint of their own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import cast

import numpy as np

from h5store.core.runs import Partition, Runs
from h5store.errors import UsageError
from h5store.hashing import Indices, digest
from h5store.order import selection
from h5store.order.timeline import LAST
from h5store.source import Recipe, Source, documents_of
from h5store.views.joined import Joined

_STEP = 1 << 17  # samples at a time, whose arrays then stay in the processor's cache
_DEEPEST = 100  # a state's JSON nests as deep as its view, and parsers give up at some point


@dataclass(frozen=True, eq=False)
class View:
    """All of `store`, or a `pick` from one parent, or several parents end to end."""

    store: Source
    parents: tuple["View", ...] = ()
    pick: selection.Selection | None = None

    def __post_init__(self) -> None:
        if self.size > LAST:
            raise UsageError(f"A view holds at most {LAST:,} samples.")
        if self._depth > _DEEPEST:
            raise UsageError(
                f"Views nest at most {_DEEPEST} deep. Keep the indices that you want, and "
                "select them from the first dataset."
            )

    def picked(self, pick: selection.Selection) -> "View":
        return View(self.store, (self,), pick)

    def on(self, store: Source) -> "View":
        """Return the same picks from another store, whose samples lie just as this one's do."""
        if self.pick:
            return View(store, (self.parents[0].on(store),), self.pick)
        if not self.parents:
            return View(store)
        pairs = zip(self.parents, store.children, strict=True)
        return View(store, tuple(view.on(part) for view, part in pairs))

    @property
    def whole(self) -> bool:
        """Whether it is all of `store`, with nothing picked."""
        return not self.pick and all(view.whole for view in self.parents)

    @property
    def runs(self) -> Runs | None:
        """Its samples as a few ascending runs of the store's, if that is how they were picked."""
        if self.whole:
            return Runs(np.zeros(1, np.int64), np.array([self.size]))
        is_cut = isinstance(self.pick, selection.Ranges) and self.parents[0].whole
        return cast(selection.Ranges, self.pick).runs if is_cut else None

    @staticmethod
    def join(views: Sequence["View"]) -> "View":
        """Join the parts of views, so that a + b + c is the same as a list of the three."""
        return View.beside([part for view in views for part in view.parts])

    @staticmethod
    def beside(views: Sequence["View"]) -> "View":
        if len(views) == 1:
            return views[0]
        return View(Joined([view.store for view in views]), tuple(views))

    @property
    def parts(self) -> Sequence["View"]:
        """The views that it joins, or else itself."""
        if self.pick or len(self.store.children) < 2:
            return [self]
        return self.parents or [View(store) for store in self.store.children]

    @cached_property
    def _depth(self) -> int:
        return max((view._depth + 1 for view in self.parents), default=0)

    @cached_property
    def size(self) -> int:
        if self.pick:
            return self.pick.size
        return sum(view.size for view in self.parents) if self.parents else len(self.store)

    @cached_property
    def fingerprint(self) -> str:
        if not self.parents:
            return self.store.fingerprint
        return digest(selection.identity(self._step), [view.fingerprint for view in self.parents])

    @property
    def recipe(self) -> Recipe:
        if not self.parents:
            return self.store.recipe
        return [self._step, *(view.recipe for view in self.parents)]

    @property
    def views(self) -> list["View"]:
        return [self]

    @property
    def stores(self) -> list[Source]:
        """The stores on disk that its recipe names: its own, and those it was compared with."""
        stores = [*self.store.leaves, *getattr(self.pick, "compared", ())]
        stores += [store for part in self.store.walk() for store in part.compared]
        stores += [store for view in self.parents for store in view.stores]
        return list({store.fingerprint: store for store in stores}.values())

    @property
    def _step(self) -> Recipe:
        return self.pick.recipe if self.pick else "join"

    @property
    def _ascending(self) -> bool:
        if not self.parents:
            return self.store.ascending
        return (not self.pick or self.pick.ascending) and all(v._ascending for v in self.parents)

    def rows(self, indices: Indices) -> Indices:
        """Return the row of `store` behind each index."""
        if self.pick:
            return self.parents[0].rows(self.pick(indices))
        if not self.parents:
            return indices
        rows, firsts = np.empty_like(indices), Partition.of(map(len, self.store.children)).edges
        for part, slots, offsets in Partition.of(v.size for v in self.parents).split(indices):
            rows[slots] = self.parents[part].rows(offsets) + firsts[part]
        return rows

    def steps(self) -> Iterator[tuple[int, Indices]]:
        """Go through the view, and yield the first index of each part and the rows behind it."""
        for first in range(0, self.size, _STEP):
            yield first, self.rows(np.arange(first, min(first + _STEP, self.size)))

    def lengths(self, indices: Indices) -> Indices:
        """Return the tokens in each of these samples."""
        return self.store.lengths(self.rows(indices))

    def all_lengths(self) -> Indices:
        store, lengths = documents_of(self.store, "`lengths`"), np.empty(self.size, np.int64)
        if not store.layout.sequences:
            raise UsageError(f"`lengths` counts tokens, and {store.path} holds fields of your own.")
        for first, documents in self.steps():
            lengths[first : first + len(documents)] = store.lengths(documents)
        return lengths

    @cached_property
    def mean_tokens(self) -> Fraction | None:
        """The mean tokens of a sample without padding, or None if the store does not say.

        It is exact for documents and for whole stores. Some rows of a store get that store's mean.
        """
        store = self.store
        if store.width is None and store.layout.sequences and not self.whole:
            return Fraction(int(self.all_lengths().sum()), self.size)
        if self.pick:
            return self.parents[0].mean_tokens
        if not self.parents:
            return Fraction(store.tokens, self.size) if store.tokens else None
        means = [(part.mean_tokens, part.size) for part in self.parents if part.size]
        if any(mean is None for mean, _ in means):
            return None
        return sum((mean * size for mean, size in means if mean), Fraction(0)) / self.size

    def shard_rows(self) -> Indices:
        """Return how many of the view's samples lie in each shard that has any."""
        return self._shard_rows

    @cached_property
    def _shard_rows(self) -> Indices:
        if not self._ascending:
            raise UsageError(
                "shuffle_window needs samples in stored order, and this view reorders them. "
                "Sort the indices that you select, or leave shuffle_window out."
            )
        ends = self.store.shards.edges[1:]
        low, high = np.zeros_like(ends), np.full_like(ends, self.size)
        while (low < high).any():  # bisect for all shards at once
            unsettled = np.flatnonzero(low < high)
            middle = (low[unsettled] + high[unsettled]) // 2
            before = self.rows(middle) < ends[unsettled]
            low[unsettled[before]], high[unsettled[~before]] = middle[before] + 1, middle[~before]
        counts = np.diff(low, prepend=0)
        return counts[counts > 0]
