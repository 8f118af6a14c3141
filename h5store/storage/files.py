"""Files that are read by offset: one pool of their descriptors, and many ranges at once."""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from h5store.errors import StoreError
from h5store.hashing import Indices
from h5store.storage import system
from h5store.storage.folder import Folder
from h5store.storage.remote import RemoteFolder

_COLD_READS = 8  # that expect to wait for the disk, after one had to
# The page cache is several times faster than these.
_WARM_READ_SECONDS, _WARM_BYTES_A_SECOND = 30e-6, 1e9


class Descriptor:
    """Closes when the last reference goes, so eviction never closes it under another thread."""

    __slots__ = ("entries", "number")

    def __init__(self, number: int) -> None:
        self.number = number
        self.entries: list[Indices] = []  # the rows of the kernel's tables that name it

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for entry in self.entries:
            if entry[0] == self.number:
                entry[0] = -1
        close(self.number)


class OpenFiles:
    """At most so many files, and a quarter of the process's limit. The oldest is closed first."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._files: deque[weakref.ref[File]] = deque()

    def __iter__(self) -> Iterator["File"]:
        return filter(None, [reference() for reference in list(self._files)])

    @property
    def budget(self) -> int:
        return system.open_file_budget(self._most)

    def add(self, file: "File") -> None:
        self._files.append(weakref.ref(file))
        while len(self._files) > self.budget:
            oldest = self._files.popleft()()
            if oldest:
                oldest.close()

    def close(self) -> None:
        for file in self:
            file.close()


class File:
    """It is opened when it is needed, and again after its pool has closed it."""

    pool: ClassVar[OpenFiles] = OpenFiles(4096)
    remote: RemoteFolder | None = None  # set where each read is a request
    descriptor: Descriptor | None = None

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name, self.shown = folder, name, folder.show(name)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"descriptor": None}

    def open(self) -> Descriptor:
        """Return its descriptor, which is good for as long as the caller holds on to it."""
        descriptor = self.descriptor
        if descriptor is None:
            with self.folder.failing("read", self.name):
                descriptor = self.descriptor = self._open()
            self.pool.add(self)  # not before, or another thread could push it out while it opens
        return descriptor

    def close(self) -> None:
        self.descriptor = None

    def read(self, offset: int, size: int) -> bytes:
        if self.remote:
            return self.remote.ranges([(self.name, offset, size)])[0]
        descriptor, data = self.open(), b""
        with self.folder.failing("read", self.name):
            while len(data) < size:  # one call reads 2 GB at most
                more = os.pread(descriptor.number, size - len(data), offset + len(data))
                if not more:
                    raise self.damaged(" was cut short while it was open")
                data += more
        return data

    def advise(self, offset: int, size: int) -> None:
        """Ask the system to fetch a range. Never opens a file: that could mean a download."""
        descriptor = self.descriptor
        if descriptor:
            system.read_ahead(descriptor.number, offset, size)

    def damaged(self, what: str) -> StoreError:
        return StoreError(f"{self.shown}{what}. Copy it again.")

    def _open(self) -> Descriptor:
        return Descriptor(self.folder.open(self.name))


Range = tuple[File, int, int]  # a file, an offset and a size


class RangeReader:
    """Reads what is in the page cache, and then asks for all the rest at the same time."""

    flags: int = getattr(os, "RWF_NOWAIT", 0)  # 0 once the file system has refused it
    cold = 0  # without those flags: how many more reads first ask for all their ranges

    def note_time(self, began: float, reads: int, size: int) -> None:
        """Where the file system cannot say that a read would wait, a clock does."""
        warm_seconds = reads * _WARM_READ_SECONDS + size / _WARM_BYTES_A_SECOND
        waited = time.perf_counter() - began > warm_seconds
        self.cold = _COLD_READS if waited else max(0, self.cold - 1)

    def read(self, ranges: Sequence[Range]) -> NDArray[np.uint8]:
        """Return the bytes of the ranges, end to end."""
        memory = np.empty(sum(size for _, _, size in ranges), np.uint8)
        buffer, start, began = memory.data, 0, time.perf_counter()
        if self.cold:
            for file, offset, size in ranges:
                file.advise(offset, size)
        missed = []
        for file, offset, size in ranges:
            into = buffer[start : start + size]
            start += size
            if file.remote or not self._read_if_warm(file, offset, into):
                missed.append((file, offset, into))
        if not self.flags:
            self.note_time(began, len(ranges), start)
        if missed:
            _wait_for(missed)
        return memory

    def _read_if_warm(self, file: File, offset: int, into: memoryview) -> bool:
        descriptor = file.descriptor or file.open()
        try:
            return os.preadv(descriptor.number, (into,), offset, self.flags) == len(into)
        except BlockingIOError:
            return False
        except OSError:
            self.flags = 0
            return False


def _wait_for(missed: list[tuple[File, int, memoryview]]) -> None:
    remote: dict[RemoteFolder, list[tuple[str, int, memoryview]]] = {}
    for file, offset, into in missed:
        if file.remote:
            remote.setdefault(file.remote, []).append((file.name, offset, into))
        else:
            file.advise(offset, len(into))
    for folder, wanted in remote.items():
        replies = folder.ranges([(name, offset, len(into)) for name, offset, into in wanted])
        for (_, _, into), reply in zip(wanted, replies, strict=True):
            into[:] = reply
    for file, offset, into in missed:
        if not file.remote:
            into[:] = file.read(offset, len(into))
