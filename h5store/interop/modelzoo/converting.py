"""Copy Model Zoo's shards into a native store, and write a store as shards that it reads."""

import io
import json
import os
import re
from collections.abc import Iterator, Sequence

import h5py
import numpy as np
import xxhash

from h5store import opening
from h5store.core.runs import in_steps
from h5store.core.samples import Fields
from h5store.core.schema import ATTACHED_FIELD, Arrays, Json, Schema
from h5store.errors import DataError, StoreError, UsageError
from h5store.format import manifest
from h5store.hashing import Indices
from h5store.interop.modelzoo.features import PARAMS, PATHS, SPANS, read_params, setting
from h5store.interop.modelzoo.folders import NO_IMAGE
from h5store.interop.modelzoo.rows import (
    SLOTS,
    feature_fields,
    features,
    is_model_zoo,
    kind_of,
    next_token_prefixes,
)
from h5store.shards.writer import new_store
from h5store.source import Source, Store, Stores
from h5store.storage.folder import Folder, Location, StorageOptions, export_folder
from h5store.storage.locations import folder_at

_BLOCK_BYTES = 4 << 20
_SHARD_TOKENS = 1 << 24
_IMAGES = "images"


def import_store(
    path: Stores,
    out: Location,
    *,
    seq_len: int | None = None,
    features: Sequence[str] | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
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
    narrowed = _narrowed(schema) if next_token_prefixes(source) else schema
    try:
        _copy(source, folder, narrowed, overwrite, settings)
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


def _copy(source: Source, folder: Folder, schema: Schema, overwrite: bool, settings: Json) -> None:
    if schema.images:
        schema = schema.model_copy(update={"fields": (*schema.fields, ATTACHED_FIELD)})
    with new_store(folder, schema, overwrite, settings=settings) as writer:
        fields = Fields(tokens=False, columns=source.columns, images=bool(schema.images))
        for rows in _blocks(source):
            samples = source.read(rows, fields)
            for name, (values, _, _) in samples.columns.items():
                if not np.array_equal(values.astype(schema.dtype[name].base), values):
                    raise _TooWideError
            writer.write(samples)


def _blocks(store: Source, start: int = 0, stop: int | None = None) -> Iterator[Indices]:
    """Yield a store's rows a few megabytes at a time."""
    step = _BLOCK_BYTES // store.schema.dtype.itemsize or 1
    return in_steps(start, len(store) if stop is None else stop, step)


def export_store(
    path: Stores,
    out: Location,
    *,
    seq_len: int | None = None,
    tokenizer: Location | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
) -> Store:
    """Write a text, preference or image store as a Model Zoo folder, and return that, opened.

    `seq_len`, `tokenizer` and `storage_options` are those of `h5store.open`, so `seq_len` packs
    documents. `out` is a local folder, which appears whole or not at all. `overwrite` replaces
    an earlier export, and nothing else.
    """
    store = opening.open_store(
        path, seq_len=seq_len, tokenizer=tokenizer, storage_options=storage_options
    )
    schema = store.schema
    if not next_token_prefixes(store):
        kind = kind_of(schema)
        raise UsageError(f"{store.path} holds {kind} rows. Only next-token rows can be exported.")
    if store.width is None:
        raise UsageError(
            f"{store.path} holds documents, and Model Zoo reads rows of one length. Give that "
            "length as seq_len= or --seq-len."
        )
    if schema.images and schema.packing == "best-fit" and not is_model_zoo(schema):
        raise UsageError(
            f"{store.path} packs documents with images, and in Model Zoo's LLaVA they would see "
            "each other. Export a store of documents, or one prepared with --packing none."
        )
    folder = Folder(os.fspath(out))
    if overwrite and schema.images == "paths" and _IMAGES in folder.sizes():
        raise StoreError(
            f"Replacing {folder.shown} would delete its {_IMAGES} folder, and {store.path} has "
            "only the paths of its images. Export to another folder."
        )
    with export_folder(out, overwrite, _exported) as draft:
        _Export(store, draft).write()
    return opening.open_store(out)


def _exported(folder: Folder) -> list[str]:
    return setting(read_params(folder), "h5store", "files", list) or []


class _Export:
    def __init__(self, store: Source, folder: Folder) -> None:
        self.store, self.schema, self.folder = store, store.schema, folder
        self.vsl = self.schema.packing == "best-fit" and len(next_token_prefixes(self.store)) == 1
        first = self._features(np.array([0]))
        self.names, self.width = list(first), next(iter(first.values())).shape[1]
        self.images, self.patches = self._image_shape() if self.schema.images else (0, 0)

    def write(self) -> None:
        starts = range(0, len(self.store), max(1, _SHARD_TOKENS // self.width))
        for number, start in enumerate(starts):
            # Model Zoo sorts names as text, so the numbers are padded.
            name = f"output_chunk_{number:0{len(str(len(starts)))}d}.h5"
            self._save(name, self._shard(start, min(start + starts.step, len(self.store))))
        self._save(PARAMS, json.dumps(self._params(), indent=1).encode() + b"\n")

    def _save(self, name: str, data: bytes | memoryview) -> None:
        with open(self.folder.path(name), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _shard(self, start: int, stop: int) -> memoryview:
        """Build a shard in memory: HDF5 then takes no lock, and a full disk is a plain error."""
        memory = io.BytesIO()
        with h5py.File(memory, "w") as file:
            file.attrs["n_examples"] = np.int64(stop - start)
            for rows in _blocks(self.store, start, stop):
                for name, values in self._datasets(rows).items():
                    if name not in file:
                        file.create_dataset(
                            name,
                            (stop - start, *values.shape[1:]),
                            h5py.string_dtype() if name == PATHS else values.dtype,
                            chunks=(1, *values.shape[1:]),
                            compression="gzip",
                        )
                    file[name][rows[0] - start : rows[-1] + 1 - start] = values
        return memory.getbuffer()

    def _features(self, rows: Indices) -> Arrays:
        samples = self.store.read(rows, feature_fields(self.store))
        stacked: Arrays = {}
        for prefix in next_token_prefixes(self.store):
            stacked |= features(samples, self.schema, prefix, bool(self.schema.images), self.vsl)
        return stacked

    def _datasets(self, rows: Indices) -> Arrays:
        stacked = self._features(rows)
        datasets = {"data": np.stack(list(stacked.values()), axis=1)}
        if not self.schema.images:
            return datasets
        paths = np.full((len(rows), self.images), NO_IMAGE, object)
        places = np.full((len(rows), self.images, self.patches), self.width, np.int32)
        for slot, row in enumerate(rows.tolist()):
            images = self.store.images(row)
            columns = np.flatnonzero(stacked[SLOTS][slot])
            if len(columns) != len(images) * self.patches:
                raise DataError(
                    f"{self.store.path}, row {row} has {len(columns):,} slots for {len(images)} "
                    f"images, and Model Zoo needs the same number ({self.patches:,}) for each. "
                    "Prepare the data with --image-tokens."
                )
            paths[slot, : len(images)] = [self._path(image) for image in images]
            places[slot, : len(images)] = columns.reshape(len(images), self.patches)
        used = (paths != NO_IMAGE).any(axis=1, keepdims=True)
        return datasets | {PATHS: paths, "img_data_loc": places, "has_img": used}

    def _image_shape(self) -> tuple[int, int]:
        """Return the most images in a row, and the slots of one image."""
        most, fullest = 0, 0
        for rows in _blocks(self.store):
            counts = self._features(rows)[SLOTS].sum(axis=1)
            if counts.max() > most:
                most, fullest = int(counts.max()), int(rows[counts.argmax()])
        images = max(1, len(self.store.images(fullest)))
        return images, max(1, most // images)

    def _path(self, image: bytes | str) -> str:
        """Return a path under the image folder, and write an embedded image there."""
        if isinstance(image, str):
            return f"./{image}" if image == NO_IMAGE else image
        from PIL import Image

        name = xxhash.xxh3_128_hexdigest(image)
        name = f"{name[:2]}/{name}.{str(Image.open(io.BytesIO(image)).format).lower()}"
        path = self.folder.path(f"{_IMAGES}/{name}")
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._save(f"{_IMAGES}/{name}", image)
        return name

    def _params(self) -> Json:
        tokenizer, details = self.schema.tokenizer, self.schema.details
        processing: Json = {"max_seq_length": self.width, "pad_id": details.get("pad_id")}
        if tokenizer:
            processing["huggingface_tokenizer"] = tokenizer.name
            processing |= tokenizer.model_dump(include={"pad_id", "eos_id", "vocab_size"})
        dataset: Json = {"use_vsl": True} if self.vsl else {}
        if self.schema.images:
            processing["image_token_id"] = details.get("image_token_id")
            dataset |= {"is_multimodal": True, "max_num_img": self.images}
            dataset["num_patches"] = self.patches
        files = sorted([*self.folder.sizes(), PARAMS])
        return {
            "features": self.names,
            "setup": {"image_dir": f"./{_IMAGES}"} if _IMAGES in files else {},
            "processing": processing,
            "dataset": dataset,
            "post-process": {"n_examples": len(self.store)},
            "h5store": {"files": files, "tokenizer": tokenizer and tokenizer.fingerprint},
        }
