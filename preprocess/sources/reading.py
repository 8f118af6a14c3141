"""Read a whole input, in whichever format."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, BinaryIO

from h5store.preprocess.sources import arrow_files, json_files, text_files
from h5store.preprocess.sources.inputs import Input, Numbered, Reader, Record, as_record
from h5store.preprocess.sources.streams import opened, utf8

_PEEK_PAST = 1000  # bad records; a file with nothing else is not searched to its end


def _read_json(file: Input, raw: BinaryIO) -> Reader:
    read = json_files.read_lines if json_files.holds_lines(file, raw) else json_files.read_values
    return read(file, utf8(file, raw))


READERS: dict[str, Callable[[Input, BinaryIO], Reader]] = {
    "jsonl": _read_json,
    "json": _read_json,
    "parquet": arrow_files.read_parquet,
    "arrow": arrow_files.read_arrow,
    "csv": lambda file, raw: text_files.read_table(file, utf8(file, raw)),
    "tsv": lambda file, raw: text_files.read_table(file, utf8(file, raw)),
    "text": lambda file, raw: text_files.read_text(file, utf8(file, raw)),
}


def _numbered(rows: Iterable[Any]) -> Iterator[Numbered]:
    for number, row in enumerate(rows, 1):
        yield number, as_record(dict(row) if isinstance(row, Mapping) else row)


def records(input: Input) -> Iterator[Numbered]:
    """Yield (line, record) for one whole input, with a RecordError in place of a bad record."""
    if input.rows is not None:
        yield from _numbered(input.rows)
    else:
        with opened(input) as raw:
            yield from READERS[input.format](input, raw)


def peek(inputs: Sequence[Input], count: int) -> list[Record]:
    """Return the first `count` good records. A one-shot iterable loses none of them."""
    limit = inputs[0].options.limit if inputs else None
    found = chain.from_iterable(
        records(input) if input.rows is None else _numbered(input.rows.preview())
        for input in inputs
    )
    searched = islice(islice(found, limit), count + _PEEK_PAST)
    return list(islice((record for _, record in searched if isinstance(record, dict)), count))
