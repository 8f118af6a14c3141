"""Documents packed into rows as they are read, by a plan that is made from their lengths."""

import json
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple, cast

import numpy as np

from h5store.core.runs import Array, Mask, Partition, Pieces, Runs
from h5store.core.samples import BLANK, START, Column, Fields, Samples, Tokens, Values
from h5store.core.schema import ATTACHED, ATTACHED_FIELD, Json, Schema
from h5store.errors import StoreError, UsageError
from h5store.hashing import Indices, canonical, digest
from h5store.packing import plans, truncation
from h5store.packing.fit import DETAIL, LONGEST_ROW, WRAPPED, Fit, Marks, choose_fit, rules_of
from h5store.packing.losses import Stats
from h5store.packing.plans import Counts, Group, Plan, compact
from h5store.source import Recipe, Source, TokenSource, Wrapper
from h5store.storage.answers import kept
from h5store.tokenizer import require_tokenizer
from h5store.validation import checked_index, integer
from h5store.views.columns import by_sequence, each_value, fill_nulls
from h5store.views.scan import key_of
from h5store.views.view import View

_AT_ONCE = 1 << 18  # documents, so that only the plan itself grows with the store
_COUNTS = ["documents", "documents_truncated", "rows", "tokens_in", "tokens", "padding_tokens"]
_COUNTS += ["dropped", "tokens_dropped"]


class PackOptions(NamedTuple):
    """The arguments of `choose_fit`."""

    seq_len: int
    packing: str | None = None
    overlong: str | None = None
    target_seq_len: int | None = None


class _Fitter:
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


class _WholePlan:
    """`concat` over runs of documents as they lie. It reads no length but those at their ends."""

    def __init__(self, documents: TokenSource, stride: int, chosen: Runs | None) -> None:
        """With no `chosen` runs, it is over all the documents."""
        self._documents, self._stride, shards = documents, stride, documents.token_shards
        self._starts, stops = np.array([[0], [documents.tokens]])
        if chosen:
            self._starts = documents.spans(chosen.starts).starts[:, 0]
            stops = documents.spans(chosen.stops - 1).stops[:, 0]
        self.tokens = Partition.of((stops - self._starts).tolist())
        _, parts, _, lengths = shards.cut(Runs(self._starts, self.tokens.sizes))
        by_shard = np.bincount(parts, lengths, len(shards)).astype(np.int64)
        self.shard_sizes = plans.rows_by_shard(by_shard, stride)

    def runs(self, rows: Indices, width: int) -> tuple[Runs, Indices, Indices]:
        """Return the stored runs of tokens in some rows, the row of each, and the rows' lengths."""
        starts = rows * self._stride
        lengths = np.minimum(self.tokens.total - starts, width)
        if len(self.tokens) == 1:
            return Runs(starts + self._starts, lengths), np.arange(len(rows)), lengths
        slots, parts, offsets, sizes = self.tokens.cut(Runs(starts, lengths))
        return Runs(self._starts[parts] + offsets, sizes), slots, lengths

    def pieces(self, rows: Indices, width: int) -> Pieces:
        runs, slots, _ = self.runs(rows, width)
        firsts = self._documents.samples_at(runs.starts)
        touched = Runs(firsts, self._documents.samples_at(runs.stops - 1) + 1 - firsts)
        numbers = touched.numbers()
        starts, lengths = self._documents.spans(numbers)
        pieces = Pieces.overlaps(runs, touched.owners(), numbers, Runs(starts[:, 0], lengths[:, 0]))
        return pieces._replace(slots=slots[pieces.slots])


class _Planned(NamedTuple):
    plan: Plan
    losses: Stats
    ascending: bool  # its rows go through the shards in order
    whole: _WholePlan | None = None  # the plan again, if it is one of those


