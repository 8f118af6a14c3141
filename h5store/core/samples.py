"""Samples in memory: what `prepare` makes, what a source reads, and what a batch is made of."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from h5store.core.runs import Array, Mask, Runs, firsts_of
from h5store.core.schema import ColumnInfo
from h5store.errors import DataError, StoreError
from h5store.hashing import Indices

Ids = NDArray[np.integer[Any]]  # uint32 from a tokenizer, and read in their stored type

# The bits of a token's flags
TARGET, START, SECOND = 1, 2, 4  # SECOND is token type 1
FLAG_OF = {"loss_mask": TARGET, "doc_start": START, "token_type_ids": SECOND}  # by stored field

Values = dict[str, Any]  # one sample's, by name: arrays, numbers, strings and None

# Marks that loading knows
LINE = "line"  # of its record, from 1, in all of a store's inputs end to end. 0 is not known.
LABEL = "label"  # its class
BLANK = "blank"  # 1 if `without` blanked it
PAD_ID = "pad_id"  # what another program padded it with
# A column of rows that are to be written, under a name that no field can have
ORIGINS = "origin lines"  # the line of each document in a row

EXACT_IN_A_FLOAT = 2**53


class Tokens(NamedTuple):
    """Many token sequences in flat arrays."""

    ids: Ids
    flags: NDArray[np.uint8]
    lengths: Indices

    @staticmethod
    def of(ids: ArrayLike, lengths: ArrayLike, flags: int = 0) -> "Tokens":
        ids = np.asarray(ids, np.uint32)
        return Tokens(ids, np.full(len(ids), flags, np.uint8), np.asarray(lengths, np.int64))

    @staticmethod
    def join(parts: Sequence["Tokens"]) -> "Tokens":
        if len(parts) == 1:
            return parts[0]
        return Tokens(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    @property
    def starts(self) -> Indices:
        return firsts_of(self.lengths)

    def runs(self, starts: Indices, lengths: Indices) -> "Tokens":
        """Return the given runs of the flat arrays, each as a sequence."""
        ids, flags = Runs(starts, lengths).take_each(self.ids, self.flags)
        return Tokens(ids, flags, lengths)

    def head(self, most: int) -> "Tokens":
        return self.runs(self.starts, np.minimum(self.lengths, most))

    def take(self, sequences: Indices) -> "Tokens":
        if len(sequences) == len(self.lengths) and (sequences == np.arange(len(sequences))).all():
            return self
        return self.runs(self.starts[sequences], self.lengths[sequences])

    def wrapped(
        self,
        which: Mask,
        before: Sequence[int],
        after: Sequence[int],
        flags: ArrayLike,
    ) -> "Tokens":
        """Put ids around some sequences. `flags` has one value for each of those ids."""
        added = [*before, *after]
        if not added or not which.any():
            return self
        starts = self.starts[which]
        edges = [starts] * len(before) + [starts + self.lengths[which]] * len(after)
        places = np.stack(edges, axis=1).ravel()
        return Tokens(
            np.insert(self.ids, places, np.tile(added, len(starts))),
            np.insert(self.flags, places, np.tile(flags, len(starts))),
            self.lengths + which * len(added),
        )

    def each(self, chosen: Mask) -> Indices:
        """Return for each sequence how many of its tokens are chosen."""
        places = np.flatnonzero(chosen)
        return np.diff(np.searchsorted(places, np.cumsum(self.lengths)), prepend=0)


class Column(NamedTuple):
    """One value a document, or with `counts`, a run of values for each, end to end.

    Strings are an array of objects. A null is 0, an empty string or an empty run.
    """

    values: Array
    valid: Mask  # False for a document whose value is null
    counts: Indices | None = None

    def take(self, order: Indices) -> "Column":
        if self.counts is None:
            return Column(self.values[order], self.valid[order])
        runs = Runs(firsts_of(self.counts)[order], self.counts[order])
        return Column(runs.take(self.values), self.valid[order], runs.lengths)

    def as_type(self, info: ColumnInfo) -> "Column":
        """Return these values in a type that holds them, which `unify_columns` gave."""
        if not info.dtype or self.values.dtype == info.dtype:
            return self
        return Column(self.values.astype(info.dtype), self.valid, self.counts)

    @staticmethod
    def nulls(info: ColumnInfo, size: int) -> "Column":
        valid = np.zeros(size, bool)
        if info.kind == "string":
            return Column(np.full(size, "", object), valid)
        dtype = info.dtype or "float64"
        if info.kind == "number":
            return Column(np.zeros((size, *info.shape), dtype), valid)
        return Column(np.zeros((0, *info.shape), dtype), valid, np.zeros(size, np.int64))

    @staticmethod
    def join(parts: "Sequence[Column]") -> "Column":
        """A part that holds only nulls may be of any type, and takes that of the others."""
        typed = [part for part in parts if part.valid.any()]
        if typed and len(typed) < len(parts):
            info = typed[0].info("")
            parts = [p if p.valid.any() else Column.nulls(info, len(p.valid)) for p in parts]
        values = np.concatenate([part.values for part in parts])
        valid = np.concatenate([part.valid for part in parts])
        counts = [part.counts for part in parts if part.counts is not None]
        return Column(values, valid, np.concatenate(counts) if counts else None)

    def info(self, name: str, per_token: bool = False) -> ColumnInfo:
        """Return the type of these values. `per_token` says what their counts mean."""
        if not self.valid.any():
            return ColumnInfo(name=name, kind="number")
        if self.values.dtype == object and self.counts is None and self.values.ndim == 1:
            return ColumnInfo(name=name, kind="string")
        shape = self.values.shape[1:]
        if self.values.dtype.kind not in "biuf" or self.values.dtype.itemsize > 8 or 0 in shape:
            raise DataError(
                f"The column {name!r} holds {self.values.dtype} of the shape {shape}, which "
                "cannot be stored. A column holds numbers, bools, strings or arrays of numbers."
            )
        kind: Literal["number", "token", "ragged"] = "number"
        if self.counts is not None:
            kind = "token" if per_token else "ragged"
        dtype, large = self.values.dtype.name, _are_large(self.values)
        return ColumnInfo(name=name, kind=kind, dtype=dtype, shape=shape, large=large)

    def encoded(self) -> "Column":
        """Return strings as runs of UTF-8 bytes."""
        texts = [text.encode(errors="surrogatepass") for text in self.values.tolist()]
        counts = np.fromiter(map(len, texts), np.int64, len(texts))
        return Column(np.frombuffer(b"".join(texts), np.uint8), self.valid, counts)

    def decoded(self, store: str, name: str) -> "Column":
        """Return runs of UTF-8 bytes as strings. The names are for messages."""
        assert self.counts is not None
        data, bounds = self.values.tobytes(), pairwise([0, *np.cumsum(self.counts).tolist()])
        try:
            texts = [data[start:stop].decode(errors="surrogatepass") for start, stop in bounds]
        except UnicodeDecodeError:
            raise StoreError(f"{store} is damaged: the column {name!r} is not UTF-8.") from None
        return Column(np.array(texts, object), self.valid)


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

    @property
    def nbytes(self) -> int:
        """About how much memory the tokens and columns take."""
        tokens = sum(ids.nbytes + flags.nbytes for ids, flags, _ in self.sequences)
        return tokens + sum(column.values.nbytes for column in self.columns.values())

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


def unify_columns(infos: Iterable[ColumnInfo]) -> tuple[ColumnInfo, ...]:
    """Return for each name the type that holds all its values, as floats hold whole numbers."""
    unified: dict[str, ColumnInfo] = {}
    for info in infos:
        unified[info.name] = _unify(unified.get(info.name, info), info)
    return tuple(unified.values())


def as_numpy(value: Any) -> Array:
    """Copy an array of any library, from any device. numpy has no bfloat16, so that is widened."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    array = np.array(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def check_exact(name: str, values: Iterable[ArrayLike], joined: Array) -> None:
    """Raise if joining numbers, or arrays of them, made floats of large whole numbers."""
    if joined.dtype != np.float64 or not (abs(joined) >= EXACT_IN_A_FLOAT).any():
        return
    for value in map(np.asarray, values):
        if _are_large(value):
            raise _would_round(name, f"{value.tolist()!s:.60}")


