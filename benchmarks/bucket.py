"""How long a training loop waits for a bucket, when it consumes at half the link's rate."""

import contextlib
import json
import random
import shutil
import subprocess
import sys
import time
from itertools import islice

from benchmarks import corpus, peers, report
from benchmarks.measuring import Failure

DELAY, LINK_BYTES = 0.030, 12.5e6  # added to each request; 100 Mbit/s
WINDOW = 4

# The stores that are read, the dataset's arguments, and the loader's.
_CACHED = {
    "rows": (["rows"], {}, {}),
    "rows, 2 workers": (["rows"], {}, {"num_workers": 2}),
    "packed documents": (["documents"], {"seq_len": corpus.SEQ_LEN}, {}),
    "mixture": (["rows", "more-rows"], {}, {}),
}


def measure(run):
    folder = run.made("stores/bucket", lambda out: _make_stores(run, out))
    with server(run) as options:
        run.call("h5store", upload, folder, options)

        def row(title, function, *arguments):
            def once(name):
                return run.call(name, function, options, *arguments)

            result = run.compare(f"bucket {title}", ["h5store"], once, repeats=1)["h5store"]
            title = f"Waiting for a bucket, {title}"
            return report.row(
                title,
                "% of the loop",
                result["waiting"],
                under=2,
                longest_wait=result["longest_wait"],
                runs=result["runs"]["waiting"],
            )

        for title, case in _CACHED.items():
            yield row(f"cached {title}", cached, run.folder / "scratch" / "cache", *case)
        yield row("no cache", uncached, 12 if run.quick else 60)


def _make_stores(run, out):
    """The tokens do not matter here, so they are random bytes, which come in many small shards."""
    from h5store.preprocess import prepare

    rows = {"seq_len": corpus.SEQ_LEN, "compact": True}
    for name, settings in {"rows": rows, "more-rows": rows, "documents": {}}.items():
        rng, source = random.Random(name), run.scratch("bucket.jsonl")
        with source.open("w") as file:
            for _ in range(4000 if run.quick else 24000):
                print(json.dumps({"text": rng.randbytes(rng.randint(500, 3500)).hex()}), file=file)
        prepare(source, out / name, tokenizer="bytes", **settings)


@contextlib.contextmanager
def server(run, link_bytes=LINK_BYTES):
    """Yield the storage options that lead to a new server."""
    port = run.scratch("port")
    port.unlink(missing_ok=True)
    command = [sys.executable, "-m", "benchmarks.s3_server", port, str(DELAY), str(link_bytes)]
    with subprocess.Popen(command, cwd=peers.ROOT) as process:
        try:
            while not port.exists():
                if process.poll() is not None:
                    raise Failure("the S3 server did not start: pip install '.[dev]'")
                time.sleep(0.1)
            url = f"http://127.0.0.1:{port.read_text()}"
            yield {"endpoint_url": url, "key": "benchmark", "secret": "benchmark"}
        finally:
            process.kill()


def _plain_client(options):
    import s3fs

    return s3fs.S3FileSystem(**options, config_kwargs={"max_pool_connections": 256})


def upload(folder, options):
    client = _plain_client(options)
    client.mkdir("bucket")
    client.put(f"{folder}/", "bucket/", recursive=True)


def cached(options, cache, stores, dataset_options, loader_options):
    """An epoch through a cache of two windows. The link's rate is that of s3fs on whole shards."""
    from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader

    client, urls = _plain_client(options), [f"s3://bucket/{name}" for name in stores]
    sizes = {path: client.size(path) for url in urls for path in client.glob(f"{url}/*.h5")}
    start = time.perf_counter()
    client.cat(list(sizes))
    link_seconds = time.perf_counter() - start

    shutil.rmtree(cache, ignore_errors=True)
    window = len(stores) * WINDOW * max(sizes.values())
    dataset_options |= {"cache_dir": cache, "cache_size": 2 * window, "storage_options": options}
    datasets = {url: HDF5Dataset(url, **dataset_options) for url in urls}
    dataset = Mixture(datasets, dict.fromkeys(urls, 1)) if len(urls) > 1 else datasets[urls[0]]
    loader = RestartableDataLoader(
        dataset, corpus.BATCH, shuffle=True, shuffle_window=WINDOW, **loader_options
    )
    first_window = round(len(loader) * window / sum(sizes.values()))
    return _loop(loader, len(loader), 2 * link_seconds / len(loader), first_window)


def uncached(options, steps):
    """The link's rate is that of s3fs on ranges of a row's size, 256 at a time."""
    from h5store.loaders import HDF5Dataset, RestartableDataLoader

    client, size, count = _plain_client(options), 2 * corpus.SEQ_LEN, 256
    paths = random.Random(0).choices(client.glob("bucket/rows/*.h5"), k=count)
    start = time.perf_counter()
    client.cat_ranges(paths, [0] * count, [size] * count, on_error="raise")
    batch_seconds = (time.perf_counter() - start) / count * corpus.BATCH

    dataset = HDF5Dataset("s3://bucket/rows", storage_options=options)
    loader = RestartableDataLoader(dataset, corpus.BATCH, shuffle=True)
    first_window = count // corpus.BATCH
    return _loop(loader, first_window + steps, 2 * batch_seconds, first_window)


def _loop(loader, steps, step_seconds, first_window):
    """Sleep through each step, as a process that waits for its GPU does."""
    waits, total = [], 0.0
    before = time.perf_counter()
    for step, _ in enumerate(islice(loader, steps)):
        arrived = time.perf_counter()
        time.sleep(step_seconds)
        after = time.perf_counter()
        if step >= first_window:
            waits.append(arrived - before)
            total += after - before
        before = after
    return {
        "waiting": 100 * sum(waits) / total,
        "longest_wait": max(waits),
        "step_seconds": step_seconds,
        "steps": len(waits),
    }
