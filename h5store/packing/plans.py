"""Plans: which part of which document fills each row. Saved states depend on every bit of this.

A plan sees only the tokens that truncation has kept, and its offsets count those.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from h5store import kernel
from h5store.core.runs import Partition, Pieces, Runs
from h5store.hashing import Indices, derive, key

Counts = NDArray[np.integer[Any]]  # in the smallest type that holds them

# Lists of counts start with these, whose type widens no other.
_NONE: Counts = np.zeros(0, np.uint8)
_ZERO: Counts = np.zeros(1, np.uint8)
WINDOW = 16_384  # the documents that `pack` fits together


class Group(NamedTuple):
    """The documents of one shard, which are shuffled and fitted among themselves."""

    shard: int
    documents: Counts
    lengths: Counts  # of the first sequence; 0 for a document that is dropped

    def shuffled(self, seed: int) -> "Group":
        shard_key = derive(key("pack", seed), np.array([self.shard]))
        order = np.argsort(derive(shard_key, np.arange(len(self.documents))))
        return Group(self.shard, self.documents[order], self.lengths[order])

    def windows(self) -> Iterator[tuple[Counts, Indices]]:
        """Yield the documents that are kept of each window, and their lengths."""
        for start in range(0, len(self.documents), WINDOW):
            lengths = self.lengths[start : start + WINDOW]
            kept = lengths > 0
            yield self.documents[start : start + WINDOW][kept], lengths[kept].astype(np.int64)


class Plan(Protocol):
    @property
    def shard_sizes(self) -> Indices:
        """The rows whose first token lies in each shard."""

    def pieces(self, rows: Indices, width: int) -> Pieces:
        """Return the documents of some rows. A piece may reach past the end of its document."""


@dataclass(frozen=True)
class ConcatPlan:
    """The documents end to end, with a row starting every `stride` tokens."""

    stride: int
    documents: Counts
    edges: Indices  # the first token of each document, and then the number of tokens
    shard_sizes: Indices

    def pieces(self, rows: Indices, width: int) -> Pieces:
        starts, tokens = rows * self.stride, Partition(self.edges)
        pieces = tokens.cut(Runs(starts, np.minimum(width, tokens.total - starts)))
        return pieces._replace(parts=self.documents[pieces.parts].astype(np.int64))


@dataclass(frozen=True)
class ListedPlan:
    """Each row holds whole chunks. A chunk is a document, or one row's worth of a longer one."""

    documents: Counts
    chunks: Counts  # which of its document's chunks it is
    edges: Counts  # the first chunk of each row, and then the number of chunks
    shard_sizes: Indices

    def pieces(self, rows: Indices, width: int) -> Pieces:
        firsts = self.edges[rows].astype(np.int64)
        listed = Runs(firsts, self.edges[rows + 1].astype(np.int64) - firsts)
        places = listed.numbers()
        documents = self.documents[places].astype(np.int64)
        offsets = self.chunks[places].astype(np.int64) * width
        return Pieces(listed.owners(), documents, offsets, np.full(len(places), width))


def plan_concat(groups: Iterable[Group], shards: int, width: int) -> list[Counts]:
    """Return the arrays of a `ConcatPlan`."""
    documents, lengths, shard_tokens = [_NONE], [_ZERO], [0] * shards
    for group in groups:
        documents.append(group.documents[group.lengths > 0])
        lengths.append(group.lengths[group.lengths > 0])
        shard_tokens[group.shard] = int(group.lengths.sum(dtype=np.int64))
    edges = np.concatenate(lengths, dtype=np.int64)
    np.cumsum(edges, out=edges)
    return [np.concatenate(documents), edges, rows_by_shard(shard_tokens, width)]


def plan_listed(groups: Iterable[Group], shards: int, width: int, share_rows: bool) -> list[Counts]:
    """Return the arrays of a `ListedPlan`: `best-fit` if documents `share_rows`, else `none`."""
    documents, chunks, edges, shard_sizes = [_NONE], [_NONE], [_ZERO], [0] * shards
    listed = 0
    for group in groups:
        for numbers, lengths in group.windows():
            owners, chunk, sizes = _chunks(numbers, lengths, width)
            counts = np.ones(len(owners), np.int64)
            if share_rows and len(owners):
                order, counts = best_fit(sizes, width)
                owners, chunk = owners[order], chunk[order]
            documents.append(owners)
            chunks.append(chunk)
            edges.append(compact(listed + np.cumsum(counts)))
            listed += len(owners)
            shard_sizes[group.shard] += len(counts)
    return [*map(np.concatenate, [documents, chunks, edges]), np.array(shard_sizes)]


def _chunks(documents: Counts, lengths: Indices, width: int) -> tuple[Counts, Counts, Indices]:
    """Return each chunk's document, its number within that, and its length."""
    if lengths.max(initial=0) <= width:
        return documents, np.zeros(len(documents), np.uint8), lengths
    chunks = Runs(np.zeros_like(lengths), -(-lengths // width))
    owners, chunk = chunks.owners(), chunks.numbers()
    return documents[owners], compact(chunk), np.minimum(lengths[owners] - chunk * width, width)


def rows_by_shard(shard_tokens: Iterable[int], width: int) -> Indices:
    """Count the rows that start in each shard, where all tokens lie end to end."""
    firsts = -(-np.cumsum([0, *shard_tokens]) // width)
    counts: Indices = np.diff(firsts)
    return counts


def compact(values: Indices) -> Counts:
    """Narrow numbers that are not negative. uint64 is avoided, since it mixes into floats."""
    most = int(values.max(initial=0))
    return values if most >= 1 << 32 else values.astype(np.min_scalar_type(most))


def best_fit(lengths: Indices, width: int) -> tuple[Indices, Indices]:
    """Put each document, longest first, in the fullest row with room for it.

    Return the documents in the order of their rows, and how many each row has. Rows, and the
    documents in each, go by input order, so that an unshuffled read is not sorted by length.
    """
    # numpy sorts 16-bit integers in linear time.
    room = (width - lengths).astype(np.min_scalar_type(width))
    longest_first = np.argsort(room, kind="stable")
    return kernel.loops.best_fit(lengths, longest_first, width)
