"""The sinks on the way to shards: documents may be shuffled, then packed, and are written."""

import contextlib
import shutil
import tempfile
from itertools import chain
from typing import Protocol

import numpy as np
from pydantic import BaseModel

from h5store.core.runs import Runs, firsts_of, in_steps
from h5store.core.samples import LINE, ORIGINS, START, TARGET, Column, Samples, Tokens
from h5store.core.schema import ColumnInfo, Schema, layout_of
from h5store.format.manifest import Manifest, Shard
from h5store.hashing import Indices, key
from h5store.order.shuffle import shuffled
from h5store.packing.lengths import length_histogram
from h5store.packing.losses import Stats
from h5store.packing.plans import best_fit
from h5store.preprocess.documents.from_stores import read_documents
from h5store.preprocess.documents.source import DocumentSource, Sink
from h5store.shards.document_writer import DocumentWriter
from h5store.shards.documents import DocumentStore
from h5store.shards.opening import WRITERS
from h5store.storage.folder import Folder

_WINDOW_TOKENS, _WINDOW_ROWS = 1 << 21, 256  # best-fit looks at the larger of the two at a time
_AT_ONCE = 1 << 16  # documents whose places are worked out together


class Output(BaseModel):
    """What one task wrote for one store."""

    shards: list[Shard]
    columns: tuple[ColumnInfo, ...]
    stats: Stats
    rejected: str = ""  # the hash of its list of rejected records, if it has one


class ShardSink(Sink, Protocol):
    def finish(self) -> Output: ...


def shard_sink(
    source: DocumentSource, folder: Folder, split: str, task: int, cleanup: contextlib.ExitStack
) -> ShardSink:
    """Return what writes one task's shards of one store. `cleanup` deletes temporary files."""
    sink: ShardSink = Shards(source, folder / split, task)
    if source.schema.unit == "rows":
        sink = Packer(sink, source.schema)
    if source.settings.shuffle is None:
        return sink
    with folder.failing("write", "shuffled documents"):
        scratch = tempfile.mkdtemp(prefix="shuffle-", dir=folder.scratch())
    cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
    order = key("documents", source.settings.shuffle, task)
    return Shuffler(sink, source.schema, order, Folder(scratch))


class Shards:
    """Writes documents or rows, and counts them."""

    def __init__(self, source: DocumentSource, folder: Folder, task: int) -> None:
        schema, settings = source.schema, source.settings
        self._sequences, self._stats = layout_of(schema).sequences, Stats()
        self._row_size = sum(source.fit.widths) if schema.unit == "rows" else None
        self._writer = WRITERS[schema.unit](
            folder, schema, task, compact=settings.compact, compress=settings.compress
        )

    def add(self, documents: Samples) -> None:
        self._writer.write(documents)
        counts, size = self._stats.counts, sum(len(tokens.ids) for tokens in documents.sequences)
        counts.update(rows=documents.size, tokens=size)
        for sequence, tokens in zip(self._sequences, documents.sequences, strict=True):
            if sequence.targets == "masked":
                counts["target_tokens"] += int(np.count_nonzero(tokens.flags & TARGET))
            elif sequence.targets == "all":
                counts["target_tokens"] += len(tokens.ids)
        if self._row_size:
            counts["padding_tokens"] += documents.size * self._row_size - size
        else:
            longest = np.max([tokens.lengths for tokens in documents.sequences], axis=0)
            self._stats.lengths.update(length_histogram(longest))

    def finish(self) -> Output:
        self._writer.flush()
        return Output(shards=self._writer.shards, columns=self._writer.columns, stats=self._stats)


