"""The main store's rows in each peer's own format, as uint16 and uncompressed."""

import os
import shutil
import zlib
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import readers, stores
from benchmarks.corpus import SEQ_LEN


def megatron(rows, out):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{out}/rows.bin", dtype=np.uint16)
    for row in readers.mapped(rows):
        builder.add_document(torch.from_numpy(row.astype(np.int32)), [SEQ_LEN])
    builder.finalize(f"{out}/rows.idx")


def _each_row(rows, _):
    yield from map(np.array, readers.mapped(rows))


def litdata(rows, out):
    from litdata import TokensLoader, optimize

    # It empties these two folders, which are /tmp/chunks and /tmp/data by default.
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = f"{out}-chunks"
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = f"{out}-data"
    optimize(
        partial(_each_row, rows),
        inputs=[0],
        output_dir=out,
        chunk_size=SEQ_LEN * 8012,  # the rows a chunk has in its README
        item_loader=TokensLoader(),
        num_workers=1,
    )


def datasets(rows, out):
    import pyarrow as pa
    from datasets import Dataset

    column = pa.FixedSizeListArray.from_arrays(readers.mapped(rows).ravel(), SEQ_LEN)
    Dataset(pa.table({"input_ids": column}), fingerprint="rows").save_to_disk(out)


def mosaic(rows, out):
    columns = {"input_ids": f"ndarray:uint16:{SEQ_LEN}"}
    with readers.imported("mosaic").MDSWriter(out=out, columns=columns) as writer:
        for row in readers.mapped(rows):
            writer.write({"input_ids": row})


WRITERS = {write.__name__: write for write in (megatron, litdata, datasets, mosaic)}


def folder(run, name):
    """Where a library's copy of the rows is. Those with no format of their own get the array."""
    if (name := readers.library(name)) == "h5store":
        return stores.main(run)
    rows = run.made(f"{shelf(run)}/array", lambda out: _write_array(run, out))
    if name not in WRITERS:
        return rows
    return run.made(f"{shelf(run)}/{name}", lambda out: run.call(name, WRITERS[name], rows, out))


def hashes(run):
    """A file of the rows' CRCs, in stored order, that each loader's batches are checked against."""

    def make(out):
        np.save(out / "crc.npy", [zlib.crc32(row) for row in readers.mapped(folder(run, "memmap"))])

    return run.made(f"{shelf(run)}/hashes", make) / "crc.npy"


def shelf(run):
    """A folder for what follows from the main store's rows. It is emptied when those change."""
    import h5store

    name = Path("formats", h5store.open(stores.main(run)).fingerprint)
    if not (run.folder / name).exists():
        shutil.rmtree(run.folder / "formats", ignore_errors=True)
    return name


def _write_array(run, out):
    with (out / "rows.bin").open("wb") as file:
        for part in stores.records(stores.main(run)):
            file.write(part["input_ids"].tobytes())
