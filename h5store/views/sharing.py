"""Which records of the input a view holds: whether samples share one, or two views do."""

from collections.abc import Iterable

import numpy as np

from h5store.core.runs import Array, Mask
from h5store.hashing import Indices, digest
from h5store.order.selection import Listed
from h5store.source import Source
from h5store.views.view import View
from h5store.views.without import all_origins

_SHARDS_LOOKED_AT = 256  # a setting that repeats lines does so all over a store


def shared_record(view: View) -> str:
    """Say how a record lies in several of a view's samples, or return "" if none is known to."""
    store = view.store
    if any(part.splits_documents for part in store.walk()):
        return f"The rows of {store.path} cut documents, which go on in other rows"
    if _may_repeat(view):
        held = held_samples(store, (rows for _, rows in view.steps()))
        given = sum(len(own) for _, rows in view.steps() for _, own in store.stored(rows))
        if sum(int(mask.sum()) for mask in held.values()) < given:
            return f"This view of {store.path} holds a document twice"
    if _stores_overlap(view):
        return f"A record lies in more than one of the stores of {store.path}"
    return next(filter(None, map(_shared_line, store.leaves)), "")


def _may_repeat(view: View) -> bool:
    """Whole stores hold each sample once. Stored rows may be too many to look through."""
    leaves = view.store.leaves
    if len({leaf.fingerprint for leaf in leaves}) < len(leaves):
        return True
    is_packed = view.store.width != leaves[0].width
    return leaves[0].width is None and (is_packed or not view.whole)


def _stores_overlap(view: View) -> bool:
    """Say whether a view has a record in two stores that were made from the same file."""
    leaves = {leaf.fingerprint: leaf for leaf in view.store.leaves}
    files = [file for leaf in leaves.values() for file in set(file_hashes(leaf))]
    if len(set(files)) == len(files):
        return False
    held = held_samples(view.store, (rows for _, rows in view.steps()))
    seen: dict[str, Mask] = {}
    for name, leaf in leaves.items():
        for file, shares in held_lines(leaf, [np.flatnonzero(held[name])]).items():
            lines = seen.setdefault(file, np.zeros(len(shares), bool))
            if shares[lines].any():
                return True
            lines |= shares > 0
    return False


def held_samples(source: Source, each: Iterable[Indices]) -> dict[str, Mask]:
    """Return by fingerprint which samples of each store on disk lie in some of a source's."""
    held = {leaf.fingerprint: np.zeros(len(leaf), bool) for leaf in source.leaves}
    for indices in each:
        for leaf, samples in source.stored(indices):
            held[leaf.fingerprint][samples] = True
    return held


def held_views(source: Source, each: Iterable[Indices]) -> list[View]:
    """Return a view of each store on disk, with what lies in some of a source's samples."""
    masks, leaves = held_samples(source, each), {leaf.fingerprint: leaf for leaf in source.leaves}
    picks = {name: Listed(np.flatnonzero(mask), len(mask)) for name, mask in masks.items()}
    return [View(leaves[name]).picked(pick) for name, pick in picks.items()]


def held_lines(source: Source, each: Iterable[Indices]) -> dict[str, Array]:
    """Return by the hash of each input file how much of each line lies in some of a source's
    samples: 1, 0, or the share of a record's several samples.

    A store that names no inputs stands for a file, with a line for each sample.
    """
    samples = held_samples(source, each)
    lines: dict[str, Array] = {}
    for leaf in source.leaves:
        held = samples[leaf.fingerprint]
        by_file: list[tuple[str, Array]] = [(leaf.fingerprint, held.view(np.uint8))]
        if leaf.inputs:
            taken, made = np.zeros((2, leaf.lines.total), np.float32)
            for owners, numbers in all_origins(leaf, range(len(leaf.shards))):
                np.add.at(taken, numbers[held[owners]] - 1, np.float32(1))
                np.add.at(made, numbers - 1, np.float32(1))
            each_file = np.split(taken / made.clip(1), leaf.lines.edges[1:-1])
            by_file += zip(file_hashes(leaf), each_file, strict=True)
        for name, shares in by_file:
            lines[name] = np.maximum(shares, lines.get(name, 0))
    return lines


def file_hashes(store: Source) -> list[str]:
    """Name the content of each input. One that has no hash is known only to this store."""
    return [file.hash or digest(store.fingerprint, file.path) for file in store.inputs]


def _shared_line(store: Source) -> str:
    """A record gives several documents under --per-turn, or through a --record-fn."""
    seen, count = np.zeros(store.lines.total + 1, bool), len(store.shards)
    for _, lines in all_origins(store, range(0, count, -(-count // _SHARDS_LOOKED_AT))):
        lines = np.sort(lines)
        repeated = lines[seen[lines] | (np.diff(lines, append=0) == 0)]
        if len(repeated):
            file, line = store.lines.locate(int(repeated[0]) - 1)
            return f"{store.inputs[file].path}, line {line + 1} lies in several samples"
        seen[lines] = True
    return ""
