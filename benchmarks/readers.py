"""Each library's loader: shuffled batches of three int64 tensors, from a folder."""

import importlib
import itertools
import mmap
import sys
import types
from pathlib import Path

import numpy as np

from benchmarks.corpus import BATCH, GPT2, SEQ_LEN

PEERS = ("megatron", "litdata", "grain", "datasets", "mosaic")

_IMPORTS = {
    "h5store": ["h5store.loaders"],
    "megatron": ["megatron.core.datasets.indexed_dataset"],
    "litdata": ["litdata"],
    "grain": ["grain"],
    "datasets": ["datasets", "torchdata.stateful_dataloader"],
    "mosaic": ["streaming"],
    "h5py": ["h5py"],
}


def library(name):
    """The library of a reader. A name with an underscore is a variation on the plain one."""
    return name.split("_")[0]


def imported(name):
    """Import all that a library needs, so that it can be left out of a timing."""
    if name == "mosaic":  # its image data sets are all that needs torchvision
        sys.modules["streaming.vision"] = types.ModuleType("streaming.vision")
    modules = ["torch.utils.data", *_IMPORTS.get(library(name), [])]
    return [importlib.import_module(module) for module in modules][-1]


def mapped(folder, advice=mmap.MADV_NORMAL):
    array = np.memmap(f"{folder}/rows.bin", np.uint16, "r")
    array.base.madvise(advice)
    return np.asarray(array).reshape(-1, SEQ_LEN)  # the memmap subclass is slow to index


def _arrays(rows):
    ids = np.asarray(rows, np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids.copy()}


def _tensors(arrays):
    import torch

    return {name: torch.from_numpy(values) for name, values in arrays.items()}


def _collate(rows):
    return _tensors(_arrays(rows))


def _options(workers):
    return {"batch_size": BATCH, "num_workers": workers, "persistent_workers": workers > 0}


def h5store(source, workers, **options):
    from h5store.loaders import HDF5Dataset, RestartableDataLoader

    dataset = HDF5Dataset(source) if isinstance(source, str) else source
    return RestartableDataLoader(dataset, shuffle=True, **_options(workers), **options)


def h5store_window(folder, workers):
    """Shuffled within two shards at a time. LitData shuffles within one chunk."""
    return h5store(folder, workers, shuffle_window=2)


def h5store_mixture(folder, workers):
    from h5store.loaders import HDF5Dataset, Mixture

    sources = {path.name: HDF5Dataset(path) for path in sorted(Path(folder).iterdir())}
    weights = {name: number + 1 for number, name in enumerate(sources)}
    ratios = {"train": 0.98, "val": 0.02}
    parts = {name: source.split(ratios, by="sample")["train"] for name, source in sources.items()}
    return h5store(Mixture(parts, weights), workers)


def _in_place(folder):
    from h5store.loaders import HDF5Dataset

    return HDF5Dataset(f"{folder}/rows.idx", tokenizer=GPT2)


def h5store_megatron(folder, workers):
    return h5store(_in_place(folder), workers)


def h5store_megatron_packed(folder, workers):
    return h5store(_in_place(folder).pack(SEQ_LEN, "concat"), workers)


def megatron(folder, workers, collate=_collate):
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from torch.utils.data import DataLoader

    dataset = IndexedDataset(f"{folder}/rows")
    return DataLoader(dataset, shuffle=True, collate_fn=collate, **_options(workers))


def megatron_narrow(folder, workers):
    """With h5store's trick added by hand: workers send uint16, and the consumer widens it."""
    loader = megatron(folder, workers, np.array)
    return (_collate(rows) for _ in itertools.count() for rows in loader)


def litdata(folder, workers):
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    dataset = StreamingDataset(folder, item_loader=TokensLoader(SEQ_LEN), shuffle=True)
    return StreamingDataLoader(dataset, collate_fn=_collate, **_options(workers))


def datasets(folder, workers):
    from datasets import load_from_disk
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler

    dataset = load_from_disk(folder).with_format("numpy")
    # One query a batch is faster than the loader's own batching.
    batches = sampler.BatchSampler(sampler.RandomSampler(dataset), BATCH, drop_last=False)
    options = _options(workers) | {"batch_size": None, "sampler": batches}
    return StatefulDataLoader(dataset, collate_fn=lambda b: _collate(b["input_ids"]), **options)


def mosaic(folder, workers):
    from streaming import StreamingDataLoader, StreamingDataset

    def collate(rows):
        return _collate([row["input_ids"] for row in rows])

    dataset = StreamingDataset(local=folder, shuffle=True, batch_size=BATCH)
    return StreamingDataLoader(dataset, collate_fn=collate, **_options(workers))


def grain(folder, workers):
    from absl import flags
    from grain import MapDataset, ReadOptions
    from grain.multiprocessing import MultiprocessingOptions

    flags.FLAGS.mark_as_parsed()
    dataset = MapDataset.source(_Rows(folder)).shuffle(seed=0).repeat()
    dataset = dataset.batch(BATCH).map(_arrays)
    dataset = dataset.to_iter_dataset(ReadOptions(num_threads=0, prefetch_buffer_size=0))
    dataset = dataset.mp_prefetch(MultiprocessingOptions(workers, per_worker_buffer_size=2))
    return _GrainLoader(dataset.map(_tensors))


def memmap(folder, workers, advice=mmap.MADV_NORMAL):
    """The floor: one unchecked gather a batch. In process it has no DataLoader either."""
    from torch.utils.data import DataLoader

    rows = mapped(folder, advice)
    order = np.random.default_rng(0).permutation(len(rows))
    batches = np.split(order, range(BATCH, len(rows), BATCH))
    if workers:
        options = _options(workers) | {"batch_size": None}
        return DataLoader(rows, sampler=batches, collate_fn=_collate, **options)
    return (_collate(rows[batch]) for batch in itertools.cycle(batches))


def memmap_random(folder, workers):
    """The same without the kernel's read-around, which a cold shuffle wastes."""
    return memmap(folder, workers, mmap.MADV_RANDOM)


def h5py(folder, workers):
    """Model Zoo's way: one virtual dataset over all shards, read a sample at a time."""
    from h5py import File, VirtualLayout, VirtualSource
    from torch.utils.data import DataLoader

    def collate(samples):
        features = (np.array([sample[i] for sample in samples], np.int64) for i in range(3))
        return _tensors(dict(zip(("input_ids", "attention_mask", "labels"), features, strict=True)))

    sources = [VirtualSource(File(path)["data"]) for path in sorted(Path(folder).glob("*.h5"))]
    layout = VirtualLayout((sum(s.shape[0] for s in sources), 3, SEQ_LEN), np.int32)
    start = 0
    for source in sources:
        layout[start : start + source.shape[0]] = source
        start += source.shape[0]
    virtual = Path(folder).with_name("virtual.h5")
    with File(virtual, "w") as file:
        file.create_virtual_dataset("data", layout)
    return DataLoader(File(virtual)["data"], shuffle=True, collate_fn=collate, **_options(workers))


class _Rows:
    """The flat array, mapped anew in each process and never pickled."""

    def __init__(self, folder):
        self.folder, self.rows = folder, mapped(folder)

    def __reduce__(self):
        return _Rows, (self.folder,)

    def __repr__(self):  # Grain compares this when it resumes
        return self.folder

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class _GrainLoader:
    """Grain's iterator under the names that the other loaders use."""

    def __init__(self, dataset):
        self.iterator = iter(dataset)
        self.state_dict, self.load_state_dict = self.iterator.get_state, self.iterator.set_state

    def __iter__(self):
        return self.iterator
