"""Records as a source of documents. The first ones decide how all are rendered and tokenized."""

import importlib.metadata
import os
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, zip_longest
from typing import cast

import xxhash

from h5store.core.schema import ATTACHED_FIELD, LAYOUTS, Schema, id_dtype
from h5store.display.sample import Decode
from h5store.errors import DataError, RecordError, UsageError
from h5store.format.manifest import InputFile
from h5store.hashing import digest
from h5store.packing.fit import Fit
from h5store.packing.losses import Stats
from h5store.preprocess import chat
from h5store.preprocess.documents import kept_columns
from h5store.preprocess.documents.kept_columns import ColumnKeeper, KeptColumn
from h5store.preprocess.documents.reuse import copied_blocks
from h5store.preprocess.documents.source import (
    REVISION,
    Account,
    Block,
    Covered,
    DocumentSource,
    SplitChooser,
    Task,
    TaskReader,
    deciding_settings,
    fit_of,
    fitted_schema,
    with_fit,
)
from h5store.preprocess.documents.tokenizing import Outcome, rules_for, to_documents
from h5store.preprocess.inputs.input import Input
from h5store.preprocess.inputs.planner import Piece, hash_record, plan
from h5store.preprocess.inputs.reading import read_once, report
from h5store.preprocess.records import detect
from h5store.preprocess.records import images as image_records
from h5store.preprocess.records.cells import every_key, from_json_text
from h5store.preprocess.records.classes import Classes, collected, declared_by
from h5store.preprocess.records.columns import Columns
from h5store.preprocess.records.examples import Context, Example, size_of
from h5store.preprocess.records.images import Images
from h5store.preprocess.records.record_fn import (
    RecordFn,
    RecordInputs,
    Reshaped,
    Result,
    asks_for,
    each_record,
    identify,
    reshape,
)
from h5store.preprocess.settings import Settings
from h5store.preprocess.tokenize import tokenizer as tokenizers
from h5store.preprocess.tokenize.encoding import Encoder, Text
from h5store.preprocess.tokenize.tokenizer import Loaded, Tokenizer
from h5store.tokenizer import decode_bytes, saved_files
from h5store.validation import suggest

# Best-fit rows depend on where blocks end, so these are part of every fingerprint.
_BLOCK_CHARACTERS = 1 << 20
_BLOCK_EXAMPLES = 1 << 16
_BLOCK_CELLS = 1 << 22  # in a block's rows, where each example takes one
_FEW_PIECES, _SMALL_PIECE = 64, 1 << 16  # a block for each of many smaller ones would be slow
FILTERED = "left out by the record function"
_KEY_VERSION = 2  # with another number, every cache is made again
_RECORDS_SEARCHED = 10_000  # for a column that the first records lack


