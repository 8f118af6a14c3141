"""Read a whole input: a file in any format, records in memory, or a zip or tar as a folder."""

import io
import posixpath
import shutil
import tarfile
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import IO, BinaryIO, NamedTuple, Self, cast

from h5store.errors import DataError, RecordError, UsageError
from h5store.preprocess.inputs import selection
from h5store.preprocess.inputs.formats.registry import FORMATS
from h5store.preprocess.inputs.input import (
    MB,
    Input,
    Notice,
    Notices,
    Numbered,
    Reader,
    Record,
    as_record,
)
from h5store.preprocess.inputs.selection import ARCHIVE
from h5store.preprocess.inputs.streams import HEAD, decompressed, opened, read_errors

_PEEK_PAST = 1000  # bad records; a file with nothing else is not searched to its end
_MOST_LINKS = 8  # from one to the next


@dataclass
class Reading:
    """One pass over (line, record) pairs. After it, `lines` and `notices` are complete."""

    reader: Reader
    notices: Notices
    lines: int = 0

    def __iter__(self) -> Iterator[Numbered]:
        self.lines = yield from self.reader

    def count_lines(self) -> int:
        for _ in self:
            pass
        return self.lines


def read_file(file: Input, raw: BinaryIO) -> Reader:
    read = read_archive if file.format == ARCHIVE else FORMATS[file.format].read
    reader = read(file, raw)
    try:
        first = next(reader)
    except StopIteration as end:
        file.note("Gave no record")
        return int(end.value)
    yield first
    return (yield from reader)


def _numbered(rows: Iterable[object]) -> Iterator[Numbered]:
    return enumerate(map(as_record, rows), 1)


def records(input: Input) -> Iterator[Numbered]:
    """Yield (line, record) for one whole input, with a RecordError in place of a bad record."""
    if input.rows is not None:
        yield from _numbered(input.rows)
    else:
        with opened(input) as raw:
            yield from read_file(replace(input, notices=Notices()), raw)


def look_ahead(inputs: Sequence[Input], count: int) -> list[tuple[int, int, Record]]:
    """Return the first `count` good records, each after its input's number and its line.

    A one-shot iterable loses none of them.
    """
    numbered = (
        (number, *item)
        for number, input in enumerate(inputs)
        for item in (records(input) if input.rows is None else _numbered(input.rows.preview()))
    )
    searched = islice(islice(numbered, inputs[0].options.limit), count + _PEEK_PAST)
    good = ((n, line, record) for n, line, record in searched if isinstance(record, dict))
    return list(islice(good, count))


def read_once(inputs: Sequence[Input]) -> bool:
    """Say whether an input is a generator, so that no first pass can be made."""
    return any(input.rows and input.rows.once for input in inputs)


def report(inputs: Sequence[Input], from_reading: Iterable[Notice] = ()) -> list[str]:
    """Return the notes about files, for a store's summary."""
    notices = Notices()
    for input in inputs:
        notices.extend(input.notices)
    notices.extend(from_reading)
    return list(map(str, notices))


class _Member(NamedTuple):
    path: str
    size: int
    content: AbstractContextManager[BinaryIO]  # which is opened when it is entered
    link: str | None = None  # the path that it leads to, from the top of the archive


@contextmanager
def _seekable_copy(stream: IO[bytes]) -> Iterator[BinaryIO]:
    """Readers look at a file's start twice, and a compressed tar cannot go back."""
    with tempfile.SpooledTemporaryFile(32 * MB) as copy:
        shutil.copyfileobj(stream, copy, MB)
        copy.seek(0)
        yield cast(BinaryIO, copy)


def _link(path: str, folder: str, target: str) -> _Member:
    return _Member(path, 0, io.BytesIO(), posixpath.normpath(posixpath.join(folder, target)))


def _zip_members(raw: BinaryIO) -> Iterator[_Member]:
    @contextmanager
    def open_member(info: zipfile.ZipInfo) -> Iterator[BinaryIO]:
        with io.BufferedReader(cast(io.RawIOBase, archive.open(info)), HEAD) as stream:
            yield stream

    with zipfile.ZipFile(raw) as archive:
        for info in sorted(archive.infolist(), key=lambda info: info.filename):
            path = info.filename.removeprefix("./")
            if info.external_attr >> 28 == 0o12:
                yield _link(path, posixpath.dirname(path), archive.open(info).read(HEAD).decode())
            elif not info.is_dir():
                yield _Member(path, info.file_size, open_member(info))


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a cut or damaged header for the end of the archive."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        try:
            return super().frombuf(buf, encoding, errors)
        except tarfile.HeaderError:
            if buf != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("the archive is cut short or damaged") from None
            raise


