"""A source of documents, a sink for them, and the one loop from the first to the second.

A source's identity names its receipts and `text_loader`'s caches, and finished stores are compared
by it. So a new setting must change nothing for those who do not use it.
"""

import json
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import NamedTuple, Protocol

import xxhash
from pydantic import BaseModel

from h5store.core.samples import LABEL, LINE, Samples
from h5store.core.schema import LAYOUTS, Schema
from h5store.display.sample import Decode
from h5store.errors import DataError, RecordError, UsageError
from h5store.format.manifest import InputFile
from h5store.packing.fit import DETAIL, Fit, Rules, choose_fit
from h5store.packing.losses import Stats
from h5store.preprocess.documents.tokenizing import Outcome
from h5store.preprocess.inputs.input import Input, Notice
from h5store.preprocess.records.examples import Dropped, UnclearKey, located
from h5store.preprocess.records.record_fn import canonical
from h5store.preprocess.settings import Settings
from h5store.source import Source
from h5store.urls import redact

# Raise this when some input gives other shards than before. Finished tasks of an unfinished job
# are then done again, and no older store is reused, so that no store is half corrected.
REVISION = 2
_ERRORS_SOUGHT, _ERRORS_SHOWN = 1000, 10
# These decide how the work is done, and change no shard.
_HOW_NOT_WHAT = {"workers", "on_error", "fast_tokenizer", "streaming"}
_HASHED = {"tokenizer", "chat_template", "record_fn", "processor", "input_store", "decontaminate"}

Rejected = list[tuple[int, RecordError]]  # by line
AT_HOME = {"travels": False}  # for a field that is large, or cannot be pickled


