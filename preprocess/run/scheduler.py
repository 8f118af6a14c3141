"""Run the tasks that have no valid receipt."""

import logging
from collections import deque
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, NoReturn

from tqdm.auto import tqdm

from h5store.errors import DataError, Error
from h5store.hashing import digest
from h5store.io import publish
from h5store.io.folder import WORK
from h5store.preprocess.run import receipts
from h5store.preprocess.run.executors import Pool, Result
from h5store.preprocess.run.plan import Run
from h5store.preprocess.run.processes import Processes
from h5store.preprocess.run.receipts import Covered, Receipt
from h5store.preprocess.run.worker import run_task
from h5store.urls import redact

_log = logging.getLogger("h5store")


class Part(NamedTuple):
    """One job of an array, which takes every `of`-th task."""

    number: int = 0
    of: int = 1


class FinishedTasks:
    """The receipts in the folder whose files are all there."""

    def __init__(self, run: Run) -> None:
        self._run, self._key = run, digest(run.job.identity)
        self._work = {f"{WORK}/{name}" for name in (run.folder / WORK).sizes()}
        self._sizes = {name: (run.folder / name).sizes() for name in run.job.splits}

    def has(self, task: int) -> bool:
        return receipts.receipt_name(self._key, task) in self._work

    def get(self, task: int) -> Receipt | None:
        if not self.has(task):
            return None
        receipt = receipts.read(self._run.folder, receipts.receipt_name(self._key, task), Receipt)
        if not receipt or receipt.revision != receipts.REVISION:
            return None
        if receipt.outputs.keys() != self._sizes.keys():
            return None
        for split, output in receipt.outputs.items():
            if publish.missing(output.shards, self._sizes[split]):
                return None
            if output.rejected and receipts.rejected_name(output.rejected) not in self._work:
                return None
            if output.stats.counts["bad_records"] and self._run.job.settings.on_error == "fail":
                return None
        return receipt


def run_tasks(
    run: Run, part: Part, executor: Executor | None, processes: Processes
) -> tuple[list[Receipt], int]:
    """Return this part's receipts, and the number of tasks in the whole job."""
    finished = FinishedTasks(run)
    pool = Pool(run.job, executor, processes, run.size // part.of)
    stamps = run.stamps()
    waiting: deque[tuple[str, int, Future[Result]]] = deque()
    done: list[Result] = []
    bar = _bar("Preparing", run.size // part.of, run.progress)

    def collect() -> None:  # in order, so that the first bad line is the one reported
        name, size, future = waiting.popleft()
        done.append(_result(future, name))
        bar.update(size)

    count = 0
    try:
        for task in run.tasks_to_run():
            count += 1
            if task.number % part.of != part.number:
                continue
            while waiting and (waiting[0][2].done() or pool.is_full(len(waiting))):
                collect()
            size = sum(piece.size for piece in task.pieces)
            old = finished.get(task.number)
            future = pool.submit(size, run_task, run.job, run.folder, task, old)
            waiting.append((task.pieces[0].name, size, future))
        while waiting:
            collect()
    finally:
        bar.close()
        pool.close()
    run.check_unchanged(stamps)
    reused = sum(held for _, held in done)
    if reused:
        _log.info("Reused %d of %d tasks from an earlier run.", reused, len(done))
    return [receipt for receipt, _ in done], count


def digests(run: Run) -> list[list[Covered]]:
    """Hash every piece of every task."""

    def hash_task(pieces: list[Any]) -> list[Covered]:
        covered = [Covered(input=piece.input, digest=piece.digest(), lines=0) for piece in pieces]
        bar.update(sum(piece.size for piece in pieces))
        return covered

    hashed: list[list[Covered]] = []
    tasks = (task.pieces for task in run.tasks())
    with _bar("Comparing", run.size, run.progress) as bar, ThreadPoolExecutor() as threads:
        # A few at a time, since a task may carry its records in memory.
        for some in iter(lambda: list(islice(tasks, 8)), []):
            hashed += threads.map(hash_task, some)
    return hashed


def all_receipts(run: Run, count: int) -> list[Receipt]:
    """Return every part's receipts, or none unless all are there and for today's inputs."""
    finished = FinishedTasks(run)
    if not all(map(finished.has, range(count))):
        return []
    done = []
    for number, pieces in enumerate(digests(run)):
        receipt = finished.get(number)
        if not receipt or not receipt.covers((piece.input, piece.digest) for piece in pieces):
            return []
        done.append(receipt)
    return done


def _bar(what: str, size: int, progress: bool) -> "tqdm[NoReturn]":
    disable = None if progress else True  # None: unless there is a terminal
    return tqdm(
        desc=what, total=size or None, unit="B", unit_scale=True, leave=False, disable=disable
    )


def _result(future: Future[Result], name: str) -> Result:
    try:
        return future.result()
    except Error:
        raise
    except MemoryError:
        raise DataError(
            f"{name}: a record is too large for the memory that this process may use. Split it "
            "into several, or allow more memory."
        ) from None
    except Exception as error:
        if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":  # Dask's
            raise Error(
                f"A worker died while {name} was being prepared, perhaps for lack of memory. Run "
                "the command again to go on from there, with fewer --workers if it happens again."
            ) from error
        raise Error(f"A worker failed on {name}: {redact(repr(error))}.") from error
