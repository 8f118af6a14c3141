"""Another program's file, which has no checksums."""

import os

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from h5store.core.runs import Array
from h5store.errors import StoreError
from h5store.storage.files import Descriptor, File, RangeReader
from h5store.storage.folder import Folder

_SAMPLES, _SAMPLE_BYTES = 8, 16 << 10


class PlainFile(File):
    """A read that the file cannot fill is an error, and so is a file that has changed."""

    def __init__(self, path: str) -> None:
        parent, name = os.path.split(path)
        super().__init__(Folder(parent or os.curdir), name)
        self.shown, self.id, self._reader = path, "", RangeReader()
        self.open()
        self.size = self.stamp[0]

    def ranges(self, offsets: list[int], sizes: list[int], dtype: DTypeLike) -> Array:
        """Return the values in some ranges of bytes, end to end."""
        data = self._reader.read([(self, *span) for span in zip(offsets, sizes, strict=True)])
        self.expect_unchanged(self.open())
        return data.view(dtype)

    def array(self, offset: int, count: int, dtype: DTypeLike) -> Array:
        return self.ranges([offset], [count * np.dtype(dtype).itemsize], dtype)

    def head(self, size: int) -> bytes:
        """Return up to `size` bytes from the start."""
        return self.read(0, min(size, self.size))

    def expect_unchanged(self, descriptor: Descriptor) -> None:
        """Call this after reading. A file that was only touched is still the same."""
        with self.folder.failing("read", self.name):
            if _stamp(descriptor.number) != self.stamp:
                self._compare(descriptor)

    def close_if_replaced(self) -> None:
        """Look at the path, since an open file hides that it is gone or replaced."""
        if _stamp(self.folder.path(self.name)) != self.stamp:
            self.close()

    def _open(self) -> Descriptor:
        descriptor = super()._open()
        self._compare(descriptor)
        return descriptor

    def _compare(self, descriptor: Descriptor) -> None:
        """Hash the size and evenly spaced pieces, which cover a small file whole."""
        stamp = _stamp(descriptor.number)
        hasher, last = xxhash.xxh3_64(str(stamp[0]).encode()), max(0, stamp[0] - _SAMPLE_BYTES)
        for offset in sorted({last * number // (_SAMPLES - 1) for number in range(_SAMPLES)}):
            hasher.update(os.pread(descriptor.number, _SAMPLE_BYTES, offset))
        if self.id not in ("", hasher.hexdigest()):
            raise StoreError(f"{self.shown} has changed since it was opened. Open it again.")
        self.id, self.stamp = hasher.hexdigest(), stamp


def _stamp(file: int | str) -> tuple[int, int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns, status.st_ino
