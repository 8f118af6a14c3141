import errno
import fcntl
import os
import signal

import pytest
from faults import Child, before_each_change, break_locks, flip, forked, manifest_of
from made import numbers

import h5store
from h5store.storage.cache import Cache, parse_size
from h5store.storage.folder import Folder


@pytest.fixture
def store(tmp_path):
    return numbers(tmp_path / "store", 40, shard_rows=4)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def cached(store, cache, shards):
    size = store.info()["bytes"] // 10
    return h5store.open(store.path, cache_dir=cache, cache_size=shards * size)


def copies(cache):
    return sorted(int(path.name.split("-")[2]) for path in cache.glob("shard-*"))


def test_the_oldest_copies_go_and_are_closed_and_other_files_stay(store, cache):
    cache.mkdir()
    (cache / "mine.h5").write_bytes(bytes(100_000))
    reader = cached(store, cache, 3)
    for shard in range(10):
        assert reader[4 * shard]["value"] == 4 * shard
        for path in cache.glob(f"shard-000000-{shard:05d}-*"):
            os.utime(path, (shard, shard))  # clocks are coarse
        assert copies(cache) == list(range(max(0, shard - 2), shard + 1))
    assert (cache / "mine.h5").exists()
    paths = [f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd")]
    assert sum(os.path.realpath(path).startswith(str(cache)) for path in paths) == 3


@pytest.mark.parametrize("locks", [True, False])
def test_processes_that_evict_each_others_copies_read_the_right_data(
    store, cache, monkeypatch, locks
):
    if not locks:
        break_locks(monkeypatch)
    reader = cached(store, cache, 2)

    def read(step):
        rows = [n * step % 40 for n in range(80)]
        return [reader[row]["value"] for row in rows] == rows

    assert [child.outcome() for child in [Child(read, step) for step in (3, 7, 11)]] == [True] * 3
    assert len(copies(cache)) <= (2 if locks else 4)


def test_a_process_that_is_killed_while_it_copies_leaves_nothing_in_the_way(store, cache):
    def killed(point):
        before_each_change(lambda n: n == point and os.kill(os.getpid(), signal.SIGKILL))
        cached(store, cache, 2)[4 * point]

    for point in range(4):
        assert forked(killed, point) == -signal.SIGKILL
    assert [row["value"] for row in cached(store, cache, 2)] == list(range(40))
    assert sum(path.stat().st_size for path in cache.iterdir()) <= store.info()["bytes"] // 5


def test_a_copy_that_goes_bad_is_replaced(store, cache):
    reader = cached(store, cache, 3)
    reader[0]
    flip(next(cache.glob("shard-*")), manifest_of(cache.parent / "store")["shards"][0]["offset"])
    with pytest.raises(h5store.StoreError, match=f"row 0: .* copy in {cache} is now deleted"):
        reader[0]
    assert reader[0]["value"] == 0


def test_a_cache_that_cannot_work_is_refused(store, cache):
    with pytest.raises(h5store.UsageError, match="Make the cache larger"):
        h5store.open(store.path, cache_dir=cache, cache_size=100)
    with pytest.raises(h5store.UsageError, match="must be a local folder"):
        h5store.open(store.path, cache_dir="memory://cache")
    with pytest.raises(h5store.UsageError, match='like "50GB"'):
        h5store.open(store.path, cache_dir=cache, cache_size="big")


def test_sizes():
    sizes = [12, 2e9, "1.5 kB", "50GB", "2GiB"]
    assert [*map(parse_size, sizes)] == [12, 2 * 10**9, 1500, 50 * 10**9, 2**31]


def test_a_pinned_copy_stays_where_exclusive_locks_need_write_access(store, cache, monkeypatch):
    def like_nfs(descriptor, operation, flock=fcntl.flock):
        read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        if operation & fcntl.LOCK_EX and read_only:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", like_nfs)
    first, second = store.manifest.shards[:2]
    for_one = Cache(Folder(str(cache)), first.size)
    pin = for_one.pin(store.folder, first, keep=lambda _: False)
    assert for_one.pin(store.folder, second, keep=lambda _: False) is None
    assert copies(cache) == [0]
    os.close(pin)
