"""Read many ranges of shards at once: one `preadv` for each, or concurrent requests."""

import os
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from h5store.io.gather import DiskWatch
from h5store.io.remote import RemoteFolder
from h5store.io.shard_reader import ShardFile

Range = tuple[ShardFile, int, int]  # a file, an offset and a size


class RangeReader:
    def __init__(self, disk: DiskWatch | None = None) -> None:
        self.disk = disk or DiskWatch()

    def read(self, ranges: Sequence[Range]) -> NDArray[np.uint8]:
        """Return the bytes of the ranges, end to end."""
        memory = np.empty(sum(size for _, _, size in ranges), np.uint8)
        buffer, start, began = memory.data, 0, time.perf_counter()
        if self.disk.cold and not self.disk.flags:
            self.advise(ranges)
        missed = []
        for file, offset, size in ranges:
            into = buffer[start : start + size]
            start += size
            if file.remote or not self._read_if_warm(file, offset, into):
                missed.append((file, offset, into))
        self.disk.finished(began, len(ranges), start)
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
            return os.preadv(descriptor.number, (into,), offset, self.disk.flags) == len(into)
        except BlockingIOError:
            return False
        except OSError:
            self.disk.flags = 0
            return False

    def _wait_for(self, missed: list[tuple[ShardFile, int, memoryview]]) -> None:
        remote: dict[RemoteFolder, list[tuple[str, int, memoryview]]] = {}
        for file, offset, into in missed:
            if file.remote:
                remote.setdefault(file.remote, []).append((file.shard.name, offset, into))
            else:
                self.disk.waited()
                file.advise(offset, len(into))
        for folder, wanted in remote.items():
            replies = folder.ranges([(name, offset, len(into)) for name, offset, into in wanted])
            for (_, _, into), reply in zip(wanted, replies, strict=True):
                into[:] = reply
        for file, offset, into in missed:
            if not file.remote:
                into[:] = file.read(offset, len(into))
