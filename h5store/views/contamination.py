"""Leave out the documents that hold most of a benchmark's item."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from h5store.core.runs import Array, Mask, Partition, Runs, firsts_of
from h5store.core.samples import Fields, Ids, Tokens
from h5store.core.schema import Json
from h5store.errors import UsageError
from h5store.hashing import Indices, Words, digest_in_parts
from h5store.order.selection import AllBut
from h5store.source import Source
from h5store.storage.answers import kept
from h5store.tokenizer import codec, require_tokenizer
from h5store.views.scan import Question, key_of, require_tokens, scan
from h5store.views.view import View

RUN = 8  # tokens
_MANY = 10  # records. A run that more of them share is an instruction, or the like.
_ODD = [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93]
_SHOWN = 3

_log = logging.getLogger("h5store")


class Item(NamedTuple):
    """One string of a benchmark's record."""

    text: str
    file: str
    line: int


class _Index:
    """The runs of all items by their hashes. A place counts the items' tokens end to end."""

    def __init__(self, ids: Sequence[Sequence[int]], records: Indices) -> None:
        self.items = Partition.of(map(len, ids))
        runs = Runs(self.items.edges[:-1], np.maximum(self.items.sizes - RUN + 1, 0))
        places, records = runs.numbers(), records[runs.owners()]
        hashes = _run_hashes(np.concatenate([np.array(one, np.uint32) for one in ids]))[places]
        order = np.argsort(hashes, kind="stable")
        which = _begins(hashes[order]).cumsum()
        sharing = np.bincount(which, _begins(which) | _begins(records[order]))
        # Among a few records, what all of them share counts as shared by many.
        order = order[sharing[which] <= min(_MANY, max(2, _begins(records).sum() - 1))]
        firsts = np.flatnonzero(_begins(hashes[order]))
        self.hashes, self.places = hashes[order[firsts]], places[order]
        self.edges = np.append(firsts, len(order))  # of each hash's places
        self._item_at = np.arange(len(ids), dtype=np.int32).repeat(self.items.sizes)
        ascending = np.sort(self.places)
        self._sizes = np.bincount(self._item_at[ascending], _covered(ascending), len(ids))
        # A table of bits, by the hashes' leading ones, turns most runs away without a search.
        self._bits = min(len(firsts).bit_length() + 3, 30)
        table = np.zeros(1 << self._bits, bool)
        table[self._slots(self.hashes)] = True
        self._table = np.packbits(table, bitorder="little")
        # For each byte of that table, the number of hashes that lie before it
        in_bytes = np.bincount(self._slots(self.hashes) >> 3, minlength=len(self._table))
        self._before = firsts_of(in_bytes).astype(np.int32)

    def items_in(self, store: Source, documents: Indices) -> Indices:
        """Return for each document the item that it covers best, if that is over half, or -1."""
        sequences = store.read(documents, Fields()).sequences
        hits = np.sort(np.concatenate([self._hits(tokens) for tokens in sequences]))
        hashes, owners = np.divmod(hits[_begins(hits)], len(documents))
        equal = Runs(self.edges[hashes], self.edges[hashes + 1] - self.edges[hashes])
        shared = np.sort(owners[equal.owners()] * self.items.total + self.places[equal.numbers()])
        owners, places = np.divmod(shared, self.items.total)
        items = self._item_at[places]
        firsts = np.flatnonzero(_begins(owners) | _begins(items))
        shares = np.add.reduceat(_covered(shared), firsts) / self._sizes[items[firsts]]
        best_last = firsts[shares > 0.5][np.argsort(shares[shares > 0.5], kind="stable")]
        matches = np.full(len(documents), -1)
        matches[owners[best_last]] = items[best_last]
        return matches

    def _hits(self, tokens: Tokens) -> Indices:
        """Return a number for each shared run: that of its hash, times documents, plus its own."""
        hashes, ends = _run_hashes(tokens.ids), tokens.lengths.cumsum()
        slots = self._slots(hashes)
        is_set = self._table.take(slots >> 3) >> (slots.astype(np.uint8) & 7) & 1
        starts = np.flatnonzero(is_set.view(bool))
        owners = np.arange(len(ends)).repeat(np.diff(starts.searchsorted(ends), prepend=0))
        hashes, numbers = hashes[starts], self._before[slots[starts] >> 3].astype(np.int64)
        short = np.flatnonzero(self.hashes[numbers] < hashes)
        while len(short):  # few hashes share a byte, so stepping on beats a search
            numbers[short] += 1
            short = short[numbers[short] < len(self.hashes)]
            short = short[self.hashes[numbers[short]] < hashes[short]]
        found = (self.hashes.take(numbers, mode="clip") == hashes) & (starts + RUN <= ends[owners])
        hits: Indices = numbers[found] * len(ends) + owners[found]
        return hits

    def _slots(self, hashes: Words) -> Indices:
        return (hashes >> 64 - self._bits).view(np.int64)


def _begins(values: Array) -> Mask:
    """Mark the values that differ from the one before."""
    return np.append(True, values[1:] != values[:-1])[: len(values)]


def _run_hashes(ids: Ids) -> Words:
    """Hash the run that starts at each token, as [tokens - 7]. Each step joins two halves."""
    hashes = (ids + np.uint64(1)) * np.uint64(_ODD[0])
    for half, odd in zip([1, 2, 4], _ODD[1:], strict=True):
        first = hashes[:-half] * np.uint64(odd)
        hashes = np.add(first, hashes[half:], out=first)
    return hashes


def _covered(starts: Indices) -> Indices:
    """Count the tokens that each of some ascending runs adds: 0, 3, 20 gives 8, 3, 8."""
    return np.minimum(np.diff(starts, prepend=-RUN), RUN)


def decontaminate(view: View, items: Sequence[Item]) -> tuple[View, list[Json]]:
    """Return the view of the clean documents, and the origin and item of each of the others."""
    require_tokens(view.store, "`decontaminate`")
    require_tokenizer(view.store, "`decontaminate`")
    texts = [item.text.encode(errors="replace").decode() for item in items]  # no lone surrogates
    ids = codec(view.store.leaves[0]).encode(texts)
    numbers: dict[tuple[str, int], int] = {}
    records = np.array([numbers.setdefault(item[1:], len(numbers)) for item in items], np.int64)
    index = _Index(ids, records) if any(len(one) >= RUN for one in ids) else None
    if index is None or not len(index.hashes):
        raise UsageError(
            f"None of these {len(items):,} items could match: each has under {RUN} tokens, or "
            "only text that many others share. Give a benchmark's files, or its texts."
        )
    arrays = index.hashes, index.edges, index.places, index.items.edges
    name: list[object] = ["decontaminate", digest_in_parts(array.tobytes() for array in arrays)]

    def work() -> list[Array]:
        matches = scan(view, Question(name, index.items_in, np.int32))
        return [np.flatnonzero(matches >= 0), matches[matches >= 0]]

    left_out, matched = kept([name, key_of(view)], view.store.tokens, work)
    report: list[Json] = [
        {"index": row, "origin": view.store.origin(row)}
        | {"item": items[item].text, "item_origin": items[item][1:]}
        for row, item in zip(view.rows(left_out).tolist(), matched.tolist(), strict=True)
    ]
    examples = "".join(f"\n  {one['origin']} holds {one['item']!r:.100}" for one in report[:_SHOWN])
    _log.warning(f"Left out {len(report):,} of {view.size:,} documents as contaminated.{examples}")
    return view.picked(AllBut(view.size, left_out)), report