def _make_plan(view: View, fitter: _Fitter, seed: int | None) -> _Planned:
    documents, fit, losses = cast(TokenSource, view.store), fitter.fit, Stats()
    width = fit.widths[0]
    if (fit.packing, fit.overlong, seed) == ("concat", "split", None) and view.runs:
        whole = _WholePlan(documents, width, None if view.whole else view.runs)
        return _Planned(whole, Stats(Counter(tokens_in=whole.tokens.total)), True, whole)

    def work() -> list[Array]:
        numbers = np.concatenate([compact(rows) for _, rows in view.steps()])
        edges = _shard_edges(numbers, documents.shards)
        groups = _groups(numbers, edges or [0, len(numbers)], fitter, losses, seed)
        if fit.packing == "concat":
            arrays = plans.plan_concat(groups, len(documents.shards), width)
        else:
            arrays = plans.plan_listed(groups, len(documents.shards), width, fit.packing != "none")
        return [np.frombuffer(canonical([vars(losses), bool(edges)]), np.uint8), *arrays]

    question = ["plan", key_of(view), fit.widths, fit.packing, fit.overlong, seed]
    notes, *arrays = kept(question, view.size, work)
    counters, ascending = json.loads(notes.tobytes())
    losses = Stats(**{name: Counter(counts) for name, counts in counters.items()})
    plan = (
        plans.ConcatPlan(width, *arrays) if fit.packing == "concat" else plans.ListedPlan(*arrays)
    )
    return _Planned(plan, losses, ascending)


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
    numbers: Counts, edges: list[int], fitter: _Fitter, losses: Stats, seed: int | None
) -> Iterator[Group]:
    lengths = _kept_lengths(numbers, fitter, losses)  # for all at once, since shards may be small
    for shard in np.flatnonzero(np.diff(edges)).tolist():
        own = slice(edges[shard], edges[shard + 1])
        group = Group(shard, numbers[own], lengths[own])
        yield group if seed is None else group.shuffled(seed)


def _kept_lengths(numbers: Counts, fitter: _Fitter, losses: Stats) -> Counts:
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


class _Located(NamedTuple):
    """One sequence of some rows. The parts of its pieces count the pieces of the plan."""

    pieces: Pieces
    starts: Indices  # of each piece, among all the store's tokens
    begins: Mask  # whether a piece opens a document, even one that has lost its start


