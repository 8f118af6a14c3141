"""Choose documents by what they hold: leave out copies, or find the part of a split."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
import xxhash

from h5store.core.runs import Array
from h5store.core.samples import EXACT_IN_A_FLOAT, LABEL, LINE, START, TARGET, Fields
from h5store.errors import UsageError
from h5store.hashing import Indices, Words, key, mix
from h5store.source import Recipe, Source, documents_of
from h5store.views.scan import Chosen, Question, key_of, require_tokens, scan
from h5store.views.view import View

CONTENT = "content"  # what a split may go by, beside a column
_PROBED, _PROBED_AT_ONCE = 1024, 64  # documents


def content_hashes(store: Source, documents: Indices, downloads: bool = True) -> Words:
    """Return 128 bits for each document, as [documents, 2]. States and splits depend on them.

    The first word is of its ids and images. The second is also of its masks and its class.
    """
    marks = (LABEL,) * store.layout.labelled
    fields = Fields(marks=marks, images=bool(store.schema.images), downloads=downloads)
    samples = store.read(documents, fields)
    hashes = np.zeros((len(documents), 2), np.uint64)
    for tokens in samples.sequences:
        hashes = mix(hashes) ^ _hash_runs(tokens.ids.astype("<u4"), tokens.lengths)
        flags = tokens.flags | START
        masked = flags != TARGET | START
        if masked.any():  # plain text is spared this
            hashes[:, 1] ^= _hash_runs(flags, tokens.lengths)[:, 1] * (tokens.each(masked) > 0)
    for slot, images in enumerate(samples.images):
        for image in images:
            hashes[slot] = mix(hashes[slot]) ^ np.frombuffer(xxhash.xxh3_128_digest(image), ">u8")
    for values in samples.marks.values():
        hashes[:, 1] = mix(hashes[:, 1]) ^ values.astype(np.uint64)
    return hashes


HASHES = Question(["hash"], content_hashes, (np.uint64, 2))


def _hash_runs(values: Array, lengths: Indices) -> Words:
    """Hash each of some runs that lie end to end, as [runs, 2]."""
    data, hashed = values.data, xxhash.xxh3_128_digest
    bounds = pairwise(accumulate(lengths.tolist(), initial=0))
    digests = b"".join([hashed(data[start:stop]) for start, stop in bounds])
    return np.frombuffer(digests, ">u8").astype(np.uint64).reshape(-1, 2)


def _first_equal(hashes: Words) -> Indices:
    """Return for each hash the place of the first that equals it: a, b, a gives 0, 1, 0."""
    order = np.argsort(hashes[:, 1])
    repeats = np.diff(hashes[order, 1]) == 0
    alike = order[np.append(repeats, False) | np.append(False, repeats)] if len(order) else order
    alike = alike[np.lexsort([alike, *hashes[alike].T])]  # only these need all 128 bits sorted
    begins = np.ones(len(alike), bool)
    begins[1:] = (hashes[alike[1:]] != hashes[alike[:-1]]).any(axis=1)
    firsts = np.arange(len(hashes))
    firsts[alike] = alike[begins][begins.cumsum() - 1]
    return firsts


def unique(view: View) -> Chosen:
    """Choose the first of each set of equal documents."""
    require_tokens(view.store, "`unique`")

    def choose() -> Array:
        return np.equal(_first_equal(scan(view, HASHES)), np.arange(view.size))

    return Chosen(["unique"], ["unique", key_of(view)], view.store.tokens, choose)


class Documents(Protocol):
    """What `difference` leaves out: a view, or what a run has seen."""

    @property
    def recipe(self) -> Recipe: ...

    @property
    def stores(self) -> Sequence[Source]:
        """All the stores on disk that its recipe names."""

    @property
    def views(self) -> Sequence[View]: ...


def difference(view: View, other: Documents) -> Chosen:
    """Choose the documents that equal none of another's."""
    for store in [view.store, *other.stores]:
        require_tokens(store, "`difference`")
        mismatch = view.store.schema.tokenizer_difference(store.schema)
        if mismatch:
            raise UsageError(f"{view.store.path} and {store.path} cannot be compared: {mismatch}.")

    def choose() -> Array:
        hashes = np.concatenate([scan(one, HASHES) for one in [*other.views, view]])
        others = len(hashes) - view.size
        return _first_equal(hashes)[others:] >= others

    question = ["difference", key_of(view), other.recipe, [s.shard_keys for s in other.stores]]
    size = sum(store.tokens for store in [view.store, *other.stores])
    return Chosen(["difference", other.recipe], question, size, choose, other.stores)


