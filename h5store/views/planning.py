"""Read the lengths of a view's documents, decide what is kept of each, and plan the rows."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np

from h5store.errors import StoreError
from h5store.format.runs import Partition, Pieces, Runs
from h5store.format.samples import Fields
from h5store.hashing import Indices
from h5store.packing import plans, truncation
from h5store.packing.fit import Fit, choose_fit
from h5store.packing.losses import Stats
from h5store.packing.plans import Counts, Group, Plan, compact
from h5store.packing.rules import WRAPPED, Marks, rules_of
from h5store.source import TokenSource
from h5store.views.view import View

_AT_ONCE = 1 << 18  # documents, so that only the plan itself grows with the store


class PackOptions(NamedTuple):
    """The arguments of `choose_fit`."""

    seq_len: int
    packing: str | None = None
    overlong: str | None = None
    target_seq_len: int | None = None


class Fitter:
    """Fits documents by the rules of the store that each comes from, which a join may mix."""

    def __init__(self, documents: TokenSource, options: PackOptions) -> None:
        self._stores = cast(list[TokenSource], documents.leaves)
        self._documents = Partition.of(map(len, self._stores))
        layout, rules = documents.schema.layout, [rules_of(s.schema) for s in self._stores]
        strictest = min(rules, key=lambda own: own.splittable)
        self.fit = choose_fit(layout, strictest, *options)
        options = options._replace(packing=self.fit.packing, overlong=self.fit.overlong)
        self._fits = [choose_fit(layout, own, *options) for own in rules]

    def kept_lengths(self, numbers: Indices, losses: Stats) -> Indices:
        """Return the tokens that are kept of each first sequence, and count what is not."""
        kept = np.empty(len(numbers), np.int64)
        for store, fit, slots, local in self._by_store(numbers):
            _, lengths = store.spans(local)
            losses.counts["tokens_in"] += int(lengths.sum())
            losses.dropped[truncation.EMPTY] += int((lengths[:, 0] == 0).sum())
            kept[slots] = lengths[:, 0]
            # What no length could save was never stored, so only long documents need a look.
            long = np.flatnonzero((lengths > fit.widths).any(axis=1))
            losses.counts["documents_split"] += len(long) * (fit.overlong == "split")
            if fit.overlong == "split" or not len(long):
                continue
            lengths = lengths[long]
            fitted = truncation.fit_lengths(fit, lengths, _marks(store, fit, local[long]))
            kept[slots[long]] = fitted.lengths[:, 0]
            for reason, dropped in fitted.dropped:
                losses.dropped[reason] += len(dropped)
            losses.count_cuts(fit, lengths, fitted)
        return kept

    def kept_runs(self, sequence: int, numbers: Indices, lengths: Indices) -> Runs:
        """Return what truncation keeps of one sequence of each document."""
        offsets, sizes = np.zeros((2, len(numbers), truncation.MOST_RUNS), np.int64)
        sizes[:, 0] = lengths
        long = np.flatnonzero(lengths > self.fit.widths[sequence])
        for store, fit, slots, local in self._by_store(numbers[long]):
            slots = long[slots]
            runs = truncation.kept_runs(fit, sequence, lengths[slots], _marks(store, fit, local))
            count = runs.starts.shape[1]
            offsets[slots, :count], sizes[slots, :count] = runs
        return Runs(offsets, sizes)

    def _by_store(self, numbers: Indices) -> Iterator[tuple[TokenSource, Fit, Indices, Indices]]:
        for part, slots, offsets in self._documents.split(numbers):
            yield self._stores[part], self._fits[part], slots, offsets


class WholePlan:
    """`concat` over all documents as they lie. It reads no length until it is asked for one."""

    def __init__(self, documents: TokenSource, stride: int) -> None:
        self._documents, self._stride = documents, stride
        self.shard_sizes = plans.rows_by_shard(documents.token_shards.sizes, stride)

    def runs(self, rows: Indices, width: int) -> Runs:
        starts = rows * self._stride
        return Runs(starts, np.minimum(self._documents.tokens - starts, width))

    def pieces(self, rows: Indices, width: int) -> Pieces:
        runs = self.runs(rows, width)
        firsts = self._documents.samples_at(runs.starts)
        touched = Runs(firsts, self._documents.samples_at(runs.stops - 1) + 1 - firsts)
        numbers = touched.numbers()
        starts, lengths = self._documents.spans(numbers)
        return Pieces.overlaps(runs, touched.owners(), numbers, Runs(starts[:, 0], lengths[:, 0]))


class Planned(NamedTuple):
    plan: Plan
    losses: Stats
    ascending: bool  # its rows go through the shards in order
    whole: WholePlan | None = None  # the plan again, if it is one of those


def make_plan(view: View, fitter: Fitter, seed: int | None) -> Planned:
    documents, fit, losses = cast(TokenSource, view.store), fitter.fit, Stats()
    if (fit.packing, fit.overlong, seed) == ("concat", "split", None) and view.whole:
        whole = WholePlan(documents, fit.widths[0])
        return Planned(whole, Stats(Counter(tokens_in=documents.tokens)), True, whole)

    numbers = np.concatenate([compact(rows) for _, rows in view.steps()])
    edges = _shard_edges(numbers, documents.shards)
    listed = _groups(numbers, edges or [0, len(numbers)], fitter, losses, seed)
    shards, width = len(documents.shards), fit.widths[0]
    if fit.packing == "concat":
        return Planned(plans.plan_concat(listed, shards, width), losses, bool(edges))
    plan = plans.plan_listed(listed, shards, width, share_rows=fit.packing == "best-fit")
    return Planned(plan, losses, bool(edges))


def _shard_edges(numbers: Counts, shards: Partition) -> list[int] | None:
    """Return where each shard's documents start, or None if the view goes back to a shard."""
    counts, last = np.zeros(len(shards), np.int64), 0
    for start in range(0, len(numbers), _AT_ONCE):
        parts = shards.parts(numbers[start : start + _AT_ONCE].astype(np.int64))
        if (np.diff(parts, prepend=last) < 0).any():
            return None
        counts += np.bincount(parts, minlength=len(shards))
        last = int(parts[-1])
    return list(accumulate(counts.tolist(), initial=0))


