"""Shards as open files. They are read with `pread`, and the HDF5 library plays no part in it."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from h5store.core.runs import Partition
from h5store.errors import StoreError
from h5store.format.manifest import REPAIR, Shard
from h5store.storage.cache import Cache
from h5store.storage.files import Descriptor, File
from h5store.storage.folder import Folder
from h5store.storage.remote import RemoteFolder

_swept: dict[str, int] = {}  # each cache's time of change, when its evicted copies were last closed


class ShardFile(File):
    def __init__(self, folder: Folder, shard: Shard, cache: Cache | None) -> None:
        super().__init__(folder, shard.name)
        self.shard, self.cache = shard, cache
        self.offset, self.seed = shard.offset, int(shard.id, 16)
        self.remote = folder if isinstance(folder, RemoteFolder) and not cache else None

    @property
    def local_path(self) -> str:
        """Where it is read from: its copy, if it has a cache."""
        return (self.cache.folder if self.cache else self.folder).path(self.name)

    def damaged(self, what: str) -> StoreError:
        if not self.cache:
            return StoreError(f"{self.shown}{what}. {REPAIR}")
        self.close()
        self.cache.drop(self.shard)  # it was whole when it was copied
        cache = self.cache.folder.shown
        return StoreError(f"{self.shown}{what}. Its copy in {cache} is now deleted, so try again.")

    def _open(self) -> Descriptor:
        if self.cache:
            descriptor = Descriptor(self.cache.open(self.folder, self.shard))
            close_evicted(self.cache)
            return descriptor
        try:
            descriptor = super()._open()
        except FileNotFoundError:
            raise self.damaged(" is missing") from None
        size = os.fstat(descriptor.number).st_size
        if size != self.shard.size:
            raise self.damaged(f" has {size:,} bytes, not {self.shard.size:,}")
        return descriptor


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


def close_evicted(cache: Cache) -> None:
    """A deleted copy takes up the disk for as long as anyone has it open."""
    root = cache.folder.root
    with contextlib.suppress(OSError):
        changed = os.stat(root).st_mtime_ns
        if _swept.get(root) != changed:
            _swept[root] = changed
            for file in ShardFile.pool:
                descriptor = file.descriptor
                is_copy = isinstance(file, ShardFile) and file.cache
                if is_copy and descriptor and not os.fstat(descriptor.number).st_nlink:
                    file.close()
