"""Many shards, few descriptors, no locks and no right to write."""

import mmap
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
from faults import FAST, Child, break_locks, corpus, forked, manifest_of, rewrite, stamps
from made import column, numbers

import h5store
from h5store.loaders import HDF5Dataset, RestartableDataLoader
from h5store.preprocess import prepare

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def repeated(folder, rows, shards, distinct=1, link=True):
    """Write `distinct` shards of `rows` numbers, and list them in turn under many names."""
    numbers(folder, rows * distinct, shard_rows=rows)
    real, listed = manifest_of(folder)["shards"], []
    for task in range(1, shards + 1):
        shard = real[(task - 1) % distinct]
        listed.append(shard | {"name": f"shard-{task:06d}-00000-{shard['hash']}.h5"})
        if link:
            os.link(folder / shard["name"], folder / listed[-1]["name"])
    rewrite(folder, lambda body: body.update(shards=listed))
    return folder


def opened_files():
    """For a child: count what it opens from now on."""
    counts = Counter()
    sys.addaudithook(lambda event, what: event == "open" and counts.update([str(what[0])]))
    return counts


def private_memory(process=None):
    return (process or psutil.Process()).memory_full_info().uss


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return repeated(tmp_path_factory.mktemp("many"), rows=4, shards=5000, distinct=7)


def starved_epoch(folder, **options):
    """Read an epoch with 256 descriptors and no mmap of shards, and count this process's opens."""

    class NoShards(mmap.mmap):
        def __new__(cls, descriptor, *more, **options):
            assert not os.path.realpath(f"/proc/self/fd/{descriptor}").endswith(".h5")
            return super().__new__(cls, descriptor, *more, **options)

    mmap.mmap = NoShards
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    dataset, opened, seen = HDF5Dataset(folder, with_index=True), opened_files(), []
    for batch in RestartableDataLoader(dataset, batch_size=50, shuffle=True, **options):
        assert batch["value"].tolist() == [index % 28 for index in batch["index"].tolist()]
        seen += batch["index"].tolist()
    assert sorted(seen) == list(range(20_000))
    return sum(count for name, count in opened.items() if name.endswith(".h5"))


@pytest.fixture(scope="module")
def opens(many):
    """Count the opens of starved epochs. A fork would inherit what earlier tests left open."""
    code = f"""
from shards.test_scale import forked, starved_epoch
for options in [dict(num_workers=4), dict(shuffle_window=16), dict()]:
    print(forked(lambda: starved_epoch({str(many)!r}, **options)))
"""
    tests = Path(__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tests, text=True)
    return dict(zip(["workers", "window", "full"], map(int, printed.split()), strict=True))


def test_5000_shards_under_256_descriptors_with_four_workers(opens):
    assert opens["workers"] == 0


def test_a_shuffle_window_opens_most_shards_once_where_a_full_shuffle_cannot(opens):
    assert 5000 <= opens["window"] < 7500  # two threads may close a few for each other
    assert 15_000 < opens["full"] <= 25_000


def test_ten_trillion_tokens_open_from_the_manifest_alone(tmp_path):
    repeated(tmp_path, rows=1, shards=5000, link=False)
    rewrite(tmp_path, lambda body: [s.update(rows=10**6, size=10**8) for s in body["shards"]])
    before = stamps(tmp_path)

    def construct():
        memory, opened = private_memory(), opened_files()
        loader = RestartableDataLoader(HDF5Dataset(tmp_path), batch_size=8, shuffle=True)
        first = next(iter(loader.batch_sampler))
        names = [name for name in opened if name.startswith(str(tmp_path))]
        return len(loader.dataset) * 2048, len(first), names, private_memory() - memory < 100e6

    assert forked(construct) == (10_240 * 10**9, 8, [str(tmp_path / "manifest.json")], True)
    assert stamps(tmp_path) == before


def test_a_million_reads_from_1000_shards_use_no_more_memory(tmp_path):
    store, rng = h5store.open(repeated(tmp_path, 100, 1000)), np.random.default_rng(0)

    def growth():
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))
        for number in range(1010):
            rows = rng.integers(len(store), size=1000)
            assert (column(store, "value", rows).values == rows % 100).all()
            if number == 9:
                warm = private_memory()
        return private_memory() - warm

    assert forked(growth) < 10e6


def test_a_workers_memory_does_not_grow_with_the_samples(tmp_path):
    def worst(folder):
        batches = iter(RestartableDataLoader(HDF5Dataset(folder), 16, True, num_workers=8))
        for _ in range(200):
            next(batches)
        return max(map(private_memory, psutil.Process().children()))

    few, lots = (repeated(tmp_path / str(rows), rows, 100) for rows in (100, 100_000))
    assert forked(worst, lots) - forked(worst, few) < 10e6


@pytest.fixture
def public():
    """A folder that another user can reach, unlike pytest's."""
    folder = Path(tempfile.mkdtemp())
    yield folder
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o700)
    shutil.rmtree(folder)


def test_jobs_share_a_read_only_store_and_leave_nothing_when_killed(public, monkeypatch):
    break_locks(monkeypatch)
    source, out = corpus(public / "corpus.jsonl", 0.1), public / "store"
    prepare(source, out, **FAST)

    def total():
        store = prepare(source, out, **FAST)  # which has nothing to do
        store.verify()
        loader = RestartableDataLoader(HDF5Dataset(out), batch_size=8, shuffle=True)
        return sum(int(batch["attention_mask"].sum()) for batch in loader)

    def job(killed=False):
        if os.getuid() == 0:  # file modes do not bind root
            os.setuid(65534)
        assert not os.access(out, os.W_OK)
        created = []
        sys.addaudithook(lambda e, a: e == "open" and a[2] & os.O_CREAT and created.append(a[0]))
        found = total()
        if killed:
            os.kill(os.getpid(), signal.SIGKILL)
        return found, created

    assert total() == 20 * 5001  # and all is imported that the other user could not read
    for path in [public, *public.rglob("*")]:
        path.chmod(0o555)
    before = stamps(public)
    assert forked(job, True) == -signal.SIGKILL
    assert [child.outcome() for child in [Child(job) for _ in range(4)]] == [(20 * 5001, [])] * 4
    assert stamps(public) == before


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_shard_may_be_open_in_the_users_own_h5py(tmp_path, mode):
    numbers(tmp_path, 5)
    with h5py.File(next(tmp_path.glob("*.h5")), mode) as file:
        assert h5store.open(tmp_path)[3]["value"] == file["samples"][3]["value"] == 3
        assert forked(lambda: h5store.open(tmp_path)[4]["value"]) == 4
