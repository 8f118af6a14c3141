"""Read a store whose shards go through a cache, without downloading or keeping one too many."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from h5store.format.schema import Records
from h5store.io.cache import Cache
from h5store.io.remote import RangesIgnoredError
from h5store.io.shard_reader import close_evicted
from h5store.stores.base import BaseStore
from h5store.stores.derived import DerivedStore, parts_of, stored_parts, with_each_part
from h5store.stores.hdf5_base import HDF5Store


class CachedStoreReader:
    """A shard's last `concat` row ends in the next shard, which is seldom in the same window.

    Its few tokens there are read from the source, so that they cost no download.
    """

    def __init__(self, store: BaseStore) -> None:
        self._store, self._caches = store, caches_of(store)
        self._last_rows: set[int] = set()
        if rows_cross_shards(store):
            self._last_rows = set((np.cumsum(store.shard_sizes)[:-1] - 1).tolist())

    def read(self, rows: Sequence[int], ahead: Sequence[int] = ()) -> Records:
        for cache in self._caches:
            close_evicted(cache)
        if not self._last_rows.isdisjoint(rows):
            with contextlib.suppress(RangesIgnoredError):
                return _without_downloads(self._store).read(rows)
        return self._store.read(rows, ahead)


def cache_of(stored: BaseStore) -> Cache | None:
    return stored.cache if isinstance(stored, HDF5Store) else None


def caches_of(store: BaseStore) -> list[Cache]:
    """Return the caches that a store reads through, one for each folder."""
    caches = filter(None, map(cache_of, stored_parts(store)))
    return list({cache.folder.root: cache for cache in caches}.values())


def rows_cross_shards(store: BaseStore) -> bool:
    if isinstance(store, DerivedStore) and store.schema.packing == "concat":
        return True
    return any(map(rows_cross_shards, parts_of(store)))


def _without_downloads(store: BaseStore) -> BaseStore:
    """Return a store for one read, which takes the copies that are there now and makes no more."""
    if isinstance(store, HDF5Store) and store.cache:
        cache = replace(store.cache, downloads=False)
        return type(store)(store.folder, store.manifest, cache)
    return with_each_part(store, _without_downloads)
