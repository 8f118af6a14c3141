"""Loaders fetch from a real server before a batch is due, and change nothing else by it."""

import os
import random
import re
import threading
import warnings
from collections import Counter
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from buckets import WebServer, short_waits
from faults import Child, break_locks, forked, wait_for
from made import jsonl, numbers

import h5store
from h5store import numpy as h5numpy
from h5store.loaders import HDF5Dataset, Mixture, RestartableDataLoader
from h5store.preprocess import prepare

pytest.importorskip("aiohttp")
SHARDS = 8


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Stores of 8 shards. A shard of `numbers` has 12 rows, and row i holds i."""
    root, rng = tmp_path_factory.mktemp("served"), random.Random(0)
    numbers(root / "numbers", 12 * SHARDS, shard_rows=12)
    numbers(root / "others", 12 * SHARDS, start=1000, shard_rows=12)
    for name, settings in {"documents": {}, "rows": {"seq_len": 32}}.items():
        for part in range(SHARDS):
            texts = [rng.randbytes(rng.randint(4, 15)).hex() for _ in range(16)]
            path = jsonl(root / "in.jsonl", texts)
            prepare(path, root / name / str(part), tokenizer="bytes", workers=1, **settings)
    return root


@pytest.fixture
def web(root):
    before = prefetching()  # a failed test's traceback keeps its loader alive
    with short_waits(), WebServer(root).running() as server:
        yield server
    assert set(prefetching()) <= set(before)


def prefetching():
    return [thread for thread in threading.enumerate() if thread.name == "h5store-prefetch"]


def shard_size(root):
    return max(path.stat().st_size for path in (root / "numbers").glob("*.h5"))


def downloads(web):
    """A download starts by asking for the shard's size."""
    return Counter(path for method, path in web.requests if method == "HEAD")


def copies(cache):
    return {int(path.name.split("-")[2]) for path in cache.glob("shard-*.h5")}


def values(batches):
    return [value for batch in batches for value in batch["value"].tolist()]


