"""One task: some pieces of input in, shards and a receipt out. It runs on any executor."""

import contextlib
import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from h5store.errors import DataError, RecordError
from h5store.hashing import digest
from h5store.io.folder import Folder
from h5store.preprocess.from_stores.job import StoreJob
from h5store.preprocess.jobs.base import BaseJob
from h5store.preprocess.jobs.dependencies import Dependencies, dependencies_now
from h5store.preprocess.jobs.record_job import Job
from h5store.preprocess.records.examples import Dropped, UnclearKey, located
from h5store.preprocess.records.record_fn import Reshaped, reshape
from h5store.preprocess.run import receipts
from h5store.preprocess.run.outputs import Cancelled, SplitWriter
from h5store.preprocess.run.plan import Task, changed_while_read
from h5store.preprocess.run.receipts import Covered, Receipt
from h5store.preprocess.run.store_worker import copy_documents
from h5store.preprocess.stages.kept_columns import ColumnKeeper
from h5store.preprocess.stages.record_loop import Block, example_blocks
from h5store.preprocess.tokenize.engines import FastMismatch

_ERRORS_SOUGHT, _ERRORS_SHOWN = 1000, 10


def run_task(
    job: BaseJob,
    folder: Folder,
    task: Task,
    old: Receipt | None,
    cancelled: threading.Event | None = None,
) -> tuple[Receipt, bool]:
    """Return the task's receipt, and whether the `old` one still held."""
    pieces = task.pieces
    digests = [piece.digest() for piece in pieces]
    covered = zip((piece.input for piece in pieces), digests, strict=True)
    if old and old.covers(covered) and _same_dependencies(job, task, old):
        return old, True
    if isinstance(job, StoreJob):
        receipt = copy_documents(job, folder, task.number, pieces, cancelled)
    else:
        assert isinstance(job, Job)
        try:
            fast = job.settings.fast_tokenizer
            receipt = _Attempt(job, task, digests, fast).run(folder, cancelled)
        except FastMismatch:
            receipt = _Attempt(job, task, digests, fast=False).run(folder, cancelled)
        for piece, hashed in zip(pieces, digests, strict=True):
            if piece.local and piece.digest() != hashed:
                raise changed_while_read(piece.name)
    receipts.write(folder, receipts.receipt_name(digest(job.identity), task.number), receipt)
    return receipt, False


def _same_dependencies(job: BaseJob, task: Task, old: Receipt) -> bool:
    return not isinstance(job, Job) or all(
        was.dependencies == dependencies_now(job, piece, task.lines_before)
        for was, piece in zip(old.pieces, task.pieces, strict=True)
    )


class _Attempt:
    """One try at a task. Its lines are counted through all of its pieces."""

    def __init__(self, job: Job, task: Task, digests: list[str], fast: bool) -> None:
        self._job, self._task, self._digests = job, task, digests
        self._keeper = ColumnKeeper(job.kept) if job.kept else None
        self._context = job.context(fast)
        self._covered: list[Covered] = []
        self._starts = [0]  # the lines before each piece
        self._errors: list[tuple[int, RecordError]] = []

    def run(self, folder: Folder, cancelled: threading.Event | None) -> Receipt:
        job, number = self._job, self._task.number
        with contextlib.ExitStack() as cleanup:
            writers = {name: SplitWriter(job, folder, name, number, cleanup) for name in job.splits}
            for block in example_blocks(job, self._context, self._records(), self._keeper):
                if cancelled and cancelled.is_set():
                    raise Cancelled
                self._write(block, writers[block.split])
            if self._errors:
                raise self._failure()
            outputs = {name: writer.finish() for name, writer in writers.items()}
        new_types = self._keeper.new_types if self._keeper else {}
        return Receipt(
            pieces=self._covered,
            outputs=outputs,
            engine=self._context.encoder.engine.name,
            revision=receipts.REVISION,
            new_types={name: (str(kind), line) for name, (kind, line) in new_types.items()},
        )

    def _records(self) -> Iterator[Reshaped]:
        for piece, hashed in zip(self._task.pieces, self._digests, strict=True):
            reading, before = piece.read(), self._starts[-1]
            place = piece.input, piece.name, self._task.lines_before
            dependencies = Dependencies(self._job)
            for line, record in dependencies.watch(reshape(reading, self._job.record_fn, *place)):
                yield before + line, record
            self._starts.append(before + reading.lines)
            self._covered.append(
                Covered(
                    input=piece.input,
                    digest=hashed,
                    lines=reading.lines,
                    dependencies=dependencies.hash,
                    notices=list(reading.notices),
                )
            )

    def _write(self, block: Block, writer: SplitWriter) -> None:
        writer.stats.add(block.stats)
        writer.stats.counts["records"] += block.records
        self._reject(block.rejected, writer)
        if not block.examples or self._errors:  # after an error, the rest is only searched for more
            return
        outcome = block.tokenize(self._job, self._context, self._keeper)
        writer.stats.add(outcome.stats)
        self._reject(outcome.rejected, writer)
        writer.add(outcome.documents)

    def _reject(self, rejected: Iterable[tuple[int, RecordError]], writer: SplitWriter) -> None:
        for line, error in rejected:
            if isinstance(error, UnclearKey):  # no fault of this record, so it cannot be skipped
                self._errors = [(line, error)]
                raise self._failure()
            if isinstance(error, Dropped) or self._job.settings.on_error == "skip":
                writer.reject(line, error)
                continue
            self._errors.append((line, error))
            if len(self._errors) == _ERRORS_SOUGHT:
                raise self._failure()

    def _failure(self) -> DataError:
        errors = sorted(self._errors, key=lambda item: item[0])
        shifts: dict[int, int] = {}  # for each piece, from the task's lines to its file's
        messages = []
        for line, error in errors[:_ERRORS_SHOWN]:
            number = bisect_right(self._starts, line - 1) - 1
            piece = self._task.pieces[number]
            if number not in shifts:
                shifts[number] = piece.lines_before() - self._starts[number]
            messages.append(located(f"{piece.name}, line {line + shifts[number]}", error))
        if isinstance(errors[0][1], UnclearKey):
            return DataError(messages[0])
        if len(errors) == 1:
            return DataError(f"{messages[0]} Fix the record or pass --on-error skip.")
        advice = "Fix the records, or pass --on-error skip, which lists them all in the store."
        if len(errors) > _ERRORS_SHOWN:
            advice = f"At least {len(errors) - _ERRORS_SHOWN:,} more are bad. {advice}"
        return DataError("\n".join([*messages, advice]))
