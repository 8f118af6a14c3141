"""Samples in memory: what `prepare` makes, what a source reads, and what a batch is made of."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from h5store.format.columns import Column
from h5store.format.runs import Array
from h5store.format.schema import ColumnInfo
from h5store.format.tokens import Tokens
from h5store.hashing import Indices

Values = dict[str, Any]  # one sample's, by name: arrays, numbers, strings and None

# Marks that loading knows
LINE = "line"  # of its record, from 1, in all of a store's inputs end to end. 0 is not known.
LABEL = "label"  # its class
BLANK = "blank"  # 1 if `without` blanked it
PAD_ID = "pad_id"  # what another program padded it with
# A column of rows that are to be written, under a name that no field can have
ORIGINS = "origin lines"  # the line of each document in a row


class Samples(NamedTuple):
    """Documents or rows, never padded. Each has one run of tokens for every sequence."""

    sequences: tuple[Tokens, ...]
    # One integer a sample, by name: those above, and what truncation must respect.
    marks: dict[str, Array]
    images: list[tuple[bytes, ...]]  # encoded, or their paths. Empty where the store has none.
    columns: dict[str, Column]
    # For each sequence, a label for each token, where a target is not simply the token's own id.
    labels: tuple[Array, ...] = ()

    @property
    def size(self) -> int:
        if self.sequences:
            return len(self.sequences[0].lengths)
        return len(next(iter(self.columns.values())).valid)

    def take(self, order: Indices) -> "Samples":
        labelled = zip(self.sequences, self.labels, strict=False)
        return Samples(
            tuple(tokens.take(order) for tokens in self.sequences),
            {name: values[order] for name, values in self.marks.items()},
            [self.images[number] for number in order.tolist()] if self.images else [],
            {name: column.take(order) for name, column in self.columns.items()},
            tuple(tokens._replace(ids=labels).take(order).ids for tokens, labels in labelled),
        )

    def split(self, sizes: Sequence[int]) -> "list[Samples]":
        """Cut these samples into consecutive parts, which are views of their arrays."""
        edges = np.cumsum([0, *sizes])
        parts = _slices(edges)
        sequences = [
            [Tokens(ids[run], flags[run], lengths[part]) for part, run in _runs(lengths, edges)]
            for ids, flags, lengths in self.sequences
        ]
        if not (self.marks or self.images or self.columns or self.labels):
            return [Samples(own, {}, [], {}) for own in zip(*sequences, strict=True)]
        labels = [
            [values[run] for _, run in _runs(tokens.lengths, edges)]
            for tokens, values in zip(self.sequences, self.labels, strict=False)
        ]
        columns = {name: _split_column(column, edges) for name, column in self.columns.items()}
        return [
            Samples(
                tuple(each[number] for each in sequences),
                {name: values[part] for name, values in self.marks.items()},
                self.images[part],
                {name: each[number] for name, each in columns.items()},
                tuple(each[number] for each in labels),
            )
            for number, part in enumerate(parts)
        ]

    @staticmethod
    def join(parts: "Sequence[Samples]") -> "Samples":
        first, labels = parts[0], []
        if any(part.labels for part in parts):
            labels = [part.labels or [tokens.ids for tokens in part.sequences] for part in parts]
        return Samples(
            tuple(map(Tokens.join, zip(*(part.sequences for part in parts), strict=True))),
            {name: np.concatenate([part.marks[name] for part in parts]) for name in first.marks},
            [images for part in parts for images in part.images],
            {name: Column.join([part.columns[name] for part in parts]) for name in first.columns},
            tuple(map(np.concatenate, zip(*labels, strict=True))),
        )


def _slices(edges: Indices) -> list[slice]:
    listed = edges.tolist()
    return list(map(slice, listed, listed[1:]))


def _runs(lengths: Indices, edges: Indices) -> Iterator[tuple[slice, slice]]:
    """Yield the samples between each two edges, and where their runs of values lie."""
    return zip(_slices(edges), _slices(np.append(0, lengths.cumsum())[edges]), strict=True)


def _split_column(column: Column, edges: Indices) -> list[Column]:
    values, valid, counts = column
    if counts is None:
        return [Column(values[part], valid[part]) for part in _slices(edges)]
    return [Column(values[run], valid[part], counts[part]) for part, run in _runs(counts, edges)]


class Fields(NamedTuple):
    """What to read of some samples."""

    tokens: bool = True
    marks: tuple[str, ...] = ()  # one that a store does not keep is 0
    # Each in a type that holds it. One that a store does not keep is null.
    columns: Mapping[str, ColumnInfo] = {}
    images: bool = False
    encoded: bool = False  # give strings as runs of UTF-8 bytes, which a filter compares faster
    next_token: bool = False  # a row in which a document goes on gets one token more
    downloads: bool = True  # if not, a shard that has no cached copy is read where it lies
    # For rows whose labels and image slots are stored beside their ids:
    shifted: bool = False  # give each label at the position that predicts it
    image_token: int | None = None  # the id to put in the slots