class Packed(Wrapper):
    """Rows of a view's documents, or the rows of a `concat` store cut to another length.

    Its columns come as a batch holds them: where a row has several documents, a number is
    repeated for each of its document's tokens, and other values are a list for each row.
    """

    child: TokenSource
    width: tuple[int, ...]

    def __init__(self, view: View, options: PackOptions, seed: int | None = None) -> None:
        """`pack` checks the arguments and the result."""
        super().__init__(view.store)
        self._view, self._fitter, self.seed = view, _Fitter(self.child, options), seed
        self.fit = fit = self._fitter.fit
        self._plan, self.losses, self.ascending, self._whole = _make_plan(view, self._fitter, seed)
        self._step = ["pack", list(fit.widths), fit.packing, fit.overlong, seed]
        if self.child.width:
            self._step = ["seq_len", options.seq_len]
        self.fingerprint = digest(self._step, [view.fingerprint])
        self.schema, self.width = _row_schema(self.child.schema, fit), fit.widths
        self.shards = Partition.of(self._plan.shard_sizes.tolist())
        self.compared = view.stores
        counts = self.losses.counts
        self.tokens = counts["tokens_in"] - self.losses.tokens_dropped.total()
        counts.update(rows=len(self), tokens=self.tokens)
        counts["documents"] = view.size - self.losses.dropped.total()
        counts["padding_tokens"] = len(self) * sum(fit.widths) - self.tokens
        concat = fit.packing == "concat" and len(self) > 1
        self.splits_documents = concat or counts["documents_split"] > 0

    @property
    def view(self) -> View:
        """What was packed."""
        return self._view.on(self.child)

    @property
    def recipe(self) -> Recipe:
        return [self._step, self._view.recipe]

    @property
    def counts(self) -> Json:
        """What was kept, cut, dropped and padded. tokens_in = tokens + all of tokens_dropped."""
        summary = self.losses.summary()
        return {name: summary[name] for name in _COUNTS}

    def info(self) -> Json:
        info = Source.info(self) | {"tokens": self.tokens}
        return info if self.child.width else info | {"summary": self.counts}

    def read(self, indices: Indices, fields: Fields) -> Samples:
        only_tokens = not (fields.marks or fields.columns or fields.images)
        if self._whole and fields.tokens and only_tokens:
            runs, _, lengths = self._whole.runs(indices, self.width[0] + fields.next_token)
            ids, flags, _ = self.child.read_runs(runs, fields.downloads)
            return Samples((Tokens(ids, flags, lengths),), {}, [], {})
        pieces = self._plan.pieces(indices, self.width[0])
        read = Samples((), {}, [], {})
        if not only_tokens:
            read = self.child.read(pieces.parts, fields._replace(tokens=False))
        located = self._locate(pieces, read.marks.get(BLANK))
        sequences = []
        if fields.tokens:
            longer = []
            if fields.next_token:
                longer = self._locate(self._with_next_token(indices, pieces))
            sequences = [self._tokens(one, len(indices), fields) for one in longer or located]
        if not (read.marks or read.columns or read.images):
            return Samples(tuple(sequences), {}, [], {})
        edges = pieces.slots.searchsorted(np.arange(len(indices) + 1))
        rows = list(map(slice, edges[:-1].tolist(), edges[1:].tolist()))
        return Samples(
            tuple(sequences),
            {name: values[edges[:-1]] for name, values in read.marks.items()},
            [tuple(chain(*read.images[row])) for row in rows] if fields.images else [],
            self._columns(pieces.parts, read, fields, located, rows),
        )

    def extents(self, indices: Indices) -> Indices:
        extents = np.empty((len(indices), 2, len(self.width)), np.int64)
        for number, located in enumerate(self._locate(self._plan.pieces(indices, self.width[0]))):
            pieces = located.pieces
            extents[:, 0, number] = pieces.totals(len(indices))
            extents[:, 1, number] = pieces._replace(lengths=pieces.lengths**2).totals(len(indices))
        return extents

    def stored(self, indices: Indices) -> Iterator[tuple[Source, Indices]]:
        return self.child.stored(self._plan.pieces(indices, self.width[0]).parts)

    def origin(self, index: int) -> list[tuple[str, int]]:
        _, parts, offsets, lengths = (values.tolist() for values in self._pieces_of(index))
        origins: list[tuple[str, int]] = []
        for part, offset, length in zip(parts, offsets, lengths, strict=True):
            if not self.child.width:
                origins += self.child.origin(part)
                continue
            begins = self.child[part]["doc_start"]  # the part is a stored row
            first, last = int(begins[1 : offset + 1].sum()), int(begins[1 : offset + length].sum())
            continued = bool(origins) and not begins[offset]
            origins += self.child.origin(part)[first + continued : last + 1]
        return origins

    def kept_columns(self, index: int) -> list[Values]:
        documents = self._pieces_of(index).parts.tolist()
        return [kept for document in documents for kept in self.child.kept_columns(document)]

    def _pieces_of(self, index: int) -> Pieces:
        return self._plan.pieces(np.array([checked_index(index, len(self))]), self.width[0])

    def _with_next_token(self, rows: Indices, pieces: Pieces) -> Pieces:
        """Give one more token to each row whose last document goes on in another."""
        if self.fit.packing == "concat":
            return self._plan.pieces(rows, self.width[0] + 1)
        return pieces._replace(lengths=pieces.lengths + (self.fit.overlong == "split"))

    def _locate(self, planned: Pieces, blank: Indices | None = None) -> list[_Located]:
        """Find the stored tokens behind the pieces of a plan, for each sequence."""
        starts, lengths = self.child.spans(planned.parts)
        # Under concat, a document goes on from the row before.
        begins = (planned.offsets == 0) | (self.fit.packing != "concat")
        located = []
        for sequence, width in enumerate(self.width):
            whole = lengths[:, sequence]
            most = planned.lengths if sequence == 0 else np.full(len(whole), width)
            if blank is not None and self.layout.sequences[sequence].targets == "all":
                most = most * (blank == 0)  # it has a length in place of a mask
            if self.fit.overlong == "truncate" and whole.max(initial=0) > width:
                runs = self._fitter.kept_runs(sequence, planned.parts, whole)
                offsets, sizes = truncation.slice_runs(runs, planned.offsets, most)
                owners, _ = np.nonzero(sizes)
                pieces = Pieces(planned.slots[owners], owners, offsets[sizes > 0], sizes[sizes > 0])
                opening = begins[owners] & (np.diff(owners, prepend=-1) > 0)
                located.append(_Located(pieces, starts[owners, sequence] + pieces.offsets, opening))
            else:
                sizes = np.minimum(most, whole - planned.offsets)
                pieces = Pieces(planned.slots, np.arange(len(whole)), planned.offsets, sizes)
                located.append(_Located(pieces, starts[:, sequence] + planned.offsets, begins))
        return located

    def _tokens(self, located: _Located, rows: int, fields: Fields) -> Tokens:
        pieces = located.pieces
        tokens = self.child.read_runs(Runs(located.starts, pieces.lengths), fields.downloads)
        if self.layout.packable and pieces.offsets.any():
            tokens.flags[tokens.starts[located.begins]] |= START
        return Tokens(tokens.ids, tokens.flags, pieces.totals(rows))

    def _columns(
        self,
        documents: Indices,
        read: Samples,
        fields: Fields,
        located: Sequence[_Located],
        rows: list[slice],
    ) -> dict[str, Column]:
        fill_nulls(self.child, documents, read, fields)
        pieces, valid = [one.pieces for one in located], np.ones(len(rows), bool)
        columns = by_sequence(self.child, documents, read, fields, pieces, len(rows))
        if not self.layout.packable:
            return columns
        for name, info in fields.columns.items():
            if info.kind == "number":
                values = columns[name].values[pieces[0].parts].repeat(pieces[0].lengths, axis=0)
                columns[name] = Column(values, valid, pieces[0].totals(len(rows)))
            elif info.kind != "token":
                each = each_value(columns[name])
                lists = np.fromiter((each[row] for row in rows), object, len(rows))
                columns[name] = Column(lists, valid)
        return columns


