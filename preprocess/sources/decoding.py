"""Turn a file's bytes into UTF-8 with line feeds, and tell text from binary data."""

import codecs
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

from h5store.errors import DataError, RecordError
from h5store.preprocess.sources.inputs import Input
from h5store.preprocess.sources.streams import HEAD, decompressed, stream_of

ENCODING_ADVICE = "name the file's encoding with --encoding, such as cp1252, gb18030 or utf-16-le"
BINARY = f"the file holds binary data, not text. If it is text, {ENCODING_ADVICE}"

_SAMPLE = 4096
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_BINARY_CONTROLS = bytes(byte for byte in range(32) if byte not in b"\a\b\t\n\v\f\r\x1a\x1b")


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


def start_of(file: Input, raw: BinaryIO) -> bytes:
    """Return the first bytes of a file's text, as UTF-8."""
    return utf8(file, raw).read(_SAMPLE)
