"""Read checked records from shards with `preadv`. The HDF5 library plays no part in it."""

import contextlib
import os
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from h5store.cache import Cache
from h5store.errors import StoreError
from h5store.folder import Folder
from h5store.manifest import REPAIR, Shard
from h5store.remote import RemoteFolder
from h5store.schema import Records

_NOWAIT: int = getattr(os, "RWF_NOWAIT", 0)
_COLD_READS = 64  # batches to keep reading ahead for, after one had to wait for the disk
_opened: deque["weakref.ref[ShardFile]"] = deque()
_swept: dict[str, int] = {}  # each cache's time of change, when its evicted copies were last closed


class _Descriptor:
    """Closes when the last reference goes, so eviction never closes it under another thread."""

    __slots__ = ("flags", "number")

    def __init__(self, number: int) -> None:
        self.number, self.flags = number, _NOWAIT

    def __del__(self, close: Any = os.close) -> None:
        close(self.number)


class ShardFile:
    def __init__(self, folder: Folder, shard: Shard, cache: Cache | None, checked: bool) -> None:
        self.folder, self.shard, self.cache, self.checked = folder, shard, cache, checked
        self.offset, self.seed = shard.offset, int(shard.id, 16)
        self.remote = folder if isinstance(folder, RemoteFolder) and not cache else None
        self.descriptor: _Descriptor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"descriptor": None}

    def __str__(self) -> str:
        return self.folder.show(self.shard.name)

    def open(self) -> _Descriptor:
        _make_room()
        if self.cache:
            descriptor = _Descriptor(self.cache.open(self.folder, self.shard))
            _close_evicted(self.cache)
        else:
            descriptor = self._open_in_place()
        if (size := os.fstat(descriptor.number).st_size) != self.shard.size:
            raise StoreError(f"{self} has {size:,} bytes, not {self.shard.size:,}. {REPAIR}")
        self.descriptor = descriptor
        _opened.append(weakref.ref(self))
        return descriptor

    def _open_in_place(self) -> _Descriptor:
        # A link may lead to any file. Only someone who knows its content can give its checksums.
        self.checked = self.checked or os.path.islink(self.folder.path(self.shard.name))
        with self.folder.failing("read", self.shard.name):
            try:
                return _Descriptor(self.folder.open(self.shard.name))
            except FileNotFoundError:
                raise StoreError(f"{self} is missing. {REPAIR}") from None

    def damaged(self, what: str) -> StoreError:
        if not self.cache:
            return StoreError(f"{self}{what}. {REPAIR}")
        self.descriptor = None
        self.cache.drop(self.shard)  # it was whole when it was copied
        cache = self.cache.folder.shown
        return StoreError(f"{self}{what}. Its copy in {cache} is now deleted, so try again.")

    def read(self, offset: int, size: int) -> bytes:
        if self.remote:
            return self.remote.ranges([(self.shard.name, offset, size)])[0]
        descriptor, data = self.descriptor or self.open(), b""
        with self.folder.failing("read", self.shard.name):
            while len(data) < size:
                if not (more := os.pread(descriptor.number, size - len(data), offset + len(data))):
                    raise self.damaged(" was cut short while it was open")
                data += more
        return data

    def advise(self, offset: int, size: int) -> None:
        """Ask the kernel to fetch a range. Never opens a file: that could mean a download."""
        if hasattr(os, "posix_fadvise") and (descriptor := self.descriptor):
            with contextlib.suppress(OSError):
                os.posix_fadvise(descriptor.number, offset, size, os.POSIX_FADV_WILLNEED)


