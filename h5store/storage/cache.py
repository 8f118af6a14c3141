"""A local copy of the shards in use, capped in size and shared by a machine's processes.

A copy is pinned while anyone holds a shared lock on it, so a pin ends with its process.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

import pydantic
import xxhash

from h5store.errors import StoreError, UsageError
from h5store.format.manifest import REPAIR, SHARD, Shard
from h5store.storage import background, system
from h5store.storage.folder import Folder, temporary

_COPY_OR_DRAFT = re.compile(SHARD + r"(\.[0-9a-f]{8}\.tmp)?")

Keep = Callable[[str], bool]  # whether the copy at a path must stay


def parse_size(size: int | str) -> int:
    """Return a number of bytes, given as such or as text like "50GB"."""
    try:
        return int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(str(size)))
    except pydantic.ValidationError:
        advice = f'cache_size must be a number of bytes or like "50GB", not {size!r}.'
        raise UsageError(advice) from None


@dataclass(frozen=True)
class Cache:
    """A shard's name holds its hash, so one cache serves any number of stores."""

    folder: Folder
    size: int

    def open(self, source: Folder, shard: Shard) -> int:
        """Return a descriptor of the local copy. It stays good if the copy is evicted."""
        with self.folder.failing("write", shard.name), contextlib.ExitStack() as stack:
            descriptor = self._open_copy(shard)
            if descriptor is None:
                with background.resting():
                    stack.enter_context(system.lock(self._download_lock(shard)))
                descriptor = self._open_or_download(source, shard, keep=None)
        assert descriptor is not None
        return descriptor

    def pin(self, source: Folder, shard: Shard, keep: Keep) -> int | None:
        """Like `open`, but pin the copy, wait for nobody, and evict nothing that is in use.

        Return None if there is no room yet, or if someone else is downloading it.
        """
        descriptor = self._open_copy(shard)
        if descriptor is None:
            with system.lock(self._download_lock(shard), wait=False) as locked:
                if locked:
                    descriptor = self._open_or_download(source, shard, keep)
        if descriptor is None:
            return None
        if system.try_lock(descriptor, shared=True) and os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)  # it is being evicted
        return None

    def has(self, shard: Shard) -> bool:
        return os.path.exists(self.folder.path(shard.name))

    def drop(self, shard: Shard) -> None:
        with contextlib.suppress(StoreError):
            self.folder.remove(shard.name)

    def _download_lock(self, shard: Shard) -> str:
        os.makedirs(self.folder.root, exist_ok=True)
        return self.folder.path(f".lock-{shard.hash[:2]}")

    def _open_copy(self, shard: Shard) -> int | None:
        path = self.folder.path(shard.name)
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            return None
        if os.fstat(descriptor).st_size != shard.size:
            os.close(descriptor)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return descriptor

    def _open_or_download(self, source: Folder, shard: Shard, keep: Keep | None) -> int | None:
        descriptor = self._open_copy(shard)
        if descriptor is not None:
            return descriptor
        draft = self.folder.path(f"{shard.name}.{secrets.token_hex(4)}.tmp")
        with contextlib.ExitStack() as stack:
            with system.lock(self.folder.path(".lock")):
                if not make_room(self.folder, _COPY_OR_DRAFT, self.size - shard.size, keep):
                    return None
                file = stack.enter_context(temporary(draft))
                file.truncate(shard.size)  # others now count it in full
                system.try_lock(file.fileno(), shared=True)
                stack.callback(system.unlock, file.fileno())
            _download(source, shard, file)
            with contextlib.suppress(FileNotFoundError):  # evicted already, but still good to us
                os.replace(draft, self.folder.path(shard.name))
            return os.dup(file.fileno())


def make_room(folder: Folder, names: re.Pattern[str], most: int, keep: Keep | None = None) -> bool:
    """Delete the files of these names that were used longest ago, until `most` bytes are left.

    Return whether that could be done. Without `keep` a read is waiting, so pinned copies go too if
    nothing else is left.
    """
    copies = []
    for entry in list(os.scandir(folder.root)):
        if names.fullmatch(entry.name):
            with contextlib.suppress(FileNotFoundError):
                copies.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    excess = sum(size for _, size, _ in copies) - most
    in_use = []
    for _, size, path in sorted(copies):
        if excess <= 0:
            break
        if (keep and keep(path)) or not _delete_unless_pinned(path):
            in_use.append((size, path))
        else:
            excess -= size
    if keep:
        return excess <= 0
    for size, path in in_use:
        if excess > 0:
            folder.remove(os.path.basename(path))
            excess -= size
    return True


def _download(source: Folder, shard: Shard, file: IO[bytes]) -> None:
    hasher = xxhash.xxh3_64()
    for block in source.blocks(shard.name):
        hasher.update(block)
        if file.tell() + len(block) > shard.size:
            break
        file.write(block)
        file.flush()  # or a forked child could write the buffer a second time
        background.checkpoint()
    if (hasher.hexdigest(), file.tell()) != (shard.hash, shard.size):
        raise StoreError(
            f"{source.show(shard.name)} is damaged: its hash is not the manifest's. {REPAIR}"
        )
    os.fsync(file.fileno())


def _delete_unless_pinned(path: str) -> bool:
    try:
        with open(path, "r+b") as file:
            if not system.try_lock(file.fileno()):
                return False
            os.unlink(path)
    except FileNotFoundError:
        pass
    except PermissionError:  # another user's copy, which may be pinned
        return False
    return True
