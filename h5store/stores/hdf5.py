"""A store of rows in h5store's own format 1, and the choice between it and format 2."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import xxhash

from h5store.format.manifest import Manifest
from h5store.format.schema import ATTACHED, Records
from h5store.hashing import Indices
from h5store.io.cache import Cache
from h5store.io.folder import Folder
from h5store.io.shard_reader import ShardFile, ShardReader, ShardSet
from h5store.stores.hdf5_base import HDF5Store
from h5store.stores.hdf5_documents import HDF5Documents
from h5store.stores.verify import verify


def open_hdf5(folder: Folder, manifest: Manifest, cache: Cache | None = None) -> HDF5Store:
    """Return the store that a manifest describes."""
    if manifest.unit == "documents":
        return HDF5Documents(folder, manifest, cache)
    return RowStore(folder, manifest, cache)


class RowStore(HDF5Store):
    reader: ShardReader

    def __init__(self, folder: Folder, manifest: Manifest, cache: Cache | None = None) -> None:
        super().__init__(folder, manifest, cache)
        shards = ShardSet(folder, manifest.shards, self.shard_sizes, cache)
        self.reader = ShardReader(manifest.dtype, [shards])

    def verify(self) -> None:
        verify(self.folder, self.manifest)

    def read(self, rows: Sequence[int], ahead: Sequence[int] = ()) -> Records:
        return self.reader.read(rows, ahead)

    def lines_of(self, row: int) -> list[int]:
        [(file, row)] = self.reader.locate([row])
        if "origins" not in file.shard.side:
            return []
        ends, lines = _origins(file)
        return [line + file.shard.first_line for line in lines[ends[row] : ends[row + 1]].tolist()]

    def shard_lines(self, shard: int) -> tuple[Indices, Indices]:
        """Return where each of a shard's rows starts among its documents, and their lines."""
        [(file, _)] = self.reader.locate([self.reader.starts[shard]])
        if "origins" not in file.shard.side:
            return np.zeros(1, np.int64), np.zeros(0, np.int64)
        edges, lines = _origins(file)
        return edges, lines + file.shard.first_line

    def images_of(self, row: int) -> list[bytes] | list[str]:
        if not self.schema.images:
            return []
        attached = self.read([row])[ATTACHED][0].tolist()
        [(file, row)] = self.reader.locate([row])
        return self.read_images(file, f"row {row}", attached)


@lru_cache(maxsize=2)
def _origins(file: ShardFile) -> tuple[Indices, Indices]:
    """Return where each row's documents start, and each document's line within its task."""
    span = file.shard.side["origins"]
    data = file.read(span.offset, span.size)
    if xxhash.xxh3_64_hexdigest(data) != span.hash:
        raise file.damaged(": the checksum of its origins is wrong")
    values = np.frombuffer(data, "<u4").astype(np.int64)
    return np.append(0, np.cumsum(values[: file.shard.rows])), values[file.shard.rows :]