def _make_room() -> None:
    """Keep to a quarter of the process's descriptors."""
    limit = os.sysconf("SC_OPEN_MAX")
    while len(_opened) >= (min(limit // 4, 4096) if limit > 0 else 4096):
        if file := _opened.popleft()():
            file.descriptor = None


def _close_evicted(cache: Cache) -> None:
    """A deleted copy takes up the disk for as long as anyone has it open."""
    root = cache.folder.root
    with contextlib.suppress(OSError):
        if _swept.get(root) != (changed := os.stat(root).st_mtime_ns):
            _swept[root] = changed
            for reference in list(_opened):
                file = reference()
                if file and file.cache and (held := file.descriptor):
                    file.descriptor = held if os.fstat(held.number).st_nlink else None


class Shelf(NamedTuple):
    """One store's shards, and how to read them."""

    folder: Folder
    shards: Sequence[Shard]
    rows: list[int]
    cache: Cache | None
    checked: bool


class Reader:
    """Reads rows of many shards, of one store or of several with the same record type."""

    def __init__(self, dtype: np.dtype[np.void], shelves: list[Shelf]) -> None:
        self.dtype, self.shelves = dtype, shelves
        self.starts = list(accumulate((n for shelf in shelves for n in shelf.rows), initial=0))
        self._firsts = list(accumulate((len(shelf.rows) for shelf in shelves), initial=0))
        self._files: list[ShardFile | None] = [None] * self._firsts[-1]
        self._remote = any(isinstance(s.folder, RemoteFolder) and not s.cache for s in shelves)
        self._cold = 0

    def locate(self, rows: Sequence[int]) -> list[tuple[ShardFile, int]]:
        files, starts = self._files, self.starts
        return [
            (files[n := bisect_right(starts, row) - 1] or self._file(n), row - starts[n])
            for row in rows
        ]

    def _file(self, number: int) -> ShardFile:
        at = bisect_right(self._firsts, number) - 1
        folder, shards, _, cache, checked = self.shelves[at]
        file = ShardFile(folder, shards[number - self._firsts[at]], cache, checked)
        self._files[number] = file
        return file

    def read(self, rows: Sequence[int], ahead: Sequence[int] = ()) -> Records:
        """Return the records of `rows`. If the disk is being waited for, fetch `ahead` as well."""
        size = self.dtype.itemsize
        memory = np.empty(len(rows) * size, np.uint8)
        buffer, places = memory.data, self.locate(rows)
        if missed := self._fetch(places, buffer) if self._remote else self._try(places, buffer):
            self._cold = _COLD_READS
        if self._cold:
            self._cold -= 1
            for file, row in [places[slot] for slot in missed] + self.locate(ahead):
                file.advise(file.offset + row * size, size)
        for slot in missed:
            file, row = places[slot]
            buffer[slot * size : (slot + 1) * size] = file.read(file.offset + row * size, size)
        records = memory.view(self.dtype)
        start = 0
        for (file, row), checksum in zip(places, records["checksum"].tolist(), strict=True):
            payload = buffer[start : start + size - 8]
            if file.checked and xxh3_64_intdigest(payload, file.seed ^ row) != checksum:
                raise file.damaged(
                    f", row {row}: the checksum is wrong, so the shard is damaged or belongs to "
                    "another store"
                )
            start += size
        return records

    def _try(self, places: list[tuple[ShardFile, int]], buffer: memoryview) -> list[int]:
        """Read what is in the page cache, and return the slots of the rest."""
        size, missed, start = self.dtype.itemsize, [], 0
        for file, row in places:
            descriptor = file.descriptor or file.open()
            into, offset = (buffer[start : start + size],), file.offset + row * size
            try:
                if not (flags := descriptor.flags) or (
                    os.preadv(descriptor.number, into, offset, flags) != size
                ):
                    missed.append(start // size)
            except OSError as error:
                if not isinstance(error, BlockingIOError):  # this file system cannot tell
                    descriptor.flags = 0
                missed.append(start // size)
            start += size
        return missed

    def _fetch(self, places: list[tuple[ShardFile, int]], buffer: memoryview) -> list[int]:
        """Request remote rows at the same time, neighbours as one, and return the local slots."""
        size, local = self.dtype.itemsize, []
        runs: dict[RemoteFolder, list[list[int]]] = {}  # first slot and count
        for slot, (file, row) in enumerate(places):
            if not file.remote:
                local.append(slot)
            elif slot and places[slot - 1] == (file, row - 1):
                runs[file.remote][-1][1] += 1
            else:
                runs.setdefault(file.remote, []).append([slot, 1])
        for folder, found in runs.items():
            wanted = []
            for slot, count in found:
                file, row = places[slot]
                wanted.append((file.shard.name, file.offset + row * size, count * size))
            for (slot, count), data in zip(found, folder.ranges(wanted), strict=True):
                buffer[slot * size : (slot + count) * size] = data
        return local