def pack(
    view: View,
    seq_len: int,
    packing: str | None = None,
    overlong: str | None = None,
    seed: int | None = None,
    target_seq_len: int | None = None,
    *,
    stacklevel: int = 3,
) -> Packed:
    """Pack a view of documents into rows. Refuse a loss that nobody asked for."""
    if isinstance(seed, bool):  # False would be the seed 0, and shuffle
        raise UsageError(f"seed={seed}: give a seed, such as 0, or leave it out.")
    if view.store.width is not None:
        raise UsageError(
            f"pack needs documents, and {view.store.path} gives rows. Pack only once, and prepare "
            "a store without --seq-len."
        )
    if not view.store.layout.sequences:
        raise UsageError(f"{view.store.path} holds fields of your own, and no tokens to pack.")
    if not view.size:
        raise UsageError(f"This view of {view.store.path} has no documents to pack.")
    target = target_seq_len
    if target is not None:
        target = integer("target_seq_len", target, 1, LONGEST_ROW)
    options = PackOptions(integer("seq_len", seq_len, 1, LONGEST_ROW), packing, overlong, target)
    rows = Packed(view, options, None if seed is None else integer("seed", seed))
    if rows.fit.packing != "concat":
        require_tokenizer(view.store, f"To pad its rows, packing={rows.fit.packing!r}")
    long = rows.losses.dropped[truncation.OVERLONG]
    if long and rows.fit.refuses_long:
        raise UsageError(
            f"{long:,} of the {view.size:,} documents of {rows.path} are longer than a row of "
            f"{seq_len:,}. {rows.fit.advice_on_long()}. `pack` and `prepare` take `overlong`."
        )
    problems = " ".join(_problems(rows))
    if not len(rows):
        raise UsageError(f"No document is left in rows of {seq_len:,}. {problems}")
    if problems:
        warnings.warn(f"{rows.path}, in rows of {seq_len:,}: {problems}", stacklevel=stacklevel)
    return rows


def recut(rows: Source, seq_len: int) -> Packed:
    """Cut the rows of a `concat` store to another length."""
    [stored, *_] = rows.leaves
    if rows.schema.packing != "concat" or rows.fingerprint != stored.fingerprint:
        raise UsageError(
            f"seq_len={seq_len} needs a store packed with concat, and {rows.path} is packed "
            f"with {rows.schema.packing}. Prepare it again with --seq-len {seq_len}."
        )
    return Packed(
        View(rows), PackOptions(integer("seq_len", seq_len, 1, LONGEST_ROW), "concat", "split")
    )


def _row_schema(documents: Schema, fit: Fit) -> Schema:
    fields = [field for field in documents.with_widths(fit.widths).fields if field.name != ATTACHED]
    if documents.images:
        fields.append(ATTACHED_FIELD)  # unused here, but one batch may hold a row store's too
    return Schema(
        layout=documents.layout,
        fields=tuple(fields),
        tokenizer=documents.tokenizer,
        packing=fit.packing,
        class_names=documents.class_names,
        images=documents.images,
        details={name: value for name, value in documents.details.items() if name != DETAIL},
    )


def _problems(rows: Packed) -> list[str]:
    fit = rows.fit
    problems = list(rows.losses.warnings(fit, flags=False).values())
    scattered = fit.packing == "best-fit" or (fit.packing == "concat" and rows.seed is not None)
    if scattered and rows.uncached_remote:
        problems.append("With no cache, each document costs a request. Pass cache_dir.")
    return problems
