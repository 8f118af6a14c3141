"""A file's bytes: local or remote, decompressed, turned into UTF-8, and split into lines."""

import bz2
import codecs
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from http.client import responses
from itertools import chain
from typing import Any, BinaryIO, NamedTuple, TypeVar

import xxhash

from h5store.errors import DataError, Error, RecordError
from h5store.preprocess.inputs.input import MB, Input, Section
from h5store.storage import retries
from h5store.urls import redact

HEAD = 1 << 16  # the bytes that guesses are made from
# Preparing one record takes up to about 18 times its size in memory.
MAX_RECORD = min(1 << 30, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 32)
COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
ENCODING_ADVICE = "name the file's encoding with --encoding, such as cp1252, gb18030 or utf-16-le"
BINARY = f"the file holds binary data, not text. If it is text, {ENCODING_ADVICE}"

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_BINARY_CONTROLS = bytes(byte for byte in range(32) if byte not in b"\a\b\t\n\v\f\r\x1a\x1b")
T = TypeVar("T")


class _Codec(NamedTuple):
    magic: bytes
    decompressor: Callable[[], Any]
    step: int  # how much to feed it at once, for its output to stay bounded


def _zstd() -> Any:
    import zstandard

    return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()


_CODECS = [
    _Codec(rb"\x1f\x8b", partial(zlib.decompressobj, 31), 1 << 16),
    _Codec(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd, 1 << 12),
    _Codec(rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.BZ2Decompressor, 1 << 7),
    _Codec(rb"\xfd7zXZ\x00", lzma.LZMADecompressor, 1 << 14),
]


class _ChunkStream(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        left = self._left or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(left))
        buffer[:count] = left[:count]
        self._left = left[count:]
        return count


def stream_of(chunks: Iterable[bytes]) -> BinaryIO:
    return io.BufferedReader(_ChunkStream(chunks), HEAD)


def too_large(name: str) -> DataError:
    return DataError(
        f"{name}: a record is larger than {MAX_RECORD // MB:,} MB, the limit for this machine's "
        "memory. Split it into several, as --text-unit paragraph does for a text file."
    )


def out_of_memory(name: str) -> DataError:
    return DataError(
        f"{name}: a record is too large for the memory that this process may use. Split it into "
        "several, or allow more memory."
    )


@contextmanager
def read_errors(name: str, advice: str = "Check that it is whole and readable.") -> Iterator[None]:
    """Turn what a file system, codec or parser raises, which has no common base, into ours."""
    try:
        yield
    except Error:
        raise
    except MemoryError:
        raise out_of_memory(name) from None
    except Exception as error:
        cause = redact(f"{type(error).__name__}: {error}")
        raise DataError(f"{name} cannot be read ({cause}). {advice}") from None


@contextmanager
def opened(file: Input) -> Iterator[BinaryIO]:
    """Open the bytes as they are stored."""
    with read_errors(file.name):
        stream: BinaryIO
        if file.filesystem is None:
            stream = io.BufferedReader(io.FileIO(file.path), HEAD)
        else:
            stream = io.BufferedReader(_RemoteFile(file), 4 * MB)
        with stream:
            yield stream


def section_chunks(file: Input, raw: BinaryIO, section: Section) -> Iterator[bytes]:
    """Yield a section's bytes, after any schema that it takes to read them."""
    yield section.schema
    start, end = raw.seek(section.start), section.end
    while start < end:
        chunk = raw.read(min(MB, end - start))
        if not chunk:
            raise DataError(f"{file.name} shrank while it was read. Run again when it is whole.")
        start += len(chunk)
        yield chunk


def digest_of(file: Input, section: Section | None = None) -> str:
    """Hash a file's bytes as they are stored, or those of one section."""
    state = xxhash.xxh3_128()
    with opened(file) as raw:
        whole = iter(partial(raw.read, MB), b"")
        for chunk in section_chunks(file, raw, section) if section else whole:
            state.update(chunk)
    return state.hexdigest()


def _cut_short(name: str) -> DataError:
    return DataError(f"{name}: the compressed data is cut short. Copy or download it again.")


def _decompress(name: str, raw: BinaryIO, codec: _Codec) -> Iterator[bytes]:
    # The libraries' own file objects pass over a cut frame or a damaged later member in silence.
    member = None
    for data in iter(partial(raw.read, codec.step), b""):
        while data:
            if member is None:
                data = data.lstrip(b"\0")  # zeros may pad a member
                if not data:
                    break
                member = codec.decompressor()
            yield member.decompress(data)
            if not member.eof:
                break
            data, member = member.unused_data, None
    if member is not None:
        raise _cut_short(name)


