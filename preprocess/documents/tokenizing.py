"""From a block of examples to documents that fit their rows, with every token accounted for."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from h5store.core.runs import Mask
from h5store.core.samples import SECOND, TARGET, Samples, Tokens
from h5store.core.schema import LAYOUTS
from h5store.errors import RecordError
from h5store.hashing import Indices
from h5store.packing import fit as marked
from h5store.packing import truncation
from h5store.packing.fit import Fit, Marks, Rules
from h5store.packing.losses import Stats
from h5store.preprocess.records.examples import Dropped, Example, UnclearKey
from h5store.preprocess.tokenize.encoding import Encoder, Text
from h5store.preprocess.tokenize.tokenizer import SpecialTokens, Tokenizer


class Outcome(NamedTuple):
    documents: Samples
    numbers: Indices  # the place of each among those that were given
    rejected: list[tuple[int, RecordError]]  # by line; whoever lists these counts them as dropped
    stats: Stats


def rules_for(tokenizer: Tokenizer, layout: str, plain: bool, pair: bool = False) -> Rules:
    """Return the rules of documents that this tokenizer makes. `plain` text has no mask."""
    between = None
    if pair:
        assert tokenizer.around_pair
        first, middle, last = map(len, tokenizer.around_pair.parts)
        between = first, middle, last
    special = _special_tokens(tokenizer, layout)
    return Rules(
        splittable=plain,
        supervised=not plain and LAYOUTS[layout].next_token,
        keeps_end=tokenizer.keeps_end,
        special=tuple((len(some.before), len(some.after), len(some.eos)) for some in special),
        pair=between,
    )


def to_documents(
    examples: Sequence[Example],
    lines: Sequence[int],
    encoder: Encoder,
    fit: Fit,
    image_token_id: int | None = None,
) -> Outcome:
    """Tokenize examples and fit them. Under `Fit.unlimited`, the documents stay whole."""
    layout = LAYOUTS[fit.layout]
    columns = [[example.texts[n] for example in examples] for n in range(len(examples[0].texts))]
    bare, failures = [], dict[int, RecordError]()
    for number, texts in enumerate(columns):
        is_target = layout.has_target_sequence and number == 1
        tokens, failed = _encode(texts, encoder, is_target)
        bare.append(tokens)
        failures |= failed
    if image_token_id is not None:
        failures = _wrong_slots(bare[0], examples, image_token_id) | failures

    if fit.rules.pair:
        empty = (bare[0].lengths == 0) & (bare[1].lengths == 0)
        marks = {marked.SEAM: bare[0].lengths}
        sequences = [_join_pair(bare[0], bare[1], encoder.tokenizer)]
    else:
        empty = np.any([tokens.lengths == 0 for tokens in bare], axis=0)
        wrapped = np.array([not text.rendered for text in columns[0]])
        marks = {marked.WRAPPED: wrapped.astype(np.int64)}
        special = _special_tokens(encoder.tokenizer, fit.layout)
        sequences = [
            _wrap(tokens, wrapped, some, fit.rules.supervised)
            for tokens, some in zip(bare, special, strict=True)
        ]
    marks |= _marks(sequences, fit, image_token_id)
    marks["line"] = np.array(lines, np.int64)
    if layout.labelled:
        marks["label"] = np.array([example.label for example in examples], np.int64)
    images = [example.images for example in examples] if image_token_id is not None else []

    good = np.ones(len(examples), bool)
    good[list(failures)] = False
    numbers = np.flatnonzero(good & ~empty)
    # One pass drops for every reason, so that a record is listed under the first that applies.
    outcome = fit_documents(Samples(tuple(sequences), marks, images, {}).take(numbers), fit)
    outcome.stats.dropped[truncation.EMPTY] += int((good & empty).sum())
    bad = [(lines[number], error) for number, error in sorted(failures.items())]
    return outcome._replace(numbers=numbers[outcome.numbers], rejected=bad + outcome.rejected)


def _encode(
    texts: list[Text], encoder: Encoder, target: bool
) -> tuple[Tokens, dict[int, RecordError]]:
    """Return the ids with no special tokens, and the failures by number."""
    parts, done, failures = [], 0, {}
    for _, run in groupby(texts, attrgetter("rendered")):
        tokens, failed = encoder.encode(list(run), target)
        failures.update({done + number: error for number, error in failed.items()})
        parts.append(tokens)
        done += len(tokens.lengths)
    return Tokens.join(parts), failures


def _wrong_slots(tokens: Tokens, examples: Sequence[Example], slot: int) -> dict[int, RecordError]:
    error = RecordError("the image token does not stay one token here", "tags and images differ")
    wrong = tokens.each(tokens.ids == slot) != [example.slots for example in examples]
    return dict.fromkeys(np.flatnonzero(wrong).tolist(), error)


def _special_tokens(tokenizer: Tokenizer, layout: str) -> list[SpecialTokens]:
    if LAYOUTS[layout].open_ended:
        return [SpecialTokens(tokenizer.around_text.before)]
    by_targets = {
        "masked": tokenizer.around_text,
        "all": tokenizer.around_target,
        # An input that is only read needs no EOS.
        "none": SpecialTokens(tokenizer.around_text.before, tokenizer.around_text.after),
    }
    return [by_targets[sequence.targets] for sequence in LAYOUTS[layout].sequences]


def _wrap(bare: Tokens, which: Mask, special: SpecialTokens, supervised: bool) -> Tokens:
    ending = special.after + special.eos
    flags = [0 if supervised else TARGET] * len(special.before) + [TARGET] * len(ending)
    return bare.wrapped(which, special.before, ending, flags)


def _join_pair(first: Tokens, second: Tokens, tokenizer: Tokenizer) -> Tokens:
    assert tokenizer.around_pair
    parts, types = tokenizer.around_pair.parts, tokenizer.around_pair.types
    first.flags[:], second.flags[:] = types[1][0] * SECOND, types[3][0] * SECOND
    every = np.ones(len(first.lengths), bool)
    first = first.wrapped(every, parts[0], parts[1], np.array(types[0] + types[2], int) * SECOND)
    second = second.wrapped(every, (), parts[2], np.array(types[4], int) * SECOND)
    in_turn = np.arange(2 * len(every)).reshape(2, -1).T.ravel()
    joined = Tokens.join([first, second]).take(in_turn)
    return joined._replace(lengths=first.lengths + second.lengths)


def _marks(sequences: list[Tokens], fit: Fit, image_token_id: int | None) -> dict[str, Indices]:
    marks = {}
    if image_token_id is not None:
        marks[marked.IMAGE_END] = _image_ends(sequences[0], image_token_id)
    if fit.rules.supervised:
        for prefix, tokens in zip(LAYOUTS[fit.layout].prefixes, sequences, strict=True):
            marks[prefix + marked.FIRST_TARGET] = _first_targets(tokens)
    if LAYOUTS[fit.layout].paired:
        shared = np.minimum(sequences[0].lengths, sequences[1].lengths)
        chosen, rejected = (side.runs(side.starts, shared) for side in sequences)
        differences = np.flatnonzero(chosen.ids != rejected.ids)
        marks[marked.FIRST_DIFFERENCE] = _first_place(differences, chosen, 0)
    return marks


def _first_targets(tokens: Tokens) -> Indices:
    # A sequence's first token does not count: nothing comes before it to predict it.
    return _first_place(np.flatnonzero((tokens.flags & TARGET) > 0), tokens, 1)


def _first_place(places: Indices, tokens: Tokens, least: int) -> Indices:
    """Return each sequence's first offset among the flat `places`, or else its length."""
    starts = tokens.starts
    following = np.append(places, len(tokens.ids))[np.searchsorted(places, starts + least)]
    offsets: Indices = np.minimum(following - starts, tokens.lengths)
    return offsets