@dataclass(frozen=True, kw_only=True)
class RecordFiles(DocumentSource):
    columns: Columns
    tokenizer: Tokenizer
    template: chat.Template | None
    images: Images | None
    classes: Classes
    record_fn: RecordFn | None
    kept: tuple[KeptColumn, ...]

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
        self._floats: set[str] = set()
        self._lines_before = cache(lambda number: self._pieces[number].lines_before())
        self._keeper = ColumnKeeper(source.kept, self.new_types) if source.kept else None
        settings, tags = source.settings, detect.working_tags(source.tokenizer, source.images)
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

    def block_examples(self) -> int:
        """Return how many examples fill the next block."""
        schema = self._source.schema
        if schema.unit == "rows" and schema.packing == "none":
            return max(1, _BLOCK_CELLS // sum(self._source.fit.widths))
        return _BLOCK_EXAMPLES

    def place(self, line: int) -> str:
        number = bisect_right(self._starts, line - 1) - 1
        line += self._lines_before(number) - self._starts[number]
        return f"{self._pieces[number].name}, line {line}"

    def blocks(self) -> Iterator[Block]:
        """Pieces are counted one by one where they can be reused, unless they are many and tiny."""
        numbers, size = range(len(self._pieces)), sum(piece.size for piece in self._pieces)
        if not self._source.reuse_key or len(numbers) > _FEW_PIECES + size // _SMALL_PIECE:
            yield from self.tokenized(self._records(numbers))
            return
        for number, covered, copy in zip_longest(numbers, self.covered, self._task.copies):
            self.tally = covered.stats = {}
            self._floats = covered.floats
            if copy and (not copy.expected or self._is_unchanged(number, *copy.expected)):
                yield from copied_blocks(self._source, copy, self._starts[-1])
                covered.lines, covered.copied = len(copy.lines), True
                covered.floats.update(copy.floats)
                self._starts.append(self._starts[-1] + covered.lines)
            else:
                yield from self.tokenized(self._records([number]))

    def _is_unchanged(self, number: int, file_hash: str, dependencies: str) -> bool:
        covered = self.covered[number]
        if file_hash != digest([covered.digest]):
            return False
        if self._source.depends_on:
            deque(self._source.results(self._task, number, covered), maxlen=0)
        return covered.dependencies == dependencies

    def _records(self, numbers: Iterable[int]) -> Iterator[Reshaped]:
        for number in numbers:
            piece, covered, before = self._pieces[number], self.covered[number], self._starts[-1]
            results = self._source.results(self._task, number, covered)
            yield from ((before + line, result) for line, result in results) if before else results
            self._starts.append(before + covered.lines)
            if piece.local and piece.digest() != covered.digest:
                raise changed_while_read(piece.name)

    def tokenized(self, records: Iterable[Reshaped]) -> Iterator[Block]:
        """Yield each block of some records once it is full, and at the end all the others.

        Records that give no example are accounted for in the first split.
        """
        source, columns, most = self._source, self._source.columns, self.block_examples()
        waiting, first = {split: Gathered() for split in source.splits}, source.splits[0]
        split_of = SplitChooser(source.settings.splits) if source.settings.splits else None
        text_column = None if self._keeper else columns.text_column
        holds_control = self._context.encoder.holds_control
        for line, record in records:
            notes = None
            if text_column is not None and type(record) is dict:
                text = record.get(text_column)
                if type(text) is str and text.isascii() and not holds_control(text):
                    notes, characters = columns.plain_notes(record), len(text)
            if notes is not None:
                # Ordinary text is most of all data, and needs none of the other checks.
                split = split_of(text) if split_of else first
                gathered = waiting[split]
                gathered.examples.append(Example((Text(text),), text, 0, notes))
                gathered.lines.append(line)
            else:
                try:
                    examples, kept = self._examples(line, record)
                    characters = sum(map(size_of, examples))
                except RecordError as error:
                    yield Block(first, Stats(Counter(records=1)), [(line, error)])
                    continue
                split = split_of(examples[0].content) if split_of and examples else first
                gathered = waiting[split]
                gathered.examples += examples
                gathered.lines += [line] * len(examples)
                gathered.kept += kept
                gathered.filtered += not examples
            gathered.records += 1
            gathered.characters += characters
            if gathered.characters >= _BLOCK_CHARACTERS or len(gathered.lines) >= most:
                waiting[split] = Gathered()
                yield self._block(split, gathered)
                most = self.block_examples()
        for split, gathered in waiting.items():
            yield self._block(split, gathered)

    def tokenize(self, gathered: Gathered) -> Outcome:
        """Return the documents that come of some examples, of which there is at least one."""
        source, examples = self._source, gathered.examples
        slot = source.images.token_id if source.images else None
        outcome = to_documents(examples, gathered.lines, self._context.encoder, source.fit, slot)
        outcome.stats.notes.update(note for example in examples for note in example.notes)
        columns = self._keeper.columns(gathered.kept, outcome.numbers) if self._keeper else {}
        for name, (values, valid, _) in columns.items():
            if values.dtype.kind == "f" and valid.any():
                self._floats.add(name)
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
                kept += self._keeper.values(record, line, made, kept_columns.token_count(values))
        return examples, kept


def changed_while_read(name: str) -> DataError:
    return DataError(f"{name} changed while it was read. Run the command again.")


def recognise_inputs(settings: Settings, records: RecordInputs) -> Columns:
    """Return what the first records show, which takes no tokenizer."""
    _refuse_misspelt_meanings(settings, records)
    return detect.recognise(records.first, settings, records.name)


def _refuse_misspelt_meanings(settings: Settings, records: RecordInputs) -> None:
    """Search the records until each key that was given a meaning has turned up."""
    missing = {name.rpartition(".")[2]: name for name in settings.key_rules.meanings}
    if not missing:
        return
    once = read_once(records.inputs)
    present: set[str] = set()
    for record in records.ahead(_RECORDS_SEARCHED) if once else (one for _, one in records):
        present.update(every_key(record))
        if missing.keys() <= present:
            return
    for name in sorted(missing.keys() - present):
        hint = suggest(name, present - missing.keys())
        if hint or not (once or settings.limit):  # else it may yet come
            raise UsageError(f"--key-meanings names {missing[name]}, which no record has{hint}.")


def record_files(
    settings: Settings,
    records: RecordInputs,
    columns: Columns,
    loaded: Loaded,
    processor: object = None,
) -> RecordFiles:
    """`processor` is a loaded one, which is used only if the records have images."""
    first, record_fn = records.first, records.record_fn
    loaded = tokenizers.with_eos(loaded, settings.eos_token)
    images, processor_template = None, None
    if settings.wants_images or columns.have_images(first):
        if not columns.builder.takes_images:
            raise UsageError(
                f"{records.name} has images, which a {columns.task} store cannot hold."
            )
        input = records.inputs[0]
        beside = os.path.dirname(input.name) if input.path and not input.filesystem else ""
        images, processor_template = image_records.set_up(settings, loaded, beside, processor)
        loaded = image_records.with_token(loaded, images.token)
    tokenizer = tokenizers.describe(loaded, settings.tokenizer)
    if processor_template or getattr(loaded, "chat_template", None) or settings.chat_template:
        columns = detect.with_chat_by_default(settings, columns, first, tokenizer)
    detect.refuse_meant_tokens(settings, columns, first, tokenizer, images, records.name)
    fit = _fit(settings, columns, tokenizer)
    settings = with_fit(settings, fit)
    chosen = detect.choose_template(settings, columns, first, loaded, images, processor_template)
    if chosen.source:
        columns = detect.with_template_variables(columns, chosen.source, first, records.name)
    classes = _find_classes(settings, columns, records)
    schema = fitted_schema(settings, _schema(settings, fit, tokenizer, classes, images), fit)
    kept = _kept_columns(settings, schema, columns, records)
    identity = deciding_settings(settings) | {
        "tokenizer": tokenizer.rules,
        "chat_template": chosen.source and digest(chosen.source),
        "task": columns.task,
        "as_chat": columns.as_chat,
        "columns": columns.identity,
        "class_names": list(classes.names),
        "image_mode": schema.images,
        "processor": images and digest(images.probed),
        "record_fn": record_fn and identify(record_fn, first),
    }
    depends_on = "an image file" if images else ""
    in_order = settings.seq_len is None and settings.shuffle is None and not settings.limit
    code = REVISION, importlib.metadata.version("h5store"), settings.fast_tokenizer
    # What the first records decide, beside the identity. Another first file may change it.
    found = columns.by_role, columns.names, columns.sides, classes.numbered, repr(kept)
    return RecordFiles(
        reuse_key=digest(code, found) if in_order and all(column.type for column in kept) else "",
        settings=settings,
        schema=schema,
        fit=fit,
        identity=identity,
        recognised=str(columns),
        size=bytes_to_read(records.inputs),
        names=[input.name for input in records.inputs],
        inputs=records.inputs,
        depends_on="what the record function gives" if record_fn else depends_on,
        needs_little_python=columns.is_plain_text and tokenizer.whole is None,
        columns=columns,
        tokenizer=tokenizer,
        template=chosen.template,
        images=images,
        classes=classes,
        record_fn=record_fn,
        kept=kept,
        tokenizer_files=partial(saved_files, loaded, chosen.replacement),
        decode=decode_bytes if loaded is None else cast(Decode, loaded.decode),
    )


def bytes_to_read(inputs: Sequence[Input]) -> int:
    """Return 0 where that is not known."""
    return 0 if inputs[0].options.limit else sum(input.size for input in inputs)


def _fit(settings: Settings, columns: Columns, tokenizer: Tokenizer) -> Fit:
    layout, plain = columns.builder.layout, columns.all_targets
    pair = "pair" in columns.needed
    if pair and tokenizer.around_pair is None:
        raise UsageError(
            "Cannot tell how this tokenizer joins two texts. Join them with --record-fn."
        )
    return fit_of(settings, layout, rules_for(tokenizer, layout, plain, pair), columns.title)


def _schema(
    settings: Settings, fit: Fit, tokenizer: Tokenizer, classes: Classes, images: Images | None
) -> Schema:
    """Return the schema of the whole documents."""
    layout = fit.layout
    pair = tokenizer.around_pair if fit.rules.pair else None
    token_types = pair is not None and any(chain(*pair.types))
    dtype = id_dtype(tokenizer.info.vocab_size)
    fields = LAYOUTS[layout].fields(dtype, [1] * len(fit.widths), token_types)
    return Schema(
        layout=layout,
        fields=(*fields, ATTACHED_FIELD) if images else fields,
        tokenizer=tokenizer.info,
        class_names=classes.names,
        images=(settings.image_mode or "embedded") if images else None,
        details={"image_token_id": images.token_id} if images else {},
        unit="documents",
    )


def _kept_columns(
    settings: Settings, schema: Schema, columns: Columns, records: RecordInputs
) -> tuple[KeptColumn, ...]:
    names, first, inputs = settings.keep_columns, records.first, records.inputs
    if not names:
        return ()
    for name in names:
        if name in (field.name for field in schema.fields):
            raise UsageError(
                f"A store of these documents has its own {name!r}, so no kept column can have "
                "that name. Leave it out of --keep-columns, or rename it with --record-fn."
            )
    if kept_columns.unknown_names(names, first):
        first = records.ahead(_RECORDS_SEARCHED)
    counts = [kept_columns.token_count(columns.present(record)) for record in first]
    from_text: set[str] = set()
    if not records.record_fn and any(input.format in ("csv", "tsv") for input in inputs):
        files = replace(records, inputs=[input for input in inputs if not input.rows])
        from_text = kept_columns.typed_in_tables(names, files, settings.on_error == "skip")
    return kept_columns.find_columns(names, first, counts, inputs, from_text)


def _find_classes(settings: Settings, columns: Columns, records: RecordInputs) -> Classes:
    if "label" not in columns.needed:
        return Classes(columns.builder.class_names)
    declared = None if records.record_fn else declared_by(records.inputs, columns.by_role["label"])
    names = settings.class_names
    if names and declared and set(declared.names) == set(names):  # the same, perhaps reordered
        return Classes(names, declared.names)
    if names:
        return Classes(names, names if declared else ())
    if declared:
        return declared
    if read_once(records.inputs):
        raise UsageError("A generator cannot be searched for its classes first. Pass class_names.")
    return collected(columns.present(record).get("label") for _, record in records)
