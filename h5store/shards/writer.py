"""Write a whole store from one process, and `Writer`, which does so for any fields."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from pydantic import ValidationError

from h5store.core.runs import Array
from h5store.core.samples import Column, Samples
from h5store.core.schema import ATTACHED, Field, Schema
from h5store.errors import DataError, StoreError, UsageError
from h5store.format.manifest import Manifest
from h5store.shards.opening import WRITERS, open_hdf5
from h5store.shards.output import ShardWriter
from h5store.source import Store
from h5store.storage import publish
from h5store.storage.folder import WORK, Folder, Location, StorageOptions
from h5store.storage.locations import folder_at
from h5store.validation import explain, integer

FieldType = tuple[DTypeLike, Sequence[int | None]]


@contextlib.contextmanager
def new_store(
    folder: Folder,
    schema: Schema,
    overwrite: bool,
    shard_samples: int | None = None,
    compress: bool = False,
    **more: Any,
) -> Iterator[ShardWriter]:
    """Make a store of what is written within the block. `more` goes in the manifest.

    An error leaves the folder as it was.
    """
    writer = WRITERS[schema.unit](folder, schema, compress=compress, shard_samples=shard_samples)
    with folder.locked():
        old = publish.existing(folder, overwrite)
        if old and not overwrite:
            raise StoreError(f"{folder.shown} already holds a store. Pass overwrite to replace it.")
        if not overwrite and any(name.endswith(".receipt") for name in (folder / WORK).sizes()):
            raise StoreError(f"{folder.shown} holds an unfinished prepare job. Pass overwrite.")
        before = folder.sizes()
        try:
            yield writer
            writer.flush()
            if not writer.shards:
                raise DataError(f"No sample was written to {folder.shown}.")
            manifest = Manifest.of(
                schema, writer.shards, compress=compress, columns=writer.columns, **more
            )
            publish.publish(folder, manifest, overwrite)
        except BaseException:
            writer.discard()
            publish.tidy(folder, {shard.name for shard in writer.shards} - before.keys())
            raise
        folder.remove(WORK)


class Writer:
    """Write samples with the given fields, each as `name: (dtype, shape)`.

    A shape that starts with None, such as `(None, 80)`, has another length in each sample.

    The store is finished when the `with` block ends, and is then `writer.store`. If the block
    raises, the folder stays as it was. A value that its field cannot hold is an error.
    """

    store: Store

    def __init__(
        self,
        out: Location,
        fields: Mapping[str, FieldType],
        *,
        shard_rows: int | None = None,
        overwrite: bool = False,
        storage_options: StorageOptions | None = None,
    ) -> None:
        if not fields:
            raise UsageError("A store needs at least one field.")
        self._fields: list[Field] = []  # of a varying field, the shape is that of one item
        self._varying: set[str] = set()
        for name, field_type in fields.items():
            field, varies = _field(name, field_type)
            self._fields.append(field)
            if varies:
                self._varying.add(name)
        for name in sorted(self._varying):
            if f"{name}_length" in fields:
                raise UsageError(
                    f"The field name '{name}_length' is taken: a batch holds the lengths of "
                    f"{name!r} there. Choose another."
                )
        if sum(math.prod(f.shape) * np.dtype(f.dtype).itemsize for f in self._fields) > 2**30:
            raise UsageError("A sample of these fields would be larger than 1 GB. Split it.")
        self._folder, self._overwrite = folder_at(out, storage_options), overwrite
        self._shard_rows = None if shard_rows is None else integer("shard_rows", shard_rows, 1)
        self._schema = Schema(layout="custom", fields=tuple(self._fields))
        if self._varying:
            self._schema = Schema(layout="custom", fields=(), unit="documents")
        self._writer: ShardWriter | None = None
        self._count = 0

    def __enter__(self) -> Self:
        self._context = new_store(self._folder, self._schema, self._overwrite, self._shard_rows)
        self._writer, self._count = self._context.__enter__(), 0
        return self

    def __exit__(self, *error: Any) -> None:
        self._writer = None
        self._context.__exit__(*error)
        manifest = None if error[0] else publish.read_manifest(self._folder)
        if manifest:
            self.store = open_hdf5(self._folder, manifest)

    def add(self, sample: Mapping[str, ArrayLike]) -> None:
        """Add one sample."""
        self.add_batch({name: [value] for name, value in sample.items()})

    def add_batch(self, batch: Mapping[str, Any]) -> None:
        """Add several samples, given as an array for each field, or a list where it varies."""
        if self._writer is None:
            raise UsageError("Use the Writer in a `with` block.")
        names = [field.name for field in self._fields]
        try:
            if set(batch) != set(names):
                raise ValueError(f"its fields are {list(batch)}, not {names}")
            columns = {field.name: self._column(field, batch[field.name]) for field in self._fields}
            counts = {len(column.valid) for column in columns.values()}
            if len(counts) > 1:
                raise ValueError(f"the fields hold {sorted(counts)} samples")
        except (ValueError, TypeError) as error:
            raise DataError(f"{self._folder.shown}, sample {self._count}: {error}.") from None
        self._writer.write(Samples((), {}, [], columns))
        self._count += counts.pop()

    def _column(self, field: Field, samples: Any) -> Column:
        if field.name not in self._varying:
            values = np.asarray(samples)
            if values.ndim == 0 or values.shape[1:] != field.shape:
                shape = values.shape[1:]
                raise ValueError(f"{field.name} has the shape {shape}, not {field.shape}")
            return Column(_cast(field, values), np.ones(len(values), bool))
        runs = [_run(field, np.asarray(sample)) for sample in samples]
        values = np.concatenate([np.zeros((0, *field.shape), field.dtype), *runs])
        counts = np.array([len(run) for run in runs], np.int64)
        return Column(values, np.ones(len(runs), bool), counts)


def _field(name: str, field_type: FieldType) -> tuple[Field, bool]:
    """Return a field, and whether it stands for the items of one whose length varies."""
    if name in ("checksum", ATTACHED, "index"):
        raise UsageError(f"The field name {name!r} is taken. Choose another.")
    try:
        given, sizes = field_type
        dtype, shape = np.dtype(given).name, tuple(sizes)
    except (TypeError, ValueError):
        example = '("int32", (128,))'
        raise UsageError(
            f"Field {name!r} needs a pair like {example}, not {field_type!r}."
        ) from None
    if None in shape[1:]:
        raise UsageError(f"Only the first size of field {name!r} may be None, not as in {shape}.")
    varies = None in shape
    try:
        described = {"name": name, "dtype": dtype, "shape": shape[1:] if varies else shape}
        return Field.model_validate(described), varies
    except ValidationError as error:
        raise UsageError(f"Field {name!r} cannot be stored: {explain(error)}.") from None


def _run(field: Field, items: Array) -> Array:
    """Check and cast one sample's value of a field whose length varies."""
    if items.shape == (0,):  # an empty list does not say what shape its items would have
        return np.zeros((0, *field.shape), field.dtype)
    if items.ndim == 0 or items.shape[1:] != field.shape:
        raise ValueError(f"{field.name} has the shape {items.shape}, not {(None, *field.shape)}")
    return _cast(field, items)


def _cast(field: Field, values: Array) -> Array:
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{field.name} holds {values.dtype}, not numbers")
    with np.errstate(all="ignore"):
        cast = values.astype(field.dtype)
    lost = np.isinf(cast) & ~np.isinf(values) if cast.dtype.kind == "f" else cast != values
    if lost.any():
        raise ValueError(f"{field.name} holds {values[lost][0]}, which {field.dtype} cannot")
    return cast