def decompressed(file: Input, raw: BinaryIO) -> BinaryIO:
    """Return the content from its start: `raw` itself if it is not compressed."""
    raw.seek(0)
    head = raw.read(10)
    raw.seek(0)
    for codec in _CODECS:
        if re.match(codec.magic, head):
            return stream_of(_decompress(file.name, raw, codec))
    if len(head) < 10 and file.name.lower().endswith(COMPRESSED):
        raise _cut_short(file.name)
    return raw


def lines(name: str, stream: BinaryIO) -> Iterator[bytes]:
    """Split at line feeds alone: U+2028 and its kin are text."""
    for line in iter(partial(stream.readline, MAX_RECORD + 1), b""):
        if len(line) > MAX_RECORD:
            raise too_large(name)
        yield line


def not_utf8(error: UnicodeDecodeError) -> RecordError:
    byte = error.object[error.start]
    return RecordError(f"byte 0x{byte:02x} is not UTF-8: {ENCODING_ADVICE}", "not UTF-8")


def is_binary(head: bytes) -> bool:
    """Judge the start of what should be UTF-8. A stray control character is still text."""
    controls = len(head) - len(head.translate(None, _BINARY_CONTROLS))
    if controls <= max(2, len(head) // 50):
        return False
    is_utf8 = "\ufffd" not in head.decode(errors="replace")[:-1]  # it may end inside a character
    return controls > 0.3 * len(head) or (b"\0" in head and not is_utf8)


def _transcode(name: str, chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
    except UnicodeError as error:
        raise DataError(f"{name} is not {encoding} text ({error}): {ENCODING_ADVICE}.") from None


def utf8(file: Input, raw: BinaryIO, is_table: bool = False) -> BinaryIO:
    """Return the text from its start as UTF-8: `raw` itself if it is stored that way."""
    stream = decompressed(file, raw)
    head = stream.read(HEAD)
    mark = next(filter(head.startswith, _BYTE_ORDER_MARKS), b"")
    encoding = _BYTE_ORDER_MARKS.get(mark) or file.options.encoding or "utf-8"
    # Lines may end in CR alone. A table saved that way still has line feeds inside its cells.
    start = head.partition(b"\n")[0] if is_table else head
    ends_with_cr = b"\n" not in start and b"\r" in start.rstrip(b"\r\0")
    if stream is raw and encoding == "utf-8" and not ends_with_cr:
        raw.seek(len(mark))
        return raw
    chunks: Iterable[bytes] = chain([head[len(mark) :]], iter(partial(stream.read, HEAD), b""))
    if encoding != "utf-8":
        chunks = _transcode(file.name, chunks, encoding)
    if ends_with_cr:
        chunks = (chunk.replace(b"\r", b"\n") for chunk in chunks)
    return stream_of(chunks)


def requested(name: str, request: Callable[[], T], has_answered: bool) -> T:
    """Make a request with retries, and put a server's refusal in our own words."""
    try:
        return retries.retried(request, has_answered)
    except Exception as error:  # each storage library has its own classes
        status = retries.status_of(error)
        if status is None or isinstance(error, FileNotFoundError):
            raise
        if retries.is_final(error):
            advice = "Check the address and your access to it, or download the file first."
        else:
            advice = "Run the command again later: it keeps its finished tasks."
    answer = f"{status} {responses.get(status, '')}".strip()
    raise DataError(f"{name}: the server answered HTTP {answer}. {advice}")


class _RemoteFile(io.RawIOBase):
    """A remote file as ranged requests, so that a short reply cannot pass for its end."""

    def __init__(self, file: Input) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        end = min(start + len(buffer), self._file.size)
        if end <= start:
            return 0
        data = requested(self._file.name, lambda: self._fetch(start, end), has_answered=True)
        buffer[: len(data)] = data
        self._position = end
        return len(data)

    def _fetch(self, start: int, end: int) -> bytes:
        file = self._file
        data: bytes = file.filesystem.cat_file(file.path, start=start, end=end)
        if len(data) == file.size:  # some web servers ignore ranges
            data = data[start:end]
        if len(data) != end - start:
            raise OSError(f"asked for {end - start} bytes and got {len(data)}")
        return data
