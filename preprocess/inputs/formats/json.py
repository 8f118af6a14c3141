"""JSON: one record a line, an array, values one after another, or a wrapper around the records."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import BinaryIO

from h5store.errors import DataError, RecordError
from h5store.preprocess.inputs import streams
from h5store.preprocess.inputs.formats import text
from h5store.preprocess.inputs.input import (
    MAX_DEPTH,
    MB,
    BadCell,
    Input,
    Reader,
    Record,
    Section,
    as_record,
    is_conversation,
    is_turn,
    too_deep,
)
from h5store.preprocess.inputs.streams import not_utf8, utf8

_WHOLE = "."  # as --json-field
_BLANK = " \t\r\n\ufeff\x1a"  # joined files, and DOS, leave the last two
_NOT_BLANK = re.compile(r"[^\s\ufeff\x1a]")
_COMMENT_STARTS = ("```", "//", "/*", "#")
_MOST_TURNS = 10_000  # a longer array is a table of messages, not a conversation
_NAMES_A_THREAD = re.compile(r"(conv(ersation)?|thread|session|dialog(ue)?|chat|tree)_?id", re.I)

_WRAPPER_KEYS = re.compile(
    "data|records|rows|items|examples|instances|samples|documents"
    "|train|test|val|valid|validation|dev|eval",
    re.IGNORECASE,
)
# Beside a list of records, one of these would be lost with the object that holds it.
_CONTENT_KEYS = re.compile(
    "text|content|sentence|caption|messages|conversations?|chat|dialog(ue)?|turns|contents|history"
    "|prompt|completion|instructions?|input|output|response|question|answer|query|problem|solution"
    "|chosen|rejected|input_ids|article|document|src|tgt|target|system.*|tools"
    "|context|persona|definition|.*_(prompt|prefix)|preamble|functions|(.*_)?template(_kwargs)?",
    re.IGNORECASE,
)
_SHARED_KEYS = re.compile("text|system.*", re.IGNORECASE)  # as likely in a wrapper as in a record

Located = tuple[int, object]  # a value, after the line where it starts


class _Parser:
    """Parses the values of one file. A key that appears twice spoils the column that it is in."""

    def __init__(self) -> None:
        self._saw_duplicate = False
        self.decode = json.JSONDecoder(strict=False, object_pairs_hook=self._object).raw_decode

    def _object(self, pairs: list[tuple[str, object]]) -> dict[str, object]:
        parsed = dict(pairs)
        if len(parsed) < len(pairs):
            for key, value in pairs:
                if value is not parsed[key] and value != parsed[key]:
                    message = f"the key {key!r} appears twice, with different values"
                    parsed[key] = BadCell(message, "duplicate key")
                    self._saw_duplicate = True
        return parsed

    def record(self, value: object) -> Record | RecordError:
        record = as_record(value)
        if self._saw_duplicate and isinstance(record, dict):
            return {column: _first_bad_cell(cell) or cell for column, cell in record.items()}
        return record

    def line(self, data: bytes) -> Record | RecordError | None:
        """Return None for a blank line."""
        try:
            line = data.decode().strip(_BLANK)
            if not line or line.isspace():
                return None
            value, end = self.decode(line)
            if end < len(line) and line[end:].strip():
                raise json.JSONDecodeError("Extra data", line, end)
        except UnicodeDecodeError as error:
            return not_utf8(error)
        except json.JSONDecodeError as error:
            cause = f"{_cause(error)}: column {error.pos + 1}"
            return RecordError(f"not valid JSON ({cause})", "broken JSON")
        except ValueError:
            return RecordError("a number has thousands of digits", "broken JSON")
        except RecursionError:
            return too_deep()
        # Counting brackets is far quicker than walking the record to find its depth.
        is_shallow = end <= 2 * MAX_DEPTH or line.count("[") + line.count("{") <= MAX_DEPTH
        if is_shallow and type(value) is dict and not self._saw_duplicate:
            return value
        return self.record(value)


def _cause(error: json.JSONDecodeError) -> str:
    if error.doc.startswith(_COMMENT_STARTS, error.pos):
        return "a comment or a Markdown fence"
    return error.msg.removesuffix(" at")


def _first_bad_cell(value: object) -> BadCell | None:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return next(filter(None, map(_first_bad_cell, value)), None)
    return value if isinstance(value, BadCell) else None


class _Scanner:
    """Parses one value at a time from a window on the text, and counts lines."""

    def __init__(self, name: str, stream: BinaryIO, parser: _Parser) -> None:
        self.name = name
        self.line = 1
        self._stream = stream
        self._parser = parser
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._text = ""
        self._position = 0

    def _read_more(self) -> bool:
        left = len(self._text) - self._position
        if left > streams.MAX_RECORD:
            raise streams.too_large(self.name)
        # Doubling keeps the time for a huge value linear.
        data = self._stream.read(min(max(MB, left), streams.MAX_RECORD + 1 - left))
        try:
            more = self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            line = self.line + self._text.count("\n", self._position)
            line += data.count(b"\n", 0, error.start)
            raise DataError(f"{self.name}, line {line}: {not_utf8(error)}.") from None
        if data:
            self._text = self._text[self._position :] + more
            self._position = 0
        return bool(data)

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _broken(self, cause: str) -> DataError:
        return DataError(
            f"{self.name}, line {self.line}: the JSON is broken or cut short ({cause}). "
            "Mend the file, or pass --format jsonl if it holds one record a line."
        )

    def peek(self) -> str:
        """Go to the next character that is not blank and return it, or '' at the end."""
        while True:
            match = _NOT_BLANK.search(self._text, self._position)
            if match:
                self._move_to(match.start())
                return match[0]
            self._move_to(len(self._text))
            if not self._read_more():
                return ""

    def take(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def value(self) -> Located:
        self.peek()
        while True:
            near_end = len(self._text) - 16  # a number or an escape may go on past the window
            try:
                value, end = self._parser.decode(self._text, self._position)
            except RecursionError:
                raise DataError(f"{self.name}, line {self.line}: {too_deep()}.") from None
            except json.JSONDecodeError as error:
                may_go_on = error.pos > near_end or error.msg.startswith("Unterminated")
                if may_go_on and self._read_more():
                    continue
                self._move_to(error.pos)
                raise self._broken(_cause(error)) from None
            if end <= near_end or not self._read_more():
                line = self.line
                self._move_to(end)
                return line, value

    def elements(self) -> Iterator[Located]:
        """Yield the values of the array whose opening bracket was just taken."""
        while not self.take("]"):
            yield self.value()
            if not self.take(",") and self.peek() != "]":
                raise self._broken("Expecting ',' or ']'")


def _opens_a_conversation(value: object) -> bool:
    if not isinstance(value, dict) or any(map(_NAMES_A_THREAD.search, value)):
        return False
    return value.keys() >= {"role", "content"} or value.keys() >= {"from", "value"}


def _array(scanner: _Scanner) -> Iterator[Located]:
    """Yield an array's elements, or the array itself if it is one conversation."""
    line = scanner.line
    elements = scanner.elements()
    head = list(islice(elements, 1))
    if head and _opens_a_conversation(head[0][1]):
        head += islice(elements, _MOST_TURNS)
        if len(head) <= _MOST_TURNS:
            head = [(line, [turn for _, turn in head])]
    yield from chain(head, elements)