def _tar_members(stream: BinaryIO) -> Iterator[_Member]:
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictHeader) as archive:
        for info in archive:
            path = info.name.removeprefix("./")
            if info.isfile():
                content = cast(IO[bytes], archive.extractfile(info))
                yield _Member(path, info.size, _seekable_copy(content))
            elif not info.isdir():  # a hard link starts from the top, and a device leads nowhere
                yield _link(path, posixpath.dirname(path) if info.issym() else "", info.linkname)
        # Reading on checks the compression's checksum, and finds a second archive added by `cat`.
        for chunk in iter(partial(archive.fileobj.read, HEAD), b""):
            if chunk.strip(b"\0"):
                raise tarfile.ReadError("more data follows the end of the archive")


def _members(archive: Input, raw: BinaryIO) -> Iterator[_Member]:
    is_zip = decompressed(archive, raw).read(4) in (b"PK\3\4", b"PK\5\6")
    stream = decompressed(archive, raw)
    if not is_zip:
        yield from _tar_members(stream)
    elif stream is raw:
        yield from _zip_members(raw)
    else:
        with _seekable_copy(stream) as copy:
            yield from _zip_members(copy)


def _with_format(file: Input, raw: BinaryIO) -> Input:
    format = selection.format_by_name(file.name, file.options)
    format = format or selection.format_by_content(file, raw)
    if format == selection.ARCHIVE:
        raise UsageError(f"{file.name} is an archive inside an archive. Unpack the outer one.")
    return replace(file, format=format)


def _read_member(file: Input, raw: BinaryIO, lines_before: int) -> Reader:
    """Lines run on from one file to the next. Return the number of this one's last."""
    reading, last = Reading(read_file(file, raw), file.notices), 0
    for last, record in reading:
        if isinstance(record, RecordError):
            record = RecordError(f"in {file.name}, line {last}: {record}", record.reason)
        yield lines_before + last, record
    return lines_before + max(reading.lines, last)


def _members_and_links(archive: Input, raw: BinaryIO) -> Iterator[_Member]:
    """Yield the files, and then the links as the files that they lead to, in a second pass."""
    links: dict[str, str] = {}
    for member in _members(archive, raw):
        if member.link is None:
            yield member
        else:
            links[member.path] = member.link
    waiting = defaultdict(list)  # by the path of their file
    for path, target in links.items():
        for _ in range(_MOST_LINKS):
            target = links.get(target, target)
        if selection.reason_to_leave_out(path, archive.options):
            yield _Member(path, 0, io.BytesIO())  # only to be named
        else:
            waiting[target].append(path)
    for member in _members(archive, raw) if waiting else ():
        if member.path in waiting and member.link is None:
            with member.content as stream:
                for path in waiting.pop(member.path):
                    yield _Member(path, member.size, nullcontext(stream))
    if waiting:
        raise DataError(
            f"{archive.name}/{next(iter(waiting.values()))[0]} is a link to no file inside the "
            "archive. Unpack the archive, or choose the other files with --include."
        )


def read_archive(archive: Input, raw: BinaryIO) -> Reader:
    contents = selection.Contents(archive.name, archive.options)
    files = []
    lines = 0
    for member in _members_and_links(archive, raw):
        name = f"{archive.name}/{member.path}"
        left_out = selection.reason_to_leave_out(member.path, archive.options)
        if left_out and left_out[0] == selection.IMAGES and not archive.options.include:
            raise UsageError(
                f"{name} is an image, and records cannot name one inside an archive. Unpack it to "
                "train on its images, or pass --include '*' to read the other files without them."
            )
        if left_out:
            archive.notices.note(name, *left_out)
            continue
        file = Input(name, member.size, "", archive.options, notices=archive.notices)
        with read_errors(name), member.content as stream:
            file = _with_format(file, stream)
            contents.add(file)
            lines = yield from _read_member(file, stream, lines)
        files.append(file)
    if len({file.name for file in files}) < len(files):
        raise DataError(
            f"{archive.name} holds two files of one name. Unpack it, and name the folder."
        )
    contents.finish()
    selection.refuse_held_out_files(files)
    selection.refuse_copies(files)
    return lines
