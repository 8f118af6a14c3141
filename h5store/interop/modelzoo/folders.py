"""Model Zoo folders as stores, read where they lie through h5py."""

import atexit
import contextlib
import importlib.util
import io
import math
import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

import h5py
import numpy as np
from h5py._objects import phil

from h5store.core.runs import Array, Partition, Runs, firsts_of, groups
from h5store.core.samples import Column, Fields, Samples
from h5store.core.schema import MODEL_ZOO, Arrays, Json, Schema
from h5store.errors import StoreError, UsageError
from h5store.hashing import Indices, digest
from h5store.interop.modelzoo.features import (
    PARAMS,
    PATHS,
    DatasetType,
    read_params,
    schema_of,
    setting,
)
from h5store.interop.modelzoo.rows import understood
from h5store.interop.plain_file import PlainFile
from h5store.shards.rows import field_columns
from h5store.source import Source, check_all
from h5store.storage.background import rest_before_forks
from h5store.storage.cache import Cache
from h5store.storage.files import Descriptor, OpenFiles
from h5store.storage.folder import Folder
from h5store.views.joined import Joined

# Inflating is most of a read, and ISA-L does it much faster.
zlib = importlib.import_module("isal.isal_zlib" if importlib.util.find_spec("isal") else "zlib")

DATASETS = ("data", "labels", PATHS, "img_data_loc", "has_img")
NO_IMAGE = "None"
REPAIR = "Copy the shards again."

_FAILURES = (OSError, KeyError, RuntimeError, ValueError, OverflowError, TypeError, zlib.error)
_BLOCK_BYTES = 4 << 20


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
        with phil:  # so that no other thread closes it while it opens
            self.close_if_replaced()
            if self._open_datasets is None:
                file = h5py.File(_Unlocked(self.open()), "r", rdcc_nbytes=self._cache_bytes)
                self._open_datasets = self._checked_datasets(file)
            return self._open_datasets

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


