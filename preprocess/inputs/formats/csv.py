"""CSV and TSV."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import BinaryIO, NamedTuple

from h5store.errors import DataError, RecordError
from h5store.preprocess.inputs import streams
from h5store.preprocess.inputs.formats import text
from h5store.preprocess.inputs.input import Input, Reader, refuse_repeated_names
from h5store.preprocess.inputs.streams import not_utf8, utf8

_SAMPLE_LINES = 200
_USUAL_COLUMNS = {"text", "content", "prompt", "completion", "instruction", "label", "sentence"}
_QUOTING_ADVICE = (
    "Pass --quoting none if quotes are plain text, or --quoting csv if they enclose cells."
)


class _Row(NamedTuple):
    line: int  # its first
    cells: list[str]
    error: RecordError | None = None


def _decoded_lines(name: str, stream: BinaryIO) -> Iterator[str]:
    for number, line in enumerate(streams.lines(name, stream), 1):
        try:
            yield line.decode().replace("\r\n", "\n").removeprefix("\ufeff")
        except UnicodeDecodeError as error:
            raise DataError(f"{name}, line {number}: {not_utf8(error)}.") from None


def _width(cells: list[str]) -> int:
    """Count the cells up to the last that is not blank."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def _rows(
    file: Input, lines: Iterable[str], delimiter: str, skip_spaces: bool = False
) -> Iterator[_Row]:
    """Yield every row. In a TSV file, the first quotes show whether they are plain text."""
    csv.field_size_limit(streams.MAX_RECORD)
    quoting = file.options.quoting
    source = iter(lines)
    taken: list[str] = []  # the lines of the row that is being parsed

    def next_line() -> str:
        taken.append(next(source, ""))
        return taken[-1]

    def reader(quoted: bool) -> Iterator[list[str]]:
        return csv.reader(
            iter(next_line, ""),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=skip_spaces,
            strict=True,
        )

    table, number, first_quoted = reader(quoting != "none"), 1, 0
    while True:
        taken.clear()
        place = f"{file.name}, line {number}"
        try:
            row = _Row(number, next(table))
        except StopIteration:
            return
        except csv.Error as error:
            if sum(map(len, taken)) > streams.MAX_RECORD:
                raise streams.too_large(file.name) from None
            message = f"badly quoted cell ({error}); if quotes are text, pass --quoting none"
            row = _Row(number, [], RecordError(message, "broken row"))
        if delimiter == "\t" and not quoting and '"' in taken[0] and taken[-1]:
            if not row.error and row.cells != taken[0].removesuffix("\n").split("\t"):
                first_quoted = first_quoted or number
            elif not first_quoted:
                quoting, source, table = "none", chain(list(taken), source), reader(quoted=False)
                continue
            elif row.error:
                raise DataError(
                    f"{place}: quotes are text here, but enclose a cell on line {first_quoted}. "
                    + _QUOTING_ADVICE
                )
        if len(taken) > 1 and row.error:
            raise DataError(
                f"{place}: a quote opens here and is not closed properly. If the file is whole "
                "and its quotes are plain text, pass --quoting none. Otherwise, double the quotes "
                "inside cells or check --delimiter."
            )
        if len(taken) > 1 and not quoting and _look_like_rows(taken, row.cells, delimiter):
            raise DataError(
                f"{place}: a quote opens here and closes on line {number + len(taken) - 1}, but "
                f"these lines look like rows of their own. {_QUOTING_ADVICE}"
            )
        yield row
        number += len(taken)


