"""Documents packed into rows, as they are read."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5store.errors import UsageError
from h5store.format.columns import Column
from h5store.format.runs import Partition, Pieces, Runs
from h5store.format.samples import BLANK, Fields, Samples
from h5store.format.schema import ATTACHED, ATTACHED_FIELD, Schema
from h5store.format.tokens import START, Tokens
from h5store.hashing import Indices, digest
from h5store.packing import rules, truncation
from h5store.packing.fit import LONGEST_ROW, Fit
from h5store.source import Recipe, Source, TokenSource, Wrapper
from h5store.stores.tokenizer import require_tokenizer
from h5store.validation import checked_index, integer
from h5store.views.columns import by_sequence, each_value, fill_nulls
from h5store.views.planning import Fitter, PackOptions, make_plan
from h5store.views.view import View

_COUNTS = ["documents", "documents_truncated", "rows", "tokens_in", "tokens", "padding_tokens"]
_COUNTS += ["dropped", "tokens_dropped"]


class _Located(NamedTuple):
    """One sequence of some rows. The parts of its pieces count the pieces of the plan."""

    pieces: Pieces
    starts: Indices  # of each piece, among all the store's tokens
    begins: NDArray[np.bool_]  # whether a piece opens a document, even one that has lost its start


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
        self._view, self._fitter, self.seed = view, Fitter(self.child, options), seed
        self.fit = fit = self._fitter.fit
        self._plan, self.losses, self.ascending, self._whole = make_plan(view, self._fitter, seed)
        self._step = ["pack", list(fit.widths), fit.packing, fit.overlong, seed]
        if self.child.width:
            self._step = ["seq_len", options.seq_len]
        self.fingerprint = digest(self._step, [view.fingerprint])
        self.schema, self.width = _row_schema(self.child.schema, fit), fit.widths
        self.shards = Partition.of(self._plan.shard_sizes)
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
    def counts(self) -> dict[str, Any]:
        """What was kept, cut, dropped and padded. tokens_in = tokens + all of tokens_dropped."""
        summary = self.losses.summary()
        return {name: summary[name] for name in _COUNTS}

    def info(self) -> dict[str, Any]:
        info = Source.info(self) | {"tokens": self.tokens}
        return info if self.child.width else info | {"summary": self.counts}

    def read(self, indices: Indices, fields: Fields) -> Samples:
        only_tokens = not (fields.marks or fields.columns or fields.images)
        if self._whole and fields.tokens and only_tokens:
            runs = self._whole.runs(indices, self.width[0] + fields.next_token)
            return Samples((self.child.read_runs(runs, fields.downloads),), {}, [], {})
        pieces = self._plan.pieces(indices, self.width[0])
        read = Samples((), {}, [], {})
        if not only_tokens:
            read = self.child.read(pieces.parts, fields._replace(tokens=False))
        located = self._locate(pieces, read.marks.get(BLANK))
        sequences = []
        if fields.tokens:
            longer = (
                self._locate(self._with_next_token(indices, pieces)) if fields.next_token else []
            )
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

    def prefetch(self, indices: Indices) -> None:
        if self._whole:
            self.child.prefetch_runs(self._whole.runs(indices, self.width[0]))
            return
        for pieces, starts, _ in self._locate(self._plan.pieces(indices, self.width[0])):
            self.child.prefetch_runs(Runs(starts, pieces.lengths))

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

    def kept_columns(self, index: int) -> list[dict[str, Any]]:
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
        for name, info in fields.columns.items() if self.layout.packable else ():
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
    target = (
        None
        if target_seq_len is None
        else integer("target_seq_len", target_seq_len, 1, LONGEST_ROW)
    )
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
        details={name: value for name, value in documents.details.items() if name != rules.DETAIL},
    )


def _problems(rows: Packed) -> list[str]:
    fit = rows.fit
    problems = list(rows.losses.warnings(fit, flags=False).values())
    scattered = fit.packing == "best-fit" or (fit.packing == "concat" and rows.seed is not None)
    if scattered and rows.uncached_remote:
        problems.append("With no cache, each document costs a request. Pass cache_dir.")
    return problems
