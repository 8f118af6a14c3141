"""What a cluster downloads under `machines=`: from a real S3 server, and simulated at size."""

import multiprocessing
import shutil
import time
import urllib.request

import numpy as np

from benchmarks import bucket, corpus, report

MACHINES, WINDOW, GLOBAL_BATCH = 8, 32, 512
_SHARD_ROWS, _STEP_SECONDS, _LINK_BYTES = 256, 1.0, 125e6
# Machines, the global batch, and the shards of a window for each machine.
_SIMULATED = [(8, 512, 4), (64, 2048, 1), (64, 2048, 4), (64, 2048, 1.5), (512, 16384, 4)]


def measure(run):
    shards = WINDOW * (2 if run.quick else 4)
    folder = run.made("stores/machines", lambda out: _write(out / "rows", shards))
    with bucket.server(run, _LINK_BYTES) as options:
        run.call("h5store", bucket.upload, folder, options)
        found = run.call("h5store", cluster, options, run.scratch("caches"))
    stored = sum(path.stat().st_size for path in (folder / "rows").iterdir())
    title = f"{MACHINES} machines on one bucket"
    fetched, stored = found["bytes"] / 1e6, stored / 1e6
    yield report.row(f"{title}, fetched", "MB", fetched, "the store", stored, most=1.3)
    waited = 1000 * found["longest_wait"]
    yield report.row(f"{title}, longest wait after the first window", "ms", waited, under=50)
    for machines, size, each in _SIMULATED:
        window = int(machines * each)
        share = run.call("h5store", borrowed, machines, size, window)["share"]
        title = f"{machines} machines, batches of {size:,}, shuffle_window={window}, fetched"
        yield report.row(title, "x the store", 1 + share)


def _write(folder, shards):
    import h5store

    fields, rng = {"tokens": ("uint16", (corpus.SEQ_LEN,))}, np.random.default_rng(0)
    with h5store.Writer(folder, fields, shard_rows=_SHARD_ROWS) as writer:
        for _ in range(shards):
            shape = _SHARD_ROWS, corpus.SEQ_LEN
            writer.add_batch({"tokens": rng.integers(0, 50257, shape, np.uint16)})


def cluster(options, caches):
    """One epoch, with a process and a cache for each machine."""

    def carried():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{options['endpoint_url']}/_carried") as reply:
            return int(reply.read())

    before = carried()
    with multiprocessing.get_context("spawn").Pool(MACHINES) as pool:
        each = pool.starmap(_machine, [(n, options, f"{caches}/{n}") for n in range(MACHINES)], 1)
    shutil.rmtree(caches)
    rows = sorted(row for _, own in each for row in own)
    if rows != list(range(len(rows))):
        raise ValueError("the machines did not read each row once")
    return {"bytes": carried() - before, "longest_wait": max(wait for wait, _ in each)}


def _machine(rank, options, cache):
    from h5store.numpy import Dataset, Loader

    dataset = Dataset("s3://bucket/rows", with_index=True, cache_dir=cache, storage_options=options)
    ranks = {"rank": rank, "world_size": MACHINES, "machines": MACHINES}
    order = {"global_batch_size": GLOBAL_BATCH, "shuffle": True, "shuffle_window": WINDOW}
    waits, rows, asked = [], [], time.perf_counter()
    for batch in Loader(dataset, **order, **ranks):
        waits.append(time.perf_counter() - asked)
        rows += batch["index"].tolist()
        time.sleep(_STEP_SECONDS)  # as a process that waits for its GPU does
        asked = time.perf_counter()
    return max(waits[WINDOW * _SHARD_ROWS // GLOBAL_BATCH :]), rows


def borrowed(machines, size, window):
    """The share of samples that are read by range, for shards of 50,000 rows, give or take 10%."""
    from h5store.core.runs import Partition
    from h5store.loading.assign import nearest, shard_owners
    from h5store.order.stream import Source, Stream, staged

    class Shards:
        rows = np.random.default_rng(0).integers(45_000, 55_000, 4 * window)

        def shard_rows(self):
            return self.rows

    rows, moved, steps = Shards.rows, 0, 50
    stream = Stream(0, True, window, {"": Source("", int(rows.sum()), "")}, staged({0: {"": 1.0}}))
    first, by_shard = next(stream.windows("", rows, 0)), np.zeros_like(rows)
    by_shard[first.shards] = shard_owners(first, rows, machines)
    for step in range(steps):
        indices = stream.indices("", step * size + np.arange(size), {"": Shards()})
        owners = by_shard[Partition.of(rows).parts(indices)]
        moved += int((nearest(owners, np.full(machines, size // machines)) != owners).sum())
    return {"share": moved / (steps * size)}
