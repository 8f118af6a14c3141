"""One run of a job: what it reads, where it writes, and its tasks."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from h5store.errors import DataError
from h5store.format import manifest
from h5store.hashing import digest
from h5store.io.folder import Folder
from h5store.preprocess import sources
from h5store.preprocess.from_stores import inputs as store_inputs
from h5store.preprocess.from_stores.job import StoreJob
from h5store.preprocess.jobs.base import BaseJob
from h5store.preprocess.jobs.record_job import Job
from h5store.preprocess.records.record_fn import asks_for, read_once
from h5store.preprocess.run import receipts
from h5store.preprocess.run.receipts import Claim, Covered, Receipt
from h5store.preprocess.settings import Settings
from h5store.preprocess.sources import Input, Piece
from h5store.source import Source


class Task(NamedTuple):
    number: int
    pieces: list[Any]  # one part of an input, or several inputs whole; or parts of stores
    lines_before: int = 0  # that part, where they have been counted


class Account(NamedTuple):
    """What a summary says of the job and its inputs, beside the counts."""

    about: dict[str, Any]
    warnings: list[str]
    notes: list[str]  # true of the store, with nothing to be done about them


@dataclass(frozen=True, kw_only=True)
class Run(ABC):
    """Unlike its job, it stays in the process that called `prepare`."""

    job: BaseJob
    folder: Folder
    overwrite: bool = False
    progress: bool = False

    @property
    @abstractmethod
    def input_names(self) -> list[str]: ...

    @property
    @abstractmethod
    def size(self) -> int:
        """The bytes that will be read, or 0 where that is not known."""

    @abstractmethod
    def tasks(self) -> Iterator[Task]: ...

    @abstractmethod
    def origin_files(self, pieces: Iterable[Covered]) -> tuple[manifest.InputFile, ...]:
        """Return the files that a manifest lists, and that the documents' lines count through."""

    @abstractmethod
    def tokenizer_files(self) -> dict[str, bytes]: ...

    @abstractmethod
    def account(self, done: Sequence[Receipt]) -> Account: ...

    @property
    def reads_once(self) -> bool:
        """Whether an input is a generator, which cannot be read again."""
        return False

    def tasks_to_run(self) -> Iterator[Task]:
        """Yield the tasks with all that a worker needs, which may take longer to find."""
        return self.tasks()

    def stamps(self) -> list[tuple[int, int] | None]:
        """Return for each input what changes when it is written to, or None."""
        return []

    def check_unchanged(self, stamps: list[tuple[int, int] | None]) -> None:
        """Refuse inputs that were written to, since a task sees only its own bytes."""
        for name, before, now in zip(self.input_names, stamps, self.stamps(), strict=False):
            if now != before:
                raise changed_while_read(name)

    @property
    def claim(self) -> Claim:
        identity = json.loads(json.dumps(self.job.identity))  # as it will be when it is read back
        return Claim(identity=identity, inputs=self.input_names)

    def holds_claim(self, or_nobody: bool = False) -> bool:
        claim = receipts.read(self.folder, receipts.CLAIM, Claim)
        return or_nobody if claim is None else claim == self.claim


@dataclass(frozen=True, kw_only=True)
class RecordRun(Run):
    job: Job
    inputs: Sequence[Input]
    loaded: Any  # transformers' tokenizer, or None for the built-in one

    @property
    def input_names(self) -> list[str]:
        return [input.name for input in self.inputs]

    @property
    def size(self) -> int:
        return bytes_to_read(self.inputs, self.job.settings)

    @property
    def reads_once(self) -> bool:
        return read_once(self.inputs)

    def tasks(self) -> Iterator[Task]:
        for number, pieces in enumerate(sources.plan(self.inputs, self.job.settings)):
            yield Task(number, pieces)

    def tasks_to_run(self) -> Iterator[Task]:
        if not asks_for(self.job.record_fn):
            yield from self.tasks()
            return
        previous, lines = None, 0
        for task in self.tasks():
            if previous is not None and previous.input == task.pieces[0].input:
                lines += _count_lines(previous)
            else:
                lines = 0
            yield task._replace(lines_before=lines)
            previous = task.pieces[-1]

    def stamps(self) -> list[tuple[int, int] | None]:
        stamps: list[tuple[int, int] | None] = []
        for input in self.inputs:
            if input.rows or input.filesystem or not os.path.exists(input.path):
                stamps.append(None)
                continue
            status = os.stat(input.path)
            if status.st_size != input.size:
                raise changed_while_read(input.name)
            stamps.append((status.st_size, status.st_mtime_ns))
        return stamps

    def origin_files(self, pieces: Iterable[Covered]) -> tuple[manifest.InputFile, ...]:
        pieces_of: list[list[Covered]] = [[] for _ in self.inputs]
        for piece in pieces:
            pieces_of[piece.input].append(piece)
        return tuple(
            manifest.InputFile(
                path=input.name,
                size=input.size,
                lines=sum(piece.lines for piece in own),
                hash=digest([piece.digest for piece in own]),
            )
            for input, own in zip(self.inputs, pieces_of, strict=True)
        )

    def tokenizer_files(self) -> dict[str, bytes]:
        return self.job.tokenizer_files(self.loaded)

    def account(self, done: Sequence[Receipt]) -> Account:
        job = self.job
        about = {
            "recognised": str(job.columns),
            "engine": ", ".join(sorted({receipt.engine for receipt in done})),
            "identity": job.identity,
            "probe_ids": " ".join(map(str, job.tokenizer.probe_ids)),
        }
        pieces = [piece for receipt in done for piece in receipt.pieces]
        if job.has_dependencies:
            about["dependencies"] = digest([piece.dependencies for piece in pieces])
        notices = (notice for piece in pieces for notice in piece.notices)
        notes = sources.report(self.inputs, notices)
        return Account(about, job.warnings(), notes)


@dataclass(frozen=True, kw_only=True)
class StoreRun(Run):
    job: StoreJob
    stores: Sequence[Source]

    @property
    def input_names(self) -> list[str]:
        return [store.path for store in self.stores]

    @property
    def size(self) -> int:
        return sum(piece.size for task in self.tasks() for piece in task.pieces)

    def tasks(self) -> Iterator[Task]:
        shuffle = self.job.settings.shuffle is not None
        for number, pieces in enumerate(store_inputs.plan(self.stores, shuffle)):
            yield Task(number, pieces)

    def origin_files(self, pieces: Iterable[Covered]) -> tuple[manifest.InputFile, ...]:
        return tuple(file for store in self.stores for file in store_inputs.origin_files(store))

    def tokenizer_files(self) -> dict[str, bytes]:
        return store_inputs.tokenizer_files(self.stores[0])

    def account(self, done: Sequence[Receipt]) -> Account:
        notes = []
        if self.job.left_out:
            notes.append(f"Rows hold no columns, so {', '.join(self.job.left_out)} were left out.")
        about = {"recognised": self.job.recognised, "identity": self.job.identity}
        return Account(about, [], notes)


def bytes_to_read(inputs: Sequence[Input], settings: Settings) -> int:
    """Return 0 where that is not known."""
    return 0 if settings.limit else sum(input.size for input in inputs)


def changed_while_read(name: str) -> DataError:
    return DataError(f"{name} changed while it was read. Run the command again.")


def _count_lines(piece: Piece) -> int:
    reading = piece.read()
    for _ in reading:
        pass
    return reading.lines
