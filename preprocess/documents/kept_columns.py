"""The columns that --keep-columns names: their values in each record, and their types."""

import datetime
import decimal
import math
import re
import uuid
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5store.core.samples import EXACT_IN_A_FLOAT, Column, as_numpy, check_exact
from h5store.errors import DataError, RecordError
from h5store.hashing import Indices
from h5store.preprocess.inputs.input import Input, Record, used_value
from h5store.preprocess.keys import folded
from h5store.preprocess.records.cells import leaves, value_at
from h5store.preprocess.records.examples import Example
from h5store.validation import suggest

_MISSING = object()
Value = Any  # None, a string, a bool, a number or an array of those last two
Kind = Literal["string", "number", "bool"]
_KINDS: dict[str, Kind] = {"b": "bool", "i": "number", "u": "number", "f": "number"}
_MOST_AXES = 31  # HDF5 allows 32, and the documents take one
_MOST_NULL_BYTES = 16 << 20  # in a task, unless the values take a tenth as much
_NULLS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "\\n"}
_BOOLS = {"true": True, "false": False}
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,18})")
# An exponent has a sign or follows decimals, as in Java's 1.0E10. `12e45` is a commit.
_FRACTION = re.compile(
    r"[-+]?(inf(inity)?|(?=\.?[0-9])(0|[1-9][0-9]*)?(\.(?P<decimals>[0-9]*))?"
    r"(?P<exponent>e((?(decimals)[-+]?|[-+])([0-2]?[0-9])?[0-9]|[0-9]))?)"
)
_LIKE_A_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?")
_WITH_A_COMMA = re.compile(r"-?[0-9][0-9.\s]*,[0-9]+(\.[0-9]+)?")  # 1,234 has two readings
_COMMAS = "numbers with a comma"


class ValueType(NamedTuple):
    """What all values of a column share. Whole numbers and fractions are one type."""

    kind: Kind
    shape: tuple[int, ...] = ()  # of a document's value, or of one token's
    per_token: bool = False

    def __str__(self) -> str:
        text = f"{self.kind}s of the shape {list(self.shape)}" if self.shape else f"a {self.kind}"
        return f"{text} for each token" if self.per_token else text


class KeptColumn(NamedTuple):
    name: str
    type: ValueType | None  # None while only nulls have been seen
    from_text: bool = False  # a table holds its numbers and bools as text
    dtype: str | None = None  # of the source, where Python's numbers do not show it


def values_at(record: Mapping[str, object], names: Iterable[str]) -> list[object]:
    """Return what each name leads to, as it would in any column flag, or `_MISSING`."""
    finder = _Finder(record)
    return [finder.find(name) for name in names]


class _Finder:
    """Looks names up in one object, in a time that does not grow with its number of keys."""

    def __init__(self, cells: Mapping[str, object]) -> None:
        self._cells = cells
        self._inner: dict[str, _Finder] = {}

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {folded(key): key for key in self._cells}

    def find(self, name: str) -> object:
        if name in self._cells:
            return self._cells[name]
        if folded(name) in self._keys:
            return self._cells[self._keys[folded(name)]]
        for dot in re.finditer(r"\.", name):
            outer, path = name[: dot.start()], name[dot.end() :]
            key = outer if outer in self._cells else self._keys.get(folded(outer))
            if key is None:
                continue
            inner = self._cells[key]
            if isinstance(inner, Mapping):
                return self._inner.setdefault(key, _Finder(inner)).find(path)
            value = value_at(inner, path)  # a list's item, or a key in JSON text
            return _MISSING if value is None else value
        return _MISSING


def token_count(values: Mapping[str, object]) -> int | None:
    """Return how many ids a record holds, padding included, or None if it holds text."""
    ids: Any = values.get("ids")
    axes: int = getattr(ids, "ndim", 0)
    return len(ids) if isinstance(ids, list | tuple) or axes else None


def unknown_names(names: Sequence[str], records: Sequence[Record]) -> list[str]:
    unknown = list(names)
    for record in records:
        cells = zip(unknown, values_at(record, unknown), strict=True)
        unknown = [name for name, cell in cells if cell is _MISSING]
    return unknown


