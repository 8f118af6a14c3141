"""A few rows of tokens, straight from raw inputs, with no store between."""

import copy
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice, tee

import numpy as np
from xxhash import xxh3_64_hexdigest

from h5store.core.runs import Partition, firsts_of, in_steps
from h5store.core.samples import Fields, Samples, Tokens
from h5store.core.schema import LAYOUTS, Schema, layout_of
from h5store.errors import DataError, RecordError, UsageError
from h5store.hashing import Indices, derive, key
from h5store.order.shuffle import shuffled
from h5store.packing.fit import Fit
from h5store.preprocess.documents.from_records import (
    Gathered,
    RecordFiles,
    RecordReader,
    record_files,
)
from h5store.preprocess.documents.source import Block, Task
from h5store.preprocess.documents.tokenizing import Outcome, rules_for
from h5store.preprocess.inputs.input import Input, Numbered, Record, Rows
from h5store.preprocess.inputs.reading import records
from h5store.preprocess.keys import folded
from h5store.preprocess.records.detect import recognise
from h5store.preprocess.records.examples import Dropped, located
from h5store.preprocess.records.record_fn import RecordInputs
from h5store.preprocess.settings import Settings
from h5store.preprocess.tokenize import tokenizer as tokenizers
from h5store.preprocess.tokenize.engines import FastMismatch
from h5store.preprocess.tokenize.tokenizer import Loaded
from h5store.source import Source
from h5store.tokenizer import BYTES

_PEEK = 16
_ANY_ID = 2**32
_BUFFER = 4  # a stream is sampled from this many times the records that are wanted

SampledRecord = tuple[str, Record | RecordError]  # after its input and line, for messages


class ChosenRows(Source):
    """Token sequences that were never stored. A text is None for a record that held ids."""

    def __init__(self, tokens: Tokens, texts: list[str | None], schema: Schema) -> None:
        self._samples, self.texts = Samples((tokens,), {}, [], {}), texts
        self.path, self.fingerprint = "<calibration rows>", xxh3_64_hexdigest(tokens.ids.data)
        self.schema, self.layout, self.width = schema, layout_of(schema), None
        self.shards, self.tokens = Partition.of([len(tokens.lengths)]), len(tokens.ids)

    def read(self, indices: Indices, fields: Fields) -> Samples:
        return copy.deepcopy(self._samples.take(indices))


def choose(
    inputs: Sequence[Input],
    settings: Settings,
    loaded: Loaded,
    count: int,
    seed: int | None,
    full_rows: bool,
) -> ChosenRows:
    """Return up to `count` rows: a document each, or with `full_rows` documents end to end."""
    sampled = _in_order(inputs) if seed is None else _at_random(inputs, seed, count)
    first = _first(sampled, min(_PEEK, count))
    if not first:
        raise DataError(f"{inputs[0].name} holds no records.")
    if settings.tokenizer and loaded is None:
        loaded = tokenizers.load(settings.tokenizer, False)
    source = _source(inputs[0].name, [record for _, record in first], settings, loaded, full_rows)
    width, attempts = source.fit.widths[0], tee(chain(first, sampled))
    wanted, most = count, 1
    if full_rows:  # with a seed, one long document must not fill every row
        wanted, most = count * width, count * width if seed is None else width

    def collect(records: Iterator[SampledRecord], fast: bool) -> _InMemory:
        sink = _InMemory(wanted, most)
        reader = _SampleReader(source, records, sink, fast)
        reader.pour({"": sink}, reader.refuse_bad, until=sink.is_full)
        return sink

    try:
        sink = collect(attempts[0], settings.fast_tokenizer)
    except FastMismatch:
        sink = collect(attempts[1], fast=False)
    rows, texts = Tokens.join(sink.tokens or [Tokens.of([], [])]), sink.texts
    if not full_rows:
        return ChosenRows(rows, texts, source.schema)
    rows = rows.head(most) if sink.is_full() else rows
    possible = len(rows.ids) // width
    numbers = np.arange(min(count, possible))
    has_spare = not sink.is_full() and possible > count
    if has_spare and seed is not None:
        # There are fewer documents than rows, so the rows are windows from all over them.
        numbers = shuffled(numbers, possible, key("calibration", seed))
    rows = rows.runs(numbers * width, np.full(len(numbers), width))
    if (has_spare or len(texts) < len(numbers)) and None not in texts and source.decode:
        texts = list(map(source.decode, rows.ids.reshape(-1, width).tolist()))
    return ChosenRows(rows, texts, source.schema)


