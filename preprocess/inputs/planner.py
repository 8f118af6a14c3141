"""Cut inputs into pieces and bundle those into tasks, from the inputs and options alone.

Each task writes its own shards, so a change to these cuts changes the fingerprints of stores.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import orjson
import xxhash

from h5store.core.samples import as_numpy
from h5store.errors import RecordError
from h5store.preprocess.inputs.formats.registry import FORMATS
from h5store.preprocess.inputs.input import (
    MB,
    Input,
    Notices,
    Numbered,
    Reader,
    ReadOptions,
    Section,
)
from h5store.preprocess.inputs.reading import Reading, read_file, records
from h5store.preprocess.inputs.selection import ARCHIVE
from h5store.preprocess.inputs.streams import COMPRESSED, digest_of, opened, section_chunks

_MAX_TASK = 512 * MB
_MAX_READ_AHEAD = 32 * MB
_COMPRESSION_RATIO = 4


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
    def start(self) -> int:
        """Tells it from the file's other pieces, and is 0 for the first."""
        return self.section.start - self.section.origin if self.section else 0

    @property
    def local(self) -> bool:
        return self.file.filesystem is None

    def digest(self) -> str:
        return digest_of(self.file, self.section)

    def _read(self, notices: Notices) -> Reader:
        file = replace(self.file, notices=notices)
        with opened(file) as raw:
            if self.section is None:
                return (yield from read_file(file, raw))
            read_section = FORMATS[file.format].read_section
            assert read_section
            return (yield from read_section(file, raw, self.section))

    def read(self) -> Reading:
        notices = Notices()
        return Reading(self._read(notices), notices)

    def lines_before(self) -> int:
        section = self.section
        if section is None or section.start == section.origin:
            return 0
        before = replace(section, start=section.origin, end=section.start)
        if section.row_groups:
            before = replace(before, row_groups=range(section.row_groups.start), rows=0)
        return replace(self, section=before).count_lines()

    def count_lines(self) -> int:
        """Count a section's lines the quickest way. One that no line break ends is not counted."""
        section = self.section
        assert section
        if section.row_groups:
            return section.rows or self.read().count_lines()
        with opened(self.file) as raw:
            chunks = section_chunks(self.file, raw, section)
            arrays = (np.frombuffer(chunk, np.uint8) for chunk in chunks)
            return sum(int(np.count_nonzero(array == ord("\n"))) for array in arrays)


@dataclass
class RecordsPiece:
    """Records that were read while planning, from an input that has no places to start at."""

    input: int
    name: str
    start: int  # the input's lines before this piece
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
        return self.start

    def count_lines(self) -> int:
        return self.lines


Piece = FilePiece | RecordsPiece


def hash_record(state: xxhash.xxh3_128, line: int, record: object) -> int:
    """Hash a numbered record by its content, and return about how many bytes it holds."""
    blobs: list[bytes] = []

    def as_json(value: Any) -> object:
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


def _in_pieces(index: int, input: Input, numbered: Iterable[Numbered]) -> Iterator[RecordsPiece]:
    """Fill pieces with records. They grow as the input goes on, as its size may be unknown."""
    piece = RecordsPiece(index, input.name, 0)
    state = xxhash.xxh3_128()
    done = 0
    full = MB
    for line, record in numbered:
        if piece.weight >= full:
            piece.hashed = state.hexdigest()
            piece.lines = line - 1 - piece.start
            yield piece
            done += piece.weight
            full = min(math.isqrt(done * MB), _MAX_READ_AHEAD)
            piece = RecordsPiece(index, input.name, line - 1)
            state = xxhash.xxh3_128()
        piece.lines = line - piece.start
        piece.records.append((piece.lines, record))
        piece.weight += hash_record(state, piece.lines, record)
    piece.hashed = state.hexdigest()
    piece.notices = input.notices  # only now are they complete
    yield piece


def _read_ahead(index: int, input: Input, limit: int | None) -> Iterator[RecordsPiece]:
    input = replace(input, notices=Notices())
    with opened(input) if input.rows is None else nullcontext() as raw:
        ended = False

        def numbered() -> Iterator[Numbered]:
            nonlocal ended
            yield from records(input) if raw is None else read_file(input, raw)
            ended = True

        done = 0  # the sizes add up to the input's own, where that is known
        for piece in _in_pieces(index, input, islice(numbered(), limit)):
            reached = done + piece.weight if raw is None else max(done, raw.tell())
            if input.size:
                reached = input.size if ended else min(reached, input.size)
            piece.size = reached - done
            done = reached
            yield piece


def _weight(input: Input) -> int:
    """Estimate an input's size once it is decompressed."""
    if input.name.lower().endswith((*COMPRESSED, ".zip", ".tgz")):
        return input.size * _COMPRESSION_RATIO
    return input.size


def total_weight(inputs: Sequence[Input]) -> int:
    return sum(map(_weight, inputs))


def _task_weight(total: int) -> int:
    """The count and the size of tasks both grow as the square root: 75 MB makes 17 of 4 MB."""
    return MB if total <= MB else min(math.isqrt(total * MB) // 2, _MAX_TASK)


def pieces_of(index: int, input: Input, total: int) -> Iterable[Piece]:
    """Cut one input, as a job does whose inputs have this `total_weight`."""
    target = _task_weight(total)
    if input.rows is not None:
        return _read_ahead(index, input, None)
    if _weight(input) <= target:
        return [FilePiece(index, input)]
    if input.format != ARCHIVE:
        format = FORMATS[input.format]
        if not format.has_columns and input.options.text_unit == "file":  # a single document
            return [FilePiece(index, input)]
        if format.split:
            with opened(input) as raw:
                sections = format.split(input, raw, target)
            if sections is not None:
                return [FilePiece(index, input, section) for section in sections]
    if _weight(input) > total / 8:  # as one task, it would keep the other workers waiting
        return _read_ahead(index, input, None)
    return [FilePiece(index, input)]


def _first_records(inputs: Sequence[Input], limit: int) -> Iterator[Piece]:
    for index, input in enumerate(inputs):
        if limit:
            for piece in _read_ahead(index, input, limit):
                limit -= len(piece.records)
                yield piece


def _bundled(pieces: Iterable[Piece], target: int) -> Iterator[list[Piece]]:
    task: list[Piece] = []
    task_weight = 0
    for piece in pieces:
        if isinstance(piece, RecordsPiece):
            is_whole_input = piece.weight < MB and not piece.start
            weight, full = piece.weight, MB
        else:
            is_whole_input = piece.section is None
            weight, full = _weight(piece.file), target
        if task and (not is_whole_input or task_weight + weight > full):
            yield task
            task, task_weight = [], 0
        if is_whole_input:
            task.append(piece)
            task_weight += weight
        else:
            yield [piece]
    if task:
        yield task


def plan(inputs: Sequence[Input], options: ReadOptions) -> Iterator[list[Piece]]:
    """Yield tasks in input order: one part of a big input, or several small inputs whole."""
    total = total_weight(inputs)
    target = _task_weight(total)
    if options.limit:
        return _bundled(_first_records(inputs, options.limit), target)
    by_input = (pieces_of(index, input, total) for index, input in enumerate(inputs))
    return _bundled(chain.from_iterable(by_input), target)
