"""Copy Model Zoo shards into a native store."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from h5store import opening
from h5store.errors import UsageError
from h5store.format import manifest
from h5store.format.samples import Fields
from h5store.format.schema import ATTACHED_FIELD, Schema
from h5store.hashing import Indices
from h5store.interop.modelzoo.features import SPANS
from h5store.interop.modelzoo.rows import is_model_zoo, next_token_prefixes
from h5store.io.folder import Folder, Location
from h5store.io.locations import folder_at
from h5store.shards.writer import new_store
from h5store.source import Source, Store

_BLOCK_BYTES = 4 << 20


def import_store(
    path: Location | Store | Sequence[Location | Store],
    out: Location,
    *,
    seq_len: int | None = None,
    features: Sequence[str] | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Store:
    """Convert Model Zoo folders to a native store with the same rows and batches, and return it.

    `seq_len` and `features` are those of `h5store.open`. `storage_options` are for `out`, which
    may be a URL. Images stay where they are, and the store keeps their paths.
    """
    source = opening.open_store(path, seq_len=seq_len, features=features)
    leaf, schema = source.leaves[0], source.schema
    if not is_model_zoo(schema) or leaf.manifest:
        raise UsageError(f"{source.path} is a native store already, so there is nothing to import.")
    folder = folder_at(out, storage_options)
    for name in folder.sizes():
        if name.endswith(".h5") and not re.fullmatch(manifest.SHARD, name):
            raise UsageError(f"{folder.shown} holds other shards, such as {name}. Choose another.")
    settings = leaf.info()["settings"]
    try:
        _copy(
            source,
            folder,
            _narrowed(schema) if next_token_prefixes(source) else schema,
            overwrite,
            settings,
        )
    except _TooWideError:
        _copy(source, folder, schema, overwrite, settings)
    return opening.open_store(out, storage_options=storage_options)


class _TooWideError(Exception):
    """A value does not fit the type that its feature's name promised."""


def _narrowed(schema: Schema) -> Schema:
    """Choose types by name, not by content, so that two imports can be read as one."""
    small = schema.tokenizer is not None and schema.tokenizer.vocab_size <= 2**16
    types = {"_mask": "uint8", "_idx": "uint8"}
    types |= dict.fromkeys(("input_ids", "labels") if small else (), "uint16")
    types |= dict.fromkeys(SPANS if schema.details["seq_len"] <= 2**16 else (), "uint16")
    fields = []
    for field in schema.fields:
        dtype = next((types[end] for end in types if field.name.endswith(end)), field.dtype)
        fields.append(field.model_copy(update={"dtype": dtype}))
    details = schema.details | {"dtypes": {field.name: field.dtype for field in schema.fields}}
    return schema.model_copy(update={"fields": tuple(fields), "details": details})


def _copy(source: Source, folder: Folder, schema: Schema, overwrite: bool, settings: Any) -> None:
    if schema.images:
        schema = schema.model_copy(update={"fields": (*schema.fields, ATTACHED_FIELD)})
    with new_store(folder, schema, overwrite, settings=settings) as writer:
        fields = Fields(tokens=False, columns=source.columns, images=bool(schema.images))
        for rows in blocks(source):
            samples = source.read(rows, fields)
            for name, (values, _, _) in samples.columns.items():
                if not np.array_equal(values.astype(schema.dtype[name].base), values):
                    raise _TooWideError
            writer.write(samples)


def blocks(store: Source, start: int = 0, stop: int | None = None) -> Iterator[Indices]:
    """Yield a store's rows a few megabytes at a time."""
    stop, step = (
        len(store) if stop is None else stop,
        _BLOCK_BYTES // store.schema.dtype.itemsize or 1,
    )
    return (np.arange(first, min(first + step, stop)) for first in range(start, stop, step))
