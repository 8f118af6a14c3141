"""The values of one kept column, for some documents, and the type that all its values share."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from h5store.errors import DataError, StoreError
from h5store.format.runs import Array, Runs, firsts_of
from h5store.format.schema import ColumnInfo
from h5store.hashing import Indices

_EXACT_IN_A_FLOAT = 2**53


class Column(NamedTuple):
    """One value a document, or with `counts`, a run of values for each, end to end.

    Strings are an array of objects. A null is 0, an empty string or an empty run.
    """

    values: Array
    valid: NDArray[np.bool_]  # False for a document whose value is null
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
    if joined.dtype != np.float64 or not (abs(joined) >= _EXACT_IN_A_FLOAT).any():
        return
    for value in map(np.asarray, values):
        if _are_large(value):
            raise _would_round(name, f"{value.tolist()!s:.60}")


def _are_large(values: Array) -> bool:
    if values.dtype.kind not in "iu":
        return False
    return max(int(values.max(initial=0)), -int(values.min(initial=0))) > _EXACT_IN_A_FLOAT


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