class _InMemory:
    """A sink that is full at `wanted` tokens, of which each document counts for at most `most`."""

    def __init__(self, wanted: int, most: int) -> None:
        self._missing, self._most = wanted, most
        self.tokens: list[Tokens] = []
        self.texts: list[str | None] = []

    def add(self, documents: Samples) -> None:
        [tokens] = documents.sequences
        counted = np.minimum(tokens.lengths, self._most)
        needed = np.flatnonzero(firsts_of(counted) < self._missing)
        self.tokens.append(tokens.take(needed))
        self.texts += documents.marks["text"][needed].tolist()
        self._missing -= int(counted.sum())

    def fewest_documents(self) -> int:
        """Return how many more it takes, at the least, to fill it."""
        return -(-self._missing // self._most)

    def is_full(self) -> bool:
        return self._missing <= 0


class _SampleReader(RecordReader):
    """Reads no more records than a sink needs, and takes the first text of each unless blank."""

    def __init__(
        self, source: RecordFiles, sampled: Iterator[SampledRecord], sink: _InMemory, fast: bool
    ) -> None:
        super().__init__(source, Task(0, []), fast)
        self._sampled, self._sink, self._places = sampled, sink, list[str]()

    def block_examples(self) -> int:
        return self._sink.fewest_documents()

    def blocks(self) -> Iterator[Block]:
        return self.tokenized(self._numbered())

    def _numbered(self) -> Iterator[Numbered]:
        for place, record in self._sampled:
            self._places.append(place)
            yield len(self._places) - 1, record

    def place(self, line: int) -> str:
        return self._places[line]

    def tokenize(self, gathered: Gathered) -> Outcome:
        examples = [example._replace(texts=example.texts[:1]) for example in gathered.examples]
        outcome = super().tokenize(replace(gathered, examples=examples))
        given = [examples[number].texts[0].text for number in outcome.numbers.tolist()]
        texts = [text if isinstance(text, str) else None for text in given]
        outcome.documents.marks["text"] = np.array(texts, object)
        filled = np.flatnonzero([text is None or bool(text.strip()) for text in texts])
        return outcome._replace(documents=outcome.documents.take(filled))

    def refuse_bad(self, split: str, line: int, error: RecordError) -> None:
        if not isinstance(error, Dropped) and error.reason != "null value":
            raise DataError(located(self.place(line), error))


def _first(sampled: Iterator[SampledRecord], least: int) -> list[tuple[str, Record]]:
    """Take enough records to recognise them by, of which the last is not all nulls."""
    first = []
    for place, record in sampled:
        if isinstance(record, RecordError):
            raise DataError(located(place, record))
        first.append((place, record))
        if len(first) >= least and any(map(_holds_something, record.values())):
            break
    return first


def _holds_something(value: object) -> bool:
    return bool(getattr(value, "ndim", 0) or (isinstance(value, str | list | dict) and value))


def _source(
    name: str, first: list[Record], settings: Settings, loaded: Loaded, whole: bool
) -> RecordFiles:
    """Return a source that takes the first text of each record as plain text."""
    keys = {folded(column) for record in first for column in record}
    if "input_ids" in keys and not settings.task:
        settings = settings.model_copy(update={"task": "tokens", "text_column": None})
    elif "text" in keys and not (settings.task or settings.text_column):
        settings = settings.model_copy(update={"task": "text"})  # whatever labels it has
    columns = recognise(first, settings, name, judges=False)
    if "label" in columns.needed:
        as_text = {"task": "text", "text_column": columns.by_role["text"]}
        settings = settings.model_copy(update=as_text)
        columns = recognise(first, settings, name, judges=False)
    any_ids = not settings.tokenizer
    if any_ids and not columns.is_tokenized:
        raise UsageError(f"{name} holds {columns.title}, so pass a tokenizer.")
    changes = {"tokenizer": settings.tokenizer or BYTES, "on_error": "skip"}  # see `refuse_bad`
    settings = settings.model_copy(update=changes)
    inputs = [Input(name, 0, "records", settings, rows=Rows(first))]
    source = record_files(settings, RecordInputs(inputs, None, first), columns, loaded)
    if source.images:
        raise UsageError(f"{name} has images. Prepare it, and pass the store.")
    tokenizer = source.tokenizer
    if any_ids:
        unknown = {"vocab_size": _ANY_ID, "pad_id": 0, "eos_id": None, "special_ids": ()}
        tokenizer = replace(tokenizer, info=tokenizer.info.model_copy(update=unknown))
    if columns.is_tokenized:
        tokenizer = replace(tokenizer, keeps_end=False)
    rules = rules_for(tokenizer, "text", plain=True)
    fit = Fit("text", rules, source.fit.widths[:1], "none", "split" if whole else "truncate")
    fields = LAYOUTS["text"].fields("uint32", [1], False)
    schema = Schema(layout="text", fields=tuple(fields), tokenizer=tokenizer.info, unit="documents")
    return replace(source, tokenizer=tokenizer, fit=fit, schema=schema)


def _in_order(inputs: Sequence[Input]) -> Iterator[SampledRecord]:
    for input in inputs:
        for line, record in records(input):
            yield f"{input.name}, line {line}", record


def _at_random(inputs: Sequence[Input], seed: int, wanted: int) -> Iterator[SampledRecord]:
    """Yield every record once. `wanted` is about how many will be taken."""
    order, rows = key("sampling", seed), inputs[0].rows
    if len(inputs) == 1 and rows and rows.size is not None:
        return _by_index(inputs[0].name, rows, rows.size, order, wanted)
    if any(input.rows and input.rows.size is None for input in inputs):
        return _from_buffers(inputs, order, _BUFFER * wanted)
    return _by_lowest_keys(inputs, order, _BUFFER * wanted)


def _by_index(
    name: str, rows: Rows, size: int, order: np.uint64, step: int
) -> Iterator[SampledRecord]:
    for positions in in_steps(0, size, step):
        for index in shuffled(positions, size, order).tolist():
            yield f"{name}, line {index + 1}", rows.at(index)


def _from_buffers(inputs: Sequence[Input], order: np.uint64, size: int) -> Iterator[SampledRecord]:
    """Shuffle a buffer at a time, since a stream may have no end."""
    stream = _in_order(inputs)
    for buffer in iter(lambda: list(islice(stream, size)), []):
        for index in shuffled(np.arange(len(buffer)), len(buffer), order).tolist():
            yield buffer[index]


def _by_lowest_keys(
    inputs: Sequence[Input], order: np.uint64, size: int
) -> Iterator[SampledRecord]:
    """Keep the records with the lowest keys in one pass. Another follows if more are taken."""
    done = 0
    while True:
        lowest = heapq.nsmallest(size, zip(_keys(order), _in_order(inputs), strict=False))
        yield from (sampled for _, sampled in lowest[done:])
        if len(lowest) < size:
            return
        done, size = size, 8 * size


def _keys(order: np.uint64) -> Iterator[int]:
    for start in count(0, 4096):
        yield from derive(order, np.arange(start, start + 4096)).tolist()
