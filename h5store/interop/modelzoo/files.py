"""One Model Zoo shard, read through h5py."""

import atexit
import contextlib
import importlib.util
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np
from numpy.typing import NDArray

from h5store.errors import StoreError
from h5store.interop.token_files.plain_file import sampled_hash
from h5store.io import system

# Inflating is most of a read, and ISA-L does it much faster.
zlib = importlib.import_module("isal.isal_zlib" if importlib.util.find_spec("isal") else "zlib")

PATHS = "img_path"
DATASETS = ("data", "labels", PATHS, "img_data_loc", "has_img")
REPAIR = "Copy the shards again."

_HANDLES = 256
_FAILURES = (OSError, KeyError, RuntimeError, ValueError, OverflowError, TypeError, zlib.error)
_BLOCK_BYTES = 4 << 20


class DatasetType(NamedTuple):
    """A dataset's type, and its shape after the first axis."""

    dtype: str
    shape: tuple[int, ...]


class _OpenShard(NamedTuple):
    """Closes when the last reference goes, so eviction never closes it under another thread."""

    stamp: tuple[int, ...]
    datasets: dict[str, Any]


_handles: OrderedDict[tuple[str, str], _OpenShard] = OrderedDict()
_lock = threading.Lock()


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _handles.clear()


os.register_at_fork(after_in_child=_forget)
atexit.register(_forget)  # HDF5 would close them later, when Python can no longer answer it


