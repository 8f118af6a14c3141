"""Another program's file, which has no checksums, read by offset."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from h5store.errors import StoreError
from h5store.io import system
from h5store.io.folder import Folder

_SAMPLES, _SAMPLE_BYTES = 8, 16 << 10
_OPEN_FILES = 256


class PlainFile:
    """A read that the file cannot fill is an error, and so is a file that has changed."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name, self.shown = folder, name, folder.show(name)
        if folder.shown == os.curdir:
            self.shown = name
        with self._failing():
            handle = _Handle(folder.open(name))
            self.size = handle.stamp[0]
            self.id = sampled_hash(handle.descriptor)

    def array(self, offset: int, count: int, dtype: DTypeLike) -> NDArray[Any]:
        values = np.empty(count, dtype)
        self.read_into(values, [0], [offset], [values.nbytes])
        return values

    def head(self, size: int) -> bytes:
        """Return up to `size` bytes from the start."""
        return self.array(0, min(size, self.size), np.uint8).tobytes()

    def read_into(
        self, out: NDArray[Any], places: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
    ) -> None:
        """Read ranges of the file to the given places among an array's bytes."""
        memory = out.view(np.uint8).data
        with self.reading() as descriptor:
            for place, offset, size in zip(places, offsets, sizes, strict=True):
                end = place + size
                while place < end:  # one call reads 2 GB at most
                    count = os.preadv(descriptor, [memory[place:end]], offset)
                    if not count:
                        raise StoreError(f"{self.shown} is cut short. Copy it again.")
                    place += count
                    offset += count

    @contextlib.contextmanager
    def reading(self) -> Iterator[int]:
        """Lend a descriptor, and check afterwards that the file is still the same."""
        with self._failing():
            handle = _handle_of(self)
            yield handle.descriptor
            if _stamp(handle.descriptor) != handle.stamp:
                self.expect_unchanged(handle)

    def expect_unchanged(self, handle: "_Handle") -> None:
        stamp = _stamp(handle.descriptor)
        if sampled_hash(handle.descriptor) != self.id:
            raise StoreError(f"{self.shown} has changed since it was opened. Open it again.")
        handle.stamp = stamp

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"Cannot read {self.shown}: {error.strerror or error}.") from error


class _Handle:
    """Closes with its last reference, so eviction never closes it under another thread."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.stamp = _stamp(descriptor)

    def __del__(self, close: Any = os.close) -> None:
        close(self.descriptor)


@lru_cache(maxsize=system.open_file_budget(_OPEN_FILES))
def _handle_of(file: PlainFile) -> _Handle:
    handle = _Handle(file.folder.open(file.name))
    file.expect_unchanged(handle)
    return handle


def _stamp(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def sampled_hash(descriptor: int) -> str:
    """Hash a file's size and evenly spaced pieces, which cover a small file whole."""
    size = os.fstat(descriptor).st_size
    hasher = xxhash.xxh3_64(str(size).encode())
    last = max(0, size - _SAMPLE_BYTES)
    for offset in sorted({last * number // (_SAMPLES - 1) for number in range(_SAMPLES)}):
        hasher.update(os.pread(descriptor, _SAMPLE_BYTES, offset))
    return hasher.hexdigest()
