"""A store of documents in h5store's own format 2."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5store.errors import OutOfRangeError
from h5store.format.columns import Column
from h5store.format.directory import INDEX, PAGE_ROWS, table_name
from h5store.format.documents import TokenRuns, pad_id_of
from h5store.format.layouts import layout_of
from h5store.format.manifest import Manifest
from h5store.format.schema import ATTACHED, Records
from h5store.format.tokens import Tokens
from h5store.hashing import Indices
from h5store.io.block_reader import BlockReader
from h5store.io.cache import Cache
from h5store.io.folder import Folder
from h5store.io.shard_reader import CopiesAtHand, ShardFiles
from h5store.io.table_reader import JoinedTable, RowType, TableReader
from h5store.order.stream import groups
from h5store.stores.documents import DocumentStore
from h5store.stores.hdf5_base import HDF5Store
from h5store.stores.verify import verify


class HDF5Documents(HDF5Store, DocumentStore):
    def __init__(self, folder: Folder, manifest: Manifest, cache: Cache | None = None) -> None:
        super().__init__(folder, manifest, cache)
        self.columns = {info.name: info for info in manifest.columns}
        self.shard_tokens = manifest.column("tokens")
        self._edges = np.cumsum([0, *self.shard_sizes])
        self._token_edges = np.cumsum([0, *self.shard_tokens])
        self._sequences = len(layout_of(manifest).sequences)
        files = ShardFiles(folder, manifest.shards, cache)
        # A look at every length must not download every shard.
        self._reader = TableReader(CopiesAtHand(files) if cache else files)
        self._tables: dict[str, JoinedTable] = {}
        self.blocks = BlockReader(manifest, files, self._reader, self._token_edges)

    def info(self) -> dict[str, Any]:
        return super().info() | {"compression": self.manifest.compression}

    def verify(self) -> None:
        verify(self.folder, self.manifest)

    def spans(self, documents: Indices) -> tuple[Indices, Indices]:
        if not self._sequences:
            return np.zeros((len(documents), 0), np.int64), np.zeros((len(documents), 0), np.int64)
        cached = self._tables.get(INDEX)
        spans = cached.cached_spans(documents, self._token_edges) if cached else None
        if spans:
            return spans
        index, shards = self._index(documents), self._shards(documents)
        starts, lengths = index[:, :1], index[:, 1:]
        starts = starts + self._token_edges[shards, None]
        if self._sequences > 1:
            starts = starts + lengths.cumsum(axis=1) - lengths
        outside = starts[:, -1] + lengths[:, -1] > self._token_edges[shards + 1]
        if outside.any():
            raise self._reader.files[shards[outside][0]].damaged(": its index points outside it")
        return starts, lengths

    def lengths(self, documents: Indices) -> Indices:
        if not self._sequences:
            return super().lengths(documents)
        lengths: Indices = self._index(documents)[:, 1:].sum(axis=1)
        return lengths

    def documents_at(self, tokens: Indices) -> Indices:
        self._check_tokens(tokens, tokens + 1)
        shards = self._token_edges.searchsorted(tokens, "right") - 1
        tokens, documents = tokens - self._token_edges[shards], self._edges[shards]
        by_shard = groups(shards)
        directories = self._reader.directories(shard for shard, _ in by_shard)
        for shard, slots in by_shard:
            pages = np.searchsorted(directories[shard].page_tokens[1:], tokens[slots], "right")
            documents[slots] += pages * PAGE_ROWS
        # Bisect within each page, for the last document that starts at or before the token.
        lasts, step = self._edges[shards + 1] - 1, PAGE_ROWS // 2
        while step:
            later = np.minimum(documents + step, lasts)
            documents = np.where(self._index(later)[:, 0] <= tokens, later, documents)
            step //= 2
        return documents

    def marks(self, name: str, documents: Indices) -> NDArray[Any] | None:
        table = table_name("marks", name)
        if table not in self._tables:
            directory = self._reader.directories([0])[0]  # every shard has the same marks
            if table not in directory.tables and table not in directory.constants:
                return None
        values = self._take(table, RowType("int64"), documents)
        if name == "line":  # a shard counts lines from the start of its task
            for shard, slots in groups(self._shards(documents)):
                values[slots] += self._reader.files[shard].shard.first_line
        return values

    def column(self, name: str, documents: Indices) -> Column:
        info = self.column_info(name)
        if info.kind == "string":
            return self.encoded_column(name, documents).decoded(self.path, name)
        if info.only_nulls:
            return Column.nulls(info, len(documents))
        row_type = RowType(info.dtype, info.shape)
        if info.kind != "number":
            return self._ragged(name, row_type, documents)
        values = self._take(table_name("values", name), row_type, documents)
        return Column(values, self._valid(name, documents))

    def encoded_column(self, name: str, documents: Indices) -> Column:
        return self._ragged(name, RowType("uint8"), documents)

    def read_tokens(self, starts: Indices, lengths: Indices) -> Tokens:
        self._check_tokens(starts, starts + lengths)
        return self.blocks.read(starts, lengths)

    def fill(self, records: Records, prefix: str, runs: TokenRuns) -> None:
        if not self.blocks.fill(runs, records, prefix, pad_id_of(self.schema)):
            super().fill(records, prefix, runs)

    @property
    def waits_for_disk(self) -> bool:
        return self.blocks.gather.disk.cold > 0

    def read_ahead(self, starts: Indices, lengths: Indices) -> None:
        self.blocks.read_ahead(starts, lengths)

    def lines_of(self, row: int) -> list[int]:
        lines = self.marks("line", np.array([row])) if self.inputs else None
        # 0 stands for a document whose origin is not known.
        return [] if lines is None else [line for line in lines.tolist() if line > 0]

    def images_of(self, row: int) -> list[bytes] | list[str]:
        if not self.schema.images:
            return []
        documents = np.array([row])
        [attached] = self._take(ATTACHED, RowType("uint64", (3,)), documents).tolist()
        [shard] = self._shards(documents).tolist()
        place = f"document {row - self._edges[shard]}"
        return self.read_images(self.blocks.files[shard], place, attached)

    def _shards(self, documents: Indices) -> Indices:
        return self._edges.searchsorted(documents, "right") - 1

    def _index(self, documents: Indices) -> Indices:
        return self._take(INDEX, RowType("int64", (1 + self._sequences,)), documents)

    def _valid(self, name: str, documents: Indices) -> NDArray[np.bool_]:
        return self._take(table_name("valid", name), RowType("bool"), documents)

    def _ragged(self, name: str, row_type: RowType, documents: Indices) -> Column:
        starts, counts = self._take(table_name("spans", name), RowType("int64", (2,)), documents).T
        shards = self._shards(documents)
        values = self._reader.read_runs(
            table_name("values", name), row_type, shards, starts, counts
        )
        return Column(values, self._valid(name, documents), counts)

    def _take(self, table: str, row_type: RowType, documents: Indices) -> NDArray[Any]:
        if len(documents) and not 0 <= documents.min() <= documents.max() < self._size:
            raise OutOfRangeError(f"{self.path} has only {self._size:,} documents.")
        if table not in self._tables:
            self._tables[table] = JoinedTable(self._reader, table, row_type, self._edges)
        return self._tables[table].take(documents)

    def _check_tokens(self, starts: Indices, stops: Indices) -> None:
        if len(starts) and (starts.min() < 0 or stops.max() > self._token_edges[-1]):
            raise OutOfRangeError(f"{self.path} has only {self._token_edges[-1]:,} tokens.")
