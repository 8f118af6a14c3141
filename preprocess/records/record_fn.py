"""The user's own function from a record to others, and the first records that come of it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import orjson
import xxhash

from h5store.errors import DataError, RecordError, UsageError
from h5store.hashing import digest
from h5store.preprocess.inputs.input import Input, Numbered, Record
from h5store.preprocess.inputs.reading import look_ahead, records

RecordFn = Callable[..., object]
Result = Record | list[Record] | RecordError  # a record, what the function made of it, or its fault
Reshaped = tuple[int, Result]  # after its line

_PEEK, _FAR_PEEK = 64, 100_000
_UNSTEADY = (
    "The record function gives other results when it is called again. It is called more than once "
    "for some records, and in several processes, so it must decide by its arguments alone. For "
    "random choices, give it an argument rng. To leave out records that it has seen, filter them "
    "first, and pass them as a list or a generator."
)


def asks_for(record_fn: RecordFn | None) -> set[str]:
    """Return which of `rng` and `origin` a function needs. With a default, it needs none."""
    if record_fn is None:
        return set()
    try:
        parameters = list(inspect.signature(record_fn).parameters.values())[1:]
    except (TypeError, ValueError):  # some built-in functions have no signature
        return set()
    return {one.name for one in parameters if one.default is one.empty} & {"rng", "origin"}


def reshape(
    records: Iterable[Numbered],
    record_fn: RecordFn | None,
    input_number: int,
    input_name: str,
    lines_before: int = 0,
) -> Iterable[Reshaped]:
    """Pass the records of one input, or of a piece that starts further in, through the function."""
    if record_fn is None:
        return records
    wanted = asks_for(record_fn)

    def call(line: int, record: Record | RecordError) -> list[Record] | RecordError:
        if isinstance(record, RecordError):
            return record
        extras: dict[str, object] = {}
        if "origin" in wanted:
            extras["origin"] = input_name, lines_before + line
        if "rng" in wanted:
            extras["rng"] = np.random.default_rng([input_number, lines_before + line])
        try:
            return _as_records(record_fn(_copied(record), **extras))  # it may be read again
        except Exception as error:
            failure = RecordError(f"the record function failed: {error!r}", "record function")
            failure.__cause__ = error
            return failure

    return ((line, call(line, record)) for line, record in records)


def _as_records(made: Any) -> list[Record]:
    if made is None:
        return []
    if isinstance(made, Mapping | str):
        made = [made]
    return [{"text": one} if isinstance(one, str) else {**one} for one in made]


def _copied(value: object) -> object:
    if isinstance(value, dict):
        return {name: _copied(inner) for name, inner in value.items()}
    return [_copied(inner) for inner in value] if isinstance(value, list) else value


@dataclass(frozen=True)
class RecordInputs:
    """The records of some inputs, as the user's function leaves them."""

    inputs: Sequence[Input]
    record_fn: RecordFn | None
    first: list[Record]  # by which the data is recognised

    @staticmethod
    def of(inputs: Sequence[Input], record_fn: RecordFn | None = None) -> "RecordInputs":
        peeked = RecordInputs(inputs, record_fn, [one for _, _, one in look_ahead(inputs, _PEEK)])
        if not peeked.first:
            for input in inputs:
                for line, error in islice(records(input), 1):
                    place = f"{input.name}, line {line}"
                    raise DataError(f"{place}: {error}, and no good record follows.")
            raise DataError(f"{peeked.name} holds no records.")
        return replace(peeked, first=peeked._first_made()) if record_fn else peeked

    @property
    def name(self) -> str:
        return self.inputs[0].name

    def ahead(self, count: int) -> list[Record]:
        """Return all that comes of the first `count` records. A generator loses none of them."""
        good = (result for result in self._results(count) if not isinstance(result, RecordError))
        return [record for result in good for record in each_record(result)]

    def __iter__(self) -> Iterator[tuple[str, Record]]:
        """Yield each good record after its place. Bad ones are reported when they are prepared."""
        results = (
            (f"{input.name}, line {line}", result)
            for number, input in enumerate(self.inputs)
            for line, result in reshape(records(input), self.record_fn, number, input.name)
        )
        for place, result in islice(results, self.inputs[0].options.limit):
            if not isinstance(result, RecordError):
                yield from ((place, record) for record in each_record(result))

    def _results(self, count: int) -> Iterator[Result]:
        for number, line, record in look_ahead(self.inputs, count):
            name = self.inputs[number].name
            [(_, result)] = reshape([(line, record)], self.record_fn, number, name)
            yield result

    def _first_made(self) -> list[Record]:
        for count in (_PEEK, _FAR_PEEK):  # a function may leave out most records
            made = self.ahead(count)
            if made:
                # Twice more, since one that counts its calls may not have reached its limit yet.
                if canonical([self.ahead(count), self.ahead(count)]) != canonical([made, made]):
                    raise UsageError(_UNSTEADY)
                return made[:_PEEK]
            for result in self._results(count):
                if isinstance(result, RecordError):
                    raise DataError(f"{self.name}: on its first records, {result}.") from result
        raise DataError(
            f"{self.name}: the record function kept none of the first {_FAR_PEEK:,} records."
        )


def each_record(result: Record | list[Record]) -> list[Record]:
    return result if isinstance(result, list) else [result]


def identify(record_fn: RecordFn, first: list[Record]) -> str:
    """Name a function by its source, where that is at hand, and by what it has made so far."""
    try:
        source = inspect.getsource(getattr(record_fn, "func", record_fn))
    except (OSError, TypeError):
        code = getattr(record_fn, "__code__", None)
        source = code.co_code.hex() if code else type(record_fn).__qualname__
    return digest(source, xxhash.xxh3_64_hexdigest(canonical(first)))


def canonical(value: object) -> bytes:
    options = orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    try:
        return orjson.dumps(value, lambda other: type(other).__name__, options)
    except orjson.JSONEncodeError:  # lone surrogates and huge integers
        return ascii(value).encode()
