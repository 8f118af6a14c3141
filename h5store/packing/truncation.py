"""What is kept of each document, and which documents are dropped, from lengths and marks."""

from typing import NamedTuple

import numpy as np

from h5store.core.runs import Mask, Runs
from h5store.core.schema import LAYOUTS
from h5store.hashing import Indices
from h5store.packing.fit import FIRST_DIFFERENCE, FIRST_TARGET, IMAGE_END, SEAM, WRAPPED, Fit, Marks

# Why tokens are left out
EMPTY, OVERLONG, TRUNCATED = "empty", "longer than a row", "cut off"
NO_TARGET, SAME_SIDES, IMAGE_CUT = "no target", "both sides are the same", "an image would be cut"

MOST_RUNS = 5  # two texts, and the special tokens around them


class Fitted(NamedTuple):
    lengths: Indices  # [documents, sequences]: the tokens that are kept, 0 if it is dropped
    kept: Mask
    long: Mask  # it did not fit as it was
    dropped: list[tuple[str, Indices]]  # reasons and their documents, in the order of the checks


def fit_lengths(fit: Fit, lengths: Indices, marks: Marks) -> Fitted:
    """Decide the fate of documents whose lengths are given as [documents, sequences]."""
    long = (lengths - fit.widths).max(axis=1) > 0
    kept = np.ones(len(lengths), bool)
    dropped = []

    def drop(which: Mask, reason: str) -> None:
        numbers = np.flatnonzero(which & kept)
        if len(numbers):
            dropped.append((reason, numbers))
            kept[numbers] = False

    if fit.overlong == "drop":
        drop(long, OVERLONG)
    elif fit.overlong == "truncate" and long.any():
        runs = [kept_runs(fit, number, whole, marks) for number, whole in enumerate(lengths.T)]
        lengths = np.stack([some.lengths.sum(axis=1) for some in runs], axis=1)
    # Documents with images, masks or two sides keep their start, so one place decides each check.
    if IMAGE_END in marks:
        drop(marks[IMAGE_END] > lengths[:, 0], IMAGE_CUT)
    for number, prefix in enumerate(LAYOUTS[fit.layout].prefixes):
        if prefix + FIRST_TARGET in marks:
            drop(marks[prefix + FIRST_TARGET] >= lengths[:, number], NO_TARGET)
    if FIRST_DIFFERENCE in marks:
        chosen, rejected = lengths.T
        drop((chosen == rejected) & (chosen <= marks[FIRST_DIFFERENCE]), SAME_SIDES)
    return Fitted(lengths * kept[:, None], kept, long, dropped)


def kept_runs(fit: Fit, sequence: int, lengths: Indices, marks: Marks) -> Runs:
    """Return what truncation keeps of one sequence of each document: all of it, if it fits.

    The runs are [documents, runs], in order, and some are empty.
    """
    if fit.rules.pair:
        runs = _pair_runs(fit, lengths, marks[SEAM].astype(np.int64))
    else:
        wrapped = marks[WRAPPED] > 0 if WRAPPED in marks else np.ones(len(lengths), bool)
        runs = _text_runs(fit, sequence, lengths, wrapped)
    fits = lengths <= fit.widths[sequence]
    runs.starts[fits], runs.lengths[fits] = 0, 0
    runs.lengths[fits, 0] = lengths[fits]
    for later in range(runs.starts.shape[1] - 1, 0, -1):  # join runs that touch
        ends = runs.starts[:, later - 1] + runs.lengths[:, later - 1]
        touch = ends == runs.starts[:, later]
        runs.lengths[touch, later - 1] += runs.lengths[touch, later]
        runs.lengths[touch, later] = 0
    return runs


def slice_runs(runs: Runs, skipped: Indices, most: Indices) -> Runs:
    """Leave out the first `skipped` tokens of each document's runs, and keep `most` at most."""
    ends = np.cumsum(runs.lengths, axis=1)
    begins = ends - runs.lengths
    lows = np.maximum(begins, skipped[:, None])
    highs = np.minimum(ends, (skipped + most)[:, None])
    return Runs(runs.starts + lows - begins, np.maximum(highs - lows, 0))


def _text_runs(fit: Fit, sequence: int, lengths: Indices, wrapped: Mask) -> Runs:
    """Keep what the tokenizer's own truncation keeps. A cut answer is not taught to end."""
    before, after, eos = (wrapped * count for count in fit.rules.around(sequence))
    text = lengths - before - after - eos
    if fit.rules.supervised:
        after = np.zeros_like(after)
    kept = np.minimum(text, fit.widths[sequence] - before - after)
    skipped = (text - kept) * (fit.rules.keeps_end and not fit.rules.supervised)
    return _runs((0, before), (before + skipped, kept), (before + text, after))


def _pair_runs(fit: Fit, lengths: Indices, first: Indices) -> Runs:
    """Take from the longer text first, as transformers does."""
    assert fit.rules.pair
    before, between, after = fit.rules.pair
    second = lengths - first - before - between - after
    room = fit.widths[0] - before - between - after
    shorter = np.minimum(np.minimum(first, second), room // 2)
    longer = np.minimum(np.maximum(first, second), room - shorter)
    first_kept = np.where(first > second, longer, shorter)
    second_kept = np.where(first > second, shorter, longer)
    second_start = before + first + between
    return _runs(
        (0, before),
        (before + (first - first_kept) * fit.rules.keeps_end, first_kept),
        (before + first, between),
        (second_start + (second - second_kept) * fit.rules.keeps_end, second_kept),
        (second_start + second, after),
    )


def _runs(*runs: tuple[Indices | int, Indices | int]) -> Runs:
    values = np.broadcast_arrays(*(value for run in runs for value in run))
    return Runs(np.stack(values[::2], axis=1), np.stack(values[1::2], axis=1))
