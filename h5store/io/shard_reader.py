"""Read checked records from shards with `preadv`. The HDF5 library plays no part in it."""

import contextlib
import os
import time
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from h5store import kernel
from h5store.errors import StoreError
from h5store.format.manifest import REPAIR, Shard
from h5store.format.schema import Records
from h5store.io import system
from h5store.io.cache import Cache
from h5store.io.folder import Folder
from h5store.io.gather import Descriptor, Gather
from h5store.io.remote import RemoteFolder

_opened: deque["weakref.ref[ShardFile]"] = deque()
_swept: dict[str, int] = {}  # each cache's time of change, when its evicted copies were last closed


class ShardFile:
    def __init__(self, folder: Folder, shard: Shard, cache: Cache | None) -> None:
        if cache and not cache.downloads and not cache.has(shard):
            cache = None
        self.folder, self.shard, self.cache = folder, shard, cache
        self.offset, self.seed = shard.offset, int(shard.id, 16)
        self.remote = folder if isinstance(folder, RemoteFolder) and not cache else None
        self.descriptor: Descriptor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"descriptor": None}

    def __str__(self) -> str:
        return self.folder.show(self.shard.name)

    def open(self) -> Descriptor:
        _make_room()
        if self.cache:
            descriptor = Descriptor(self.cache.open(self.folder, self.shard))
            close_evicted(self.cache)
        else:
            descriptor = self._open_in_place()
        size = os.fstat(descriptor.number).st_size
        if size != self.shard.size:
            raise StoreError(f"{self} has {size:,} bytes, not {self.shard.size:,}. {REPAIR}")
        self.descriptor = descriptor
        _opened.append(weakref.ref(self))
        return descriptor

    def _open_in_place(self) -> Descriptor:
        with self.folder.failing("read", self.shard.name):
            try:
                return Descriptor(self.folder.open(self.shard.name))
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
                more = os.pread(descriptor.number, size - len(data), offset + len(data))
                if not more:
                    raise self.damaged(" was cut short while it was open")
                data += more
        return data

    def advise(self, offset: int, size: int) -> None:
        """Ask the kernel to fetch a range. Never opens a file: that could mean a download."""
        descriptor = self.descriptor
        if descriptor:
            system.read_ahead(descriptor.number, offset, size)


class ShardFiles(dict[int, ShardFile]):
    """One store's shard files by number, each made when it is first asked for."""

    def __init__(
        self,
        folder: Folder,
        shards: Sequence[Shard],
        cache: Cache | None = None,
    ) -> None:
        self.folder, self.shards, self.cache = folder, shards, cache

    def __missing__(self, number: int) -> ShardFile:
        file = ShardFile(self.folder, self.shards[number], self.cache)
        return self.setdefault(int(number), file)


class CopiesAtHand(ShardFiles):
    """Gives a shard's cached copy while there is one, and else the shard itself."""

    def __init__(self, cached: ShardFiles) -> None:
        super().__init__(cached.folder, cached.shards)
        self._cached = cached

    def __getitem__(self, number: int) -> ShardFile:
        file = self._cached[number]
        if file.descriptor or (file.cache and file.cache.has(file.shard)):
            return file
        return super().__getitem__(number)


def _make_room() -> None:
    """Keep to a quarter of the process's descriptors."""
    budget = system.open_file_budget(4096)
    while len(_opened) >= budget:
        file = _opened.popleft()()
        if file:
            file.descriptor = None


def close_evicted(cache: Cache) -> None:
    """A deleted copy takes up the disk for as long as anyone has it open."""
    root = cache.folder.root
    with contextlib.suppress(OSError):
        changed = os.stat(root).st_mtime_ns
        if _swept.get(root) != changed:
            _swept[root] = changed
            for reference in list(_opened):
                file = reference()
                held = file.descriptor if file and file.cache else None
                if file and held and not os.fstat(held.number).st_nlink:
                    file.descriptor = None


class ShardSet(NamedTuple):
    """One store's shards, and how to read them."""

    folder: Folder
    shards: Sequence[Shard]
    rows: list[int]
    cache: Cache | None


