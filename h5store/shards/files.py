"""Shards as open files. They are read with `pread`, and the HDF5 library plays no part in it."""

import contextlib
import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from h5store.errors import StoreError
from h5store.format.manifest import REPAIR, Shard
from h5store.format.runs import Partition
from h5store.hashing import Indices
from h5store.io import system
from h5store.io.cache import Cache
from h5store.io.folder import Folder
from h5store.io.remote import RemoteFolder

_opened: deque["weakref.ref[ShardFile]"] = deque()
_swept: dict[str, int] = {}  # each cache's time of change, when its evicted copies were last closed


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


class ShardFile:
    def __init__(self, folder: Folder, shard: Shard, cache: Cache | None) -> None:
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


class ShardSet(NamedTuple):
    """One store's shards, and the cache that they are read through."""

    folder: Folder
    shards: Sequence[Shard]
    cache: Cache | None = None


class ShardFiles(dict[int, ShardFile]):
    """The files of some stores' shards by number, each made when it is first asked for."""

    def __init__(self, *sets: ShardSet) -> None:
        self.sets = sets
        self.caches = list({s.cache.folder.root: s.cache for s in sets if s.cache}.values())
        self._numbers = Partition.of(len(one.shards) for one in sets)
        self._uncached: dict[int, ShardFile] = {}

    def __missing__(self, number: int) -> ShardFile:
        store, own_number = self._numbers.locate(number)
        folder, shards, cache = self.sets[store]
        return self.setdefault(int(number), ShardFile(folder, shards[own_number], cache))

    def at_hand(self, number: int) -> ShardFile:
        """Return a shard's cached copy while there is one, and else the shard itself."""
        file = self[number]
        if not file.cache or file.descriptor or file.cache.has(file.shard):
            return file
        return self._uncached.setdefault(number, ShardFile(file.folder, file.shard, None))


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