def have_copies(ours: Sequence[View], theirs: Sequence[View]) -> bool:
    """Say whether two sets of documents overlap by more than one in a hundred, as by chance.

    Copies are equally long, and few documents share a great length. So only the longest of each
    side are read, of the lengths that both have.
    """
    sides = [
        [(view, view.all_lengths()) for view in views if _has_documents(view)]
        for views in (ours, theirs)
    ]
    if not all(sides):
        return False
    first, second = (np.concatenate([lengths for _, lengths in side]) for side in sides)
    common = np.intersect1d(first, second)
    one, other = (_longest_hashes(side, common) for side in sides)
    return 100 * len(one & other) > min(len(one), len(other))


def _has_documents(view: View) -> bool:
    return bool(view.size and view.store.width is None and view.store.layout.sequences)


def _longest_hashes(views: list[tuple[View, Indices]], among: Indices) -> set[tuple[int, ...]]:
    """Hash the longest documents of some views, which come with their lengths."""
    lengths = np.concatenate([lengths for _, lengths in views])
    places = np.flatnonzero(np.isin(lengths, among))
    places = places[np.argsort(-lengths[places], kind="stable")[:_PROBED]]
    hashes: set[tuple[int, ...]] = set()
    for view, _ in views:
        rows = view.rows(np.sort(places[(places >= 0) & (places < view.size)]))
        for first in range(0, len(rows), _PROBED_AT_ONCE):
            some = rows[first : first + _PROBED_AT_ONCE]
            hashes.update(map(tuple, content_hashes(view.store, some, downloads=False).tolist()))
        places -= view.size
    return hashes


def parts(view: View, by: str, seed: int, bounds: Iterable[tuple[float, float]]) -> list[Chosen]:
    """Choose for each two bounds the documents whose hash, from 0 to 1, lies between them."""
    store = documents_of(view.store, f"A split by {by!r:.60}")
    if by == CONTENT:
        require_tokens(store, "A split by content")
    else:
        info = store.column_info(by.strip("`"))
        is_added = any(info.name in source.added for source in store.walk())
        if is_added or info.shape or info.kind not in ("number", "string"):
            raise UsageError(f"A split needs a kept column of strings or numbers, not {by!r:.60}.")

    @cache
    def shares() -> Array:
        words = _record_words(view) if by == CONTENT else _column_words(view, by.strip("`"))
        return (mix(words ^ key("split", seed)) >> 11) * 2.0**-53

    def part(low: float, high: float) -> Chosen:
        step: list[object] = ["part", by, seed, low, high]
        size = store.tokens if by == CONTENT else view.size
        return Chosen(
            step, [step, key_of(view)], size, lambda: (low <= shares()) & (shares() < high)
        )

    return [part(low, high) for low, high in bounds]


def _record_words(view: View) -> Words:
    """Hash each document's content. The documents of one record all go by its shortest.

    That is the first turn under --per-turn, which two records share if they share a later one.
    """
    each = []
    for store in view.store.leaves:
        words = scan(View(store), HASHES)[:, 0]
        lines = np.concatenate([_lines(store, rows) for _, rows in View(store).steps()])
        if lines.all() and (np.diff(np.sort(lines)) == 0).any():
            order = np.lexsort([words, View(store).all_lengths(), lines])
            words = words[order[lines[order].searchsorted(lines)]]
        each.append(words)
    return np.concatenate(each)[view.rows(np.arange(view.size))]


def _lines(store: Source, documents: Indices) -> Indices:
    return store.read(documents, Fields(tokens=False, marks=(LINE,))).marks[LINE]


def _column_words(view: View, name: str) -> Words:
    """Hash each document's value, whatever type holds it. One with a null goes by its content."""
    words = scan(view, Question(["value", name], partial(_value_words, name), np.uint64, False))
    if words.all() or not view.store.layout.sequences:
        return words
    return np.where(words == 0, _record_words(view), words)


def _value_words(name: str, store: Source, documents: Indices) -> Words:
    """A null gives 0."""
    info = store.columns.get(name)
    if info is None or info.only_nulls:
        return np.zeros(len(documents), np.uint64)
    fields = Fields(tokens=False, columns={name: info}, encoded=True)
    values, valid, counts = store.read(documents, fields).columns[name]
    if counts is None:
        numbers = values.astype("<f8") + 0.0  # which makes -0.0 zero
        large = (abs(numbers) >= EXACT_IN_A_FLOAT) & (values.dtype.kind != "f")
        numbers.view("<u8")[large] = values[large]
        valid = valid & ~np.isnan(values)
        values, counts = numbers.view("<u8"), np.ones_like(documents)
    words: Words = _hash_runs(values, counts)[:, 0] * valid
    return words
