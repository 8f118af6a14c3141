"""A job that is killed, overtaken or out of disk leaves a whole store or none."""

import contextlib
import errno
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from faults import (
    FAST,
    Child,
    before_each_change,
    break_locks,
    contents,
    corpus,
    count_changes,
    forked,
    has_ended,
    shards,
    wait_for,
)
from made import jsonl

import h5store
from h5store import StoreError
from h5store.cli import main
from h5store.preprocess import prepare
from h5store.storage.folder import Folder

pytestmark = pytest.mark.filterwarnings("ignore::h5store.preprocess.api.SummaryWarning")


@pytest.fixture
def source(tmp_path):
    """Three tasks, and a record that is rejected."""
    with corpus(tmp_path / "corpus.jsonl", 1.1).open("a") as file:
        file.write("broken\n")
    return tmp_path / "corpus.jsonl"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def whole(folder):
    """Return the fingerprint of a store that verifies, or None if readers are refused."""
    if not (folder / "manifest.json").exists():
        with pytest.raises(StoreError, match=r"is unfinished|no store at"):
            h5store.open(folder)
        return None
    (store := h5store.open(folder)).verify()
    return store.fingerprint


def restore(out, start):
    shutil.rmtree(out, ignore_errors=True)
    if start.exists():
        shutil.copytree(start, out)


def at_every_change(out, start, first, second, check):
    """Stop `first` before each of its changes in turn, run all of `second`, and let it go on."""

    def trials():
        point, other = -1, []
        count = before_each_change(lambda n: n == point and other.append(second()))
        for number in itertools.count():
            point = -1
            restore(out, start)
            point, other[:] = count[0] + number, []
            outcomes, point = [first(), *other], -1
            if not other:
                return number
            check(outcomes)

    outcome = forked(trials)
    if isinstance(outcome, BaseException):
        raise outcome
    assert outcome > 10


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["new", "overwrite", "splits", "documents"])
def test_sigkill_at_any_point_then_a_rerun_gives_the_clean_store(source, out, tmp_path, kind):
    settings = FAST | {"on_error": "skip", "splits": "a=0.5,b=0.5" if kind == "splits" else None}
    names = ["a", "b"] if kind == "splits" else [""]
    if kind != "new":
        prepare(source, tmp_path / "start", **settings | {"seq_len": 1024})
    if kind == "documents":
        settings |= {"seq_len": None, "shuffle": 0, "compress": True}
    old = [whole(tmp_path / "start" / name) for name in names]

    def run():
        prepare(source, out, overwrite=kind != "new", **settings)

    def killed(point):
        before_each_change(lambda n: n == point and os.kill(os.getpid(), signal.SIGKILL))
        run()

    restore(out, tmp_path / "start")
    changes = count_changes(run)
    new, clean = [whole(out / name) for name in names], contents(out)
    for point in random.Random(0).sample(range(changes), 10 if kind == "documents" else 20):
        restore(out, tmp_path / "start")
        assert forked(killed, point) == -signal.SIGKILL
        for name, *either in zip(names, old, new, strict=True):
            assert whole(out / name) in either, point
        run()
        assert contents(out) == clean, point


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "first", "second"),
    [
        (None, {"seq_len": 8}, {"seq_len": 8}),
        (None, {"seq_len": 8}, {"seq_len": 16}),
        (None, {"seq_len": 8}, {"seq_len": 16, "overwrite": True}),
        (16, {"seq_len": 8, "overwrite": True}, {"seq_len": 16, "overwrite": True}),
        (None, {"seq_len": None, "shuffle": 0}, {"seq_len": None, "shuffle": 0}),
        (16, {"seq_len": None, "overwrite": True}, {"seq_len": 16, "overwrite": True}),
    ],
)
def test_without_locks_a_job_may_be_overtaken_at_any_point(
    tmp_path, out, monkeypatch, start, first, second
):
    break_locks(monkeypatch)
    source = jsonl(tmp_path / "small.jsonl", [f"text {n}" for n in range(9)])
    if start:
        prepare(source, tmp_path / "start", **FAST | {"seq_len": start})

    def run(settings):
        try:
            return prepare(source, out, **FAST | settings).fingerprint
        except h5store.Error as error:
            return error

    def check(outcomes):
        made = [outcome for outcome in outcomes if isinstance(outcome, str)]
        assert whole(out) in made, outcomes
        if first == second:
            files = 2 if first["seq_len"] else 3  # documents list their inputs in a file
            assert len(made) == 2 and len(os.listdir(out)) == files, outcomes
        elif not second.get("overwrite"):
            assert len(made) == 1

    at_every_change(out, tmp_path / "start", lambda: run(first), lambda: run(second), check)