def _groups(
    numbers: Counts, edges: list[int], fitter: Fitter, losses: Stats, seed: int | None
) -> Iterator[Group]:
    lengths = _kept_lengths(numbers, fitter, losses)  # for all at once, since shards may be small
    for shard in np.flatnonzero(np.diff(edges)).tolist():
        own = slice(edges[shard], edges[shard + 1])
        group = Group(shard, numbers[own], lengths[own])
        yield group if seed is None else group.shuffled(seed)


def _kept_lengths(numbers: Counts, fitter: Fitter, losses: Stats) -> Counts:
    """Read the lengths in stored order, so that no part of an index is fetched twice."""
    if (numbers[1:] < numbers[:-1]).any():
        order = np.argsort(numbers)
        ascending = _kept_lengths(numbers[order], fitter, losses)
        lengths = np.empty_like(ascending)
        lengths[order] = ascending
        return lengths
    starts = range(0, len(numbers), _AT_ONCE)
    batches = (numbers[start : start + _AT_ONCE].astype(np.int64) for start in starts)
    return np.concatenate([compact(fitter.kept_lengths(batch, losses)) for batch in batches])


def _marks(store: TokenSource, fit: Fit, numbers: Indices) -> Marks:
    names = fit.rules.marks(fit.layout, bool(store.schema.images))
    # Another program's documents have no special tokens to respect.
    missing = [name for name in names if name != WRAPPED and not store.keeps(name)]
    if missing:
        raise StoreError(f"{store.path} does not keep {missing[0]}, which truncation needs.")
    return store.read(numbers, Fields(tokens=False, marks=tuple(filter(store.keeps, names)))).marks
