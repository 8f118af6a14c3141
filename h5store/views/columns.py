"""Columns that the user adds to documents, and any column's values in the form of a batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from h5store.core.runs import Array, Pieces, Runs, firsts_of
from h5store.core.samples import BLANK, Column, Fields, Samples, Values
from h5store.core.schema import ColumnInfo
from h5store.errors import DataError
from h5store.hashing import Indices
from h5store.source import Source, TokenSource, TokenWrapper, documents_of


class AddedColumn(NamedTuple):
    """Values for some of a source's documents. The others' are null."""

    info: ColumnInfo
    documents: Indices  # ascending
    column: Column

    def of(self, documents: Indices, wanted: ColumnInfo) -> Column:
        places = self.documents.searchsorted(documents)
        known = self.documents.searchsorted(documents, "right") > places
        values = self.column.take(places[known]).as_type(wanted)
        if known.all():
            return values
        nulls = Column.nulls(wanted, len(documents) - len(values.valid))
        return Column.join([values, nulls]).take(np.argsort(np.argsort(~known, kind="stable")))


class WithColumns(TokenWrapper):
    def __init__(self, child: TokenSource, added: Mapping[str, AddedColumn]) -> None:
        super().__init__(child)
        self._added, self.added = added, tuple(added)
        self.columns = {**child.columns, **{name: one.info for name, one in added.items()}}

    def read(self, indices: Indices, fields: Fields) -> Samples:
        kept = {name: info for name, info in fields.columns.items() if name not in self._added}
        samples = self.child.read(indices, fields._replace(columns=kept))
        columns = {
            name: samples.columns[name] if name in kept else self._added[name].of(indices, info)
            for name, info in fields.columns.items()
        }
        return samples._replace(columns=columns)

    def kept_columns(self, index: int) -> list[Values]:
        return self.child.kept_columns(index)

    def __getitem__(self, index: int) -> Values:
        return self.child[index]


def with_columns(source: Source, added: Mapping[str, AddedColumn]) -> Source:
    """Return documents with more columns. A join stays a join, of stores that each have theirs."""
    if len(source.children) < 2:
        return WithColumns(documents_of(source, "with_columns"), added)
    children, first = [], 0
    for child in source.children:
        own = {}
        for name, (info, documents, column) in added.items():
            places = np.arange(*documents.searchsorted([first, first + len(child)]))
            own[name] = AddedColumn(info, documents[places] - first, column.take(places))
        children.append(with_columns(child, own))
        first += len(child)
    return source.with_children(children)


def fill_nulls(source: Source, documents: Indices, read: Samples, fields: Fields) -> None:
    """Put NaN for the nulls of floats. Whole numbers have no such value, so theirs are refused."""
    for name, info in fields.columns.items():
        column = read.columns[name]
        if info.kind == "string" or column.valid.all():
            continue
        if column.values.dtype.kind != "f":
            nulls = ~column.valid & (read.marks.get(BLANK, 0) == 0)
            if nulls.any():
                raise _null_error(source, name, int(documents[nulls][0]))
        elif info.kind == "number":
            column.values[~column.valid] = np.nan


def by_sequence(
    source: TokenSource,
    documents: Indices,
    read: Samples,
    fields: Fields,
    pieces: Sequence[Pieces],
    rows: int,
) -> dict[str, Column]:
    """Return the columns with those for tokens cut as each sequence is, under its prefix."""
    columns = {}
    for name, info in fields.columns.items():
        if info.kind != "token":
            columns[name] = read.columns[name]
            continue
        before = np.zeros(len(documents), np.int64)
        for number, prefix in enumerate(source.layout.prefixes):
            if number:
                before = before + source.spans(documents).lengths[:, number - 1]
            values = _token_values(read.columns[name], pieces[number], before, read)
            columns[prefix + name] = Column(
                values, np.ones(rows, bool), pieces[number].totals(rows)
            )
    return columns


def each_value(column: Column) -> list[Any]:
    """Return a string or None for each document, or its run of values."""
    if column.counts is None:
        pairs = zip(column.values.tolist(), column.valid.tolist(), strict=True)
        return [value if valid else None for value, valid in pairs]
    return np.split(column.values, column.counts.cumsum()[:-1])


def _token_values(column: Column, pieces: Pieces, before: Indices, read: Samples) -> Array:
    """Return a column's values for some pieces of the documents that were `read`, end to end.

    `before` has each document's tokens in earlier sequences. Blank documents get the values of
    padding, so that no loss learns from them.
    """
    assert column.counts is not None
    starts = (firsts_of(column.counts) + before)[pieces.parts] + pieces.offsets
    valid = column.valid[pieces.parts]
    values = Runs(starts[valid], pieces.lengths[valid]).take(column.values)
    if not valid.all():
        null = np.nan if values.dtype.kind == "f" else 0
        filled = np.full((pieces.lengths.sum(), *values.shape[1:]), null, values.dtype)
        filled[valid.repeat(pieces.lengths)] = values
        values = filled
    if BLANK in read.marks:
        values[read.marks[BLANK][pieces.parts].repeat(pieces.lengths) > 0] = 0
    return values


def _null_error(source: Source, name: str, document: int) -> DataError:
    origins = source.origin(document)
    place = "{}, line {}".format(*origins[0]) if origins else f"{source.path}, document {document}"
    quoted = name if name.isidentifier() and name != "tokens" else f"`{name}`"
    advice = f"Leave such documents out, as where('{quoted} is not None') does."
    if any(name in part.added for part in source.walk()):
        advice = "Give with_columns a value for every document."
    return DataError(
        f"{place}: the column {name!r} is null, and only floats have a value for that. {advice}"
    )