class TaskPiece(Protocol):
    """Some of one input, which a task reads."""

    @property
    def input(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    def digest(self) -> str: ...


class Copy(NamedTuple):
    """Where an earlier job's stores hold what comes of a piece."""

    stores: Mapping[str, Source]  # by split
    lines: range  # from 0, among those stores' inputs
    accounts: Sequence["Block"]  # the counts and the records left out, for a file's first piece
    floats: Sequence[str]  # the other columns are of whole numbers, whatever type the stores give
    expected: tuple[str, str] | None  # the hashes of its file and dependencies, if not yet compared


class Task(NamedTuple):
    number: int
    pieces: Sequence[TaskPiece]  # one part of an input, or several inputs whole
    lines_before: int = 0  # that part, where they have been counted
    copies: Sequence[Copy | None] = ()  # for each piece, if a store is reused


class Covered(BaseModel):
    """One piece of input that a task read."""

    input: int
    digest: str
    lines: int = 0
    dependencies: str = ""  # a hash of its image files, and of a record function's results
    notices: list[Notice] = []  # what reading it left out
    stats: dict[str, Stats] | None = None  # by split, if it was counted by itself
    floats: set[str] = set()  # its kept columns that have fractions
    copied: bool = False


class Account(NamedTuple):
    """What a summary says of the job and its inputs, beside the counts."""

    about: dict[str, object]
    warnings: dict[str, str]  # by a code, for programs
    notes: list[str]  # true of the store, with nothing to be done about them


class Block(NamedTuple):
    """What came of some lines, for one split."""

    split: str
    stats: Stats
    rejected: Rejected
    make: Callable[[], Outcome] | None = None  # its documents, which cost the most


class Sink(Protocol):
    def add(self, documents: Samples) -> None: ...


@dataclass(frozen=True, kw_only=True)
class DocumentSource(ABC):
    """Inputs, and what to make of them. It knows no output folder.

    It travels to every task, but without the fields that are marked `AT_HOME`.
    """

    settings: Settings
    schema: Schema
    fit: Fit
    identity: dict[str, object]  # all that decides the shards, beside the content of `inputs`
    recognised: str  # what the inputs are taken to be, in a few words
    size: int  # the bytes that will be read, or 0 where that is not known
    names: Sequence[str] = field(metadata=AT_HOME)  # of its inputs or stores
    decode: Decode | None = field(metadata=AT_HOME)  # None if the tokenizer is not known
    tokenizer_files: Callable[[], dict[str, bytes]] = field(metadata=AT_HOME)  # by name in a store
    inputs: Sequence[Input] = field(default=(), metadata=AT_HOME)  # files and records
    depends_on: str = ""  # what can change its shards while its inputs and settings stay the same
    reuse_key: str = ""  # what else a store must share to be reused. Empty if none can be.
    needs_little_python: bool = True  # numpy or the tokenizer does the work, so threads will do

    def __getstate__(self) -> dict[str, object]:
        return {one.name: getattr(self, one.name) for one in fields(self) if not one.metadata}

    @property
    def splits(self) -> list[str]:
        """The names of the stores in the folder. The folder itself has the empty name."""
        return list(self.settings.splits or [""])

    @property
    def marks(self) -> list[str]:
        """The names of the marks that its documents may have."""
        return [LINE, LABEL, *self.fit.rules.marks(self.fit.layout, bool(self.schema.images))]

    @property
    def recorded_identity(self) -> dict[str, object]:
        """The identity as it is when it is read back."""
        return dict(json.loads(json.dumps(self.identity)))

    @abstractmethod
    def tasks(self) -> Iterator[Task]: ...

    @abstractmethod
    def reader(self, task: Task, fast: bool) -> "TaskReader":
        """With `fast`, the reader may raise FastMismatch, and must then be made again without."""

    @abstractmethod
    def origin_files(self, pieces: Iterable[Covered]) -> tuple[InputFile, ...]:
        """Return the files that a manifest lists, and that the documents' lines count through."""

    @abstractmethod
    def account(self, pieces: Sequence[Covered], engine: str) -> Account: ...

    def cover(self, task: Task, dependencies: bool = False) -> list[Covered]:
        """Hash a task's pieces as they are now, and tokenize nothing."""
        return [Covered(input=piece.input, digest=piece.digest()) for piece in task.pieces]


class TaskReader(ABC):
    """One pass over a task. Its lines are counted through all of the task's pieces."""

    def __init__(self, source: DocumentSource, task: Task) -> None:
        self.covered = source.cover(task)  # the pass fills in the rest
        self.engine = ""  # that tokenizes
        self.new_types: dict[str, tuple[str, int]] = {}  # see `ColumnKeeper`
        self.tally: dict[str, Stats] = {}  # the counts since the reader last replaced this
        self._skips = source.settings.on_error == "skip"
        self._bad: Rejected = []

    @abstractmethod
    def blocks(self) -> Iterator[Block]: ...

    @abstractmethod
    def place(self, line: int) -> str:
        """Name a line that has been read, for a message."""

    def pour(
        self,
        sinks: Mapping[str, Sink],
        leave_out: Callable[[str, int, RecordError], object] = lambda *_: None,
        until: Callable[[], bool] = lambda: False,
    ) -> dict[str, Stats]:
        """Give each split's documents to its sink, and return the counts by split.

        `leave_out` hears of each record that is dropped or skipped, with its split and line.
        """
        stats = {split: Stats() for split in sinks}

        def account(split: str, counted: Stats, rejected: Rejected) -> None:
            for line, error in rejected:
                if self._may_leave_out(line, error):
                    counted.counts["bad_records"] += not isinstance(error, Dropped)
                    counted.dropped[error.reason] += 1
                    leave_out(split, line, error)
            stats[split].add(counted)
            self.tally.setdefault(split, Stats()).add(counted)

        for block in self.blocks():
            account(block.split, block.stats, block.rejected)
            if block.make and not self._bad:  # after a bad record, the rest is searched for more
                outcome = block.make()
                account(block.split, outcome.stats, outcome.rejected)
                if outcome.documents.size:
                    sinks[block.split].add(outcome.documents)
            if until() or len(self._bad) >= _ERRORS_SOUGHT:
                break
        if self._bad:
            raise self._failure()
        return stats

    def _may_leave_out(self, line: int, error: RecordError) -> bool:
        if isinstance(error, UnclearKey):  # no fault of this record, so it cannot be skipped
            raise DataError(located(self.place(line), error))
        if isinstance(error, Dropped) or self._skips:
            return True
        self._bad.append((line, error))
        return False

    def _failure(self) -> DataError:
        bad = sorted(self._bad, key=lambda item: item[0])
        messages = [located(self.place(line), error) for line, error in bad[:_ERRORS_SHOWN]]
        if len(bad) == 1:
            return DataError(f"{messages[0]} Fix the record or pass --on-error skip.")
        advice = "Fix the records, or pass --on-error skip, which lists them all in the store."
        if len(bad) > _ERRORS_SHOWN:
            advice = f"At least {len(bad) - _ERRORS_SHOWN:,} more are bad. {advice}"
        return DataError("\n".join([*messages, advice]))


class SplitChooser:
    """Picks a split by a hash of the content, so that copies of a document land together."""

    def __init__(self, ratios: Mapping[str, float]) -> None:
        self._names = sorted(ratios)
        shares = accumulate(ratios[name] for name in self._names)
        self._edges = [int(share * 2**64) for share in shares][:-1]

    def __call__(self, content: object) -> str:
        hashed = xxhash.xxh3_64_intdigest(canonical(content))
        return self._names[bisect_right(self._edges, hashed)]


def fit_of(settings: Settings, layout: str, rules: Rules, title: str | None = None) -> Fit:
    if settings.seq_len is None:
        return Fit.unlimited(layout, rules)
    return choose_fit(
        layout,
        rules,
        settings.seq_len,
        settings.packing,
        settings.overlong,
        settings.target_seq_len,
        title=title,
        flags=True,
    )


def with_fit(settings: Settings, fit: Fit) -> Settings:
    """Return the settings with the defaults for these documents filled in."""
    if settings.seq_len is None:
        return settings.model_copy(update={"compact": False})  # it changes nothing for documents
    return settings.model_copy(update={"packing": fit.packing, "overlong": fit.overlong})


def fitted_schema(settings: Settings, documents: Schema, fit: Fit) -> Schema:
    """Return the schema of the store that is written, from that of its whole documents."""
    if settings.seq_len is None:
        return documents.model_copy(update={"details": documents.details | fit.rules.details()})
    if LAYOUTS[documents.layout].documents_only:
        raise UsageError(
            f"Only a document store holds {documents.layout} records. Leave --seq-len out, and to "
            f"make rows of one length when loading, call dataset.pack({settings.seq_len})."
        )
    details = {name: value for name, value in documents.details.items() if name != DETAIL}
    rows = documents.with_widths(fit.widths)
    return rows.model_copy(update={"packing": fit.packing, "details": details})


def recorded_settings(settings: Settings) -> dict[str, object]:
    """Return the settings as a manifest lists them."""
    recorded = settings.model_dump(mode="json", exclude={"workers"})
    if settings.decontaminate:  # a URL may hold a password or a signature
        recorded["decontaminate"] = list(map(redact, settings.decontaminate))
    return recorded


def deciding_settings(settings: Settings) -> dict[str, object]:
    """Return the settings that are part of a job's identity."""
    given = settings.model_dump(mode="json", exclude_defaults=True, exclude=_HOW_NOT_WHAT)
    if settings.special_as_text is False:  # older identities have False for the default too
        given["special_as_tokens"] = True
    # A job is named by the columns that were found, whether or not a flag pointed to them.
    return {name: value for name, value in given.items() if not name.endswith("_column")}


def changes(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Say how two identities differ. A setting that one lacks is at its default."""
    defaults = recorded_settings(Settings()) | {"special_as_text": False}
    differences = []
    for name in dict.fromkeys([*new, *old]):
        was, now = old.get(name, defaults.get(name)), new.get(name, defaults.get(name))
        if was == now:
            continue
        if name in _HASHED:
            differences.append(f"{name} has changed")
        else:
            differences.append(f"{name} was {was!r:.80}, and is now {now!r:.80}")
    return differences
