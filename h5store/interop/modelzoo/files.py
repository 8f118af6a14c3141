"""One Model Zoo shard, read through h5py."""

import atexit
import contextlib
import importlib.util
import io
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from h5store.core.runs import Array
from h5store.errors import StoreError
from h5store.interop.plain_file import PlainFile
from h5store.storage.files import Descriptor, OpenFiles

# Inflating is most of a read, and ISA-L does it much faster.
zlib = importlib.import_module("isal.isal_zlib" if importlib.util.find_spec("isal") else "zlib")

PATHS = "img_path"
DATASETS = ("data", "labels", PATHS, "img_data_loc", "has_img")
REPAIR = "Copy the shards again."

_FAILURES = (OSError, KeyError, RuntimeError, ValueError, OverflowError, TypeError, zlib.error)
_BLOCK_BYTES = 4 << 20


class DatasetType(NamedTuple):
    """A dataset's type, and its shape after the first axis."""

    dtype: str
    shape: tuple[int, ...]


class ModelZooShard(PlainFile):
    pool = OpenFiles(256)  # HDF5 keeps much memory for each
    _open_datasets: dict[str, h5py.Dataset] | None = None

    def __init__(self, path: str) -> None:
        super().__init__(path)
        with self._failing(), h5py.File(_Unlocked(self.open()), "r") as file:
            datasets = self._checked_datasets(file)
            self.rows: int = len(datasets["data"])
            self.types = {
                name: DatasetType("text" if name == PATHS else one.dtype.name, one.shape[1:])
                for name, one in datasets.items()
            }
            self._gzipped = {
                name: one.dtype.str for name, one in datasets.items() if _is_usual(one)
            }
            self._stated = file.attrs.get("n_examples", self.rows)
            # A chunk cache only helps where rows share a chunk.
            shared = any(one.chunks and one.chunks[0] > 1 for one in datasets.values())
            self._cache_bytes = 1 << 20 if shared else 0

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_open_datasets": None}

    def close(self) -> None:
        super().close()
        self._open_datasets = None

    def read_rows(self, name: str, parts: Sequence[int | slice]) -> list[Array]:
        """Return rows, or ranges of rows. One read each: HDF5's own index lists are quadratic."""
        with self._failing():
            dataset = self._datasets()[name]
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
            for name, dataset in self._datasets().items():
                self._expect_written(name, dataset)
                step = max(1, _BLOCK_BYTES // 4 // max(1, math.prod(dataset.shape[1:])))
                for start in range(0, self.rows, step):
                    dataset[start : start + step]

    def _datasets(self) -> dict[str, h5py.Dataset]:
        self.close_if_replaced()
        datasets = self._open_datasets
        if datasets is None:
            file = h5py.File(_Unlocked(self.open()), "r", rdcc_nbytes=self._cache_bytes)
            datasets = self._open_datasets = self._checked_datasets(file)
        return datasets

    def _checked_datasets(self, file: h5py.File) -> dict[str, h5py.Dataset]:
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

    def _expect_written(self, name: str, dataset: h5py.Dataset) -> None:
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


os.register_at_fork(after_in_child=ModelZooShard.pool.close)
atexit.register(ModelZooShard.pool.close)  # HDF5 would do it when Python can no longer answer


class _Unlocked(io.FileIO):
    """The file that h5py sees. Given a file object, HDF5 takes no lock.

    With `locking=False` it would refuse a shard that the user's own h5py has open, and theirs
    would be refused after ours.
    """

    def __init__(self, descriptor: Descriptor) -> None:
        super().__init__(descriptor.number, closefd=False)
        self._descriptor = descriptor  # which stays open for as long as this does

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer) or 0
        if count < len(buffer):
            raise OSError("it is cut short, or is not HDF5")  # h5py would not look at the count
        return count


def _is_usual(dataset: h5py.Dataset) -> bool:
    """Say whether each row is one chunk of numbers, with gzip as its only filter."""
    if dataset.ndim < 2 or dataset.dtype.kind not in "biu" or dataset.compression != "gzip":
        return False
    one_filter = dataset.id.get_create_plist().get_nfilters() == 1
    return bool(one_filter and dataset.chunks == (1, *dataset.shape[1:]))


def _inflated(dataset: h5py.Dataset, row: int | slice, dtype: str, shape: tuple[int, ...]) -> Array:
    skipped, chunk = dataset.id.read_direct_chunk((row, *[0] * len(shape)))
    if not skipped:  # HDF5 may store a chunk as it is
        chunk = zlib.decompress(chunk, bufsize=math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(chunk, dtype).reshape(shape)
