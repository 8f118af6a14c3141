"""Plain text, CSV and TSV."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import BinaryIO

from h5store.errors import DataError, RecordError
from h5store.preprocess.sources.inputs import MAX_RECORD, Input, Reader, Record, too_large
from h5store.preprocess.sources.streams import ENCODING_ADVICE, lines

_USUAL_COLUMNS = {"text", "content", "prompt", "completion", "instruction", "label", "sentence"}
_Row = tuple[int, list[str] | RecordError]


def _document(data: bytes) -> Record | RecordError:
    try:
        return {"text": data.replace(b"\r\n", b"\n").decode().removeprefix("\ufeff")}
    except UnicodeDecodeError as error:
        found = f"byte 0x{data[error.start]:02x} is not UTF-8"
        return RecordError(f"{found}: {ENCODING_ADVICE}", "not UTF-8")


def read_text(file: Input, stream: BinaryIO) -> Reader:
    if file.options.text_unit == "file":
        data = bytearray()
        while chunk := stream.read(1 << 16):
            data += chunk
            if len(data) > MAX_RECORD:
                raise too_large(file.name)
        yield 1, _document(bytes(data))
        return data.count(b"\n") + (not data.endswith(b"\n"))
    number = 0
    if file.options.text_unit == "line":
        for number, line in enumerate(lines(file.name, stream), 1):
            if not line.isspace():
                yield number, _document(line.rstrip(b"\r\n"))
        return number
    for blank, group in groupby(lines(file.name, stream), bytes.isspace):
        first, data = number + 1, bytearray()
        for line in group:
            number += 1
            data += line
            if len(data) > MAX_RECORD:
                raise too_large(file.name)
        if not blank:
            yield first, _document(bytes(data).rstrip(b"\r\n"))
    return number


def _decoded(name: str, stream: BinaryIO) -> Iterator[str]:
    for number, line in enumerate(lines(name, stream), 1):
        try:
            yield line.decode().replace("\r\n", "\n").removeprefix("\ufeff")
        except UnicodeDecodeError:
            raise DataError(f"{name}, line {number}: not UTF-8: {ENCODING_ADVICE}.") from None


def _rows(name: str, text: Iterable[str], delimiter: str, spaced: bool = False) -> Iterator[_Row]:
    """Yield each row that is not blank, with the line where it starts."""
    source = iter(text)
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> str:
        taken.append(again.popleft() if again else next(source, ""))
        return taken[-1]

    reader = csv.reader(iter(feed, ""), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    number = 1
    while True:
        cells: list[str] | RecordError | None
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(name) from None
            if delimiter == "\t" and taken[-1]:  # many TSV files hold quotes as plain text
                again.extendleft(reversed(taken[1:]))
                del taken[1:]
                cells = taken[0].removesuffix("\n").split("\t")
            elif len(taken) == 1:
                cells = RecordError(f"badly quoted cell ({error})", "broken row")
            else:
                raise DataError(
                    f"{name}, line {number}: a quote opens here and is not closed properly. "
                    "If the file is whole, double the quotes inside cells or check --delimiter."
                ) from None
        if cells is None:
            return
        if isinstance(cells, RecordError) or _width(cells):
            yield number, cells
        number += len(taken)
        taken.clear()


def _width(cells: list[str]) -> int:
    """Count the cells up to the last that is not blank."""
    width = len(cells)
    while width and not cells[width - 1].strip():
        width -= 1
    return width


def _header(sample: list[str], delimiter: str) -> tuple[tuple[bool, float], int, list[str]]:
    """Return how well a delimiter fits, and the line and cells of the header under any title."""
    rows: list[tuple[int, list[str]]] = []
    with suppress(DataError):  # the sample may end inside a cell
        for number, cells in _rows("", sample, delimiter):
            if isinstance(cells, list) and not re.fullmatch(r"sep=.\s*", sample[number - 1]):
                rows.append((number, cells))
    if not rows:
        return (False, -1), 0, []
    widths = Counter(_width(cells) for _, cells in rows)
    usual_width = max(widths, key=lambda width: (widths[width], width))
    usual = [any(cell.strip().lower() in _USUAL_COLUMNS for cell in cells) for _, cells in rows]
    for at, ((number, cells), known) in enumerate(zip(rows, usual, strict=True)):
        # A title can be as wide as the table. Then a blank line and a usual header give it away.
        is_title = at == 0 and usual[1:2] == [True] and rows[1][0] > number + 1
        if known or (_width(cells) >= usual_width and not is_title):
            fit = sum(len(row) == len(cells) > 1 for _, row in rows[at:]) / len(rows)
            if at == 0 or known or (fit >= 0.5 and all(len(cell) < 64 for cell in cells)):
                return (known, fit), number, cells
            break
    return (False, 0), *rows[0]


def read_table(file: Input, stream: BinaryIO) -> Reader:
    csv.field_size_limit(MAX_RECORD)
    text = _decoded(file.name, stream)
    sample = list(islice(text, 200))
    choices = file.options.delimiter or ("\t,;|" if file.format == "tsv" else ",;\t|")
    guesses = {choice: _header(sample, choice) for choice in choices}
    delimiter = max(guesses, key=lambda choice: guesses[choice][0])
    _, header_line, header = guesses[delimiter]
    header = header[: _width(header)]
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    names = [cell.strip().strip('"') or f"column {at}" for at, cell in enumerate(header, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(
                f"{file.name}, line {header_line}: {count} columns are named {name!r}. "
                "The file needs a header row with a different name for each."
            )
    number = 0
    for number, cells in _rows(file.name, chain(sample, text), delimiter, spaced):
        if number <= header_line or (cells == header and len(header) > 1):
            continue  # files that were joined repeat their header
        if isinstance(cells, RecordError):
            yield number, cells
        elif _width(cells) <= len(names) <= len(cells):
            yield number, dict(zip(names, cells, strict=False))
        else:
            found = f"{len(cells)} cells where the header has {len(names)}"
            advice = f"quote cells that hold {delimiter!r} or a line break, or pass --delimiter"
            yield number, RecordError(f"{found}: {advice}", "broken row")
    return number
