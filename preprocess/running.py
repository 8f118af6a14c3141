"""Run the tasks that have no valid receipt."""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import NamedTuple

from tqdm.auto import tqdm

from h5store import publish
from h5store.errors import Error
from h5store.folder import WORK
from h5store.hashing import digest
from h5store.preprocess import receipts, sources
from h5store.preprocess.executors import Pool
from h5store.preprocess.job import Job
from h5store.preprocess.receipts import Receipt
from h5store.preprocess.sources import Input
from h5store.preprocess.task import run_task
from h5store.urls import redact


class Part(NamedTuple):
    """One job of an array, which takes every `of`-th task."""

    number: int = 0
    of: int = 1


class Ledger:
    """The receipts in the folder whose files are all there."""

    def __init__(self, job: Job) -> None:
        self._job, self._key = job, digest(job.identity)
        self._work = {f"{WORK}/{name}" for name in (job.folder / WORK).sizes()}
        self._sizes = {name: (job.folder / name).sizes() for name in job.splits}

    def has(self, task: int) -> bool:
        return receipts.receipt_name(self._key, task) in self._work

    def get(self, task: int) -> Receipt | None:
        name = receipts.receipt_name(self._key, task)
        found = receipts.read(self._job.folder, name, Receipt) if self.has(task) else None
        if not found or found.outputs.keys() != self._sizes.keys():
            return None
        for split, output in found.outputs.items():
            if (
                publish.missing(output.shards, self._sizes[split])
                or (output.rejected and receipts.rejected_name(output.rejected) not in self._work)
                or (output.tally.counts["bad_records"] and self._job.settings.on_error == "fail")
            ):
                return None
        return found


def run(
    job: Job, inputs: Sequence[Input], part: Part, executor: Executor | None, progress: bool
) -> tuple[dict[int, Receipt], int]:
    """Return this part's receipts by task, and the number of tasks in the whole job."""
    size = 0 if job.settings.limit else sum(input.size for input in inputs) // part.of
    ledger, pool = Ledger(job), Pool(job, executor, size)
    waiting: deque[tuple[int, str, int, Future[tuple[Receipt, bool]]]] = deque()
    done: dict[int, Receipt] = {}
    bar = tqdm(
        total=size or None,
        unit="B",
        unit_scale=True,
        leave=False,
        disable=None if progress else True,
    )

    def collect() -> None:  # in order, so that the first bad line is the one reported
        number, name, size, future = waiting.popleft()
        done[number], _ = _result(future, name)
        bar.update(size)

    count = 0
    try:
        for count, pieces in enumerate(sources.plan(inputs, job.settings), 1):
            if (number := count - 1) % part.of != part.number:
                continue
            while waiting and (waiting[0][3].done() or len(waiting) >= pool.room):
                collect()
            size = sum(piece.size for piece in pieces)
            try:
                future = pool.submit(size, run_task, job, number, pieces, ledger.get(number))
            except BrokenExecutor as error:
                future = Future()
                future.set_exception(error)
            waiting.append((number, pieces[0].name, size, future))
        while waiting:
            collect()
    finally:
        bar.close()
        _cancel(future for *_, future in waiting if executor)
        pool.close()
    return done, count


def _cancel(futures: Iterable[Future[tuple[Receipt, bool]]]) -> None:
    for future in futures:
        future.cancel()


def _result(future: Future[tuple[Receipt, bool]], name: str) -> tuple[Receipt, bool]:
    try:
        return future.result()
    except Error:
        raise
    except BrokenExecutor as error:
        raise Error(
            f"A worker died while {name} was being prepared, perhaps for lack of memory. Run the "
            "command again to go on from there, with fewer --workers if it happens again."
        ) from error
    except Exception as error:
        raise Error(f"A worker failed on {name}: {redact(repr(error))}.") from error
