"""Model Zoo folders as stores, read where they lie."""

import os
from abc import abstractmethod
from collections.abc import Sequence
from itertools import chain, groupby

import numpy as np

from h5store.core.runs import Partition, Runs, firsts_of, groups
from h5store.core.samples import Column, Fields, Samples
from h5store.core.schema import MODEL_ZOO, Arrays, Json, Schema
from h5store.errors import StoreError, UsageError
from h5store.hashing import Indices, digest
from h5store.interop.modelzoo.features import PARAMS, read_params, schema_of, setting
from h5store.interop.modelzoo.files import PATHS, REPAIR, ModelZooShard
from h5store.interop.modelzoo.rows import understood
from h5store.shards.rows import field_columns
from h5store.source import Source, check_all
from h5store.storage.cache import Cache
from h5store.storage.folder import Folder
from h5store.views.joined import Joined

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
) -> Source:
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
        return Samples(
            (), marks, list(map(self._paths, indices.tolist())) if fields.images else [], columns
        )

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
        firsts = np.minimum(
            -(-self._stored.edges // self._stride), (self.tokens - 1) // self._stride
        )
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
