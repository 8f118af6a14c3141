"""Check every byte of a store in format 1 or 2 against its manifest."""

from collections.abc import Callable
from functools import partial

import numpy as np

from h5store.errors import StoreError
from h5store.format.layouts import layout_of
from h5store.format.manifest import Manifest, Shard
from h5store.hashing import digest_in_parts
from h5store.io.block_reader import BlockReader
from h5store.io.folder import Folder
from h5store.io.publish import read_side_file
from h5store.io.shard_reader import ShardFile, ShardFiles, ShardReader, ShardSet
from h5store.io.table_reader import Extent, RowType, TableReader
from h5store.stores.base import check_all

_STEP_BYTES = 4 << 20
_STEP_TOKENS = 1 << 21


def verify(folder: Folder, manifest: Manifest) -> None:
    checks: list[Callable[[], object]] = []
    checks += [partial(_check_shard, folder, manifest, shard) for shard in manifest.shards]
    checks += [partial(read_side_file, folder, manifest, name) for name in manifest.files]
    check_all(checks)


def _check_shard(folder: Folder, manifest: Manifest, shard: Shard) -> None:
    """The parts come before the hash of the whole, because they can name the place."""
    if manifest.unit == "documents":
        _check_documents(folder, manifest, shard)
    else:
        _check_rows(folder, manifest, shard)
    if digest_in_parts(folder.blocks(shard.name)) == shard.hash:
        return
    file = ShardFile(folder, shard, None)
    for name, span in shard.side.items():
        end = span.offset + span.size
        starts = range(span.offset, end, _STEP_BYTES)
        if digest_in_parts(file.read(at, min(_STEP_BYTES, end - at)) for at in starts) != span.hash:
            raise StoreError(f"{file} is damaged outside its records: `{name}` has a wrong hash.")
    raise StoreError(f"{file} is damaged outside its records: its hash is wrong.")


def _check_rows(folder: Folder, manifest: Manifest, shard: Shard) -> None:
    shards = ShardSet(folder, [shard], [shard.rows], None)
    reader = ShardReader(manifest.dtype, [shards])
    [(file, _)] = reader.locate([0])
    step = max(1, _STEP_BYTES // manifest.dtype.itemsize)
    for start in range(0, shard.rows, step):
        records = reader.read(range(start, min(start + step, shard.rows)))
        for name, values in layout_of(manifest).plain(records).items():
            span = shard.side.get(name)
            if span is None:
                continue
            data = file.read(span.offset + start * values[:1].nbytes, values.nbytes)
            stored = np.frombuffer(data, values.dtype).reshape(values.shape)
            wrong = np.argwhere(stored != values)
            if len(wrong):
                row = start + wrong[0, 0]
                raise StoreError(f"{file}, row {row}: `{name}` does not agree with the record.")


def _check_documents(folder: Folder, manifest: Manifest, shard: Shard) -> None:
    files = ShardFiles(folder, [shard])
    tables = TableReader(files)
    for name, table in tables.directories([0])[0].tables.items():
        rows, row_type = table.shape[0], RowType(table.dtype, table.shape[1:])
        step = max(1, _STEP_BYTES // (table.page_rows * table.row_bytes)) * table.page_rows
        for start in range(0, rows, step):
            tables.read_extents(name, row_type, [Extent(0, start, min(start + step, rows))])
    blocks = BlockReader(manifest, files, tables, np.array([0, shard.tokens]))
    for start in range(0, shard.tokens, _STEP_TOKENS):
        blocks.read(np.array([start]), np.array([min(_STEP_TOKENS, shard.tokens - start)]))
