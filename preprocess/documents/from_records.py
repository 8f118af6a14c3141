"""Records as a source of documents: they are read, recognised, rendered and tokenized."""

import functools
import os
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import xxhash

from h5store.errors import DataError, RecordError
from h5store.format.manifest import InputFile
from h5store.hashing import digest
from h5store.packing.losses import Stats
from h5store.preprocess import chat
from h5store.preprocess.documents.kept_columns import ColumnKeeper, KeptColumn, token_count
from h5store.preprocess.documents.source import (
    AT_HOME,
    Account,
    Block,
    Covered,
    DocumentSource,
    SplitChooser,
    Task,
    TaskReader,
)
from h5store.preprocess.documents.tokenizing import Outcome, to_documents
from h5store.preprocess.inputs.planner import Piece, hash_record, plan
from h5store.preprocess.inputs.reading import report
from h5store.preprocess.records.cells import from_json_text
from h5store.preprocess.records.classes import Classes
from h5store.preprocess.records.columns import Columns
from h5store.preprocess.records.examples import Context, Example, size_of
from h5store.preprocess.records.images import Images
from h5store.preprocess.records.record_fn import (
    RecordFn,
    Reshaped,
    Result,
    asks_for,
    each_record,
    reshape,
)
from h5store.preprocess.records.template import working_tags
from h5store.preprocess.tokenize.encoding import Encoder, Text
from h5store.preprocess.tokenize.tokenizer import Tokenizer

# Best-fit rows depend on where blocks end, so these are part of every fingerprint.
_BLOCK_CHARACTERS = 1 << 20
_BLOCK_EXAMPLES = 1 << 16
_BLOCK_CELLS = 1 << 22  # in a block's rows, where each example takes one
FILTERED = "left out by the record function"
_KEY_VERSION = 2  # with another number, every cache is made again


@dataclass(frozen=True, kw_only=True)
class RecordFiles(DocumentSource):
    columns: Columns
    tokenizer: Tokenizer
    template: chat.Template | None
    images: Images | None
    classes: Classes
    record_fn: RecordFn | None
    kept: tuple[KeptColumn, ...]
    saved_tokenizer: Callable[[], dict[str, bytes]] = field(metadata=AT_HOME)

    def tasks(self) -> Iterator[Task]:
        counts_lines = bool(asks_for(self.record_fn))
        previous, lines = None, 0
        for number, pieces in enumerate(plan(self.inputs, self.settings)):
            if counts_lines and previous and previous.input == pieces[0].input:
                lines += previous.read().count_lines()
            else:
                lines = 0
            yield Task(number, pieces, lines)
            previous = pieces[-1]

    def reader(self, task: Task, fast: bool) -> "RecordReader":
        return RecordReader(self, task, fast)

    def origin_files(self, pieces: Iterable[Covered]) -> tuple[InputFile, ...]:
        by_input: list[list[Covered]] = [[] for _ in self.inputs]
        for piece in pieces:
            by_input[piece.input].append(piece)
        return tuple(
            InputFile(
                path=input.name,
                size=input.size,
                lines=sum(piece.lines for piece in covered),
                hash=digest([piece.digest for piece in covered]),
            )
            for input, covered in zip(self.inputs, by_input, strict=True)
        )

    def tokenizer_files(self) -> dict[str, bytes]:
        return self.saved_tokenizer()

    def account(self, pieces: Sequence[Covered], engine: str) -> Account:
        about: dict[str, object] = {
            "recognised": self.recognised,
            "engine": engine,
            "identity": self.identity,
            "probe_ids": " ".join(map(str, self.tokenizer.probe_ids)),
        }
        if self.depends_on:
            about["dependencies"] = digest([piece.dependencies for piece in pieces])
        warnings = {}
        if self.images and self.images.added:
            warnings["image_token"] = (
                f"The tokenizer had no {self.images.token}, so the store's copy has it as id "
                f"{self.images.token_id}. Resize the model's embeddings."
            )
        notices = (notice for piece in pieces for notice in piece.notices)
        return Account(about, warnings, report(self.inputs, notices))

    def cover(self, task: Task, dependencies: bool = False) -> list[Covered]:
        covered = super().cover(task)
        if dependencies and self.depends_on:
            for number, piece in enumerate(covered):
                deque(self.results(task, number, piece), maxlen=0)
        return covered

    def content_key(self) -> str:
        """Name a store by all that goes into it, for a cache."""
        pieces = (piece for task in self.tasks() for piece in self.cover(task, dependencies=True))
        hashes = [piece.digest + piece.dependencies for piece in pieces]
        return digest(_KEY_VERSION, self.identity, hashes)

    def results(self, task: Task, number: int, covered: Covered) -> Iterator[Reshaped]:
        """Yield what comes of each line of one of a task's pieces, and then fill in `covered`."""
        piece = cast(Piece, task.pieces[number])
        reading, state = piece.read(), xxhash.xxh3_128()
        results = reshape(reading, self.record_fn, piece.input, piece.name, task.lines_before)
        if self.depends_on:
            for line, result in results:
                if self.record_fn:
                    hash_record(state, line, result)
                if self.images:
                    for name in _possible_paths(result):
                        state.update(self.images.reader.content(name))
                yield line, result
            covered.dependencies = state.hexdigest()
        else:
            yield from results
        covered.lines, covered.notices = reading.lines, list(reading.notices)