class ModelZooShard:
    def __init__(self, path: str, shown: str) -> None:
        self.path, self.shown = path, shown
        with self._failing():
            raw = _Unlocked(path)
        with self._failing(), h5py.File(raw, "r") as file:
            self.id, self.size = sampled_hash(raw.fileno()), os.fstat(raw.fileno()).st_size
            datasets = self._datasets(file)
            self.rows: int = len(datasets["data"])
            self.types = {
                name: DatasetType(
                    "text" if name == PATHS else dataset.dtype.name, dataset.shape[1:]
                )
                for name, dataset in datasets.items()
            }
            self._gzipped = {
                name: dataset.dtype.str for name, dataset in datasets.items() if _is_usual(dataset)
            }
            self._stated = file.attrs.get("n_examples", self.rows)
            # A chunk cache only helps where rows share a chunk.
            shared = any(one.chunks and one.chunks[0] > 1 for one in datasets.values())
            self._cache_bytes = 1 << 20 if shared else 0

    def read(self, name: str, parts: Sequence[int | slice]) -> list[NDArray[Any]]:
        """Return rows, or ranges of rows. One read each: HDF5's own index lists are quadratic."""
        with self._failing():
            dataset = self._handle().datasets[name]
            if name in self._gzipped:
                dtype, shape = self._gzipped[name], self.types[name].shape
                return [_inflated(dataset, row, dtype, shape) for row in parts]
            arrays = [dataset[part] for part in parts]
            if name == "data" and not all(values.flat[0] or values.any() for values in arrays):
                self._expect_written(name, dataset)
        return arrays

    def verify(self) -> None:
        if np.any(self._stated != self.rows) and self.types["data"].shape:
            raise StoreError(f"{self.shown} has {self.rows:,} rows, and says {self._stated}.")
        with self._failing():
            for name, dataset in self._handle().datasets.items():
                self._expect_written(name, dataset)
                step = max(1, _BLOCK_BYTES // 4 // max(1, math.prod(dataset.shape[1:])))
                for start in range(0, self.rows, step):
                    dataset[start : start + step]

    def _handle(self) -> _OpenShard:
        """Look at the path on every call: an open file would hide that it is gone or replaced."""
        status, name = os.stat(self.path), (self.path, self.id)
        stamp = status.st_ino, status.st_size, status.st_mtime_ns
        with _lock:
            handle = _handles.pop(name, None)
            if handle is None or handle.stamp != stamp:
                while len(_handles) >= system.open_file_budget(_HANDLES):
                    _handles.popitem(last=False)
                handle = _OpenShard(stamp, self._open())
            _handles[name] = handle
        return handle

    def _open(self) -> dict[str, Any]:
        raw = _Unlocked(self.path)
        if sampled_hash(raw.fileno()) != self.id:
            raise StoreError(f"{self.shown} has changed since it was opened. Open it again.")
        return self._datasets(h5py.File(raw, "r", rdcc_nbytes=self._cache_bytes))

    def _datasets(self, file: Any) -> dict[str, Any]:
        datasets = {}
        for name in DATASETS:
            link = file.get(name, getlink=True)
            if link is None:
                continue
            dataset = file[name] if isinstance(link, h5py.HardLink) else None
            if not isinstance(dataset, h5py.Dataset) or dataset.is_virtual or dataset.external:
                raise StoreError(f"{self.shown}: `{name}` is not a dataset within this file.")
            if not dataset.ndim or dataset.dtype.kind not in ("OS" if name == PATHS else "biu"):
                wanted = "paths" if name == PATHS else "whole numbers"
                raise StoreError(f"{self.shown}: `{name}` does not hold rows of {wanted}.")
            datasets[name] = dataset
        if "data" not in datasets:
            raise StoreError(f"{self.shown} has no dataset `data`, so it is no Model Zoo shard.")
        counts = {len(dataset) for dataset in datasets.values()}
        if len(counts) > 1:
            raise StoreError(f"{self.shown}: its datasets have {sorted(counts)} rows. {REPAIR}")
        return datasets

    def _expect_written(self, name: str, dataset: Any) -> None:
        """HDF5 gives zeros for what a killed writer never wrote."""
        if dataset.chunks:
            sides = zip(dataset.shape, dataset.chunks, strict=True)
            whole = dataset.id.get_num_chunks() >= math.prod(-(-n // size) for n, size in sides)
        else:
            whole = dataset.id.get_storage_size() or not dataset.size
        if not whole:
            raise StoreError(f"{self.shown}: parts of `{name}` were never written. {REPAIR}")

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            reason = getattr(error, "strerror", None) or error
            raise StoreError(f"Cannot read {self.shown}: {reason}. {REPAIR}") from error


class _Unlocked:
    """A read-only file that closes with its last reference.

    Given a file object, HDF5 takes no lock. With `locking=False` it would refuse a shard that the
    user's own h5py has open, and theirs would be refused after ours.
    """

    _descriptor = -1

    def __init__(self, path: str) -> None:
        self._descriptor, self._position = os.open(path, os.O_RDONLY), 0

    def __del__(self, close: Any = os.close) -> None:
        if self._descriptor >= 0:
            close(self._descriptor)

    def fileno(self) -> int:
        return self._descriptor

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (os.fstat(self._descriptor).st_size if whence else 0)

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        return os.pread(self._descriptor, size, self._position)  # HDF5 seeks before each read

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor, [buffer], self._position)
        if count < len(buffer):
            raise OSError("it is cut short, or is not HDF5")  # h5py would not look at the count
        return count


def _is_usual(dataset: Any) -> bool:
    """Say whether each row is one chunk of numbers, with gzip as its only filter."""
    if dataset.ndim < 2 or dataset.dtype.kind not in "biu" or dataset.compression != "gzip":
        return False
    one_filter = dataset.id.get_create_plist().get_nfilters() == 1
    return bool(one_filter and dataset.chunks == (1, *dataset.shape[1:]))


def _inflated(dataset: Any, row: Any, dtype: str, shape: tuple[int, ...]) -> NDArray[Any]:
    skipped, chunk = dataset.id.read_direct_chunk((row, *[0] * len(shape)))
    if not skipped:  # HDF5 may store a chunk as it is
        chunk = zlib.decompress(chunk, bufsize=math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(chunk, dtype).reshape(shape)
