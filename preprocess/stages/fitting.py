"""Cut or drop documents so that they fit their rows, and account for every token."""

from typing import NamedTuple

import numpy as np

from h5store.errors import RecordError
from h5store.format.documents import Documents
from h5store.format.tokens import Tokens
from h5store.hashing import Indices
from h5store.packing import truncation
from h5store.packing.fit import Fit
from h5store.packing.rules import Marks
from h5store.preprocess.records.examples import Dropped, UnclearKey
from h5store.preprocess.stages.stats import Stats

NO_TARGET_AT_ALL = "none of its tokens is a target"


class Outcome(NamedTuple):
    documents: Documents
    numbers: Indices  # the place of each among those that were given
    rejected: list[tuple[int, RecordError]]  # by line; whoever lists these counts them as dropped
    stats: Stats


def fit_documents(documents: Documents, fit: Fit) -> Outcome:
    """Keep what fits of whole documents. Those to be split stay whole, for the packer."""
    lengths = np.stack([tokens.lengths for tokens in documents.sequences], axis=1)
    fitted = truncation.fit_lengths(fit, lengths, documents.marks)
    stats, rejected = Stats(), list[tuple[int, RecordError]]()
    for reason, dropped in fitted.dropped:
        stats.tokens_dropped[reason] += int(lengths[dropped].sum())
        excesses = (lengths[dropped] - fit.widths).max(axis=1).tolist()
        for line, excess in zip(documents.marks["line"][dropped].tolist(), excesses, strict=True):
            rejected.append((line, _rejection(fit, reason, excess)))

    numbers = np.flatnonzero(fitted.kept)
    long = int(fitted.long[numbers].sum())
    stats.counts["tokens_in"] += int(lengths.sum())
    stats.counts["documents"] += len(numbers)
    stats.counts["documents_split" if fit.overlong == "split" else "documents_truncated"] += long
    stats.tokens_dropped[truncation.TRUNCATED] += int(lengths[numbers].sum() - fitted.lengths.sum())
    kept = documents.take(numbers)
    if long and fit.overlong == "truncate":
        cut = (_truncate(fit, n, tokens, kept.marks) for n, tokens in enumerate(kept.sequences))
        kept = kept._replace(sequences=tuple(cut))
    return Outcome(kept, numbers, rejected, stats)


def _truncate(fit: Fit, sequence: int, tokens: Tokens, marks: Marks) -> Tokens:
    offsets, lengths = truncation.kept_runs(fit, sequence, tokens.lengths, marks)
    runs = tokens.runs((tokens.starts[:, None] + offsets).ravel(), lengths.ravel())
    return runs._replace(lengths=lengths.sum(axis=1))


def _rejection(fit: Fit, reason: str, excess: int) -> RecordError:
    if reason != truncation.OVERLONG or not fit.refuses_long:
        return Dropped(_message(reason, excess), reason)
    return UnclearKey(f"it is {_message(reason, excess)}. {fit.advice_on_long(flags=True)}", reason)


def _message(reason: str, excess: int) -> str:
    if reason == truncation.OVERLONG:
        return f"{excess:,} tokens longer than a row"
    if reason == truncation.IMAGE_CUT:
        return "the row would end before its last image does"
    if reason == truncation.SAME_SIDES:
        return "chosen and rejected are the same within the row"
    return "no target is left within the row" if excess > 0 else NO_TARGET_AT_ALL