def windows(root, **options):
    """The shards of each window of 2, as an unbroken run from the disk shows them."""
    loader = h5numpy.Loader(h5numpy.Dataset(root / "numbers"), 24, **options)
    return [{value // 12 for value in values([batch])} for batch in loader]


def cached_loader(web, root, cache, shards=4, **options):
    size = shards * shard_size(root)
    dataset = h5numpy.Dataset(f"{web.url}/numbers", cache_dir=cache, cache_size=size)
    return h5numpy.Loader(dataset, 4, **{"shuffle": True, "shuffle_window": 2} | options)


@pytest.mark.parametrize("start", [0, 7])
def test_the_cache_holds_this_window_and_the_next(web, root, tmp_path, start):
    expected = windows(root, shuffle=True, shuffle_window=2)
    loader = cached_loader(web, root, tmp_path)
    loader.seek(start)
    for step, _ in enumerate(loader, start):
        wanted = set().union(*expected[step // 6 : step // 6 + 2])
        wait_for(lambda wanted=wanted: copies(tmp_path) >= wanted, 20)
        assert len(copies(tmp_path)) <= 4
    assert len(downloads(web)) == SHARDS - start // 6 * 2
    assert set(downloads(web).values()) == {1}


def test_without_locks_the_data_is_the_same(web, root, tmp_path, monkeypatch):
    break_locks(monkeypatch)
    local = h5numpy.Loader(h5numpy.Dataset(root / "numbers"), 4, True, shuffle_window=2)
    assert values(cached_loader(web, root, tmp_path)) == values(local)


def test_a_later_epoch_fetches_the_start_of_the_next(web, root, tmp_path):
    loader = cached_loader(web, root, tmp_path)
    loader.seek(2 * 24 - 2)
    batches = iter(loader)
    next(batches)
    first = windows(root, shuffle=True, shuffle_window=2, num_samples=3 * 96)[8]
    wait_for(lambda: copies(tmp_path) >= first, 20)


def test_without_a_shuffle_the_next_shards_come_in_order(web, root, tmp_path):
    batches = iter(cached_loader(web, root, tmp_path, shuffle=False, shuffle_window=None))
    assert values([next(batches)]) == [0, 1, 2, 3]
    wait_for(lambda: copies(tmp_path) == {0, 1, 2, 3}, 20)


def test_a_rank_that_is_ahead_does_not_evict_the_window_of_one_that_is_behind(web, root, tmp_path):
    first, second, third, _ = windows(root, shuffle=True, shuffle_window=2)
    behind, ahead = (
        iter(cached_loader(web, root, tmp_path, rank=rank, world_size=2)) for rank in range(2)
    )
    next(behind)
    wait_for(lambda: copies(tmp_path) == first | second, 20)
    threading.Event().wait(0.25)  # a copy that a read has made is pinned a little later
    list(islice(ahead, 4))
    threading.Event().wait(0.25)
    assert copies(tmp_path) == first | second
    list(islice(behind, 3))
    wait_for(lambda: copies(tmp_path) == second | third, 20)
    assert set(downloads(web).values()) == {1}


def test_ranks_in_processes_download_each_shard_once(web, root, tmp_path):
    def run(rank):
        return values(cached_loader(web, root, tmp_path, shards=SHARDS, rank=rank, world_size=3))

    outcomes = [child.outcome() for child in [Child(run, rank) for rank in range(3)]]
    assert sorted(value for outcome in outcomes for value in outcome) == list(range(96))
    assert list(downloads(web).values()) == [1] * SHARDS


def test_an_evicted_copy_is_closed_at_the_next_batch(web, root, tmp_path):
    def deleted_but_open():
        paths = (os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
        return {path for path in paths if str(tmp_path) in path and "(deleted)" in path}

    with closing(iter(cached_loader(web, root, tmp_path))) as batches:
        list(islice(batches, 10))
        third = windows(root, shuffle=True, shuffle_window=2)[2]
        wait_for(lambda: copies(tmp_path) >= third, 20)
        evicted = deleted_but_open()
        next(batches)  # which sets off a read in another thread
        wait_for(lambda: evicted.isdisjoint(deleted_but_open()), 20)
        assert evicted.isdisjoint(deleted_but_open())


def dataset_of(kind, base, classes, **options):
    dataset, mixture = classes
    parts = [f"{base}/{'rows' if kind == 'seq_len' else 'documents'}/{n}" for n in range(SHARDS)]
    if kind == "mixture":
        sources = {name: dataset(f"{base}/{name}", **options) for name in ("numbers", "others")}
        return mixture(sources, {"numbers": 2, "others": 1})
    if kind == "view":
        return dataset(f"{base}/numbers", **options).subset("0.25-1.0").with_transform(dict)
    if kind in ("seq_len", "concat"):
        return dataset(parts, seq_len=24, **options)
    documents = dataset(parts, **options)
    return documents.pack(64, "best-fit") if kind == "best-fit" else documents


KINDS = ["documents", "concat", "best-fit", "seq_len", "mixture", "view"]
CASES = [(kind, "numpy", 0) for kind in KINDS] + [("concat", "torch", 0), ("mixture", "torch", 2)]


@pytest.mark.filterwarnings("ignore:.*in rows of")
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(("kind", "library", "workers"), CASES)
def test_every_kind_of_data_is_fetched_ahead_and_is_the_same(
    web, root, tmp_path, kind, library, workers, cached
):
    classes, loader = (h5numpy.Dataset, h5numpy.Mixture), h5numpy.Loader
    if library == "torch":
        classes, loader = (HDF5Dataset, Mixture), RestartableDataLoader
    order = {"batch_size": 4, "shuffle": True, "shuffle_window": 2}
    expected = list(loader(dataset_of(kind, root, classes), **order))
    dataset = dataset_of(kind, web.url, classes, cache_dir=tmp_path if cached else None)
    batches = iter(loader(dataset, **order, num_workers=workers))
    seen = [next(batches)]
    if cached:
        two_windows = 8 if kind == "mixture" else 4
        wait_for(lambda: len(list(tmp_path.glob("*.h5"))) >= two_windows, 20)
        assert workers or len(downloads(web)) == two_windows
    else:
        wait_for(lambda: len(web.requests) > 40, 20)  # the first batch and opening take fewer
    seen += batches
    assert len(seen) == len(expected)
    for ours, theirs in zip(seen, expected, strict=True):
        assert all(np.array_equal(ours[key], theirs[key]) for key in theirs)
    assert set(downloads(web).values()) <= {1}


@pytest.mark.parametrize("kind", ["concat", "seq_len"])
def test_a_row_that_ends_in_the_next_shard_does_not_download_it(web, tmp_path, kind):
    dataset = dataset_of(kind, web.url, (h5numpy.Dataset, None), cache_dir=tmp_path)
    last = dataset.store.shards.sizes[0] - 1
    dataset[0], dataset[last]
    assert len(downloads(web)) == 1


def test_a_cached_document_store_needs_no_server(web, tmp_path):
    dataset = dataset_of("documents", web.url, (h5numpy.Dataset, None), cache_dir=tmp_path)
    list(h5numpy.Loader(dataset, 8))
    again = dataset_of("documents", web.url, (h5numpy.Dataset, None), cache_dir=tmp_path)
    web.spoil = lambda *_: 403
    assert len(list(h5numpy.Loader(again, 8))) == 16


def test_later_batches_are_in_flight_together(web):
    batches = iter(h5numpy.Loader(h5numpy.Dataset(f"{web.url}/numbers"), 4))
    together, later = threading.Barrier(16, timeout=20), iter([None, *[True] * 16])
    web.spoil = lambda *_: next(later, None) and str(together.wait())
    assert values(batches) == list(range(96)) and not together.broken


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("fault", [403, "flip"])
def test_a_failure_in_the_background_comes_with_its_own_batch(web, tmp_path, cached, fault):
    dataset = h5numpy.Dataset(f"{web.url}/numbers", cache_dir=tmp_path if cached else None)
    web.spoil = lambda method, path: fault if method == "GET" and "-00002-" in path else None
    loader, seen = h5numpy.Loader(dataset, 4), []
    with pytest.raises(h5store.StoreError, match="shard-000000-00002-"):
        for batch in loader:
            seen += values([batch])
    assert seen == list(range(24)) and loader.step == 6 and not prefetching()
    web.reset()
    assert values(loader) == list(range(24, 96))


@pytest.mark.parametrize("cached", [False, True])
def test_threads_end_with_the_pass_even_between_retries(web, tmp_path, monkeypatch, cached):
    dataset = h5numpy.Dataset(f"{web.url}/numbers", cache_dir=tmp_path if cached else None)
    monkeypatch.setattr("h5store.storage.retries.PAUSES", (100,))
    web.spoil = lambda _, path: None if "-00000-" in path else 503
    batches = iter(h5numpy.Loader(dataset, 4))
    next(batches)
    wait_for(lambda: any("-00001-" in path for _, path in web.requests))
    assert prefetching()
    del batches
    assert not prefetching() and not list(tmp_path.glob("*.tmp"))


@pytest.mark.parametrize("cached", [False, True])
def test_a_fork_in_the_middle_of_a_pass_disturbs_neither_side(web, tmp_path, cached):
    dataset = h5numpy.Dataset(f"{web.url}/numbers", cache_dir=tmp_path if cached else None)
    batches = iter(h5numpy.Loader(dataset, 4))
    seen = values([next(batches)])

    def child():
        batches.close()
        return values(h5numpy.Loader(dataset, 4))

    assert forked(child) == list(range(96))
    assert seen + values(batches) == list(range(96))


@pytest.mark.parametrize(("window", "advice"), [(4, "lower shuffle_window"), (None, "Pass shuf")])
def test_a_cache_smaller_than_the_window_is_warned_of(web, root, tmp_path, window, advice):
    with pytest.warns(UserWarning, match=f"downloaded again and again.*{advice}") as caught:
        assert len(values(cached_loader(web, root, tmp_path, 3, shuffle_window=window))) == 96
    size = int(re.search(r"cache_size to ([\d,]+)", str(caught[0].message))[1].replace(",", ""))
    web.reset()
    dataset = h5numpy.Dataset(f"{web.url}/numbers", cache_dir=tmp_path / "new", cache_size=size)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*again and again")
        list(h5numpy.Loader(dataset, 4, True, shuffle_window=window))
    assert list(downloads(web).values()) == [1] * SHARDS


def test_grouping_by_length_fetches_every_shard_that_a_group_may_come_from(web, tmp_path):
    dataset = dataset_of("documents", web.url, (h5numpy.Dataset, None), cache_dir=tmp_path)
    batches = iter(h5numpy.Loader(dataset, 2, True, shuffle_window=2, group_by_length=True))
    next(batches)
    wait_for(lambda: len(list(tmp_path.glob("*.h5"))) == SHARDS, 20)