def _look_like_rows(lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Say whether each line of a row could be a row, as when two stray quotes have joined them."""
    if len(cells) == 1 and delimiter != "\t":
        return False
    for line in filter(str.strip, lines):
        parts = re.split(f"{re.escape(delimiter)}(?! )", line.rstrip("\n"))  # prose has a space
        if len(parts) != len(cells) or not parts[0]:
            return False
        if any(cell.isdigit() > part.isdigit() for cell, part in zip(cells, parts, strict=True)):
            return False
    return True


def _has_usual_name(row: _Row) -> bool:
    return any(cell.strip().lower() in _USUAL_COLUMNS for cell in row.cells)


def _from_the_header(file: Input, sample: list[str], delimiter: str) -> list[_Row]:
    """Return the sample's rows from the first of the usual width. Those above it are a title."""
    rows = []
    with suppress(DataError):  # the sample may end inside a cell, or this is the wrong delimiter
        for row in _rows(file, sample, delimiter):
            is_excel_hint = re.fullmatch(r"sep=.\s*", sample[row.line - 1])
            if (row.error or _width(row.cells)) and not is_excel_hint:
                rows.append(row)
    if file.options.column_names or len(rows) < 2:
        return rows
    if _has_usual_name(rows[1]) and rows[1].line > rows[0].line + 1:  # under a blank line
        return rows if _has_usual_name(rows[0]) else rows[1:]
    widths = Counter(_width(row.cells) for row in rows)
    usual = max(widths, key=lambda width: (widths[width], width))
    is_header = [_width(row.cells) >= usual or _has_usual_name(row) for row in rows]
    return rows[is_header.index(True) :]


def _fit(file: Input, rows: list[_Row]) -> tuple[bool, int]:
    """Rank a delimiter: by a usual name in its header, then by the rows that are as wide."""
    if not rows:
        return False, -1
    names = file.options.column_names
    width = len(names or rows[0].cells)
    return not names and _has_usual_name(rows[0]), sum(len(r.cells) == width > 1 for r in rows)


def _column_names(file: Input, first: _Row) -> tuple[list[str], bool]:
    """Return the names of the columns, and whether the first row is their header."""
    cells = [cell.strip().strip('"') for cell in first.cells[: _width(first.cells)]]
    given = list(file.options.column_names or ())
    if given and given != cells:
        if _has_usual_name(first) and all(map(str.isidentifier, cells)):
            raise DataError(
                f"{file.name}, line {first.line} is a header, and would be read as a record. "
                "Leave --column-names out, and name its columns with flags such as --text-column."
            )
        return given, False
    if first.error:
        raise DataError(f"{file.name}, line {first.line}: {first.error}.")
    names = [cell or f"column {index}" for index, cell in enumerate(cells, 1)]
    advice = " If the table has no header row, pass --column-names."
    refuse_repeated_names(f"{file.name}, line {first.line}", names, advice)
    return names, True


def read(file: Input, raw: BinaryIO, delimiters: str) -> Reader:
    """`delimiters` are those to choose from, the likeliest first."""
    text.require_text(file, raw)
    lines = _decoded_lines(file.name, utf8(file, raw, is_table=True))
    sample = list(islice(lines, _SAMPLE_LINES))
    choices = file.options.delimiter or delimiters
    tables = {choice: _from_the_header(file, sample, choice) for choice in choices}
    delimiter = max(tables, key=lambda choice: _fit(file, tables[choice]))
    first = tables[delimiter][0] if tables[delimiter] else _Row(0, [])
    names, has_header = _column_names(file, first)
    if any(map(str.strip, sample[: max(0, first.line - 1)])):
        file.note("A title above the header was left out")
    spaced = has_header and len(names) > 1 and all(c.startswith(" ") for c in first.cells[1:])
    number = 0
    for number, cells, error in _rows(file, chain(sample, lines), delimiter, spaced):
        if number < first.line + has_header or not (error or _width(cells)):
            continue
        if has_header and cells == first.cells and len(names) > 1:  # as in files that were joined
            file.note("Rows that repeat the header were left out")
        elif _width(cells) <= len(names) <= len(cells) and not error:
            yield number, dict(zip(names, cells, strict=False))
        else:
            yield number, error or _wrong_width(cells, len(names), delimiter)
    return number


def _wrong_width(cells: list[str], width: int, delimiter: str) -> RecordError:
    if cells[0].startswith("```"):
        return RecordError("a Markdown fence, which is no part of a table", "broken row")
    return RecordError(
        f"{len(cells)} cells where the table has {width} columns: quote cells that hold "
        f"{delimiter!r} or a line break, or pass --delimiter",
        "broken row",
    )
