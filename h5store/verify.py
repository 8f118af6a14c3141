"""Check every byte of a native store against its manifest."""

from collections.abc import Callable
from functools import partial

import numpy as np

from h5store import layouts
from h5store.errors import StoreError
from h5store.hashing import digest_in_parts
from h5store.manifest import Shard
from h5store.native import NativeStore
from h5store.reader import Reader, Shelf
from h5store.store import check_all

_BLOCK_BYTES = 4 << 20


def verify(store: NativeStore) -> None:
    checks: list[Callable[[], object]] = []
    checks += [partial(_check_shard, store, shard) for shard in store.manifest.shards]
    checks += [partial(store.side_file, name) for name in store.manifest.files]
    check_all(checks)


def _check_shard(store: NativeStore, shard: Shard) -> None:
    found = store.manifest
    reader = Reader(found.dtype, [Shelf(store.folder, [shard], [shard.rows], None, checked=True)])
    [(file, _)] = reader.locate([0])
    step = max(1, _BLOCK_BYTES // found.dtype.itemsize)
    for start in range(0, shard.rows, step):
        records = reader.read(range(start, min(start + step, shard.rows)))
        for name, values in layouts.plain(found.layout, records).items():
            if (span := shard.side.get(name)) is None:
                continue
            data = file.read(span.offset + start * values[:1].nbytes, values.nbytes)
            stored = np.frombuffer(data, values.dtype).reshape(values.shape)
            if len(wrong := np.argwhere(stored != values)):
                row = start + wrong[0, 0]
                raise StoreError(f"{file}, row {row}: `{name}` does not agree with the record.")
    if digest_in_parts(store.folder.blocks(shard.name)) != shard.hash:
        raise StoreError(f"{file} is damaged outside its records: its hash is wrong.")
