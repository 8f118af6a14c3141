"""Reads that wait for a disk are asked for together, and ahead of their batches."""

import errno
import os
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from made import documents_of, numbers
from zoo import counting, folder_of

from h5store import kernel
from h5store.batching.pipeline import Pipeline
from h5store.batching.request import BatchRequest
from h5store.kernel import portable
from h5store.numpy import Dataset, Loader
from h5store.storage import cache
from h5store.storage.files import File, OpenFiles
from h5store.storage.folder import Folder


@pytest.mark.parametrize("can_tell", [True, False])
@pytest.mark.parametrize("unit", ["rows", "documents"])
def test_all_rows_are_asked_for_at_once_when_reads_wait(tmp_path, monkeypatch, can_tell, unit):
    if unit == "rows":
        store, size = numbers(tmp_path, 100), 16
    else:  # a block for each
        store, size = documents_of(tmp_path, [[number] * 512 for number in range(100)]), 1164
    spec, real, advised = Dataset(store).spec, os.preadv, []
    clock, cold = [0.0], [False]

    def preadv(descriptor, buffers, offset, flags):
        if flags and not can_tell:
            raise OSError(errno.EOPNOTSUPP, "not supported")
        if flags and cold[0]:
            raise BlockingIOError
        clock[0] += cold[0]
        return real(descriptor, buffers, offset)

    def read(rows):
        advised.clear()
        samples = spec.read(BatchRequest.of_rows(np.array(rows)))
        values = (
            samples.columns["value"].values if unit == "rows" else samples.sequences[0].ids[::512]
        )
        assert values.tolist() == rows
        first = store.manifest.shards[0].offset
        return {
            row
            for at, n in advised
            for row in range((at - first) // size, (at + n - first) // size)
        }

    monkeypatch.setattr(kernel, "loops", portable)  # its own reads are tested on a real cold file
    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(os, "posix_fadvise", lambda _, at, size, how: advised.append((at, size)))
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    for _ in range(100):
        warm = read([5, 3, 5])
    assert warm == set()
    cold[0] = True
    read([9, 2])
    assert read([60, 40]) == {40, 60}
    cold[0] = False
    assert [read([9, 2]) for _ in range(10)][-1] == set()


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_shuffle_window_is_asked_for_whole_unless_other_machines_share_it(
    tmp_path, monkeypatch, world_size
):
    store, advised = numbers(tmp_path, 600_000, shard_rows=100_000), {}

    def advise(descriptor, offset, size, how):
        if size > 1000:
            advised.setdefault(Path(os.readlink(f"/proc/self/fd/{descriptor}")).name, offset)

    monkeypatch.setattr(os, "posix_fadvise", advise)
    loader = Loader(Dataset(store), 50, True, shuffle_window=2, rank=0, world_size=world_size)
    batches = iter(loader)
    shards = [store.manifest.shards[value // 100_000] for value in next(batches)["value"]]
    deadline = time.monotonic() + (10 if world_size == 1 else 0.05)
    while len(advised) < 4 and time.monotonic() < deadline:
        time.sleep(0.01)
    batches.close()
    assert len(advised) == (4 if world_size == 1 else 0)  # this window and the next
    assert world_size > 1 or all(advised[shard.name] == shard.offset for shard in shards)


def test_a_pass_that_is_left_ends_its_threads_and_a_program_that_keeps_one_exits(tmp_path):
    store, before = numbers(tmp_path, 100_000), threading.active_count()
    batches = iter(Loader(Dataset(store), 4, True))
    next(batches)
    assert threading.active_count() > before
    del batches
    assert threading.active_count() == before
    program = "from h5store.numpy import *; import sys; it = iter(Loader(Dataset(sys.argv[1]), 4))"
    ended = subprocess.run(
        [sys.executable, "-c", f"{program}; next(it)", store.path], capture_output=True, timeout=60
    )
    assert (ended.returncode, ended.stderr) == (0, b"")


@pytest.mark.parametrize("heavy", ["column", "view"])
def test_little_is_read_ahead_of_samples_far_larger_than_the_stores_mean(tmp_path, heavy):
    if heavy == "column":
        logits = {"logits": [np.zeros((1000, 64), np.float32)] * 4}
        store = documents_of(tmp_path, [[1] * 1000] * 4, per_token=logits)
        dataset = Dataset(store, columns=["logits"])
    else:
        store = documents_of(tmp_path, [[1]] * 20_000 + [[2] * 80_000])
        dataset = Dataset(store).where("tokens > 1")
    tracemalloc.start()
    try:
        assert sum(1 for _ in Loader(dataset, 4, True, num_samples=600)) == 150
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_a_pass_that_takes_one_batch_reads_few(tmp_path, monkeypatch):
    loader, real, rows = Loader(Dataset(numbers(tmp_path, 10_000)), 4, True), Pipeline.read, []
    monkeypatch.setattr(Pipeline, "read", lambda *given: rows.extend(given[1]) or real(*given))
    for _ in loader:
        time.sleep(0.1)  # for the threads to read all that they will
        break
    assert 4 <= len(rows) <= 40


def test_a_local_store_is_copied_once_into_a_cache_that_holds_two_windows(tmp_path, monkeypatch):
    store, real, copied = numbers(tmp_path / "store", 4000, shard_rows=100), cache._download, []
    monkeypatch.setattr(cache, "_download", lambda *given: copied.append(given[1]) or real(*given))
    size = 8 * max(shard.size for shard in store.manifest.shards)
    dataset = Dataset(store.path, cache_dir=tmp_path / "cache", cache_size=size)
    values = [batch["value"] for batch in Loader(dataset, 10, True, shuffle_window=4)]
    assert sorted(np.concatenate(values)) == list(range(4000))
    assert 40 <= len(copied) <= 48


def test_a_file_that_opens_slowly_is_still_closed_by_its_pool(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(File, "pool", OpenFiles(1))
    slow, quick, later = (File(Folder(str(tmp_path)), "file") for _ in range(3))
    real = slow._open
    slow._open = lambda: quick.open() and real()  # as another thread would meanwhile
    slow.open()
    later.open()
    assert (slow.descriptor, quick.descriptor) == (None, None)


def test_threads_share_a_model_zoo_shard(tmp_path):
    folder_of(tmp_path, counting(240))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        batches = list(Loader(Dataset(tmp_path), 8, True, num_samples=2400))
    finally:
        sys.setswitchinterval(interval)
    firsts = np.concatenate([batch["input_ids"][:, 0] for batch in batches])
    assert np.bincount(firsts).tolist() == [10] * 240


def test_a_fork_lets_the_threads_finish_with_a_model_zoo_shard(tmp_path):
    program = """
import os, sys, h5store.storage.background, h5store.numpy as h5
for batch in h5.Loader(h5.Dataset(sys.argv[1]), 100, True, num_samples=3000):
    os.waitpid(os.fork() or os._exit(0), 0)
"""
    folder = folder_of(tmp_path, counting(240))
    subprocess.run([sys.executable, "-c", program, folder], check=True, timeout=30)