class ShardReader:
    """Reads rows of many shards, of one store or of several with the same record type."""

    def __init__(self, dtype: np.dtype[np.void], shard_sets: list[ShardSet]) -> None:
        self.dtype, self.shard_sets = dtype, shard_sets
        self.starts = list(accumulate((n for s in shard_sets for n in s.rows), initial=0))
        self._firsts = list(accumulate((len(s.rows) for s in shard_sets), initial=0))
        self._files: list[ShardFile | None] = [None] * self._firsts[-1]
        self._remote = any(
            isinstance(s.folder, RemoteFolder) and not (s.cache and s.cache.downloads)
            for s in shard_sets
        )
        self._edges = np.array(self.starts)
        self.gather = Gather(len(self._files), dtype)

    def locate(self, rows: Sequence[int]) -> list[tuple[ShardFile, int]]:
        places = []
        for row in rows:
            number = bisect_right(self.starts, row) - 1
            places.append((self._files[number] or self._file(number), row - self.starts[number]))
        return places

    def _file(self, number: int) -> ShardFile:
        at = bisect_right(self._firsts, number) - 1
        folder, shards, _, cache = self.shard_sets[at]
        file = ShardFile(folder, shards[number - self._firsts[at]], cache)
        self._files[number] = file
        return file

    def read(self, rows: Sequence[int], ahead: Sequence[int] = ()) -> Records:
        """Return the records of `rows`. If the disk is being waited for, fetch `ahead` as well."""
        records, disk = np.empty(len(rows), self.dtype), self.gather.disk
        if disk.cold and not disk.flags:
            self._advise(rows)
        began = time.perf_counter()
        missed = self.gather.records(self._edges, np.array(rows, np.int64), records)
        if len(missed) == len(rows):
            self._read_in_python(rows, records)
        elif missed:
            rest = np.empty(len(missed), self.dtype)
            self._read_in_python([rows[slot] for slot in missed], rest)
            records.view(f"V{records.itemsize}")[missed] = rest.view(f"V{records.itemsize}")
        disk.finished(began, len(rows), 0)
        if disk.cold:
            self._advise(ahead)
        return records

    def _read_in_python(self, rows: Sequence[int], records: Records) -> None:
        """Open files, wait for the disk or the network, and say what is damaged."""
        buffer = records.view(np.uint8).data
        hashes = [None] * len(rows) if self._remote else self._try(rows, buffer)
        if hashes != records["checksum"].tolist():
            self._finish(rows, buffer, hashes)
        if kernel.compiled:
            for number in {bisect_right(self.starts, row) - 1 for row in rows}:
                file = self._files[number] or self._file(number)
                self.gather.add(number, file.descriptor, file.offset, file.seed)

    def _try(self, rows: Sequence[int], buffer: memoryview) -> Sequence[int | None]:
        """Read what is in the page cache, and return each row's hash, or None for the rest.

        Without the kernel, this is all that a warm batch takes, so it is one tight loop.
        """
        files, starts, size = self._files, self.starts, self.dtype.itemsize
        preadv = os.preadv
        hashes: list[int | None] = []
        start, flags = 0, self.gather.disk.flags
        for row in rows:
            number = bisect_right(starts, row) - 1
            file = files[number] or self._file(number)
            row -= starts[number]
            descriptor = file.descriptor or file.open()
            into = buffer[start : start + size]
            start += size
            try:
                whole = preadv(descriptor.number, (into,), file.offset + row * size, flags) == size
            except OSError as error:
                whole = False
                if not isinstance(error, BlockingIOError):
                    flags = self.gather.disk.flags = 0
            hashes.append(xxh3_64_intdigest(into[:-8], file.seed ^ row) if whole else None)
        return hashes

    def _finish(
        self,
        rows: Sequence[int],
        buffer: memoryview,
        hashes: Sequence[int | None],
    ) -> None:
        """Wait for the rows that have no hash yet, and check them all."""
        size, places = self.dtype.itemsize, self.locate(rows)
        if self._remote:
            missed = self._fetch(places, buffer)
        else:
            missed = [slot for slot, hashed in enumerate(hashes) if hashed is None]
        if missed:
            self.gather.disk.waited()
            self._advise([rows[slot] for slot in missed])
        for slot in missed:
            file, row = places[slot]
            buffer[slot * size : (slot + 1) * size] = file.read(file.offset + row * size, size)
        for slot, (file, row) in enumerate(places):
            record = buffer[slot * size : (slot + 1) * size]
            hashed = hashes[slot] or xxh3_64_intdigest(record[:-8], file.seed ^ row)
            if hashed != int.from_bytes(record[-8:], "little"):
                raise file.damaged(
                    f", row {row}: the checksum is wrong, so the shard is damaged or belongs to "
                    "another store"
                )

    def _advise(self, rows: Sequence[int]) -> None:
        size = self.dtype.itemsize
        for file, row in self.locate(rows):
            file.advise(file.offset + row * size, size)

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
        for folder, neighbours in runs.items():
            wanted = []
            for slot, count in neighbours:
                file, row = places[slot]
                wanted.append((file.shard.name, file.offset + row * size, count * size))
            for (slot, count), data in zip(neighbours, folder.ranges(wanted), strict=True):
                buffer[slot * size : (slot + count) * size] = data
        return local
