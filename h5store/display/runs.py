"""A sample's tokens as runs of text that are targets, context or padding."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5store.format.layouts import Layout
from h5store.format.runs import Array
from h5store.format.samples import Samples
from h5store.format.tokens import START, TARGET

Decode = Callable[[Sequence[int]], str]


class TokenRun(NamedTuple):
    """Neighbouring tokens of one kind."""

    kind: Literal["context", "target", "padding"]
    text: str
    tokens: int
    starts_document: bool


class RecordTokens(NamedTuple):
    """One sequence of one sample, without its padding."""

    name: str
    ids: Array
    targets: NDArray[np.bool_]
    starts: NDArray[np.bool_]  # where documents start
    padding: int


def sample_tokens(
    sample: Samples, layout: Layout, width: Sequence[int] | None
) -> list[RecordTokens]:
    """Return each token sequence of a single sample. A target is shown as its label."""
    sequences = []
    for number, (prefix, kind) in enumerate(layout.sequences):
        ids, flags, _ = sample.sequences[number]
        targets = (flags & TARGET) != 0 if kind == "masked" else np.full(len(ids), kind == "all")
        if sample.labels:
            ids = np.where(targets, sample.labels[number], ids)
        starts = ((flags & START) != 0) & layout.packable
        padding = max(0, width[number] - len(ids)) if width else 0
        sequences.append(RecordTokens(prefix.rstrip("_") or "input", ids, targets, starts, padding))
    return sequences


def runs_of(tokens: RecordTokens, decode: Decode | None) -> list[TokenRun]:
    """Cut a sequence where its targets or documents change. With no `decode`, the text is ids."""
    changes = tokens.starts.copy()
    changes[:1] = True
    changes[1:] |= tokens.targets[1:] != tokens.targets[:-1]
    runs = []
    for start, stop in pairwise([*np.flatnonzero(changes).tolist(), len(changes)]):
        text = _decoded(decode or _as_numbers, tokens.ids, start, stop)
        kind: Literal["target", "context"] = "target" if tokens.targets[start] else "context"
        runs.append(TokenRun(kind, text, stop - start, bool(tokens.starts[start])))
    if tokens.padding:
        runs.append(TokenRun("padding", "", tokens.padding, False))
    return runs


def _as_numbers(ids: Sequence[int]) -> str:
    return "".join(f"{token} " for token in ids)


def _decoded(decode: Decode, ids: Array, start: int, stop: int) -> str:
    """Decode with the tokens before, since many tokenizers drop a space at the start."""
    context = max(0, start - 4)
    before, whole = decode(ids[context:start].tolist()), decode(ids[context:stop].tolist())
    return whole[len(before) :] if whole.startswith(before) else decode(ids[start:stop].tolist())
