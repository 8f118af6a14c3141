"""The user's own function from a record to others, and the first records that come of it."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import orjson
import xxhash

from h5store.errors import DataError, RecordError, UsageError
from h5store.hashing import digest
from h5store.preprocess import sources
from h5store.preprocess.sources import Input
from h5store.preprocess.sources.inputs import Notices, Numbered, Record
from h5store.preprocess.sources.reading import look_ahead

RecordFn = Callable[..., Any]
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


def first_records(inputs: Sequence[Input], record_fn: RecordFn | None) -> list[Record]:
    """Return the records by which the data is recognised."""
    peeked = sources.peek(inputs, _PEEK)
    if not peeked:
        for input in inputs:
            for line, error in islice(sources.records(input), 1):
                raise DataError(f"{input.name}, line {line}: {error}, and no good record follows.")
        raise DataError(f"{inputs[0].name} holds no records.")
    if record_fn is None:
        return peeked
    for count in (_PEEK, _FAR_PEEK):  # a function may leave out most records
        made, failure = make_records(inputs, record_fn, count)
        if made:
            # Twice more, since one that counts its calls may not have reached its limit yet.
            again = [make_records(inputs, record_fn, count)[0] for _ in range(2)]
            if canonical(again) != canonical([made, made]):
                raise UsageError(_UNSTEADY)
            return made[:_PEEK]
        if failure:
            raise DataError(f"{inputs[0].name}: on its first records, {failure}.") from failure
    raise DataError(
        f"{inputs[0].name}: the record function kept none of the first {_FAR_PEEK:,} records."
    )


def make_records(
    inputs: Sequence[Input], record_fn: RecordFn | None, count: int
) -> tuple[list[Record], RecordError | None]:
    """Return all that comes of the first `count` records, and the function's first failure."""
    made: list[Record] = []
    failure = None
    for number, line, record in look_ahead(inputs, count):
        [(_, result)] = reshape([(line, record)], record_fn, number, inputs[number].name)
        if isinstance(result, RecordError):
            failure = failure or result
        else:
            made += each_record(result)
    return made, failure


def all_results(
    inputs: Sequence[Input], record_fn: RecordFn | None, notices: Notices | None = None
) -> Iterator[tuple[str, Result]]:
    """Yield what comes of every line up to --limit, after its place."""
    results = (
        (f"{input.name}, line {line}", result)
        for number, input in enumerate(inputs)
        for line, result in reshape(sources.records(input, notices), record_fn, number, input.name)
    )
    return islice(results, inputs[0].options.limit)


def all_records(
    inputs: Sequence[Input], record_fn: RecordFn | None
) -> Iterator[tuple[str, Record]]:
    """Yield every good record. Bad ones are reported when they are prepared."""
    for place, result in all_results(inputs, record_fn):
        if not isinstance(result, RecordError):
            yield from ((place, record) for record in each_record(result))


def read_once(inputs: Sequence[Input]) -> bool:
    """Say whether an input is a generator, so that no first pass can be made."""
    return any(input.rows and input.rows.once for input in inputs)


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