def find_columns(
    names: Sequence[str],
    records: Sequence[Record],
    token_counts: Sequence[int | None],
    inputs: Sequence[Input],
    from_text: Collection[str],
) -> tuple[KeptColumn, ...]:
    """Settle the types by the first records. `token_counts` are known for tokenized ones."""
    unknown = unknown_names(names, records)
    if unknown:
        items = (item for record in records for item in record.items())
        known = list({path: None for item in items for path, _ in leaves(*item)})
        raise DataError(
            f"{inputs[0].name} has no column {unknown[0]!r} for --keep-columns"
            f"{suggest(unknown[0], known)}. Its columns are: {', '.join(known) or 'none':.500}."
        )
    columns = []
    rows = [values_at(record, names) for record in records]
    for name, cells in zip(names, zip(*rows, strict=True), strict=True):
        values = []
        for cell, count in zip(cells, token_counts, strict=True):
            try:
                value = _plain(name, _parse(cell) if name in from_text else cell)
            except RecordError:  # reported with its line when the record is prepared
                continue
            if value is not None and not (name in from_text and isinstance(value, str)):
                values.append((value, count))
        dtype = _source_dtype(name, cells, inputs)
        columns.append(KeptColumn(name, _usual_type(values), name in from_text, dtype))
    return tuple(columns)


def typed_in_tables(
    names: Sequence[str], records: Iterable[tuple[str, Record]], skips_bad_records: bool
) -> set[str]:
    """Return the columns whose cells are numbers or bools. Refuse a mixed one."""
    surveys = {name: _Survey() for name in names}
    for place, record in records:
        for survey, cell in zip(surveys.values(), values_at(record, names), strict=True):
            survey.add(cell, place)
    typed = {name: survey for name, survey in surveys.items() if not survey.is_text()}
    for name, survey in typed.items():
        survey.check(name, skips_bad_records)
    return set(typed)


def _source_dtype(name: str, cells: Sequence[object], inputs: Sequence[Input]) -> str | None:
    declared = {input.number_types.get(folded(name)) for input in inputs}
    if len(declared) == 1 and None not in declared:
        return declared.pop()
    for cell in cells:
        if isinstance(cell, np.float32 | np.float16 | np.uint64):
            return cell.dtype.name
        if isinstance(cell, int) and cell >= 2**63:
            return "uint64"
    return None


class ColumnKeeper:
    """Checks the kept values of one task's records.

    A column of nulls takes the first type seen, which goes into `new_types` with its line.
    """

    def __init__(
        self, columns: Sequence[KeptColumn], new_types: dict[str, tuple[str, int]]
    ) -> None:
        self._columns, self._new_types = columns, new_types
        self._types = {column.name: column.type for column in columns}
        self._cells: Counter[str] = Counter()
        self._nulls: Counter[str] = Counter()

    def values(
        self, record: Record, line: int, examples: Sequence[Example], tokens: int | None
    ) -> list[tuple[Value, ...]]:
        """Return the kept values of each of a record's examples."""
        columns = []
        cells = values_at(record, self._types)
        for (name, _, from_text, dtype), cell in zip(self._columns, cells, strict=True):
            value = _plain(name, _parse(cell) if from_text else cell)
            if isinstance(value, int) and (value < 0 if dtype == "uint64" else value >= 2**63):
                raise _cannot_keep(name, value)
            if value is not None and self._check(name, value, line, tokens).per_token:
                columns.append([_of_tokens(value, example) for example in examples])
            else:
                columns.append([value] * len(examples))
        return list(zip(*columns, strict=True))

    def columns(self, values: Sequence[tuple[Value, ...]], numbers: Indices) -> dict[str, Column]:
        """Return the `values` of some examples as arrays."""
        chosen = [values[number] for number in numbers.tolist()]
        columns = {}
        for place, column in enumerate(self._columns):
            cells = [row[place] for row in chosen]
            self._count_nulls(column.name, cells)
            columns[column.name] = _to_column(column, cells, self._types[column.name])
        return columns

    def _count_nulls(self, name: str, cells: list[Value]) -> None:
        """Refuse a column of arrays that is nearly all nulls, since each takes an array's room."""
        self._cells[name] += len(cells)
        self._nulls[name] += sum(cell is None for cell in cells)
        usual, nulls = self._types[name], self._nulls[name]
        if usual is None or usual.per_token or not usual.shape:
            return
        wasted = nulls * math.prod(usual.shape) * 8
        if wasted > _MOST_NULL_BYTES and 0 < 10 * (self._cells[name] - nulls) < nulls:
            raise DataError(
                f"The column {name!r} is null in {nulls:,} of {self._cells[name]:,} records, and "
                f"each null would take the room of {usual}: {wasted >> 20:,} MB so far. Leave it "
                "out of --keep-columns, or prepare the records that have it by themselves."
            )

    def _check(self, name: str, value: Value, line: int, tokens: int | None) -> ValueType:
        usual = self._types[name]
        if usual is None:
            usual = self._types[name] = _type_of(value, _fits_tokens(value, tokens))
            self._new_types[name] = str(usual), line
        if usual.per_token and np.ndim(value) and len(value) != tokens:
            message = f"{tokens} ids, but {len(value):,} values in the column {name!r}"
            raise RecordError(message, "not one value for each token")
        own = _type_of(value, usual.per_token and np.ndim(value) > 0)
        if own != usual:
            message = f"the column {name!r} holds {own} here, and {usual} in earlier records"
            if own.shape and usual.shape and own.shape[0] != usual.shape[0] and not usual.per_token:
                message += "; lengths may vary only with one value for each of a record's input_ids"
            raise RecordError(message, "a kept column changes its type")
        return usual


