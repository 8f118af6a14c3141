"""Records: the rows of format 1, and the blocks of format 2, which are like `concat` rows."""

import threading
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from h5store.core.runs import pad_runs
from h5store.core.samples import FLAG_OF, Tokens
from h5store.core.schema import TEXT, Schema

Records = NDArray[np.void]

_ZSTD_LEVEL = 3
_thread = threading.local()  # a decompressor serves one thread at a time


def block_tokens(compress: bool) -> int:
    """Short documents are read fastest from small blocks, and zstd does best with large ones."""
    return 2048 if compress else 512


def block_dtype(schema: Schema, tokens: int) -> np.dtype[np.void]:
    """Return the type of a block. One stream of blocks holds all of a layout's sequences."""
    ids = next((f.dtype for f in schema.fields if f.name.endswith("input_ids")), "uint16")
    token_types = any(field.name == "token_type_ids" for field in schema.fields)
    return Schema(layout="text", fields=TEXT.fields(ids, (tokens,), token_types)).dtype


def kept_flags(dtype: np.dtype[np.void]) -> int:
    """Return the bits of a token's flags that such blocks hold."""
    return sum(bit for name, bit in FLAG_OF.items() if name in (dtype.names or ()))


def to_records(
    dtype: np.dtype[np.void], count: int, sequences: Mapping[str, Tokens], pad_id: int = 0
) -> Records:
    """Pad some sequences, given by their prefixes, into records. All other fields are zero."""
    records = np.zeros(count, dtype)
    for prefix, (ids, flags, lengths) in sequences.items():
        stored = records[f"{prefix}input_ids"]
        stored[:] = pad_runs(ids, lengths, stored.shape[1], pad_id, dtype=stored.dtype)
        records[f"{prefix}length"] = lengths
        flags = pad_runs(flags, lengths, stored.shape[1], 0)
        for name, flag in FLAG_OF.items():
            if prefix + name in (dtype.names or ()):
                records[prefix + name] = np.packbits(flags & flag, -1)
    return records


def compress(blocks: memoryview, size: int) -> list[bytes]:
    """Return one zstd frame for each block of `size` bytes."""
    import zstandard

    compressor = zstandard.ZstdCompressor(level=_ZSTD_LEVEL)
    return [compressor.compress(blocks[at : at + size]) for at in range(0, len(blocks), size)]


def inflate(frames: Sequence[memoryview], size: int) -> bytearray | None:
    """Return the contents end to end, or None unless each is a zstd frame of `size` bytes."""
    import zstandard

    if not hasattr(_thread, "decompressor"):
        _thread.decompressor = zstandard.ZstdDecompressor()
    sizes = np.full(len(frames), size, np.uint64)
    try:
        blocks = _thread.decompressor.multi_decompress_to_buffer(frames, sizes.data)
    except (zstandard.ZstdError, ValueError):
        return None
    return bytearray().join(blocks)


def join_images(items: Iterable[bytes]) -> bytes:
    """Each image is its size, as 8 little-endian bytes, and then itself."""
    return b"".join(len(item).to_bytes(8, "little") + item for item in items)


def split_images(data: bytes) -> list[bytes]:
    items, start = [], 0
    while start < len(data):
        stop = start + 8 + int.from_bytes(data[start : start + 8], "little")
        items.append(data[start + 8 : stop])
        start = stop
    return items
