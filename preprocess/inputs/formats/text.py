"""Plain text, as one document a file, a paragraph or a line."""

import math
import re
from functools import partial
from itertools import groupby
from typing import BinaryIO

from h5store.errors import DataError, RecordError
from h5store.preprocess.inputs import streams
from h5store.preprocess.inputs.input import MB, Input, Reader, Record, Section
from h5store.preprocess.inputs.streams import BINARY, is_binary, not_utf8, utf8

_SAMPLE = 4096
_NAMED_AS_TEXT = re.compile(r"\.(txt|text|raw)(\.\w+)?$", re.IGNORECASE)
_JSON_OBJECT = re.compile(rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def refuse_stand_ins(file: Input, head: bytes) -> None:
    """Refuse files that read as text, but are not the text that they stand for."""
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise DataError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if re.match(rb"WARC/\d+\.\d+\r?\n", head) and not file.options.format:
        raise DataError(
            f"{file.name} is a WARC file, with headers around each page. Extract the text of its "
            "pages into JSON lines first, with a tool such as warcio."
        )


def start_of(file: Input, raw: BinaryIO) -> bytes:
    """Return the first bytes of a file's text, as UTF-8. Refuse a stand-in."""
    head = utf8(file, raw).read(_SAMPLE)
    refuse_stand_ins(file, head)
    return head


def require_text(file: Input, raw: BinaryIO) -> None:
    """Refuse a file of records that is not text."""
    if is_binary(start_of(file, raw)):
        raise DataError(f"{file.name}: {BINARY}.")


def _is_text(file: Input, raw: BinaryIO) -> bool:
    """Tell a document from binary data, and refuse what only passes for a document."""
    head = start_of(file, raw)
    if _JSON_OBJECT.match(head) and _NAMED_AS_TEXT.search(file.name) and not file.options.format:
        raise DataError(
            f"{file.name} is named as text, but holds JSON. Pass --format json to read its "
            "records, or --format text to train on it as it is."
        )
    return not is_binary(head)


def read(file: Input, raw: BinaryIO) -> Reader:
    if not _is_text(file, raw):
        yield 1, RecordError(BINARY, "binary file")
        return 1
    stream = utf8(file, raw)
    readers = {"file": _read_whole, "line": _read_lines, "paragraph": _read_paragraphs}
    return (yield from readers[file.options.text_unit](file, stream))


def _document(data: bytes | bytearray) -> Record | RecordError:
    data = data.replace(b"\r\n", b"\n")
    try:
        return {"text": data.decode().removeprefix("\ufeff")}
    except UnicodeDecodeError as error:
        return not_utf8(error)


def _read_whole(file: Input, stream: BinaryIO) -> Reader:
    if file.size > streams.MAX_RECORD:
        raise streams.too_large(file.name)
    data = bytearray()
    for chunk in iter(partial(stream.read, streams.HEAD), b""):
        data += chunk
        if len(data) > streams.MAX_RECORD:
            raise streams.too_large(file.name)
    if not data or data.isspace():
        file.note("Empty")
    yield 1, _document(data)
    line_feeds = data.count(b"\n")
    return line_feeds if data.endswith(b"\n") else line_feeds + 1


def _read_lines(file: Input, stream: BinaryIO) -> Reader:
    number = 0
    for number, line in enumerate(streams.lines(file.name, stream), 1):
        if not line.isspace():
            yield number, _document(line.rstrip(b"\r\n"))
    return number


def _read_paragraphs(file: Input, stream: BinaryIO) -> Reader:
    number = 0
    for is_blank, lines in groupby(streams.lines(file.name, stream), bytes.isspace):
        first = number + 1
        data = bytearray()
        for line in lines:
            number += 1
            data += line
            if len(data) > streams.MAX_RECORD:
                raise streams.too_large(file.name)
        if not is_blank:
            yield first, _document(data.rstrip(b"\r\n"))
    return number


def split(file: Input, raw: BinaryIO, target: int) -> list[Section] | None:
    if file.options.text_unit != "line":
        return None
    return split_at_lines(file, raw, target) if _is_text(file, raw) else None


def split_at_lines(file: Input, raw: BinaryIO, target: int) -> list[Section] | None:
    if utf8(file, raw) is not raw:
        return None
    origin = start = raw.tell()  # past any byte-order mark
    step = math.ceil(file.size / math.ceil(file.size / target))
    sections: list[Section] = []
    while start < file.size:
        raw.seek(min(start + step, file.size))
        rest_of_line = raw.readline(MB)
        while rest_of_line and not rest_of_line.endswith(b"\n"):
            rest_of_line = raw.readline(MB)
        end = min(raw.tell(), file.size)
        size = end - start if sections else end
        sections.append(Section(start, end, size, origin))
        start = end
    return sections


def read_section(file: Input, raw: BinaryIO, section: Section) -> Reader:
    return _read_lines(file, streams.stream_of(streams.section_chunks(file, raw, section)))
