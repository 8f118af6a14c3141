"""What Linux says of memory and the page cache, and control over that cache."""

import contextlib
import ctypes
import mmap
import os
import threading
from pathlib import Path

import numpy as np


class Peak:
    """The largest value that `read()` has while the block runs."""

    def __init__(self, read, interval):
        self._read, self._interval, self._done = read, interval, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self.first = self.value = read()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._done.set()
        self._thread.join()
        self.value = max(self.value, self._read())

    def _watch(self):
        while not self._done.wait(self._interval):
            self.value = max(self.value, self._read())


def wait(child, timeout):
    """Wait for a process, or kill it. `Popen.wait(timeout)` would poll, and be up to 50 ms late."""
    timer = threading.Timer(timeout, child.kill)
    timer.start()
    try:
        child.wait()
    finally:
        timer.cancel()


def _status_mb(pid, *names):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(names)) * 1024 / 1e6


def private_mb():
    """This process's memory, without mapped files: those are page cache, which all readers use."""
    return _status_mb("self", "RssAnon", "RssShmem")


def largest_process(pid):
    """The highest peak of resident MB among a process and its descendants."""
    sizes = [0]
    with contextlib.suppress(OSError):  # it has ended
        sizes.append(_status_mb(pid, "VmHWM"))
        for thread in Path(f"/proc/{pid}/task").iterdir():
            sizes += map(largest_process, (thread / "children").read_text().split())
    return max(sizes)


def files(*folders):
    """The files under some folders, each once however many links lead to it."""
    found = (path for folder in folders for path in Path(folder).rglob("*"))
    return sorted({path.resolve() for path in found if path.is_file()})


def size(*folders):
    return sum(path.stat().st_size for path in files(*folders))


def warm(*folders):
    buffer = bytearray(1 << 20)
    for path in files(*folders):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(folder):
    for path in files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cached_share(folder):
    """The share of a folder's pages that are in the page cache, by mincore(2)."""
    libc, pages = ctypes.CDLL(None, use_errno=True), []
    for path in files(folder):
        if length := path.stat().st_size:
            mapped = np.memmap(path, mode="r")
            pages.append(np.zeros(-(-length // mmap.PAGESIZE), np.uint8))
            start, answer = (ctypes.c_void_p(array.ctypes.data) for array in (mapped, pages[-1]))
            if libc.mincore(start, ctypes.c_size_t(length), answer):
                raise OSError(ctypes.get_errno(), f"mincore failed on {path}")
    return float((np.concatenate(pages) & 1).mean())
