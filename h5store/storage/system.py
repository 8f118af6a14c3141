"""File locks, the budget of open files, and advice to read ahead."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator

_log = logging.getLogger("h5store")


def read_ahead(descriptor: int, offset: int, size: int) -> None:
    """Ask the kernel to fetch a range of a file. macOS takes no such advice."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError):
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)


def open_file_budget(most: int) -> int:
    """Return how many files one kind of user may keep open: a quarter of the process's limit."""
    limit = os.sysconf("SC_OPEN_MAX")
    if limit <= 0:  # there is no limit
        return most
    return max(1, min(limit // 4, most))


@contextlib.contextmanager
def lock(path: str, shared: bool = False, wait: bool = True, notice: str = "") -> Iterator[bool]:
    """Hold a lock if one can be had. Locks only save work: many cluster file systems have none.

    Without `wait`, yield False if someone else holds it. `notice` is logged before a wait.
    """
    try:
        flags = os.O_RDONLY if os.path.isdir(path) else os.O_RDWR | os.O_CREAT
        descriptor = os.open(path, flags, 0o666)
    except OSError:
        descriptor = None
    if descriptor is None:
        yield True
        return
    try:
        locked = try_lock(descriptor, shared)
        if wait and not locked:
            if notice:
                _log.warning(notice)
            locked = _flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield locked
    finally:
        unlock(descriptor)  # closing is not enough, as a fork may hold a copy
        os.close(descriptor)


def try_lock(descriptor: int, shared: bool = False) -> bool:
    """Lock an open file without waiting. Return False if someone else's lock is in the way.

    On NFS, an exclusive lock needs a file that is open for writing.
    """
    return _flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def unlock(descriptor: int) -> None:
    _flock(descriptor, fcntl.LOCK_UN)


def _flock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        return False
    except OSError:  # this file system has no locks
        pass
    return True
