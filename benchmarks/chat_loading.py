"""Short chats without padding against two peers, what padding is left, and a very large plan."""

import time
import zlib

import numpy as np

from benchmarks import corpus, load, readers, reading, report, stores, system
from benchmarks.corpus import BATCH, SEQ_LEN

_TARGET_BIT = 1 << 30  # Megatron has no mask, so its ids carry one. That spares it a second read.


def measure(run):
    def make(out):
        stores.prepare(run, corpus.conversations(run), out, tokenizer=corpus.SMOLLM, seq_len=None)

    store = run.made("stores/chats", make)
    yield from _padding(store)
    yield from _speeds(run, store)
    yield from _large_plan(run, store)


def _padding(store):
    from h5store.numpy import Dataset, Loader

    chats = Dataset(store)
    counts = chats.pack(SEQ_LEN, "best-fit", "truncate").store.info()["summary"]
    share = counts["padding_tokens"] / (counts["padding_tokens"] + counts["tokens"])
    yield report.row("Padding of chats, best-fit at 2,048", "%", 100 * share, under=1)
    loader = Loader(chats, 8, shuffle=True, group_by_length=True)
    share = 1 - int(chats.lengths.sum()) / sum(batch["input_ids"].size for batch in loader)
    yield report.row("Padding of chats, group_by_length at batch 8", "%", 100 * share, under=5)


def _speeds(run, store):
    import h5store

    info = h5store.open(store).info()
    arrays = run.made(f"formats/chats-{info['fingerprint']}", lambda out: _write_arrays(store, out))
    folders = {"h5store": store}
    for name, write in ("megatron", write_megatron), ("datasets", write_datasets):
        folders[name] = run.made(
            f"formats/{arrays.name}-{name}",
            lambda out, name=name, write=write: run.call(name, write, arrays, out),
        )
    # A peer's batch gets as many chats as fill h5store's rows.
    in_rows = round(BATCH * SEQ_LEN * info["documents"] / info["tokens"])
    for how, size in ("varlen", BATCH), ("best-fit", in_rows):

        def speed(name, how=how, size=size):
            system.warm(folders[name])
            seconds = 0.3 if run.quick else 2
            return run.call(name, chat_speed, name, folders[name], how, size, arrays, seconds)

        speeds = run.compare(f"chats {how}", folders, speed)
        targets = {"megatron": 1.5, "datasets": 30}
        yield from report.against(f"Load short chats, {how}", load.UNIT, speeds, "speed", targets)


def _large_plan(run, store):
    """One shard of real chats, listed again and again."""
    count = 10**5 if run.quick else 10**7
    many = run.made(
        "stores/many-chats", lambda out: stores.listed(run, out, samples=count, source=store)
    )
    system.warm(store)
    ours = run.compare("plan", ["h5store"], lambda name: run.call(name, planned, many))["h5store"]
    title = f"Plan best-fit for {report.power(count)} chats, first batch"
    yield report.row(title, "s", ours["seconds"], under=2)
    yield report.row(title, "MB", ours["mb"], under=400)


def planned(folder):
    loaders = readers.imported("h5store")
    with system.Peak(system.private_mb, 0.01) as memory:
        start = time.perf_counter()
        rows = loaders.HDF5Dataset(folder).pack(SEQ_LEN, "best-fit", "drop")
        batch = next(iter(readers.h5store(rows, 0)))
        seconds = time.perf_counter() - start
    if batch["input_ids"].shape != (BATCH, SEQ_LEN):
        raise ValueError("the first batch is not whole")
    return {"seconds": seconds, "mb": memory.value - memory.first}


def _write_arrays(store, out):
    from h5store.numpy import Dataset, Loader

    batches = list(Loader(Dataset(store, varlen=True), 1024))
    ids, labels = (
        np.concatenate([b[name][0] for b in batches]) for name in ("input_ids", "labels")
    )
    edges = np.cumsum([0, *Dataset(store).lengths])
    np.savez(out / "chats.npz", ids=ids, labels=labels, edges=edges, crcs=_crcs(ids, labels, edges))


def _crcs(ids, labels, edges):
    pairs = np.split(np.stack([ids, labels], axis=1).astype(np.int64), edges[1:-1])
    return [zlib.crc32(pair) for pair in pairs]


def write_megatron(arrays, out):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    chats = np.load(f"{arrays}/chats.npz")
    marked = (chats["ids"] + _TARGET_BIT * (chats["labels"] >= 0)).astype(np.int32)
    builder = IndexedDatasetBuilder(f"{out}/chats.bin", dtype=np.int32)
    for chat in np.split(marked, chats["edges"][1:-1]):
        builder.add_document(torch.from_numpy(chat), [len(chat)])
    builder.finalize(f"{out}/chats.idx")


def write_datasets(arrays, out):
    import pyarrow as pa
    from datasets import Dataset

    chats = np.load(f"{arrays}/chats.npz")
    columns = {
        name: pa.ListArray.from_arrays(chats["edges"].astype(np.int32), chats[key].astype(np.int32))
        for name, key in [("input_ids", "ids"), ("labels", "labels")]
    }
    Dataset(pa.table(columns), fingerprint="chats").save_to_disk(out)


def _flattened(chats):
    """What `DataCollatorWithFlattening` gives, in numpy."""
    import torch

    lengths = np.fromiter(map(len, chats), np.int32, len(chats))
    edges = np.zeros(len(chats) + 1, np.int32)
    np.cumsum(lengths, out=edges[1:])
    marked = np.concatenate(chats, dtype=np.int64)
    ids = marked & _TARGET_BIT - 1
    arrays = {
        "input_ids": ids,
        "labels": np.where(marked >= _TARGET_BIT, ids, -100),
        "position_ids": np.arange(len(ids)) - np.repeat(edges[:-1], lengths),
        "seq_idx": np.repeat(np.arange(len(chats), dtype=np.int32), lengths),
    }
    batch = {name: torch.from_numpy(values[None]) for name, values in arrays.items()}
    batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.from_numpy(edges)
    batch["max_length_q"] = batch["max_length_k"] = int(lengths.max())
    return batch


def _loader(name, folder, how, size):
    from torch.utils.data import DataLoader

    library = readers.imported(name)
    if name == "megatron":
        dataset = library.IndexedDataset(f"{folder}/chats")
        return DataLoader(dataset, size, shuffle=True, collate_fn=_flattened)
    if name == "datasets":
        from datasets import load_from_disk
        from transformers import DataCollatorWithFlattening

        collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
        return DataLoader(load_from_disk(folder), size, shuffle=True, collate_fn=collate)
    chats = library.HDF5Dataset(folder, varlen=True)
    return readers.h5store(
        chats.pack(SEQ_LEN, "best-fit", "drop") if how == "best-fit" else chats, 0
    )


def chat_speed(name, folder, how, size, arrays, seconds):
    speed, batch = reading.tokens_a_second(_loader(name, folder, how, size), seconds)
    ids, labels, edges = batch["input_ids"][0], batch["labels"][0], batch["cu_seq_lens_q"]
    known = np.load(f"{arrays}/chats.npz")["crcs"]
    if not np.isin(_crcs(ids.numpy(), labels.numpy(), edges.numpy()), known).all():
        raise ValueError("a batch has a chat that is not the corpus's")
    return {"speed": speed}
