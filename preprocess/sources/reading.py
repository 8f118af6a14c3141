"""Read a whole input, in whichever format, and report what was left out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, BinaryIO

from h5store.preprocess.sources.archives import NO_RECORDS, read_archive
from h5store.preprocess.sources.detection import ARCHIVE
from h5store.preprocess.sources.formats.registry import FORMATS
from h5store.preprocess.sources.inputs import Input, Numbered, Reader, Record, row_as_record
from h5store.preprocess.sources.notices import Notice, Notices
from h5store.preprocess.sources.streams import opened

_PEEK_PAST = 1000  # bad records; a file with nothing else is not searched to its end


def read_file(file: Input, raw: BinaryIO) -> Reader:
    read = read_archive if file.format == ARCHIVE else FORMATS[file.format].read
    reader = read(file, raw)
    try:
        first = next(reader)
    except StopIteration as end:
        file.note(NO_RECORDS)
        return int(end.value)
    yield first
    return (yield from reader)


def _numbered(rows: Iterable[Any]) -> Iterator[Numbered]:
    return enumerate(map(row_as_record, rows), 1)


def records(input: Input, notices: Notices | None = None) -> Iterator[Numbered]:
    """Yield (line, record) for one whole input, with a RecordError in place of a bad record."""
    if input.rows is not None:
        yield from _numbered(input.rows)
    else:
        with opened(input) as raw:
            yield from read_file(replace(input, notices=notices or Notices()), raw)


def peek(inputs: Sequence[Input], count: int) -> list[Record]:
    """Return the first `count` good records. A one-shot iterable loses none of them."""
    limit = inputs[0].options.limit if inputs else None
    numbered = chain.from_iterable(
        records(input) if input.rows is None else _numbered(input.rows.preview())
        for input in inputs
    )
    searched = islice(islice(numbered, limit), count + _PEEK_PAST)
    return list(islice((record for _, record in searched if isinstance(record, dict)), count))


def report(inputs: Sequence[Input], from_reading: Iterable[Notice] = ()) -> list[str]:
    """Return the notes about files, for a store's summary."""
    notices = Notices()
    for input in inputs:
        notices.extend(input.notices)
    notices.extend(from_reading)
    return list(map(str, notices))
