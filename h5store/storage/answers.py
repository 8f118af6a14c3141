"""Answers about data that never changes, kept in files that a machine's processes share.

A file is some `.npy` arrays end to end, and then a hash of its name and of all that. One that is
missing, damaged or cannot be written costs only the time of working the answer out again.
"""

import contextlib
import functools
import importlib.metadata
import math
import mmap
import os
import re
from collections.abc import Callable

import numpy as np
import xxhash

from h5store.core.runs import Array
from h5store.errors import StoreError
from h5store.hashing import canonical
from h5store.storage import system
from h5store.storage.cache import make_room, parse_size
from h5store.storage.folder import Folder, replace_file

WORTH_KEEPING = 1 << 18  # documents or tokens. An answer about fewer is quick, and gets no file.
_ALIGNMENT, _HASH_BYTES = 64, 16
_MAPPED_BYTES = 1 << 20  # a smaller file is copied, since each map holds a descriptor
_ANSWER_OR_DRAFT = re.compile(r"\.?[0-9a-f]{32}\.npy(\.[0-9a-f]{8}\.tmp)?")

_room: dict[str, int] = {}  # by folder: the bytes that may be added before it is listed again


def kept(question: object, size: int, work: Callable[[], list[Array]]) -> list[Array]:
    """Return the arrays that `work` gives, or gave before. They must not be changed.

    `question` is JSON that names all that the answer depends on, and `size` counts what `work`
    reads. Of the processes that ask at once, one does the work, and the others wait for it.
    """
    if size < WORTH_KEEPING:
        return work()
    root = os.path.expanduser(os.environ.get("H5STORE_CACHE") or "~/.cache/h5store")
    name = xxhash.xxh3_128_hexdigest(canonical([_version(), question]))
    path = os.path.join(root, "answers", f"{name}.npy")
    answer = _read(path)
    if answer:
        return answer
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with system.lock(f"{path}.lock", wait=False) as first:
        if first:
            return _answer(path, work)
    with system.lock(f"{path}.lock", shared=True):
        pass  # if the first left no file, the others then work side by side
    return _answer(path, work)


@functools.cache
def _version() -> str:
    return importlib.metadata.version("h5store")


def _answer(path: str, work: Callable[[], list[Array]]) -> list[Array]:
    try:
        answer = _read(path)
        if answer:
            return answer
        answer = work()
        with contextlib.suppress(OSError, StoreError):
            _write(path, answer)
        return _read(path) or answer
    finally:
        with contextlib.suppress(OSError):
            os.unlink(f"{path}.lock")


def _read(path: str) -> list[Array]:
    """Return a file's arrays, or none unless it is whole."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        large = os.fstat(file.fileno()).st_size >= _MAPPED_BYTES
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if large else file.read()
        hasher, body = xxhash.xxh3_128(os.path.basename(path).encode()), memoryview(data)
        hasher.update(body[:-_HASH_BYTES])
        if hasher.digest() != data[-_HASH_BYTES:]:
            return []
        arrays, start = [], 0
        while start < len(data) - _HASH_BYTES:
            file.seek(start)
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            arrays.append(np.frombuffer(data, dtype, math.prod(shape), file.tell()).reshape(shape))
            start = file.tell() + arrays[-1].nbytes + -arrays[-1].nbytes % _ALIGNMENT
        with contextlib.suppress(OSError):
            os.utime(path)
        return arrays
    return []


def _write(path: str, arrays: list[Array]) -> None:
    size = sum(array.nbytes + 4 * _ALIGNMENT for array in arrays)
    if not _reserve(os.path.dirname(path), size):
        return
    hasher = xxhash.xxh3_128(os.path.basename(path).encode())
    with replace_file(path) as file:
        for array in arrays:
            np.lib.format.write_array(file, np.ascontiguousarray(array), (1, 0), False)
            file.write(bytes(-array.nbytes % _ALIGNMENT))
        file.seek(0)
        while block := file.read(_MAPPED_BYTES):
            hasher.update(block)
        file.write(hasher.digest())


def _reserve(folder: str, size: int) -> bool:
    """Delete the files that were used longest ago, and return whether `size` now fits.

    A hundredth of the limit is freed as well, so that a scan seldom has to list the folder.
    """
    limit = parse_size(os.environ.get("H5STORE_CACHE_SIZE") or "20GB")
    if size > limit:
        return False
    if size > _room.get(folder, 0):
        make_room(Folder(folder), _ANSWER_OR_DRAFT, limit - size - limit // 100)
        _room[folder] = min(size + limit // 100, limit)
    _room[folder] -= size
    return True
