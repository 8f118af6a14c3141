"""Model Zoo folders as stores, read where they lie."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from h5store.errors import StoreError, UsageError
from h5store.format.schema import Arrays, Records, Schema
from h5store.hashing import digest
from h5store.io.cache import Cache
from h5store.io.folder import Folder
from h5store.stores.base import BaseStore, JoinedStore, check_all
from h5store.stores.modelzoo.features import PARAMS, read_params, schema_of, setting
from h5store.stores.modelzoo.files import PATHS, REPAIR, ModelZooShard

NO_IMAGE = "None"


class NoCacheError(UsageError):
    """The cache checks each copy against a hash, and Model Zoo's shards come with none."""


def holds_shards(folder: Folder) -> bool:
    if os.path.isfile(folder.root):
        return False
    return any(name.endswith(".h5") for name in folder.sizes())


def open_folders(
    folders: list[Folder],
    *,
    seq_len: int | None = None,
    features: Sequence[str] | None = None,
    cache: Cache | None = None,
) -> BaseStore:
    """Open folders as one store, with all their shards sorted by path, as Model Zoo does."""
    for folder in folders:
        if type(folder) is not Folder:
            raise UsageError(
                f"{folder.shown} holds Model Zoo shards, which are read only from a file system. "
                "Download them, and `h5store import` them to read them from anywhere."
            )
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
    files = [
        (number, ModelZooShard(path, folders[number].show(name))) for path, number, name in listed
    ]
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
        return CorpusStore(path, [file for _, file in files], schema(0), params[0])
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
    return stores[0] if len(stores) == 1 else JoinedStore(stores)


def _described(file: ModelZooShard) -> str:
    return ", ".join(f"{n} {one.dtype}{['N', *one.shape]}" for n, one in file.types.items())


class _InPlace(BaseStore):
    def __init__(
        self, path: str, files: list[ModelZooShard], schema: Schema, params: dict[str, Any]
    ) -> None:
        self.path, self.files, self.schema, self.params = path, files, schema, params
        self._starts = list(accumulate((file.rows for file in files), initial=0))
        self.shard_sizes = self._rows_by_shard()
        self._size = sum(self.shard_sizes)
        self._dtype = schema.dtype
        fields = [[field.name, field.dtype, field.shape] for field in schema.fields]
        self.fingerprint = digest("modelzoo", fields, [file.id for file in files])

    def info(self) -> dict[str, Any]:
        size = sum(file.size for file in self.files)
        return super().info() | {"bytes": size, "settings": self.params}

    def verify(self) -> None:
        check_all((file.verify for file in self.files), REPAIR)

    def _rows_by_shard(self) -> list[int]:
        return [file.rows for file in self.files]


class SampleStore(_InPlace):
    """The shards of one folder, each [N, features, L]."""

    def read(self, rows: Sequence[int], ahead: Sequence[int] = ()) -> Records:
        records = np.empty(len(rows), self._dtype)
        records["checksum"] = 0
        slots: dict[int, list[int]] = {}
        for slot, row in enumerate(rows):
            slots.setdefault(bisect_right(self._starts, row) - 1, []).append(slot)
        stacks = self._stacks(records)
        for number, some in slots.items():
            wanted = [int(rows[slot]) - self._starts[number] for slot in some]
            for name, stack in stacks.items():
                for slot, values in zip(some, self.files[number].read(name, wanted), strict=True):
                    stack[slot] = values
        return records

    def _stacks(self, records: Records) -> Arrays:
        """View the records as the shards' datasets. A dataset's features are adjacent fields."""
        stacks, names, first = {}, self.schema.details["features"], 0
        for name, (_, shape) in self.files[0].types.items():
            if name in ("data", "labels"):
                field = records[names[first]]
                strides = field.strides[0], shape[1] * field.itemsize, field.itemsize
                stacks[name] = as_strided(field, (len(records), *shape), strides)
                first += shape[0]
            elif name != PATHS:
                stacks[name] = records[name]
        return stacks

    def images_of(self, row: int) -> list[bytes] | list[str]:
        if not self.schema.images:
            return []
        number = bisect_right(self._starts, row) - 1
        [stored] = self.files[number].read(PATHS, [row - self._starts[number]])
        try:
            paths: list[str] = [path.decode() for path in np.ravel(stored).tolist()]
        except (UnicodeDecodeError, AttributeError):
            raise StoreError(f"{self.path}, row {row}: an image's path is not UTF-8.") from None
        return [path for path in paths if path not in (NO_IMAGE, "")]


class CorpusStore(_InPlace):
    """Shards of plain tokens. Row i is tokens i * L to i * L + L, both included."""

    def info(self) -> dict[str, Any]:
        return super().info() | {"tokens": self._starts[-1]}

    def _rows_by_shard(self) -> list[int]:
        width, tokens = self.schema.details["seq_len"], self._starts[-1]
        if tokens <= width:
            raise UsageError(f"{self.path} has {tokens:,} tokens, too few for a row of {width:,}.")
        firsts = [min(-(-start // width), (tokens - 1) // width) for start in self._starts]
        return [rows for rows in np.diff(firsts).tolist() if rows]

    def read(self, rows: Sequence[int], ahead: Sequence[int] = ()) -> Records:
        records, width = np.zeros(len(rows), self._dtype), self.schema.details["seq_len"]
        pieces: dict[int, list[tuple[int, int, slice]]] = {}  # slot, column and tokens, by shard
        for slot, row in enumerate(rows):
            token = first = int(row) * width
            while token <= first + width:
                number = bisect_right(self._starts, token) - 1
                start, stop = self._starts[number], min(first + width + 1, self._starts[number + 1])
                piece = slot, token - first, slice(token - start, stop - start)
                pieces.setdefault(number, []).append(piece)
                token = stop
        ids = records["input_ids"]
        for number, some in pieces.items():
            arrays = self.files[number].read("data", [part for _, _, part in some])
            for (slot, column, _), values in zip(some, arrays, strict=True):
                ids[slot, column : column + len(values)] = values
        return records
