"""The pieces of input that a task reads: all or part of a file, or records that were read ahead."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import orjson
import xxhash

from h5store.errors import RecordError
from h5store.format.columns import as_numpy
from h5store.preprocess.sources.formats.registry import FORMATS
from h5store.preprocess.sources.inputs import MB, Input, Numbered, Reader, Section
from h5store.preprocess.sources.notices import Notice, Notices
from h5store.preprocess.sources.reading import read_file
from h5store.preprocess.sources.streams import byte_range, opened


class Reading:
    """One pass over a piece's (line, record) pairs.

    After it, `lines` is how many it covered, and `notices` what it left out.
    """

    def __init__(self, reader: Reader, notices: Notices) -> None:
        self.lines = 0
        self._reader = reader
        self._notices = notices

    def __iter__(self) -> Iterator[Numbered]:
        self.lines = yield from self._reader

    @property
    def notices(self) -> list[Notice]:
        return list(self._notices)


@dataclass(frozen=True)
class FilePiece:
    """A whole file, or a section of it."""

    input: int
    file: Input
    section: Section | None = None

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def size(self) -> int:
        return self.section.size if self.section else self.file.size

    @property
    def local(self) -> bool:
        return self.file.filesystem is None

    def digest(self) -> str:
        state = xxhash.xxh3_128()
        with opened(self.file) as raw:
            chunks: Iterator[bytes] = iter(partial(raw.read, MB), b"")
            if self.section:
                state.update(self.section.schema)
                chunks = byte_range(self.file, raw, self.section.start, self.section.end)
            for chunk in chunks:
                state.update(chunk)
        return state.hexdigest()

    def _read(self, section: Section | None, notices: Notices) -> Reader:
        file = replace(self.file, notices=notices)
        with opened(file) as raw:
            if section is None:
                return (yield from read_file(file, raw))
            read_section = FORMATS[file.format].read_section
            assert read_section
            return (yield from read_section(file, raw, section))

    def read(self) -> Reading:
        notices = Notices()
        return Reading(self._read(self.section, notices), notices)

    def lines_before(self) -> int:
        section = self.section
        if section is None or section.start == section.origin:
            return 0
        if section.row_groups:
            groups = range(section.row_groups.start)
            before = replace(section, start=section.origin, end=section.start, row_groups=groups)
            return sum(1 for _ in self._read(before, Notices()))
        with opened(self.file) as raw:
            chunks = byte_range(self.file, raw, section.origin, section.start)
            return sum(chunk.count(b"\n") for chunk in chunks)


@dataclass
class RecordsPiece:
    """Records that were read while planning, from an input that has no places to start at."""

    input: int
    name: str
    before: int  # the input's lines before this piece
    size: int = 0
    weight: int = 0  # about the bytes in memory
    lines: int = 0
    hashed: str = ""
    records: list[Numbered] = field(default_factory=list, repr=False)
    notices: Notices = field(default_factory=Notices, repr=False)
    local = False

    def digest(self) -> str:
        return self.hashed

    def _read(self) -> Reader:
        yield from self.records
        return self.lines

    def read(self) -> Reading:
        return Reading(self._read(), self.notices)

    def lines_before(self) -> int:
        return self.before


Piece = FilePiece | RecordsPiece


def hash_record(state: xxhash.xxh3_128, line: int, record: Any) -> int:
    """Hash a numbered record by its content, and return about how many bytes it holds."""
    blobs: list[bytes] = []

    def as_json(value: Any) -> Any:
        if isinstance(value, (bytes, bytearray, memoryview)):
            blobs.append(bytes(value))
            return ["bytes", len(blobs[-1])]
        if hasattr(value, "getpalette"):  # a PIL image
            return [value.mode, value.size, value.getpalette(), value.tobytes()]
        if hasattr(value, "__array__"):
            array = as_numpy(value) if hasattr(value, "detach") else value.__array__()
            content = array.tolist() if array.dtype.hasobject else array.tobytes()
            return [str(array.dtype), array.shape, content]
        if isinstance(value, (set, frozenset)):
            return sorted(map(repr, value))
        return repr(value)

    if isinstance(record, RecordError):
        record = {"": repr(record)}
    try:
        text = orjson.dumps((line, record), as_json, orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError:  # lone surrogates and huge integers
        text = json.dumps((line, record), default=as_json, skipkeys=True).encode()
    for data in (text, *blobs):
        state.update(data)
    return len(text) + sum(map(len, blobs))