def _are_large(values: Array) -> bool:
    if values.dtype.kind not in "iu":
        return False
    return max(int(values.max(initial=0)), -int(values.min(initial=0))) > EXACT_IN_A_FLOAT


def _would_round(name: str, large: str) -> DataError:
    return DataError(
        f"The column {name!r} holds both fractions and {large}, which a float would round. "
        "Make them all whole numbers or all strings, as --record-fn can."
    )


def _unify(first: ColumnInfo, second: ColumnInfo) -> ColumnInfo:
    if first == second or second.only_nulls:
        return first
    if first.only_nulls:
        return second
    dtypes = first.dtype, second.dtype
    if (first.kind, first.shape) == (second.kind, second.shape) and "bool" not in dtypes:
        common = np.result_type(*dtypes)
        large = first.large or second.large
        fractions = any(dtype.startswith("float") for dtype in dtypes)
        if large and fractions:
            raise _would_round(first.name, "whole numbers above 2^53")
        # numpy would join int64 and uint64 as floats, which cannot hold either.
        if common.kind != "f" or fractions:
            return first.model_copy(update={"dtype": common.name, "large": large})
    raise DataError(
        f"The column {first.name!r} holds {first.describe()} for some documents and "
        f"{second.describe()} for others. Give it one type, or leave it out."
    )
