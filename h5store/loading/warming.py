"""Bring the shards of a shuffle window into the page cache in long runs, before they are read."""

import os
from collections.abc import Iterable

from h5store.format.manifest import Shard
from h5store.io import background, system
from h5store.loading.downloads import ShardWorkers, StoredShard

_STEP_BYTES = 128 << 10  # Linux cuts longer advice to the disk's read-ahead size
_LEAST_BYTES = 1 << 20  # a smaller shard is not worth opening twice
_SHARE_OF_MEMORY = 0.25


def is_worthwhile(world_size: int) -> bool:
    """With ranks on other machines, each would fetch a whole window and use only its share."""
    one_machine = world_size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(world_size)
    return one_machine and hasattr(os, "posix_fadvise") and hasattr(os, "sysconf")


class Warmer(ShardWorkers[StoredShard]):
    def __init__(self) -> None:
        self._room = _SHARE_OF_MEMORY * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        super().__init__(threads=1)

    def want(self, shards: Iterable[StoredShard]) -> None:
        wanted, size = {}, 0
        for stored in shards:
            length = _end_of_tokens(stored.shard) - stored.shard.offset
            size += length
            if length >= _LEAST_BYTES and size <= self._room:
                wanted[stored.folder.path(stored.shard.name)] = stored
        self._replace_wanted(wanted)

    def _fetch(self, one: StoredShard) -> None:
        folder, shard, _ = one
        descriptor = folder.open(shard.name)
        try:
            for offset in range(shard.offset, _end_of_tokens(shard), _STEP_BYTES):
                system.read_ahead(descriptor, offset, _STEP_BYTES)
                background.checkpoint()
        finally:
            os.close(descriptor)


def _end_of_tokens(shard: Shard) -> int:
    """The plain labels that may follow a row store's records are never read."""
    later = (span.offset for span in shard.side.values() if span.offset > shard.offset)
    return min(later, default=shard.size)