@pytest.mark.slow
def test_a_part_may_be_overtaken_by_its_twin_at_any_point(source, out, tmp_path):
    settings = FAST | {"on_error": "skip"}
    for part in ("0/3", "1/3"):
        prepare(source, tmp_path / "start", part=part, **settings)

    def run():
        return prepare(source, out, part="2/3", **settings).fingerprint

    def check(outcomes):
        assert outcomes == [clean.fingerprint] * 2
        assert contents(out) == contents(tmp_path / "clean")

    clean = prepare(source, tmp_path / "clean", **settings)
    at_every_change(out, tmp_path / "start", run, run, check)


def test_with_locks_a_second_job_says_that_it_waits(source, out, tmp_path):
    def command():
        sys.argv = ["h5store", "prepare", str(source), "--out", str(out), "--tokenizer", "bytes"]
        sys.argv += ["--seq-len", "512", "--on-error", "skip"]
        with log.open("w", 1) as file, contextlib.redirect_stderr(file):
            main()

    (log := tmp_path / "log").touch()
    with Folder(str(out)).locked():
        child = Child(command)
        wait_for(lambda: "Waiting for another job" in log.read_text())
        assert contents(out) == {}
    assert child.outcome().args == (0,)
    assert whole(out)


@pytest.mark.parametrize("seq_len", [512, None])
@pytest.mark.parametrize("short_by", [0.999, 0.5, 1e-6])
def test_a_full_disk_is_named_and_a_rerun_completes(source, out, tmp_path, short_by, seq_len):
    settings = FAST | {"on_error": "skip", "seq_len": seq_len}
    prepare(source, tmp_path / "clean", **settings)
    limit = int(len(next(iter(shards(tmp_path / "clean").values()))) * (1 - short_by))

    def starved():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        prepare(source, out, **settings)

    error = forked(starved)
    assert isinstance(error, StoreError)
    assert f"Cannot write {out}/shard-000000-" in str(error) and "Make room" in str(error)
    assert not whole(out) and not list(out.glob("shard-000000-*")) and not list(out.rglob("*.tmp"))
    prepare(source, out, **settings)
    assert contents(out) == contents(tmp_path / "clean")


def test_a_disk_that_fills_at_any_sync_keeps_a_whole_store(tmp_path, out, monkeypatch):
    source = jsonl(tmp_path / "small.jsonl", ["one", "two"])
    old = prepare(source, tmp_path / "start", **FAST).fingerprint
    refused = 0

    def fsync(_):  # where a network file system first tells
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    for count in range(14):
        restore(out, tmp_path / "start")
        allowed = iter(range(count))
        try:
            new = prepare(source, out, overwrite=True, **FAST | {"seq_len": 8}).fingerprint
        except StoreError as error:
            assert f"Cannot write {out}/" in str(error) and "No space left" in str(error)
            new, refused = old, refused + 1
        assert whole(out) == new
    assert 0 < refused < 14


STALL = """
import os, signal, time

def stall(record):
    if os.path.exists("stall") and os.getsid(0) != os.getpid():
        with open(f"{os.getpid()}.new", "w") as file:
            file.write(str(signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, [])))
        os.rename(file.name, f"{os.getpid()}.pid")
        time.sleep(600)
    return record
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["ctrl-c", "worker killed", "command killed"])
def test_a_stopped_command_leaves_no_process_and_no_store(tmp_path, out, fault):
    corpus(tmp_path / "corpus.jsonl", 3.5)
    (tmp_path / "stall.py").write_text(STALL)
    (tmp_path / "stall").touch()
    line = [sys.executable, "-m", "h5store", "prepare", "corpus.jsonl", "--out", "out"]
    line += ["--tokenizer", "bytes", "--seq-len", "512", "--workers", "2"]
    line += ["--record-fn", "stall.py:stall"]
    with subprocess.Popen(
        line,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_for(lambda: len(list(tmp_path.glob("*.pid"))) == 2 or process.poll() is not None)
            family = psutil.Process(process.pid).children(recursive=True)
            if fault == "ctrl-c":
                for file in tmp_path.glob("*.pid"):  # it was blocked before Python started there
                    assert file.read_text() == "True"
                os.killpg(process.pid, signal.SIGINT)
            elif fault == "worker killed":
                os.kill(int(next(tmp_path.glob("*.pid")).stem), signal.SIGKILL)
            else:
                process.kill()
            message = process.communicate(timeout=120)[1]
            wait_for(lambda: all(map(has_ended, family)))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == {"ctrl-c": 130, "worker killed": 1}.get(fault, -signal.SIGKILL)
    assert "Traceback" not in message
    assert ("A worker died while corpus.jsonl" in message) == (fault == "worker killed")
    assert not whole(out)
