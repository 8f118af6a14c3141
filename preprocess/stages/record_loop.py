"""The one loop over records, which gathers their examples into blocks to be tokenized."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import xxhash

from h5store.errors import RecordError
from h5store.preprocess.jobs.record_job import Job
from h5store.preprocess.records.examples import Context, Example, size_of
from h5store.preprocess.records.record_fn import Reshaped, canonical, each_record
from h5store.preprocess.sources.inputs import Record
from h5store.preprocess.stages.documents import Outcome, to_documents
from h5store.preprocess.stages.kept_columns import ColumnKeeper, token_count
from h5store.preprocess.stages.stats import FILTERED, Stats
from h5store.preprocess.tokenize.encoding import Text

# Best-fit rows depend on where blocks end, so these are part of every fingerprint.
_BLOCK_CHARACTERS = 1 << 20
_BLOCK_EXAMPLES = 1 << 16
_BLOCK_CELLS = 1 << 22  # in a block's rows, where each example takes one


@dataclass
class Block:
    """What came of some records, for one split."""

    split: str
    examples: list[Example] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # of each example
    kept: list[tuple[object, ...]] = field(default_factory=list)  # its values, if columns are kept
    rejected: list[tuple[int, RecordError]] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)
    records: int = 0
    characters: int = 0

    def tokenize(self, job: Job, context: Context, keeper: ColumnKeeper | None) -> Outcome:
        """Return the documents that come of its examples, of which there must be some."""
        image_token_id = job.images.token_id if job.images else None
        outcome = to_documents(self.examples, self.lines, context.encoder, job.fit, image_token_id)
        outcome.stats.notes.update(note for example in self.examples for note in example.notes)
        columns = keeper.columns(self.kept, outcome.numbers) if keeper else {}
        return outcome._replace(documents=outcome.documents._replace(columns=columns))


class SplitChooser:
    """Picks a split by a hash of the content, so that copies of a document land together."""

    def __init__(self, ratios: Mapping[str, float]) -> None:
        self._names = sorted(ratios)
        shares = accumulate(ratios[name] for name in self._names)
        self._edges = [int(share * 2**64) for share in shares][:-1]

    def __call__(self, content: object) -> str:
        hashed = xxhash.xxh3_64_intdigest(canonical(content))
        return self._names[bisect_right(self._edges, hashed)]


def example_blocks(
    job: Job,
    context: Context,
    records: Iterable[Reshaped],
    keeper: ColumnKeeper | None = None,
    most: int | None = None,
) -> Iterator[Block]:
    """Yield each block once it is full, or has `most` examples, and at the end all the others.

    Records that give no example are accounted for in the first split.
    """
    most = most or _examples_in_a_block(job)
    blocks = {name: Block(name) for name in job.splits}
    first = job.splits[0]
    split_of = SplitChooser(job.settings.splits) if job.settings.splits else None
    text_column = None if keeper else job.columns.text_column
    holds_control = context.encoder.holds_control
    for line, record in records:
        notes = None
        if text_column is not None and type(record) is dict:
            text: Any = record.get(text_column)
            if type(text) is str and text.isascii() and not holds_control(text):
                notes = job.columns.plain_notes(tuple(record))
        if notes is not None:
            # Ordinary text is most of all data, and needs none of the other checks.
            examples = [Example((Text(text),), text, 0, notes)]
            characters, kept = len(text), None
        else:
            try:
                examples, kept = _examples(job, context, keeper, line, record)
                characters = sum(map(size_of, examples))
            except RecordError as error:
                yield Block(first, rejected=[(line, error)], records=1)
                continue
        block = blocks[split_of(examples[0].content) if split_of and examples else first]
        block.records += 1
        if not examples:
            block.stats.dropped[FILTERED] += 1
        for example in examples:
            block.examples.append(example)
            block.lines.append(line)
        if kept:
            block.kept += kept
        block.characters += characters
        if block.characters >= _BLOCK_CHARACTERS or len(block.lines) >= most:
            blocks[block.split] = Block(block.split)
            yield block
    yield from blocks.values()


def _examples(
    job: Job,
    context: Context,
    keeper: ColumnKeeper | None,
    line: int,
    result: Record | list[Record] | RecordError,
) -> tuple[list[Example], list[tuple[object, ...]]]:
    """Return a line's examples, and their kept values."""
    if isinstance(result, RecordError):
        raise result
    build = job.columns.builder.examples
    examples: list[Example] = []
    kept: list[tuple[object, ...]] = []
    for record in each_record(result):
        values = job.columns.values(record)
        made = build(values, context)
        examples += made
        if keeper:
            kept += keeper.values(record, line, made, token_count(values))
    return examples, kept


def _examples_in_a_block(job: Job) -> int:
    if job.schema.unit == "rows" and job.schema.packing == "none":
        return max(1, _BLOCK_CELLS // sum(job.fit.widths))
    return _BLOCK_EXAMPLES
