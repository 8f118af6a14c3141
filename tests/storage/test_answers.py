"""Kept answers: used again, shared by ranks, bounded, and never wrong."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from made import documents_of, ids_of

import h5store
from h5store.numpy import Dataset
from h5store.shards.documents import DocumentStore
from h5store.storage.answers import WORTH_KEEPING, kept


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("H5STORE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "answers"


def ask(number, calls, size=1000):
    """Ask a question, check its answer, and note if it had to be worked out."""
    right = [np.arange(size) * number, np.zeros((0, 2), np.uint8), np.array([[True], [False]])]
    answer = kept(number, WORTH_KEEPING, lambda: calls.append(number) or right)
    assert [(a.dtype, a.shape, a.tolist()) for a in answer] == [
        (a.dtype, a.shape, a.tolist()) for a in right
    ]


@pytest.mark.parametrize("size", [10, 200_000])
def test_an_answer_is_worked_out_once(cache, size):
    calls = []
    for number in [1, 2, 1, 2]:
        ask(number, calls, size)
    assert calls == [1, 2]
    assert sorted(np.load(file)[1] for file in cache.iterdir()) == [1, 2]


def test_a_quick_answer_leaves_nothing(cache):
    Dataset(documents_of(cache.parent.with_name("s"), [[1], [1]])).unique().pack(4, "best-fit")
    assert not cache.parent.exists()


def test_a_damaged_or_misplaced_file_is_made_again(cache):
    calls = []
    ask(2, calls, 3)
    [other] = cache.iterdir()
    ask(1, calls, 3)
    [file] = set(cache.iterdir()) - {other}
    whole = file.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, 520, 9)]
    for damaged in [b"", whole[:-1], whole[:128], whole + b"\0", other.read_bytes(), *flipped]:
        file.write_bytes(damaged)
        ask(1, calls, 3)
        assert file.read_bytes() == whole


def test_a_cache_that_cannot_be_made_costs_only_time(cache):
    cache.parent.write_text("a file is in the way")
    calls = []
    ask(1, calls)
    ask(1, calls)
    assert calls == [1, 1]


def test_the_answers_that_were_used_longest_ago_make_room(cache, monkeypatch):
    monkeypatch.setenv("H5STORE_CACHE_SIZE", "40KB")
    cache.mkdir(parents=True)
    (cache / "mine.txt").touch()
    calls = []
    for number in range(1, 20):
        ask(number, calls)
        ask(0, calls)
        for file in cache.iterdir():  # a file system's clock is coarse
            os.utime(file, (0, file.stat().st_mtime - 1))
        assert sum(file.stat().st_size for file in cache.iterdir()) <= 40_000
    ask(99, calls, 10_000)
    ask(19, calls)
    assert (calls.count(0), calls.count(19)) == (1, 1)
    assert (cache / "mine.txt").exists()


RANK = """
import os, resource, signal, sys, time
import numpy as np
from h5store.storage.answers import kept

def work():
    print("working", flush=True)
    sys.stdin.read()
    return [np.arange(300_000)]

if sys.argv[1] == "full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
if sys.argv[1] == "killed":
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
print("asking", flush=True)
print(kept("question", 10**9, work)[0].sum() == sum(range(300_000)))
"""


@pytest.mark.parametrize("fate", ["lives", "killed", "full"])
def test_one_rank_works_and_another_takes_over_if_it_leaves_no_file(cache, fate):
    def start(fate, stdin):
        line = [sys.executable, "-c", RANK, fate]
        return subprocess.Popen(line, stdin=stdin, stdout=subprocess.PIPE, text=True)

    with start(fate, subprocess.PIPE) as first:
        assert [first.stdout.readline() for _ in range(2)] == ["asking\n", "working\n"]
        with start("lives", subprocess.DEVNULL) as second:
            assert second.stdout.readline() == "asking\n"
            assert first.communicate()[0] == ("" if fate == "killed" else "True\n")
            assert second.stdout.read().split() == ["working"] * (fate != "lives") + ["True"]
    assert first.returncode == (-signal.SIGKILL if fate == "killed" else 0)
    assert len(list(cache.iterdir())) == 1 + (fate == "killed")  # its draft goes in its turn


@pytest.fixture
def reads(monkeypatch):
    """Keep every answer, and list the stores that are read."""
    monkeypatch.setattr("h5store.storage.answers.WORTH_KEEPING", 0)
    paths = []
    for name in ("read", "spans"):

        def noted(self, *arguments, method=getattr(DocumentStore, name)):  # noqa: B008
            paths.append(self.path)
            return method(self, *arguments)

        monkeypatch.setattr(DocumentStore, name, noted)
    return paths


def scored(folder, scores):
    ids = [[number] * (1 + number % 7) for number in range(len(scores))]
    return Dataset(documents_of(folder, ids, shard_tokens=40, columns={"score": scores}))


@pytest.mark.parametrize("packing", ["best-fit", "concat"])
def test_a_second_start_reads_nothing_and_gives_the_same_rows(tmp_path, reads, packing):
    documents = scored(tmp_path / "s", [number % 5 for number in range(60)])

    def start():
        return Dataset(tmp_path / "s").unique().where("score >= 3").pack(5, packing, seed=1).store

    first = start()
    reads.clear()
    second = start()
    assert reads == []
    assert (ids_of(first), first.info()) == (ids_of(second), second.info())
    assert documents.unique().where("score >= 2").pack(5, packing).store.info() != first.info()


def test_only_new_shards_are_asked(tmp_path, reads):
    old, new = scored(tmp_path / "old", [1] * 60), scored(tmp_path / "new", [1] * 70)
    old.unique()
    reads.clear()
    assert len((old + new).unique()) == 70
    assert set(reads) == {new.store.path}


def test_other_columns_under_the_same_fingerprint_get_their_own_answers(tmp_path, reads):
    first, second = scored(tmp_path / "a", [1, 5, 5]), scored(tmp_path / "b", [5, 1, 1])
    assert first.fingerprint == second.fingerprint
    assert [len(one.where("score > 3")) for one in (first, second)] == [2, 1]


def test_a_token_file_that_changed_where_its_fingerprint_cannot_see_is_read_again(tmp_path):
    h5store.export_tokens(documents_of(tmp_path / "s", [[1] * 200_000] * 2), tmp_path / "out")
    [index], [ids] = (list((tmp_path / "out").rglob(name)) for name in ("*.idx", "*.bin"))
    before = Dataset(index)
    assert len(before.unique()) == 1
    np.memmap(ids, np.uint16)[20_000] = 2
    os.utime(ids, (0, 0))
    after = Dataset(index)
    assert (after.fingerprint, len(after.unique())) == (before.fingerprint, 2)
