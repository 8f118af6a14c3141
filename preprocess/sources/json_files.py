"""JSON lines, arrays, and values one after another."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import orjson

from h5store.errors import DataError, RecordError
from h5store.preprocess.sources.inputs import (
    MAX_DEPTH,
    MAX_RECORD,
    MB,
    Input,
    Reader,
    Record,
    as_record,
    too_deep,
    too_large,
)
from h5store.preprocess.sources.streams import ENCODING_ADVICE, lines, utf8

# The slow parser takes what orjson refuses: NaN, lone surrogates, raw tabs and huge numbers.
_LENIENT = json.JSONDecoder(
    strict=False, parse_int=lambda digits: int(digits) if len(digits) < 4000 else float(digits)
)
_SHAPE = bytes.maketrans(b"{123456789", b"[000000000")
_LONG_NUMBER = b"0" * 19  # orjson rounds integers past 64 bits
_TOKEN = re.compile(r"[^\s\ufeff\x1a]")
_WRAPPERS = {"data", "records", "rows", "items", "examples", "instances", "samples", "documents"}


def _parse_slowly(line: bytes) -> Record | RecordError | None:
    try:
        text = line.decode().strip().strip("\ufeff\x1a")
        return as_record(_LENIENT.decode(text)) if text else None
    except UnicodeDecodeError as error:
        found = f"byte 0x{line[error.start]:02x} is not UTF-8"
        return RecordError(f"{found}: {ENCODING_ADVICE}", "not UTF-8")
    except json.JSONDecodeError as error:
        return RecordError(f"not valid JSON ({error.msg}: column {error.pos + 1})", "broken JSON")
    except RecursionError:
        return too_deep()


def read_lines(file: Input, stream: BinaryIO) -> Reader:
    number, loads = 0, orjson.loads
    for number, line in enumerate(lines(file.name, stream), 1):
        try:
            record = loads(line)
        except orjson.JSONDecodeError:
            record = None
        if type(record) is not dict:
            if (record := _parse_slowly(line)) is None:
                continue
        else:
            for value in record.values():
                if type(value) is list or type(value) is dict:
                    shape = line.translate(_SHAPE)
                    if _LONG_NUMBER in shape or shape.count(b"[") > MAX_DEPTH:
                        record = _parse_slowly(line)
                    break
        yield number, record
    return number


def _wrapped(value: object) -> list[Any] | None:
    """Return the records of `{"data": [...]}`. The turns of one conversation are not records."""
    if not isinstance(value, dict):
        return None
    lists = [
        items
        for key, items in value.items()
        if isinstance(items, list) and items and isinstance(items[0], dict)
        if not {"role", "from"} & items[0].keys()
        if len(value) == 1 or (key.lower() in _WRAPPERS and "text" not in value)
    ]
    return lists[0] if len(lists) == 1 else None


def holds_lines(file: Input, raw: BinaryIO) -> bool:
    """Tell JSON lines from other JSON by the first two lines, whatever the file is called."""
    if file.options.format == "jsonl":
        return True
    stream = utf8(file, raw)
    first = next(filter(bytes.strip, iter(partial(stream.readline, MB), b"")), b"")
    is_list = first.lstrip().startswith(b"[")
    rest = lines(file.name, stream)
    if not first.endswith(b"\n"):
        if is_list:
            return False
        first += next(rest, b"")
    first, second = first.strip(), next(filter(bytes.strip, rest), b"").strip()
    if is_list:
        return first.endswith(b"]") and second.startswith((b"[", b"{", b'"'))
    if not second:
        return _wrapped(_parse_slowly(first)) is None
    if first.endswith(b"["):
        return False
    return second.startswith(b"{") or not first.endswith((b"{", b","))


class _Scanner:
    """Parses one value at a time from a window on the text, and counts lines."""

    def __init__(self, name: str, stream: BinaryIO) -> None:
        self.name, self.line = name, 1
        self._stream, self._decoder = stream, codecs.getincrementaldecoder("utf-8")()
        self._text, self._at = "", 0

    def _grow(self) -> bool:
        left = len(self._text) - self._at
        if left > MAX_RECORD:
            raise too_large(self.name)
        # Doubling keeps the time for a huge value linear.
        data = self._stream.read(min(max(MB, left), MAX_RECORD + 1 - left))
        try:
            more = self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line = self.line + self._text.count("\n", self._at) + data.count(b"\n", 0, error.start)
            raise DataError(f"{self.name}, line {line}: not UTF-8: {ENCODING_ADVICE}.") from None
        if data:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(data)

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def broken(self, cause: str) -> DataError:
        return DataError(
            f"{self.name}, line {self.line}: the JSON is broken or cut short ({cause}). "
            "Mend the file, or pass --format jsonl if it holds one record a line."
        )

    def ahead(self) -> str:
        """Go to the next character that is not blank and return it, or '' at the end."""
        while not (found := _TOKEN.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._grow():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, mark: str) -> bool:
        found = self.ahead() == mark
        self._at += found
        return found

    def value(self) -> tuple[int, Any]:
        self.ahead()
        while True:
            near_end = len(self._text) - 16  # a number or an escape may go on past the window
            try:
                value, end = _LENIENT.raw_decode(self._text, self._at)
            except RecursionError:
                raise DataError(f"{self.name}, line {self.line}: {too_deep()}.") from None
            except json.JSONDecodeError as error:
                if (error.pos > near_end or error.msg.startswith("Unterminated")) and self._grow():
                    continue
                self._move(error.pos)
                raise self.broken(error.msg.removesuffix(" at")) from None
            if end <= near_end or not self._grow():
                line = self.line
                self._move(end)
                return line, value


def _values(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    first = True
    while scanner.ahead():
        if scanner.take("["):
            while not scanner.take("]"):
                yield scanner.value()
                if not scanner.take(",") and scanner.ahead() != "]":
                    raise scanner.broken("Expecting ',' or ']'")
        else:
            line, value = scanner.value()
            items = _wrapped(value) if first and not scanner.ahead() else None
            yield from enumerate(items, 1) if items else [(line, value)]
            scanner.take(",")
        first = False


def read_values(file: Input, stream: BinaryIO) -> Reader:
    """Number records by their first line, but never twice alike: one long line counts records."""
    number = 0
    for line, value in _values(_Scanner(file.name, stream)):
        number = max(line, number + 1)
        yield number, as_record(value)
    return number
