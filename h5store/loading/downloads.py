"""Keep the shards that a loader needs now and next in the cache."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from h5store.errors import Error
from h5store.format.manifest import Shard
from h5store.io import background, system
from h5store.io.cache import Cache
from h5store.io.folder import Folder

T = TypeVar("T")

_DOWNLOADS = 4  # at a time, so that one's latency hides behind the others' transfers
_POLL_SECONDS = 0.1  # between looks at a shard that another process holds up
_MOST_PINS = 1024


class StoredShard(NamedTuple):
    folder: Folder
    shard: Shard
    cache: Cache | None


class CachedShard(NamedTuple):
    cache: Cache
    source: Folder
    shard: Shard

    @property
    def path(self) -> str:
        """Where its copy lies."""
        return self.cache.folder.path(self.shard.name)


def cached(shards: Iterable[StoredShard]) -> Iterator[CachedShard]:
    for folder, shard, cache in shards:
        if cache:
            yield CachedShard(cache, folder, shard)


class ShardWorkers(ABC, Generic[T]):
    """Background threads that each take the most urgent shard that is wanted, and fetch it.

    A fetch that fails is dropped. The read that needs the shard then tries for itself, and so
    the error comes with the batch that it belongs to.
    """

    def __init__(self, threads: int) -> None:
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._wanted: dict[str, T] = {}  # by path, the most urgent first
        self._taken: set[str] = set()  # being fetched, done, or failed
        self._closed = False
        self._threads = background.Threads(threads, self._work)

    @abstractmethod
    def want(self, shards: Iterable[StoredShard]) -> None:
        """Take as many of these as there is room for, and let go of all others."""

    @abstractmethod
    def _fetch(self, one: T) -> None: ...

    def _replace_wanted(self, wanted: dict[str, T]) -> None:
        with self._changed:
            self._wanted = wanted
            self._taken &= wanted.keys()
            self._changed.notify_all()

    def close(self) -> None:
        if os.getpid() != self._pid:  # a child shares the pins, and must not undo them
            return
        self._closed = True
        self._threads.stop(wake=lambda: self.want([]))

    def _work(self) -> None:
        while True:
            with background.resting():
                one = self._take()
            if one:
                try:
                    self._fetch(one)
                except (Error, OSError):
                    continue

    def _take(self) -> T | None:
        with self._changed:
            while not self._closed:
                for path, one in self._wanted.items():
                    if path not in self._taken:
                        self._taken.add(path)
                        return one
                self._changed.wait()
        return None


class Downloader(ShardWorkers[CachedShard]):
    """Downloads shards to their cache, and pins them so that no other download evicts them."""

    def __init__(self) -> None:
        self._pins: dict[str, int] = {}
        super().__init__(_DOWNLOADS)

    def want(self, shards: Iterable[StoredShard]) -> None:
        wanted: dict[str, CachedShard] = {}
        used: dict[str, int] = {}
        most = system.open_file_budget(_MOST_PINS)
        for one in cached(shards):
            root = one.cache.folder.root
            if one.path not in wanted:
                used[root] = used.get(root, 0) + one.shard.size
                if used[root] <= one.cache.size and len(wanted) < most:
                    wanted[one.path] = one
        with self._changed:
            self._replace_wanted(wanted)
            for path in self._pins.keys() - wanted.keys():
                _unpin(self._pins.pop(path))

    def _fetch(self, one: CachedShard) -> None:
        pin = one.cache.pin(one.source, one.shard, keep=lambda path: path in self._wanted)
        if pin is None:
            with background.resting():
                background.sleep(_POLL_SECONDS)
        with self._changed:
            if pin is None:
                self._taken.discard(one.path)
            elif one.path in self._wanted and one.path not in self._pins:
                self._pins[one.path] = pin
            else:
                _unpin(pin)


def _unpin(descriptor: int) -> None:
    system.unlock(descriptor)  # closing is not enough, as forked workers hold copies of it
    os.close(descriptor)
