"""How evenly ranks share a global batch of real documents, and the time that this saves."""

import multiprocessing
import os
import socket
import time
from itertools import islice

import numpy as np

from benchmarks import corpus, report, stores

_LONGEST, _EACH = 8192, 8  # tokens in a document, and documents a rank
_WAYS = {
    "slices": {},
    "group_by_length": {"group_by_length": True},
    "balance=True": {"balance": True},
    "updates": {},
}


def measure(run):
    def make(out):
        stores.prepare(run, corpus.manuals(run), out, seq_len=None)

    store = run.made("stores/manuals", make)
    for ranks in (8, 64):
        found = run.call("h5store", slowest_ranks, store, ranks, 2 if run.quick else 50)
        title = f"Slowest of {ranks} ranks, over the least possible"
        for way in _WAYS:
            most = 1.03 if way in ("updates", "balance=True") else None
            yield report.row(f"{title}, {way}", "x", found[way], most=most)
    for varlen in (False, True):
        found = run.call("h5store", assigning, store, varlen)
        title = f"Assign 4,096 samples to 64 ranks, {'varlen' if varlen else 'padded'}"
        yield report.row(title, "ms", found["milliseconds"], under=5)

    def two_ranks(name):
        way, steps = name.removeprefix("h5store "), 2 if run.quick else 30
        return run.call(name, training, store, way, steps, run.scratch("ranks"))

    times = run.compare("two ranks", [f"h5store {way}" for way in ("slices", "updates")], two_ranks)
    ours, plain = (times[f"h5store {way}"]["seconds"] for way in ("updates", "slices"))
    yield report.row("Train on 2 ranks, updates", "s", ours, "slices", plain, ratio=plain / ours)


def _documents(store, longest=_LONGEST, **options):
    from h5store.numpy import Dataset

    return Dataset(store, **options).where(f"tokens <= {longest}")


def slowest_ranks(store, ranks, steps):
    """The least possible is the mean over the ranks, or the longest document. It is that of the
    plain global batches, so that grouping is held to the same work."""
    from h5store.numpy import Loader

    documents, size = _documents(store, varlen=True), ranks * _EACH
    lengths = documents.lengths.astype(float)
    costs = lengths + lengths**2 / 24576
    order = {"global_batch_size": size, "num_samples": steps * size, "world_size": ranks}
    slowest, least = dict.fromkeys(_WAYS, 0.0), 0.0
    for way, options in _WAYS.items():
        loader = Loader(documents, shuffle=True, rank=0, **order, **options)
        if way == "updates":
            next(loader.updates(micro_batch_tokens=2 * _LONGEST))
        for step in range(steps):
            owners, samples = _owners(loader.batch_sampler, step, ranks)
            loads = np.bincount(owners, costs[samples])
            slowest[way] += loads.max()
            least += max(loads.mean(), costs[samples].max()) * (way == "slices")
    return {way: cost / least for way, cost in slowest.items()}


def _owners(sampler, step, ranks):
    """Return the rank and the index of each sample of a step, as `trace` would without reading."""
    run = sampler.snapshot()
    positions = np.arange(*run.timeline.span(range(step, step + 1)))
    [(_, samples)] = run.stream.draw(positions, sampler.sources.views).values()
    assignment = sampler.assignment(run, ranks)
    if not assignment:
        return np.arange(len(samples)) // _EACH, samples
    rank_at = assignment.ranks(step)
    return [rank_at[position] for position in positions.tolist()], samples


def assigning(store, varlen):
    """From a step's number to one rank's micro-batches: the order and the lengths are included."""
    from h5store.batching.request import DEFAULT_PADDING
    from h5store.loading.updates import checked_limit
    from h5store.numpy import Loader

    documents = _documents(store, varlen=varlen)
    order = {"global_batch_size": 4096, "num_samples": 200 * 4096, "world_size": 64}
    sampler = Loader(documents, shuffle=True, rank=0, **order).batch_sampler
    limit = checked_limit(documents.spec, 2 * _LONGEST, None, DEFAULT_PADDING)
    start = time.process_time()
    _, blocks = next(sampler.plans(limit))
    steps = sum(shape.to_come == 0 for block in blocks for shape in block.batches)
    return {"milliseconds": 1000 * (time.process_time() - start) / steps}


def training(store, way, steps, folder):
    """A small Llama, on a core for each rank. Both ways give it one document at a time,
    so that neither pays for padding, and sum the gradients once a step."""
    import torch
    import torch.distributed as dist
    from transformers import LlamaConfig, LlamaModel

    from h5store.loaders import HDF5Dataset, RestartableDataLoader

    documents = HDF5Dataset(store).where("tokens <= 2048")
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=1024, num_hidden_layers=2, use_cache=False, **sizes)
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    os.mkdir(folder)
    results = multiprocessing.SimpleQueue()

    def train(rank):
        dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
        model = LlamaModel(config)
        loader = RestartableDataLoader(documents, 4, shuffle=True)
        passes = loader.updates(micro_batch_tokens=2048) if way == "updates" else zip(loader)
        start = time.perf_counter()
        for batches in islice(passes, steps):
            for batch in batches:
                for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
                    document = ids[mask > 0][None] % config.vocab_size
                    model(document).last_hidden_state.mean().backward()
            dist.all_reduce(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        results.put(time.perf_counter() - start)
        dist.barrier()

    ranks = [multiprocessing.get_context("fork").Process(target=train, args=[n]) for n in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
        if process.exitcode:
            raise RuntimeError(f"a rank ended with status {process.exitcode}")
    return {"seconds": max(results.get(), results.get())}
