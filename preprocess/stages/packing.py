"""From documents that fit to the rows of a row store."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from h5store.format.columns import Column
from h5store.format.layouts import layout_of
from h5store.format.runs import Runs
from h5store.format.samples import LINE, ORIGINS, Samples
from h5store.format.schema import Schema
from h5store.format.tokens import START, Tokens
from h5store.hashing import Indices
from h5store.packing.best_fit import best_fit

_WINDOW_TOKENS, _WINDOW_ROWS = 1 << 21, 256  # best-fit looks at the larger of the two at a time


class Packer:
    """Holds back what may share a row with the next block, until `finish`."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._width = schema, layout_of(schema).widths(schema)[0]
        self._held: list[Samples] = []

    def add(self, block: Samples) -> Iterator[Samples]:
        if self._schema.packing != "concat" and layout_of(self._schema).packable:
            block = _in_pieces(block, self._width)
        block.sequences[0].flags[block.sequences[0].starts] |= START
        self._held.append(block)
        tokens = sum(len(held.sequences[0].ids) for held in self._held)
        window = max(_WINDOW_TOKENS, _WINDOW_ROWS * self._width)
        images = sum(len(image) for held in self._held for some in held.images for image in some)
        if self._schema.packing != "best-fit" or tokens >= window or images >= 1 << 27:
            yield from self._pack(last=False)

    def finish(self) -> Iterator[Samples]:
        if self._held:
            yield from self._pack(last=True)

    def _pack(self, last: bool) -> Iterator[Samples]:
        block, self._held = Samples.join(self._held), []
        if not block.size:
            return
        if self._schema.packing == "concat":
            yield from self._concat(block, last)
            return
        counts = np.ones(block.size, np.int64)
        if self._schema.packing == "best-fit":
            order, counts = best_fit(block.sequences[0].lengths, self._width)
            block = block.take(order)
        firsts = np.cumsum(counts) - counts
        filled = [t._replace(lengths=np.add.reduceat(t.lengths, firsts)) for t in block.sequences]
        images = []
        if block.images:
            images = [
                tuple(chain(*block.images[first : first + count]))
                for first, count in zip(firsts.tolist(), counts.tolist(), strict=True)
            ]
        marks = {name: values[firsts] for name, values in block.marks.items()}
        yield Samples(tuple(filled), marks, images, _origins(block.marks[LINE], counts))

    def _concat(self, block: Samples, last: bool) -> Iterator[Samples]:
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
            yield Samples((filled,), {}, [], _origins(lines, counts))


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
