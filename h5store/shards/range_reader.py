"""Read many ranges of shards at once: one `preadv` for each, or concurrent requests."""

import os
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from h5store.io.remote import RemoteFolder
from h5store.shards.files import ShardFile

Range = tuple[ShardFile, int, int]  # a file, an offset and a size


_COLD_BATCHES = 64  # to keep reading ahead for, after a read had to wait for the disk
# The page cache is several times faster than these.
_WARM_READ_SECONDS, _WARM_BYTES_A_SECOND = 30e-6, 1e9


class _Disk:
    """Whether this process's reads have lately had to wait, so that reading ahead is worth it."""

    def __init__(self) -> None:
        self.cold = 0

    def waited(self) -> None:
        self.cold = _COLD_BATCHES

    def next_batch(self) -> bool:
        """Count a batch, and say whether to fetch the one after it."""
        self.cold = max(0, self.cold - 1)
        return self.cold > 0


DISK = _Disk()


class RangeReader:
    def __init__(self) -> None:
        self.flags: int = getattr(os, "RWF_NOWAIT", 0)  # 0 once the file system has refused it

    def note_time(self, began: float, reads: int, size: int) -> None:
        """Where the file system cannot say that a read would wait, a clock does."""
        if time.perf_counter() - began > reads * _WARM_READ_SECONDS + size / _WARM_BYTES_A_SECOND:
            DISK.waited()

    def read(self, ranges: Sequence[Range]) -> NDArray[np.uint8]:
        """Return the bytes of the ranges, end to end."""
        memory = np.empty(sum(size for _, _, size in ranges), np.uint8)
        buffer, start, began = memory.data, 0, time.perf_counter()
        if DISK.cold and not self.flags:
            self.advise(ranges)
        missed = []
        for file, offset, size in ranges:
            into = buffer[start : start + size]
            start += size
            if file.remote or not self._read_if_warm(file, offset, into):
                missed.append((file, offset, into))
        if not self.flags:
            self.note_time(began, len(ranges), start)
        if missed:
            self._wait_for(missed)
        return memory

    def advise(self, ranges: Sequence[Range]) -> None:
        """Ask the kernel to fetch ranges that will be read soon."""
        for file, offset, size in ranges:
            file.advise(offset, size)

    def _read_if_warm(self, file: ShardFile, offset: int, into: memoryview) -> bool:
        descriptor = file.descriptor or file.open()
        try:
            return os.preadv(descriptor.number, (into,), offset, self.flags) == len(into)
        except BlockingIOError:
            return False
        except OSError:
            self.flags = 0
            return False

    def _wait_for(self, missed: list[tuple[ShardFile, int, memoryview]]) -> None:
        remote: dict[RemoteFolder, list[tuple[str, int, memoryview]]] = {}
        for file, offset, into in missed:
            if file.remote:
                remote.setdefault(file.remote, []).append((file.shard.name, offset, into))
            else:
                DISK.waited()
                file.advise(offset, len(into))
        for folder, wanted in remote.items():
            replies = folder.ranges([(name, offset, len(into)) for name, offset, into in wanted])
            for (_, _, into), reply in zip(wanted, replies, strict=True):
                into[:] = reply
        for file, offset, into in missed:
            if not file.remote:
                into[:] = file.read(offset, len(into))
