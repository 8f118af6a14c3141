"""A store of documents in h5store's own format 2."""

import numpy as np

from h5store.core.runs import Array, Partition, Runs, in_steps
from h5store.core.samples import LINE, Column, Fields, Samples, Tokens
from h5store.core.schema import ATTACHED, ColumnInfo, Json
from h5store.errors import OutOfRangeError
from h5store.format.blocks import block_dtype
from h5store.format.directory import FRAMES, INDEX, PAGE_ROWS, table_name
from h5store.format.manifest import Manifest
from h5store.hashing import Indices
from h5store.shards.block_reader import BlockReader
from h5store.shards.store import VERIFY_BYTES, HDF5Store, read_images
from h5store.shards.table_reader import Extent, JoinedTable, RowType, TableReader
from h5store.source import Origins
from h5store.storage.cache import Cache
from h5store.storage.folder import Folder

_MANY = 128  # documents. So many are often neighbours, as in a scan, and then share a read.
_INTEGER, _PAIR, _BOOL = RowType("int64"), RowType("int64", (2,)), RowType("bool")


class DocumentStore(HDF5Store):
    width = None

    def __init__(self, folder: Folder, manifest: Manifest, cache: Cache | None = None) -> None:
        super().__init__(folder, manifest, cache)
        self.columns = {info.name: info for info in manifest.columns}
        self.token_shards = Partition.of(manifest.column("tokens"))
        self.tables = TableReader(self.files)
        self._joined: dict[str, JoinedTable] = {}
        self._index_type = RowType("int64", (1 + len(self.layout.sequences),))
        width = manifest.block_tokens
        blocks = Partition.of(-(-self.token_shards.sizes // width))
        frames = JoinedTable(self.tables, FRAMES, _PAIR, blocks) if manifest.compression else None
        dtype = block_dtype(manifest, width)
        self._blocks = BlockReader(self.files, dtype, blocks, "block", frames)

    def info(self) -> Json:
        return super().info() | {"compression": self.manifest.compression}

    def read(self, indices: Indices, fields: Fields) -> Samples:
        sequences = []
        if fields.tokens and self.layout.sequences:
            starts, lengths = self.spans(indices)
            for number in range(len(self.layout.sequences)):
                runs = Runs(starts[:, number], lengths[:, number])
                merged = runs.merged() if len(indices) >= _MANY else runs
                ids, flags, _ = self._blocks.read_runs(self.token_shards, merged, fields.downloads)
                sequences.append(Tokens(ids, flags, runs.lengths))
        columns = {
            name: self._column(info, indices, fields.encoded)
            for name, info in fields.columns.items()
        }
        marks = {name: self._mark(name, indices) for name in fields.marks}
        images = self._images(indices) if fields.images else []
        return Samples(tuple(sequences), marks, images, columns)

    def spans(self, indices: Indices) -> Runs:
        if not self.layout.sequences:
            return Runs(*np.zeros((2, len(indices), 0), np.int64))
        index, shards = self._take(INDEX, self._index_type, indices), self.shards.parts(indices)
        lengths, edges = index[:, 1:], self.token_shards.edges
        starts = index[:, :1] + edges[shards, None]
        if lengths.shape[1] > 1:
            starts = starts + lengths.cumsum(axis=1) - lengths
        outside = starts[:, -1] + lengths[:, -1] > edges[shards + 1]
        if outside.any():
            raise self.files.at_hand(shards[outside][0]).damaged(": its index points outside it")
        return Runs(starts, lengths)

    def lengths(self, indices: Indices) -> Indices:
        if not self.layout.sequences:
            return super().lengths(indices)
        lengths: Indices = self._take(INDEX, self._index_type, indices)[:, 1:].sum(axis=1)
        return lengths

    def samples_at(self, tokens: Indices) -> Indices:
        shards = self.token_shards.parts(tokens)
        documents = self.shards.edges[shards]
        directories = self.tables.directories(set(shards.tolist()))
        for shard, slots, offsets in self.token_shards.split(tokens):
            pages = np.searchsorted(directories[shard].page_tokens[1:], offsets, "right")
            documents[slots] += pages * PAGE_ROWS
        # Bisect within each page, for the last document that starts at or before the token.
        offsets, lasts = tokens - self.token_shards.edges[shards], self.shards.edges[shards + 1] - 1
        step = PAGE_ROWS // 2
        while step:
            later = np.minimum(documents + step, lasts)
            starts = self._take(INDEX, self._index_type, later)[:, 0]
            documents = np.where(starts <= offsets, later, documents)
            step //= 2
        return documents

    def read_runs(self, runs: Runs, downloads: bool = True) -> Tokens:
        return self._blocks.read_runs(self.token_shards, runs, downloads)

    def keeps(self, mark: str) -> bool:
        table = table_name("marks", mark)
        if table in self._joined:
            return True
        directory = self.tables.directories([0])[0]  # every shard has the same marks
        return table in directory.tables or table in directory.constants

    def origins(self, first: int, stop: int) -> Origins:
        if not self.inputs:
            return super().origins(first, stop)
        documents = np.arange(first, stop)
        lines = self._mark(LINE, documents)
        return Origins(documents[lines > 0], lines[lines > 0])

    def check_samples(self) -> None:
        for name, table in self.tables.directories([0])[0].tables.items():
            rows, row_type = table.shape[0], RowType(table.dtype, table.shape[1:])
            step = max(1, VERIFY_BYTES // (table.page_rows * table.row_bytes)) * table.page_rows
            for start in range(0, rows, step):
                extent = Extent(0, start, min(start + step, rows))
                self.tables.read_extents(name, row_type, [extent])
        step = VERIFY_BYTES // self._blocks.dtype.itemsize or 1
        for blocks in in_steps(0, self._blocks.blocks.total, step):
            self._blocks.read(blocks)

    def _mark(self, name: str, documents: Indices) -> Indices:
        if not self.keeps(name):
            return np.zeros(len(documents), np.int64)
        values = self._take(table_name("marks", name), _INTEGER, documents)
        if name == LINE:  # a shard counts lines from the start of its task
            for shard, slots, _ in self.shards.split(documents):
                values[slots] += self.files[shard].shard.first_line
        return values

    def _column(self, wanted: ColumnInfo, documents: Indices, encoded: bool) -> Column:
        name, info = wanted.name, self.columns.get(wanted.name)
        if info is None or info.only_nulls:
            nulls = Column.nulls(wanted, len(documents))
            return nulls.encoded() if encoded and wanted.kind == "string" else nulls
        valid = self._take(table_name("valid", name), _BOOL, documents)
        table, row_type = table_name("values", name), RowType(info.dtype or "uint8", info.shape)
        if info.kind == "number":
            return Column(self._take(table, row_type, documents), valid).as_type(wanted)
        runs = Runs(*self._take(table_name("spans", name), _PAIR, documents).T)
        values = self.tables.read_runs(table, row_type, self.shards.parts(documents), runs)
        column = Column(values, valid, runs.lengths).as_type(wanted)
        return column.decoded(self.path, name) if info.kind == "string" and not encoded else column

    def _images(self, documents: Indices) -> list[tuple[bytes, ...]]:
        attached = self._take(ATTACHED, RowType("uint64", (3,)), documents).tolist()
        places = map(self.shards.locate, documents.tolist())
        return [
            read_images(self.files[shard], f"document {document}", entry)
            for (shard, document), entry in zip(places, attached, strict=True)
        ]

    def _take(self, table: str, row_type: RowType, documents: Indices) -> Array:
        if len(documents) and not 0 <= documents.min() <= documents.max() < len(self):
            raise OutOfRangeError(f"{self.path} has only {len(self):,} documents.")
        if table not in self._joined:
            self._joined[table] = JoinedTable(self.tables, table, row_type, self.shards)
        return self._joined[table].take(documents)