def _plain(name: str, value: Value) -> Value:
    """Return what is kept of a cell."""
    value = used_value(value) if isinstance(value, bytes) else value
    if hasattr(value, "detach"):
        value = as_numpy(value)
    if isinstance(value, np.datetime64) and value.dtype == "datetime64[ns]":
        value = value.astype("datetime64[us]")  # or its item would be a whole number
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, decimal.Decimal):
        is_whole = value.is_finite() and value.same_quantum(1)  # as a database's ids are
        value = int(value) if is_whole else float(value)
    if value is None or value is _MISSING or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, uuid.UUID):
        return str(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat() if value == value else None  # pandas' NaT differs from itself
    if isinstance(value, str | float) or (isinstance(value, int) and -(2**63) <= value < 2**64):
        return value
    if isinstance(value, list | tuple) or hasattr(value, "ndim"):
        try:
            array = np.asarray(value)
        except (ValueError, TypeError):  # its rows are of different lengths
            array = np.array(None)
        if array.ndim > _MOST_AXES:
            message = f"the column {name!r} has {array.ndim} dimensions; the most is {_MOST_AXES}"
            raise RecordError(message, "cannot be kept")
        if _is_exact(array, value) and 0 not in array.shape[1:]:
            return array if len(array) else None
    raise _cannot_keep(name, value)


def _is_exact(array: NDArray[Any], given: Value) -> bool:
    """numpy makes floats of a list such as [2**63, 1], and so rounds it."""
    if array.dtype == np.float64 and (abs(array) >= EXACT_IN_A_FLOAT).any():
        return bool(((np.array(given, object) == array) | np.isnan(array)).all())
    return array.dtype.kind in _KINDS and array.dtype != np.uint64


def _cannot_keep(name: str, value: object) -> RecordError:
    advice = "keep a number, bool, string or array of numbers, or make it one with --record-fn"
    if isinstance(value, int):
        advice = "that does not fit in the column's 64 bits, so make it a string with --record-fn"
    if isinstance(value, Mapping) and value:
        advice = f"name its keys, as in {name}.{next(iter(value))}"
    return RecordError(f"the column {name!r} holds {value!r:.60}; {advice}", "cannot be kept")


def _type_of(value: Value, per_token: bool) -> ValueType:
    if isinstance(value, np.ndarray):
        shape = value.shape[1:] if per_token else value.shape
        return ValueType(_KINDS[value.dtype.kind], shape, per_token)
    if isinstance(value, str):
        return ValueType("string")
    return ValueType("bool" if isinstance(value, bool) else "number")


def _fits_tokens(value: Value, tokens: int | None) -> bool:
    return isinstance(value, np.ndarray) and len(value) == tokens


def _usual_type(values: Sequence[tuple[Value, int | None]]) -> ValueType | None:
    """Arrays are for each token if at least half of them are as long as their record's ids."""
    if not values:
        return None
    fitting = [value for value, count in values if _fits_tokens(value, count)]
    if 2 * len(fitting) >= len(values):
        return _type_of(fitting[0], per_token=True)
    return _type_of(values[0][0], per_token=False)


def _of_tokens(value: Value, example: Example) -> Value:
    """Leave out the values of padding, and of the record's other documents."""
    return value if example.places is None else value[example.places]


def _to_column(column: KeptColumn, values: list[Value], usual: ValueType | None) -> Column:
    valid = np.array([value is not None for value in values], bool)
    given = [value for value in values if value is not None]
    if usual is None or not given:
        return Column(np.zeros(len(values)), valid)
    if usual.per_token:
        counts = np.array([0 if value is None else len(value) for value in values], np.int64)
        return Column(_in_source_type(column, given, np.concatenate(given)), valid, counts)
    if usual.kind == "string":
        return Column(np.array([value or "" for value in values], object), valid)
    array = _in_source_type(column, given, np.array(given))
    filled = np.zeros((len(values), *array.shape[1:]), array.dtype)
    filled[valid] = array
    return Column(filled, valid)


def _in_source_type(column: KeptColumn, given: list[Value], joined: NDArray[Any]) -> NDArray[Any]:
    """Return the `given` values, which numpy has `joined`, in the source's type if they fit it."""
    if column.dtype == "uint64" and all(type(value) is int for value in given):
        return np.array(given, np.uint64)
    check_exact(column.name, given, joined)
    if column.dtype in ("float16", "float32") and joined.dtype.kind == "f":
        with np.errstate(over="ignore"):
            narrow = joined.astype(column.dtype)
        if np.array_equal(narrow, joined, equal_nan=True):  # a record function may change them
            return narrow
    return joined


def _parse(cell: object) -> object:
    """Read a cell of a column of numbers or bools. Text that a number would change stays text."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip().lower()
    if text in _NULLS:
        return None
    if _WHOLE.fullmatch(text) and -(2**63) <= int(text) < 2**63:
        return int(text)
    if _FRACTION.fullmatch(text) and not text.lstrip("+-").isdecimal():
        return float(text)
    return _BOOLS.get(text, cell)


class _Survey:
    """What all the cells of one column hold."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()  # by the kind of cell
        self._first: dict[str, str] = {}  # where each of those first appears
        self._decimals: set[int] = set()
        self._has_padding = False  # such as 3.10
        self._has_codes = False  # such as 007

    def add(self, cell: object, place: str) -> None:
        value = _parse(cell)
        if value is None or not isinstance(cell, str):
            return
        text = cell.strip().lower()
        kind = {bool: "bools", str: "words"}.get(type(value), "numbers")
        if kind == "words" and _WITH_A_COMMA.fullmatch(text):
            kind = _COMMAS
        self._counts[kind] += 1
        if kind not in self._first:
            self._first[kind] = f"{place}: {cell!r:.60}"
        if kind == "words" and _LIKE_A_NUMBER.fullmatch(text):
            self._has_codes = True
        fraction = isinstance(value, float) and _FRACTION.fullmatch(text)
        if fraction and fraction["decimals"] and not fraction["exponent"]:
            self._decimals.add(len(fraction["decimals"]))
            self._has_padding |= len(fraction["decimals"]) > 1 and text.endswith("0")

    def is_text(self) -> bool:
        """Say whether the cells are mostly words, or numbers would lose something of them."""
        # A price has the same decimals in every cell, and the versions 3.9 and 3.10 do not.
        has_versions = self._has_padding and len(self._decimals) > 1
        is_mostly_words = 2 * self._counts["words"] >= self._counts.total()
        return has_versions or self._has_codes or is_mostly_words

    def check(self, name: str, skips_bad_records: bool) -> None:
        """Refuse a column that is no text, if some of its cells cannot be read."""
        usual, *others = (kind for kind, _ in self._counts.most_common())
        as_text = "or keep the column as text with a --record-fn"
        if usual == _COMMAS:
            raise DataError(
                f"{self._first[usual]} is in the column {name!r}, and its comma may mark decimals "
                f"or thousands. Write the numbers as in 1234.5, {as_text}."
            )
        if others and not skips_bad_records:
            raise DataError(
                f"{self._first[others[0]]} is in the column {name!r}, which holds {usual}. Mend "
                f"the cell, pass --on-error skip, {as_text}."
            )