def _holds_records(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return isinstance(value[0], dict) and not is_turn(value[0])


def _outweighs_the_text(records: list[object], whole: Record) -> bool:
    """Say whether an object's own text is only a note beside these records."""
    text = whole.get("text", whole.get("content"))
    cells = (cell for record in records if isinstance(record, dict) for cell in record.items())
    size = sum(len(str(value)) for key, value in cells if _CONTENT_KEYS.fullmatch(key))
    return isinstance(text, str) and size > 2 * len(text)


def _wrapper_key(file: Input, whole: object) -> str | None:
    """Return the key of the records in a file's only value, or None if that is the record."""
    if not isinstance(whole, dict):
        return None
    for key, value in whole.items():
        if isinstance(value, BadCell) and _WRAPPER_KEYS.fullmatch(key):
            raise DataError(f"{file.name}: {value.message}. Give each list a key of its own.")
    lists = [key for key, value in whole.items() if _holds_records(value)]
    keys: list[str] = [key for key in lists if _WRAPPER_KEYS.fullmatch(key) or len(whole) == 1]
    if keys:  # and any other list of the same records
        columns = whole[keys[0]][0].keys()
        keys += [key for key in lists if key not in keys and whole[key][0].keys() == columns]
    elif ".jsonl" not in file.name.lower():
        keys = [key for key in lists if _outweighs_the_text(whole[key], whole)]
    if not keys or any(map(is_conversation, whole.values())):
        return None
    own_columns = {key.strip().lower() for key in whole.keys() - whole[keys[0]][0].keys()}
    if own_columns & file.options.flagged_columns():
        return None
    content = [key for key in whole if _CONTENT_KEYS.fullmatch(key.strip())]
    is_a_line = ".jsonl" in file.name.lower() and not any(map(_SHARED_KEYS.fullmatch, content))
    if content == keys or (content and is_a_line):
        return None
    if content or len(keys) > 1:
        raise DataError(
            f"{file.name} is one object, which has {', '.join(content + keys)}. Pass --json-field "
            f"{keys[0]} to read that list and leave the rest out, or --json-field . to read the "
            "object as one record, which --record-fn can reshape."
        )
    return keys[0]


def _named_records(file: Input, line: int, whole: object, path: str) -> list[object]:
    """Return the list that --json-field names, by its key or a dotted path."""
    value = whole
    for key in [path] if isinstance(whole, dict) and path in whole else path.split("."):
        if not isinstance(value, dict) or key not in value:
            keys = f" Its keys are: {', '.join(value):.300}." if isinstance(value, dict) else ""
            raise DataError(f"{file.name}, line {line} has no {key!r} for --json-field.{keys}")
        value = value[key]
        if isinstance(value, BadCell):
            raise DataError(f"{file.name}, line {line}: {value.message}.")
    if not isinstance(value, list):
        raise DataError(f"{file.name}, line {line}: --json-field {path} does not name a list.")
    return value


def _values(file: Input, scanner: _Scanner) -> Iterator[Located]:
    path = file.options.json_field
    is_first = True
    while scanner.peek():
        if path is None and scanner.take("["):
            yield from _array(scanner)
        else:
            line, value = scanner.value()
            if path is None and is_first and not scanner.peek():
                path = _wrapper_key(file, value)
                if path is not None:
                    file.note(f"Only the list {path!r} was read")
            if path in (None, _WHOLE):
                yield line, value
            else:
                yield from enumerate(_named_records(file, line, value, str(path)), 1)
            scanner.take(",")
        is_first = False


def _read_values(file: Input, stream: BinaryIO) -> Reader:
    """Number records by their first line, but never twice alike: one long line counts records."""
    parser = _Parser()
    number = 0
    for line, value in _values(file, _Scanner(file.name, stream, parser)):
        number = max(line, number + 1)
        yield number, parser.record(value)
    return number


def _read_lines(file: Input, stream: BinaryIO) -> Reader:
    parse = _Parser().line
    number = 0
    for number, line in enumerate(streams.lines(file.name, stream), 1):
        record = parse(line)
        if record is not None:
            yield number, record
    return number


def _holds_lines(file: Input, raw: BinaryIO) -> bool:
    """Tell JSON lines from other JSON by the first two lines, whatever the file is called."""
    if file.options.json_field not in (None, _WHOLE):
        return False
    if file.options.format == "jsonl":
        return True
    stream = utf8(file, raw)
    first = next(filter(bytes.strip, iter(partial(stream.readline, MB), b"")), b"")
    is_array = first.lstrip().startswith(b"[")
    rest = streams.lines(file.name, stream)
    if not first.endswith(b"\n"):
        if is_array:
            return False
        first += next(rest, b"")
    first = first.strip()
    second = next(filter(bytes.strip, rest), b"").strip()
    if is_array:
        return first.endswith(b"]") and second.startswith((b"[", b"{", b'"'))
    if first.startswith(b"```") or first.endswith(b"["):
        return False
    if not second:  # a lone object may be a wrapper, and a broken one is a bad line
        return b"[" not in first or isinstance(_Parser().line(first), RecordError)
    return second.startswith(b"{") or not first.endswith((b"{", b","))


def read(file: Input, raw: BinaryIO) -> Reader:
    text.require_text(file, raw)
    read_stream = _read_lines if _holds_lines(file, raw) else _read_values
    return read_stream(file, utf8(file, raw))


def split(file: Input, raw: BinaryIO, target: int) -> list[Section] | None:
    return text.split_at_lines(file, raw, target) if _holds_lines(file, raw) else None


def read_section(file: Input, raw: BinaryIO, section: Section) -> Reader:
    return _read_lines(file, streams.stream_of(streams.section_chunks(file, raw, section)))
