"""Ask a question of each document of a view. A shard is asked once, and its answer is kept."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import DTypeLike
from tqdm.auto import tqdm

from h5store.core.runs import Array, Partition
from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.packing.plans import Counts, compact
from h5store.source import Source, documents_of
from h5store.storage.answers import kept
from h5store.storage.background import map_ahead
from h5store.views.view import View

_AT_ONCE = 1 << 19  # documents or tokens
_THREADS = 8
_SPARSE = 16  # a shard of which a view holds less than one part in so many is not read whole
_LONG = 1 << 28  # documents or tokens, from which on a terminal shows a progress bar


class Question(NamedTuple):
    name: list[object]  # JSON: a verb, and all else that the answer depends on beside the shard
    ask: Callable[[Source, Indices], Array]  # a value for each of some documents of one store
    dtype: DTypeLike
    reads_tokens: bool = True


def scan(view: View, question: Question) -> Array:
    """Return the answer for each document of a view, as it is stored: `without` changes none."""
    store, leaves = view.store, view.store.leaves
    held, answers = np.zeros(len(store), bool), np.empty(len(store), question.dtype)
    for _, rows in view.steps():
        held[rows] = True
    by_leaf = Partition.of(len(leaf.shards) for leaf in leaves)
    documents = list(starmap(slice, pairwise(store.shards.edges.tolist())))  # of each shard

    def answer_shard(number: int) -> None:
        leaf, shard = by_leaf.locate(number)
        wanted = np.flatnonzero(held[documents[number]])
        answers[documents[number]][wanted] = _ask_shard(question, leaves[leaf], shard, wanted)

    shards = [number for number, own in enumerate(documents) if held[own].any()]
    threads = min(_THREADS, os.cpu_count() or 1, len(shards))
    done: Iterable[None] = map_ahead(answer_shard, shards, 2 * threads, threads)
    if (store.tokens if question.reads_tokens else view.size) >= _LONG:
        done = tqdm(done, str(question.name[0]), len(shards), False, unit="shard", disable=None)
    for _ in done:
        pass
    if view.whole:
        return answers
    return np.concatenate([answers[:0], *(answers[rows] for _, rows in view.steps())])


def _ask_shard(question: Question, store: Source, shard: int, wanted: Indices) -> Array:
    """Return the answers for some of a shard's documents, which are counted from its first."""
    first, stop = store.shards.edges[shard : shard + 2].tolist()
    each = max(1, store.tokens // len(store)) if question.reads_tokens else 1
    step = max(1, _AT_ONCE // each)

    def ask(documents: Indices) -> Array:
        parts = np.split(documents, range(step, len(documents), step))
        return np.concatenate([question.ask(store, part) for part in parts])

    if len(wanted) * _SPARSE < stop - first:
        return ask(first + wanted)
    name = [question.name, store.shard_keys[shard]]
    [answers] = kept(name, (stop - first) * each, lambda: [ask(np.arange(first, stop))])
    return answers[wanted]


def key_of(view: View) -> list[object]:
    """Name all that a view's documents hold. Its fingerprint leaves out columns and marks."""
    return [view.fingerprint, [leaf.shard_keys for leaf in view.store.leaves]]


class Chosen:
    """The `Selection` that a scan made. Its recipe ends in a hash of the choice."""

    ascending = True

    def __init__(
        self,
        step: list[object],
        question: object,
        size: int,
        choose: Callable[[], Array],
        compared: Sequence[Source] = (),
    ) -> None:
        """`choose` gives a mask. `compared` are the other stores that `step` names."""

        def work() -> list[Array]:
            indices = np.flatnonzero(choose()).astype("<i8", copy=False)
            return [compact(indices), np.frombuffer(xxhash.xxh3_64_digest(indices.data), np.uint8)]

        self._indices: Counts
        self._indices, hashed = kept(["chosen", question], size, work)
        self.size, self.compared = len(self._indices), compared
        self.recipe = [*step, hashed.tobytes().hex()]

    def __call__(self, indices: Indices) -> Indices:
        return self._indices[indices].astype(np.int64)


def require_tokens(store: Source, feature: str) -> None:
    """Refuse rows, and documents that have no tokens."""
    if not documents_of(store, feature).layout.sequences:
        raise UsageError(f"{feature} compares tokens, and {store.path} holds fields of your own.")