rest_before_forks()  # or h5py takes its lock first, and the threads can never finish a read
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
    with phil:  # h5py's lock. Older versions leave it out here, and two threads then crash HDF5.
        skipped, chunk = dataset.id.read_direct_chunk((row, *[0] * len(shape)))
    if not skipped:  # HDF5 may store a chunk as it is
        chunk = zlib.decompress(chunk, bufsize=math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(chunk, dtype).reshape(shape)


class NoCacheError(UsageError):
    """The cache checks each copy against a hash, and Model Zoo's shards come with none."""


def holds_shards(folder: Folder) -> bool:
    if os.path.isfile(folder.root):
        return False
    return any(name.endswith(".h5") for name in folder.sizes())


def open_folders(
    folders: list[Folder], seq_len: int | None, features: Sequence[str] | None, cache: Cache | None
) -> Source:
    """Open folders as one store, with all their shards sorted by path, as Model Zoo does."""
    if cache:
        raise NoCacheError(
            f"{folders[0].shown} holds Model Zoo shards, which cannot be cached. "
            "Convert them with `h5store import`, or leave cache_dir out."
        )
    listed = sorted(
        (folder.path(name), number, name)
        for number, folder in enumerate(folders)
        for name, size in folder.sizes().items()
        if name.endswith(".h5") and size >= 0
    )
    files = [(number, ModelZooShard(folders[number].show(name))) for _, number, name in listed]
    files = [(number, file) for number, file in files if file.rows]
    if not files:
        raise StoreError(f"The shards of {folders[0].shown} hold no rows.")
    first = files[0][1]
    for _, file in files:
        if file.types != first.types:
            raise StoreError(
                f"{first.shown} and {file.shown} cannot be read as one: they hold "
                f"{_described(first)} and {_described(file)}."
            )
    params = [read_params(folder) for folder in folders]

    def schema(number: int) -> Schema:
        return schema_of(folders[number], params[number], first.types, seq_len, features)

    if not first.types["data"].shape:
        path = ", ".join(folder.shown for folder in folders)
        return understood(CorpusStore(path, [file for _, file in files], schema(0), params[0]))
    for number, folder in enumerate(folders):
        stated = setting(params[number], "post-process", "n_examples", int) or 0
        rows = sum(file.rows for owner, file in files if owner == number)
        if rows < stated:
            raise StoreError(
                f"{folder.shown} has {rows:,} rows, and its {PARAMS} counts {stated:,}, so shards "
                f"are missing. {REPAIR} To read only these, set n_examples there to {rows}."
            )
    stores = [
        SampleStore(folders[number].shown, [f for _, f in run], schema(number), params[number])
        for number, run in groupby(files, lambda pair: pair[0])
    ]
    return understood(stores[0]) if len(stores) == 1 else Joined(list(map(understood, stores)))


def _described(file: ModelZooShard) -> str:
    return ", ".join(f"{n} {one.dtype}{['N', *one.shape]}" for n, one in file.types.items())


class _InPlace(Source):
    """Its features are its columns."""

    layout, width = MODEL_ZOO, ()

    def __init__(self, path: str, files: list[ModelZooShard], schema: Schema, params: Json) -> None:
        self.path, self.files, self.schema, self.params = path, files, schema, params
        self._stored = Partition.of(file.rows for file in files)
        self.shards, self.columns = self._stored, field_columns(schema)
        fields = [[field.name, field.dtype, field.shape] for field in schema.fields]
        self.fingerprint = digest("modelzoo", fields, [file.id for file in files])

    def info(self) -> Json:
        size = sum(file.size for file in self.files)
        return super().info() | {"bytes": size, "settings": self.params}

    def verify(self) -> None:
        check_all((file.verify for file in self.files), REPAIR)

    def read(self, indices: Indices, fields: Fields) -> Samples:
        features = self._features(indices) if fields.columns else {}
        valid = np.ones(len(indices), bool)
        columns = {
            name: Column(features[name], valid).as_type(info)
            for name, info in fields.columns.items()
        }
        marks = {name: np.zeros(len(indices), np.int64) for name in fields.marks}
        paths = list(map(self._paths, indices.tolist())) if fields.images else []
        return Samples((), marks, paths, columns)

    @abstractmethod
    def _features(self, rows: Indices) -> Arrays: ...

    def _paths(self, row: int) -> tuple[bytes, ...]:
        number, offset = self._stored.locate(row)
        [stored] = self.files[number].read_rows(PATHS, [offset])
        try:
            paths: list[str] = [path.decode() for path in np.ravel(stored).tolist()]
        except (UnicodeDecodeError, AttributeError):
            raise StoreError(f"{self.path}, row {row}: an image's path is not UTF-8.") from None
        return tuple(path.encode() for path in paths if path not in (NO_IMAGE, ""))


class SampleStore(_InPlace):
    """The shards of one folder, each [N, features, L]."""

    def _features(self, rows: Indices) -> Arrays:
        types = {name: one for name, one in self.files[0].types.items() if name != PATHS}
        datasets = {
            name: np.empty((len(rows), *shape), dtype) for name, (dtype, shape) in types.items()
        }
        for number, slots, offsets in self._stored.split(rows):
            for name, dataset in datasets.items():
                read = self.files[number].read_rows(name, offsets.tolist())
                for slot, values in zip(slots.tolist(), read, strict=True):
                    dataset[slot] = values
        stacks = [datasets.pop(name).swapaxes(0, 1) for name in ("data", "labels") if name in types]
        return dict(zip(self.schema.details["features"], chain(*stacks), strict=True)) | datasets


class CorpusStore(_InPlace):
    """Shards of plain tokens. Row i is tokens i * L to i * L + L, both included."""

    def __init__(self, path: str, files: list[ModelZooShard], schema: Schema, params: Json) -> None:
        super().__init__(path, files, schema, params)
        self._stride, self.tokens = schema.details["seq_len"], self._stored.total
        if self.tokens <= self._stride:
            raise UsageError(
                f"{path} has {self.tokens:,} tokens, too few for a row of {self._stride:,}."
            )
        rows = (self.tokens - 1) // self._stride
        firsts = np.minimum(-(-self._stored.edges // self._stride), rows)
        self.shards = Partition(np.unique(firsts))

    def info(self) -> Json:
        return super().info() | {"tokens": self.tokens}

    def _features(self, rows: Indices) -> Arrays:
        ids = np.empty((len(rows), self._stride + 1), self.columns["input_ids"].dtype)
        pieces = self._stored.cut(Runs(rows * self._stride, np.full(len(rows), ids.shape[1])))
        places = firsts_of(pieces.lengths)
        for number, own in groups(pieces.parts):
            bounds = pieces.offsets[own].tolist(), (pieces.offsets + pieces.lengths)[own].tolist()
            read = self.files[number].read_rows("data", list(map(slice, *bounds)))
            for place, values in zip(places[own].tolist(), read, strict=True):
                ids.reshape(-1)[place : place + len(values)] = values
        return {"input_ids": ids}