def _possible_paths(value: object) -> Iterator[str]:
    """Yield every text of one line, since a column, a turn or a part may name an image."""
    value = from_json_text(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _possible_paths(inner)
    elif isinstance(value, str | os.PathLike) and "\n" not in str(value):
        yield os.fspath(value)


@dataclass
class Gathered:
    """The examples of some records, which are tokenized together."""

    examples: list[Example] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # of each example
    kept: list[tuple[object, ...]] = field(default_factory=list)  # its values, if columns are kept
    records: int = 0
    filtered: int = 0  # records that gave no example
    characters: int = 0


class RecordReader(TaskReader):
    def __init__(self, source: RecordFiles, task: Task, fast: bool) -> None:
        super().__init__(source, task)
        self._source, self._task = source, task
        self._pieces = cast(Sequence[Piece], task.pieces)
        self._starts = [0]  # the task's lines before each piece
        self._lines_before = functools.cache(lambda number: self._pieces[number].lines_before())
        self._keeper = ColumnKeeper(source.kept, self.new_types) if source.kept else None
        settings, tags = source.settings, working_tags(source.tokenizer, source.images)
        self._context = Context(
            Encoder(source.tokenizer, fast, settings.special_as_text, tags),
            source.template,
            source.classes,
            settings.per_turn,
            source.images,
            settings.key_rules,
            settings.single_bos_eos and not settings.special_as_text,
            settings.train_on == "all",
        )
        self.engine = self._context.encoder.engine.name
        self.block_examples = _BLOCK_EXAMPLES
        if source.schema.unit == "rows" and source.schema.packing == "none":
            self.block_examples = max(1, _BLOCK_CELLS // sum(source.fit.widths))

    def place(self, line: int) -> str:
        number = bisect_right(self._starts, line - 1) - 1
        line += self._lines_before(number) - self._starts[number]
        return f"{self._pieces[number].name}, line {line}"

    def records(self) -> Iterator[Reshaped]:
        for number, covered in enumerate(self.covered):
            piece, before = self._pieces[number], self._starts[-1]
            for line, result in self._source.results(self._task, number, covered):
                yield before + line, result
            self._starts.append(before + covered.lines)
            if piece.local and piece.digest() != covered.digest:
                raise changed_while_read(piece.name)

    def blocks(self) -> Iterator[Block]:
        """Yield each block once it is full, and at the end all the others.

        Records that give no example are accounted for in the first split.
        """
        source, columns, most = self._source, self._source.columns, self.block_examples
        waiting, first = {split: Gathered() for split in source.splits}, source.splits[0]
        split_of = SplitChooser(source.settings.splits) if source.settings.splits else None
        text_column = None if self._keeper else columns.text_column
        holds_control = self._context.encoder.holds_control
        for line, record in self.records():
            notes = None
            if text_column is not None and type(record) is dict:
                text = record.get(text_column)
                if type(text) is str and text.isascii() and not holds_control(text):
                    notes = columns.plain_notes(tuple(record))
            if notes is not None:
                # Ordinary text is most of all data, and needs none of the other checks.
                examples = [Example((Text(text),), text, 0, notes)]
                characters, kept = len(text), None
            else:
                try:
                    examples, kept = self._examples(line, record)
                    characters = sum(map(size_of, examples))
                except RecordError as error:
                    yield Block(first, Stats(Counter(records=1)), [(line, error)])
                    continue
            split = split_of(examples[0].content) if split_of and examples else first
            gathered = waiting[split]
            gathered.records += 1
            if not examples:
                gathered.filtered += 1
            for example in examples:
                gathered.examples.append(example)
                gathered.lines.append(line)
            if kept:
                gathered.kept += kept
            gathered.characters += characters
            if gathered.characters >= _BLOCK_CHARACTERS or len(gathered.lines) >= most:
                waiting[split] = Gathered()
                yield self._block(split, gathered)
        for split, gathered in waiting.items():
            yield self._block(split, gathered)

    def tokenize(self, gathered: Gathered) -> Outcome:
        """Return the documents that come of some examples, of which there is at least one."""
        source, examples = self._source, gathered.examples
        slot = source.images.token_id if source.images else None
        outcome = to_documents(examples, gathered.lines, self._context.encoder, source.fit, slot)
        outcome.stats.notes.update(note for example in examples for note in example.notes)
        columns = self._keeper.columns(gathered.kept, outcome.numbers) if self._keeper else {}
        return outcome._replace(documents=outcome.documents._replace(columns=columns))

    def _block(self, split: str, gathered: Gathered) -> Block:
        stats = Stats(Counter(records=gathered.records), Counter({FILTERED: gathered.filtered}))
        make = partial(self.tokenize, gathered) if gathered.examples else None
        return Block(split, stats, [], make)

    def _examples(
        self, line: int, result: Result
    ) -> tuple[list[Example], list[tuple[object, ...]]]:
        """Return a line's examples, and their kept values."""
        if isinstance(result, RecordError):
            raise result
        columns = self._source.columns
        examples: list[Example] = []
        kept: list[tuple[object, ...]] = []
        for record in each_record(result):
            values = columns.values(record)
            made = columns.builder.examples(values, self._context)
            examples += made
            if self._keeper:
                kept += self._keeper.values(record, line, made, token_count(values))
        return examples, kept


def changed_while_read(name: str) -> DataError:
    return DataError(f"{name} changed while it was read. Run the command again.")
