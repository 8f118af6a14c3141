"""The same bytes wherever the tasks run."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from faults import FAST, Child, break_locks, contents, corpus, shards, wait_for

import h5store
from h5store.preprocess import prepare


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return corpus(tmp_path_factory.mktemp("input") / "corpus.jsonl", 3.5)


@pytest.fixture(scope="module")
def expected(source):
    prepare(source, source.parent / "store", **FAST)
    assert len(shards(source.parent / "store")) >= 4
    return source.parent / "store"


def test_two_threads(source, expected, tmp_path):
    prepare(source, tmp_path, **FAST | {"workers": 2})
    assert contents(tmp_path) == contents(expected)


@pytest.mark.slow
def test_two_processes_from_a_script_with_no_main_guard(source, expected, tmp_path):
    (tmp_path / "script.py").write_text(
        "import os\n"
        "from h5store.preprocess import prepare\n"
        "print('started')\n"
        "def noted(record):\n"
        "    open(f'{os.getpid()}.pid', 'w').close()\n"
        "    return record\n"
        f"prepare({str(source)!r}, 'out', record_fn=noted, **{FAST | {'workers': 2}})\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"started\n", b"")
    assert len(list(tmp_path.glob("*.pid"))) > 1
    assert shards(tmp_path / "out") == shards(expected)


def test_a_function_that_cannot_be_sent_to_a_process_runs_in_threads(source, expected, tmp_path):
    lock = threading.Lock()
    prepare(source, tmp_path, record_fn=lambda record: lock and record, **FAST | {"workers": 2})
    assert shards(tmp_path) == shards(expected)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_any_executor(source, expected, tmp_path, kind):
    fork = multiprocessing.get_context("fork")
    with ThreadPoolExecutor(3) if kind == "threads" else ProcessPoolExecutor(2, fork) as executor:
        prepare(source, tmp_path, executor=executor, **FAST)
        assert executor.submit(abs, -1).result() == 1  # it is still the caller's
    assert contents(tmp_path) == contents(expected)


def test_an_executor_that_takes_no_tasks_is_an_error_that_names_the_input(source, tmp_path):
    (executor := ThreadPoolExecutor()).shutdown()
    with pytest.raises(h5store.Error, match=r"corpus\.jsonl.*after shutdown"):
        prepare(source, tmp_path, executor=executor, **FAST)


def test_parts_in_any_order_and_more_of_them_than_tasks(source, expected, tmp_path):
    made = [prepare(source, tmp_path, part=(n, 7), **FAST) for n in (6, 3, 1, 2, 0, 5, 4)]
    assert made[0] is None and made[-1] is not None
    assert contents(tmp_path) == contents(expected)


@pytest.mark.parametrize("locks", [True, False])
@pytest.mark.parametrize("parts", [[None, None], ["0/3", "1/3", "2/3", "0/3"]])
def test_jobs_at_the_same_time(source, expected, tmp_path, monkeypatch, locks, parts):
    if not locks:
        break_locks(monkeypatch)

    def run(part):
        return prepare(source, tmp_path, part=part, **FAST) is not None

    outcomes = [child.outcome() for child in [Child(run, part) for part in parts]]
    assert any(outcomes) and set(outcomes) <= {True, False}
    assert contents(tmp_path) == contents(expected)


@pytest.mark.parametrize("part", ["2/2", "1", "-1/2", "0/0"])
def test_a_part_that_cannot_be_is_refused(source, tmp_path, part):
    with pytest.raises(h5store.UsageError, match="from 0 to N-1"):
        prepare(source, tmp_path, part=part, **FAST)


@pytest.fixture
def cluster(tmp_path):
    """A scheduler's address, and its two workers."""
    distributed = pytest.importorskip("distributed")
    file = tmp_path / "scheduler.json"
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            line = [sys.executable, "-m", "dask", *arguments, *local, "--scheduler-file", file]
            process = stack.enter_context(subprocess.Popen(line, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        start("scheduler", "--port", "0")
        options = ["--no-nanny", "--nthreads", "1", "--local-directory", tmp_path]
        workers = [start("worker", *options) for _ in range(2)]
        with distributed.Client(scheduler_file=str(file), timeout=120) as client:
            client.wait_for_workers(2, timeout=120)
            address = client.scheduler.address
        yield address, workers


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker(source, expected, tmp_path, cluster):
    address, workers = cluster
    pids, mark = [worker.pid for worker in workers], str(tmp_path / "killed")
    middle = source.read_text().splitlines()[450]

    def die_once(record):
        if os.getpid() in pids and record["text"] in middle and not os.path.exists(mark):
            os.mkdir(mark)
            os.kill(os.getpid(), signal.SIGKILL)
        return record

    prepare(source, tmp_path / "out", scheduler=address, record_fn=die_once, **FAST)
    wait_for(lambda: {worker.poll() for worker in workers} == {None, -signal.SIGKILL})
    assert shards(tmp_path / "out") == shards(expected)

    (bad := tmp_path / "bad.jsonl").write_text('{"text": "good"}\n{"text": \n')
    with pytest.raises(h5store.DataError, match=r"bad\.jsonl, line 2"):
        prepare(bad, tmp_path / "bad", scheduler=address, **FAST)
    records = [{"text": f"record {n}"} for n in range(100)]
    remote = prepare(records, tmp_path / "records", scheduler=address, **FAST | {"seq_len": 8})
    assert remote.decode(remote[0]["input_ids"]) == "record 0"

    documents = prepare(source, tmp_path / "documents", scheduler=address, tokenizer="bytes")
    prepare(documents, tmp_path / "rows", scheduler=address, seq_len=512, compact=True)
    assert h5store.open(tmp_path / "rows").fingerprint == h5store.open(expected).fingerprint
