"""Stores of rows, in h5store's own format 1: reading and writing."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain

import numpy as np
import xxhash

from h5store import kernel
from h5store.core.runs import Partition, Runs, firsts_of, in_steps
from h5store.core.samples import LABEL, ORIGINS, Column, Fields, Samples, Tokens
from h5store.core.schema import ATTACHED, IGNORE, Arrays, ColumnInfo, Layout, Schema, layout_of
from h5store.errors import StoreError
from h5store.format.blocks import Records, to_records
from h5store.format.manifest import Manifest
from h5store.hashing import Indices
from h5store.shards.block_reader import BlockReader
from h5store.shards.files import ShardFile, ShardFiles
from h5store.shards.output import SHARD_BYTES, Dataset, ShardWriter
from h5store.shards.store import VERIFY_BYTES, HDF5Store, read_images
from h5store.source import Origins
from h5store.storage.cache import Cache
from h5store.storage.folder import Folder


class RecordReader:
    """Turns the records of some row stores into samples. The stores have the same fields."""

    def __init__(
        self, schema: Schema, files: ShardFiles, shards: Partition, streams: Indices
    ) -> None:
        """`streams` is [stores, 2]: the start and stop of the rows that go on in the next."""
        self._schema, self._layout, self._streams = schema, layout_of(schema), streams
        self._widths = self._layout.widths(schema)
        self.blocks = BlockReader(files, schema.dtype, shards, "row")
        self._places = Partition(shards.edges * sum(self._widths))  # as if every row were full

    def followed_by(self, others: Sequence["RecordReader"]) -> "RecordReader":
        readers = [self, *others]
        files = ShardFiles(*(one for reader in readers for one in reader.blocks.files.sets))
        shards = Partition.join(reader.blocks.blocks for reader in readers)
        firsts = firsts_of(np.array([reader.blocks.blocks.total for reader in readers]))
        streams = [reader._streams + first for reader, first in zip(readers, firsts, strict=True)]
        return RecordReader(self._schema, files, shards, np.concatenate(streams))

    def read(self, rows: Indices, fields: Fields) -> Samples:
        follows = None
        if fields.next_token:
            follows = self._streams.ravel().searchsorted(rows, "right") % 2
        if len(self._widths) == 1 and fields.tokens and not (fields.marks or fields.images):
            [width] = self._widths
            lengths = np.full(len(rows), width) if follows is None else width + follows
            runs = Runs(rows * width, lengths)
            tokens = self.blocks.try_runs(self._places, runs, fields.downloads)
            if tokens is not None:
                return Samples((tokens,), {}, [], {})
        if follows is None:
            records = self.blocks.read(rows, fields.downloads)
            sequences = self._sequences(records) if fields.tokens else ()
        else:
            pairs = self.blocks.read(np.stack([rows, rows + follows], 1).ravel(), fields.downloads)
            records, [width] = pairs[::2], self._widths
            lengths = records["length"] + follows * (records["length"] == width)
            runs = Runs(np.arange(len(rows)) * 2 * width, lengths)
            sequences = (kernel.loops.unpack(pairs, "", runs),)
        names, valid = records.dtype.names or (), np.ones(len(rows), bool)
        marks = {
            name: records[name].astype(np.int64) if name in names else np.zeros(len(rows), np.int64)
            for name in fields.marks
        }
        columns = {
            name: Column(records[name].astype(info.dtype), valid)
            for name, info in fields.columns.items()
        }
        images = self._images(rows, records) if fields.images else []
        return Samples(sequences, marks, images, columns)

    def _sequences(self, records: Records) -> tuple[Tokens, ...]:
        sequences = []
        for prefix, width in zip(self._layout.prefixes, self._widths, strict=True):
            lengths = np.minimum(records[f"{prefix}length"], width).astype(np.int64)
            runs = Runs(np.arange(len(records)) * width, lengths)
            sequences.append(kernel.loops.unpack(records, prefix, runs))
        return tuple(sequences)

    def _images(self, rows: Indices, records: Records) -> list[tuple[bytes, ...]]:
        places = map(self.blocks.blocks.locate, rows.tolist())
        return [
            read_images(self.blocks.files[shard], f"row {row}", attached)
            for (shard, row), attached in zip(places, records[ATTACHED].tolist(), strict=True)
        ]


class RowStore(HDF5Store):
    """Where its layout has no tokens, its fields are its columns."""

    row_reader: RecordReader
    width: tuple[int, ...]

    def __init__(self, folder: Folder, manifest: Manifest, cache: Cache | None = None) -> None:
        super().__init__(folder, manifest, cache)
        self.width, self._concat = self.layout.widths(manifest), manifest.packing == "concat"
        streams = np.array([[0, len(self) - 1 if self._concat else 0]])
        self.row_reader = RecordReader(manifest, self.files, self.shards, streams)
        self.splits_documents = bool(manifest.summary.get("documents_split")) or (
            self._concat and len(self) > 1
        )
        if not self.layout.sequences:
            self.columns = field_columns(manifest)

    @cached_property
    def token_shards(self) -> Partition:  # type: ignore[override]
        if self._concat:  # only a shard's last row can be short
            return Partition.of(self.manifest.column("tokens"))
        return Partition(self.shards.edges * sum(self.width))

    def read(self, indices: Indices, fields: Fields) -> Samples:
        return self.row_reader.read(indices, fields)

    def spans(self, indices: Indices) -> Runs:
        shards, edges = self.shards.parts(indices), self.token_shards.edges
        firsts = edges[shards] + (indices - self.shards.edges[shards]) * sum(self.width)
        starts = firsts[:, None] + firsts_of(np.array(self.width, np.int64))
        return Runs(starts, np.minimum(edges[shards + 1, None] - starts, self.width))

    def samples_at(self, tokens: Indices) -> Indices:
        shards = self.token_shards.parts(tokens)
        rows = (tokens - self.token_shards.edges[shards]) // sum(self.width)
        return self.shards.edges[shards] + rows

    def read_runs(self, runs: Runs, downloads: bool = True) -> Tokens:
        return self.row_reader.blocks.read_runs(self.token_shards, runs, downloads)

    def origins(self, first: int, stop: int) -> Origins:
        shard, row = self.shards.locate(first)
        file = self.files[shard]
        if "origins" not in file.shard.side:
            return super().origins(first, stop)
        edges, lines = _origins(file)
        edges = edges[row : row + stop - first + 1]
        rows = np.arange(first, stop).repeat(np.diff(edges))
        return Origins(rows, lines[edges[0] : edges[-1]] + file.shard.first_line)

    def check_samples(self) -> None:
        file, step = self.files[0], max(1, VERIFY_BYTES // self.schema.dtype.itemsize)
        for rows in in_steps(0, len(self), step):
            start, records = int(rows[0]), self.row_reader.blocks.read(rows)
            for name, values in plain_datasets(self.layout, records).items():
                span = file.shard.side.get(name)
                if span is None:
                    continue
                data = file.read(span.offset + start * values[:1].nbytes, values.nbytes)
                stored = np.frombuffer(data, values.dtype).reshape(values.shape)
                wrong = np.argwhere(stored != values)
                if len(wrong):
                    row = start + wrong[0, 0]
                    raise StoreError(
                        f"{file.shown}, row {row}: `{name}` does not agree with the record."
                    )


class RowWriter(ShardWriter):
    """A row's sequences must fit their widths. Its other fields are given as columns."""

    def write(self, samples: Samples) -> None:
        records, origins = self._records(samples), samples.columns.get(ORIGINS)
        shard_rows = self._shard_samples or max(1, SHARD_BYTES // records.itemsize)
        start, spools = 0, self._spools
        while start < len(records):
            stop = min(len(records), start + shard_rows - self._samples)
            part = records[start:stop]
            with self._writing():
                if origins:
                    lines, _, counts = origins.take(np.arange(start, stop))
                    spools.append("counts", np.asarray(counts, "<u4").data)
                    spools.append("lines", lines.astype("<u4").data)
                if samples.images:
                    part[ATTACHED] = self._attach(samples.images[start:stop])
                spools.append("samples", part.view(np.uint8).data)
                is_full = spools.size("attachments") >= SHARD_BYTES
            self._id.update(part.view(np.uint8).data)
            self._tokens += sum(int(one.lengths[start:stop].sum()) for one in samples.sequences)
            self._samples += len(part)
            if self._samples == shard_rows or is_full:
                self.flush()
            start = stop

    def discard(self) -> None:
        super().discard()
        self._id = xxhash.xxh3_64()

    def _records(self, samples: Samples) -> Records:
        layout = layout_of(self._schema)
        sequences = dict(zip(layout.prefixes, samples.sequences, strict=True))
        records = to_records(self._schema.dtype, samples.size, sequences, self._schema.pad_id)
        if layout.labelled:
            records[LABEL] = samples.marks[LABEL]
        for name in samples.columns.keys() - {ORIGINS}:
            records[name] = samples.columns[name].values
        return records

    def _finish_shard(self) -> None:
        dtype, layout, spools = self._schema.dtype, layout_of(self._schema), self._spools

        def plain_chunks(name: str) -> Iterator[memoryview]:
            for chunk in spools.replay("samples", dtype.itemsize):
                yield plain_datasets(layout, np.frombuffer(chunk, dtype))[name].data

        side = {}
        if not self._compact:
            for name, values in plain_datasets(layout, np.zeros(1, dtype)).items():
                shape = self._samples, *values.shape[1:]
                side[name] = Dataset(shape, values.dtype, plain_chunks(name))
        if spools.size("counts"):
            size = spools.size("counts") + spools.size("lines")
            chunks = chain(spools.replay("counts"), spools.replay("lines"))
            side["origins"] = Dataset((size // 4,), np.dtype("<u4"), chunks)
        if spools.size("attachments"):
            side["attachments"] = spools.dataset("attachments")
        sealed = spools.sealed("samples", dtype, self._id.intdigest())
        datasets = {"samples": Dataset((self._samples,), dtype, sealed), **side}
        self._write_shard(self._id.hexdigest(), datasets, "samples", side)


def plain_datasets(layout: Layout, records: Records) -> Arrays:
    """Return the datasets that a shard holds beside its records, unless it is compact."""
    datasets: Arrays = {}
    for prefix, targets in layout.sequences:
        ids = records[f"{prefix}input_ids"].astype("<i4")
        mask = np.arange(ids.shape[1], dtype=np.uint32) < records[f"{prefix}length"][:, None]
        if targets == "all":
            datasets["labels"] = np.where(mask, ids, IGNORE)
            continue
        datasets[f"{prefix}attention_mask"] = mask.view("i1")
        if targets == "masked":
            context = np.unpackbits(~records[f"{prefix}loss_mask"], -1, ids.shape[1])
            np.putmask(ids, context.view(bool), IGNORE)
            datasets[f"{prefix}labels"] = ids
    if layout.labelled:
        datasets["label" if "labels" in datasets else "labels"] = records["label"].copy()
    return datasets


def field_columns(schema: Schema) -> dict[str, ColumnInfo]:
    """Return the fields of rows that hold no tokens, as columns."""
    wider = schema.details.get("dtypes", {})  # of fields that were narrowed to be stored
    return {
        field.name: ColumnInfo(
            name=field.name,
            kind="number",
            dtype=wider.get(field.name, field.dtype),
            shape=field.shape,
        )
        for field in schema.fields
        if field.name != ATTACHED
    }


@lru_cache(maxsize=2)
def _origins(file: ShardFile) -> tuple[Indices, Indices]:
    """Return where each row's documents start, and each document's line within its task."""
    span = file.shard.side["origins"]
    data = file.read(span.offset, span.size)
    if xxhash.xxh3_64_hexdigest(data) != span.hash:
        raise file.damaged(": the checksum of its origins is wrong")
    values = np.frombuffer(data, "<u4").astype(np.int64)
    return np.append(0, np.cumsum(values[: file.shard.rows])), values[file.shard.rows :]
