"""Run the tasks that have no valid receipt. Each turns some input into shards and a receipt."""

import contextlib
import json
import logging
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, NoReturn

import xxhash
from tqdm.auto import tqdm

from h5store.errors import Error, RecordError
from h5store.preprocess.documents.from_records import changed_while_read
from h5store.preprocess.documents.sinks import shard_sink
from h5store.preprocess.documents.source import Covered, DocumentSource, Task
from h5store.preprocess.inputs.input import Input
from h5store.preprocess.inputs.streams import out_of_memory
from h5store.preprocess.run import receipts
from h5store.preprocess.run.executors import Pool
from h5store.preprocess.run.receipts import Receipt, Run
from h5store.preprocess.tokenize.engines import FastMismatch
from h5store.storage import publish
from h5store.storage.folder import WORK, Folder
from h5store.urls import redact

_log = logging.getLogger("h5store")
Result = tuple[Receipt, bool]  # and whether it is an earlier run's


class Part(NamedTuple):
    """One job of an array, which takes every `of`-th task."""

    number: int = 0
    of: int = 1


class FinishedTasks:
    """The receipts in the folder whose files are all there."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._work = {f"{WORK}/{name}" for name in (run.folder / WORK).sizes()}
        self._sizes = {name: (run.folder / name).sizes() for name in run.source.splits}

    def has(self, task: int) -> bool:
        return self._run.receipt_name(task) in self._work

    def get(self, task: int) -> Receipt | None:
        if not self.has(task):
            return None
        receipt = receipts.read(self._run.folder, self._run.receipt_name(task), Receipt)
        if not receipt or receipt.outputs.keys() != self._sizes.keys():
            return None
        for split, output in receipt.outputs.items():
            if publish.missing(output.shards, self._sizes[split]):
                return None
            if output.rejected and receipts.rejected_name(output.rejected) not in self._work:
                return None
            if output.stats.counts["bad_records"] and self._run.source.settings.on_error == "fail":
                return None
        return receipt


def run_tasks(run: Run, part: Part, pool: Pool) -> tuple[list[Receipt], int]:
    """Return this part's receipts, and the number of tasks in the whole job."""
    source, finished = run.source, FinishedTasks(run)
    stamps = list(map(_stamp, source.inputs))
    waiting: deque[tuple[str, int, Future[Result]]] = deque()
    done: list[Result] = []
    bar = _bar("Preparing", source.size // part.of, run.progress)

    def collect() -> None:  # in order, so that the first bad line is the one reported
        name, size, future = waiting.popleft()
        done.append(_result(future, name))
        bar.update(size)

    count = submitted = 0
    with bar, contextlib.closing(pool):
        for task in source.tasks():
            count += 1
            if task.number % part.of != part.number:
                continue
            while waiting and (waiting[0][2].done() or pool.is_full(len(waiting))):
                collect()
            size = sum(piece.size for piece in task.pieces)
            submitted += size
            pool.expect(max(source.size // part.of, submitted), source.needs_little_python)
            if run.reuse:
                task = task._replace(copies=list(map(run.reuse.copy_for, task.pieces)))
            name, old = run.receipt_name(task.number), finished.get(task.number)
            future = pool.submit(run_task, source, run.folder, task, name, old)
            waiting.append((task.pieces[0].name, size, future))
        while waiting:
            collect()
    for input, stamp in zip(source.inputs, stamps, strict=True):
        if _stamp(input) != stamp:  # a task sees only its own bytes
            raise changed_while_read(input.name)
    reused = sum(held for _, held in done)
    if reused:
        _log.info("Reused %d of %d tasks from an earlier run.", reused, len(done))
    return [receipt for receipt, _ in done], count


def _stamp(input: Input) -> int | None:
    """Return what changes when a local file is written to."""
    if input.rows or input.filesystem or not os.path.exists(input.path):
        return None
    status = os.stat(input.path)
    if status.st_size != input.size:
        raise changed_while_read(input.name)
    return status.st_mtime_ns


def run_task(
    source: DocumentSource,
    folder: Folder,
    task: Task,
    receipt_name: str,
    old: Receipt | None,
    is_cancelled: Callable[[], bool] = lambda: False,
) -> Result:
    """Do one task, on any executor, unless its `old` receipt still holds."""
    if old and old.covers(source.cover(task, dependencies=True)):
        return old, True

    def attempt(fast: bool) -> Receipt:
        reader, outputs = source.reader(task, fast), {}
        rejected = {split: bytearray() for split in source.splits}

        def leave_out(split: str, line: int, error: RecordError) -> None:
            rejected[split] += json.dumps([line, error.reason, str(error)]).encode() + b"\n"

        with contextlib.ExitStack() as cleanup:
            sinks = {s: shard_sink(source, folder, s, task.number, cleanup) for s in source.splits}
            for split, stats in reader.pour(sinks, leave_out, is_cancelled).items():
                if is_cancelled():
                    raise Error("The job has ended, so this task's work is not wanted.")
                output = outputs[split] = sinks[split].finish()
                output.stats.add(stats)
                if rejected[split]:
                    output.rejected = xxhash.xxh3_64_hexdigest(rejected[split])
                    folder.write(receipts.rejected_name(output.rejected), bytes(rejected[split]))
        return Receipt(
            pieces=reader.covered, outputs=outputs, engine=reader.engine, new_types=reader.new_types
        )

    try:
        receipt = attempt(source.settings.fast_tokenizer)
    except FastMismatch:
        receipt = attempt(fast=False)
    receipts.write(folder, receipt_name, receipt)
    return receipt, False


def cover_all(run: Run, dependencies: bool) -> list[list[Covered]]:
    """Hash every piece of every task, in one pass, which is all that a generator allows."""

    def cover(task: Task) -> list[Covered]:
        covered = run.source.cover(task, dependencies)
        bar.update(sum(piece.size for piece in task.pieces))
        return covered

    hashed: list[list[Covered]] = []
    tasks = run.source.tasks()
    # The user's function may not expect several threads.
    threads = ThreadPoolExecutor(1 if dependencies and run.source.depends_on else None)
    with _bar("Comparing", run.source.size, run.progress) as bar, threads:
        # A few at a time, since a task may carry its records in memory.
        for batch in iter(lambda: list(islice(tasks, 8)), []):
            hashed += threads.map(cover, batch)
    return hashed


def all_receipts(run: Run, count: int) -> list[Receipt]:
    """Return every part's receipts, or none unless all are there and for today's inputs."""
    finished = FinishedTasks(run)
    if not all(map(finished.has, range(count))):
        return []
    done = []
    for number, pieces in enumerate(cover_all(run, dependencies=False)):
        receipt = finished.get(number)
        if not receipt or not receipt.covers(pieces):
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
        raise out_of_memory(name) from None
    except Exception as error:
        if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":  # Dask's
            raise Error(
                f"A worker died while {name} was being prepared, perhaps for lack of memory. Run "
                "the command again to go on from there, with fewer --workers if it happens again."
            ) from error
        raise Error(f"A worker failed on {name}: {redact(repr(error))}.") from error