class Packer:
    """Packs documents that fit into rows. It holds back what may share a row with later ones."""

    def __init__(self, sink: ShardSink, schema: Schema) -> None:
        self._sink, self._packing = sink, schema.packing
        self._width = layout_of(schema).widths(schema)[0]
        self._cuts = schema.packing != "concat" and layout_of(schema).packable
        self._held: list[Samples] = []

    def add(self, documents: Samples) -> None:
        if self._cuts:
            documents = _in_pieces(documents, self._width)
        documents.sequences[0].flags[documents.sequences[0].starts] |= START
        self._held.append(documents)
        tokens = sum(len(held.sequences[0].ids) for held in self._held)
        window = max(_WINDOW_TOKENS, _WINDOW_ROWS * self._width)
        images = sum(len(image) for held in self._held for image in chain(*held.images))
        if self._packing != "best-fit" or tokens >= window or images >= 1 << 27:
            self._pack(last=False)

    def finish(self) -> Output:
        if self._held:
            self._pack(last=True)
        return self._sink.finish()

    def _pack(self, last: bool) -> None:
        block, self._held = Samples.join(self._held), []
        if self._packing == "concat":
            self._concat(block, last)
            return
        counts = np.ones(block.size, np.int64)  # of the documents in each row
        if self._packing == "best-fit":
            order, counts = best_fit(block.sequences[0].lengths, self._width)
            block = block.take(order)
        firsts = firsts_of(counts)
        filled = [t._replace(lengths=np.add.reduceat(t.lengths, firsts)) for t in block.sequences]
        rows = map(slice, firsts.tolist(), (firsts + counts).tolist())
        images = [tuple(chain(*block.images[row])) for row in rows] if block.images else []
        marks = {name: values[firsts] for name, values in block.marks.items()}
        self._sink.add(Samples(tuple(filled), marks, images, _origins(block.marks[LINE], counts)))

    def _concat(self, block: Samples, last: bool) -> None:
        [tokens], width = block.sequences, self._width
        ends = np.cumsum(tokens.lengths)
        used = len(tokens.ids) if last else len(tokens.ids) // width * width
        if used < len(tokens.ids):
            first = int(np.searchsorted(ends, used, "right"))
            lengths = np.diff(ends[first:], prepend=used)
            rest = Tokens(tokens.ids[used:].copy(), tokens.flags[used:].copy(), lengths)
            self._held = [_with_tokens(block, np.arange(first, len(ends)), rest)]
        if used:
            starts = np.arange(0, used, width)
            stops = np.minimum(starts + width, used)
            firsts = np.searchsorted(ends, starts, "right")
            counts = np.searchsorted(ends, stops) + 1 - firsts
            filled = Tokens(tokens.ids[:used], tokens.flags[:used], stops - starts)
            lines = block.marks[LINE][Runs(firsts, counts).numbers()]
            self._sink.add(Samples((filled,), {}, [], _origins(lines, counts)))


def _origins(lines: Indices, counts: Indices) -> dict[str, Column]:
    return {ORIGINS: Column(lines, np.ones(len(counts), bool), counts)}


def _in_pieces(block: Samples, width: int) -> Samples:
    [tokens] = block.sequences
    pieces = -(-tokens.lengths // width)
    if not (pieces > 1).any():
        return block
    lengths = np.full(pieces.sum(), width)
    lengths[np.cumsum(pieces) - 1] = tokens.lengths - (pieces - 1) * width
    numbers = np.repeat(np.arange(len(pieces)), pieces)
    return _with_tokens(block, numbers, tokens._replace(lengths=lengths))


def _with_tokens(block: Samples, numbers: Indices, tokens: Tokens) -> Samples:
    """Return the marks and images of some documents, with these tokens in place of theirs."""
    return block._replace(sequences=()).take(numbers)._replace(sequences=(tokens,))


class Shuffler:
    """Shuffles documents in bounded memory, by way of a temporary store, into another sink."""

    def __init__(self, sink: ShardSink, schema: Schema, order: np.uint64, scratch: Folder) -> None:
        widths = [1] * len(layout_of(schema).sequences)
        self._schema = schema.with_widths(widths).model_copy(update={"unit": "documents"})
        self._sink, self._order, self._scratch = sink, order, scratch
        self._writer = DocumentWriter(scratch, self._schema)
        self._marks: list[str] = []

    def add(self, documents: Samples) -> None:
        self._marks = list(documents.marks)
        self._writer.write(documents)

    def finish(self) -> Output:
        self._writer.flush()
        if not self._writer.shards:
            return self._sink.finish()
        manifest = Manifest.of(self._schema, self._writer.shards, columns=self._writer.columns)
        store = DocumentStore(self._scratch, manifest)
        for positions in in_steps(0, len(store), _AT_ONCE):
            numbers = shuffled(positions, len(store), self._order)
            for _, documents in read_documents(store, numbers, self._marks, store.columns):
                self._sink.add(documents)
        return self._sink.finish()