def _image_ends(tokens: Tokens, image_token_id: int) -> Indices:
    ends = np.append(0, np.flatnonzero(tokens.ids == image_token_id) + 1)
    last = ends[np.searchsorted(ends, np.cumsum(tokens.lengths), "right") - 1]
    offsets: Indices = np.maximum(last - tokens.starts, 0)
    return offsets


def fit_documents(documents: Samples, fit: Fit) -> Outcome:
    """Keep what fits of whole documents. Those to be split stay whole, for the packer."""
    lengths = np.stack([tokens.lengths for tokens in documents.sequences], axis=1)
    fitted = truncation.fit_lengths(fit, lengths, documents.marks)
    stats, rejected = Stats(), list[tuple[int, RecordError]]()
    for reason, dropped in fitted.dropped:
        excesses = (lengths[dropped] - fit.widths).max(axis=1).tolist()
        if reason == truncation.NO_TARGET:
            stats.counts["without_any_target"] += sum(excess <= 0 for excess in excesses)
        for line, excess in zip(documents.marks["line"][dropped].tolist(), excesses, strict=True):
            rejected.append((line, _rejection(fit, reason, excess)))

    numbers = np.flatnonzero(fitted.kept)
    stats.counts.update(tokens_in=int(lengths.sum()), documents=len(numbers))
    stats.count_cuts(fit, lengths, fitted)
    kept = documents.take(numbers)
    if stats.counts["documents_truncated"]:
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
    return "no target is left within the row" if excess > 0 else "none of its tokens is a target"
