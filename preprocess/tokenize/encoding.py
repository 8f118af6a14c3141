"""From texts and their target spans to tokens and flags, in bounded memory."""

import contextlib
import os
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice, pairwise
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import orjson

from h5store.core.samples import TARGET, Tokens
from h5store.errors import RecordError
from h5store.preprocess.tokenize.engines import (
    BytesEngine,
    Engine,
    FastMismatch,
    Spans,
    TokenizersEngine,
    any_of,
    replace_sequences,
)
from h5store.preprocess.tokenize.fast_bpe import FastBpeEngine
from h5store.preprocess.tokenize.fast_words import FastWordsEngine
from h5store.preprocess.tokenize.tokenizer import Tokenizer
from h5store.tokenizer import BYTES

_CHUNK = 1 << 20  # characters; `tokenizers` takes over 100 bytes of memory for each
_CONTEXT = 1000
_CUTS = re.compile(r"(?<=\S)[ \n]|(?<=\w)[^\w\s]")
_SAMPLES, _SAMPLE = 4, 500  # checked in each block: so many texts, so many characters
# It keeps a special token's text from matching, and passes a template's JSON and quoting as it is.
_GUARD = "^zq8254qz^"
_T = TypeVar("_T")
_built: dict[tuple[str, bool, bool], Engine] = {}
_building = threading.Lock()


class Text(NamedTuple):
    """One sequence before it is tokenized."""

    text: Any  # a string, or Tokens where the record holds ids
    spans: Spans | None = None  # the characters that are targets; None for all
    rendered: bool = False  # by a chat template, which writes the special tokens itself


class Encoded(NamedTuple):
    tokens: Tokens
    failures: dict[int, RecordError]  # by number


class Encoder:
    """With `as_text`, a special token's text in the data stays text.

    The tokens in `tags` keep working in prompts, replies and chats. So does a text's own BOS, if
    the tokenizer adds none and `as_text` is None, its default.
    """

    def __init__(
        self, tokenizer: Tokenizer, fast: bool, as_text: bool | None, tags: Iterable[str] = ()
    ) -> None:
        self.tokenizer, self._fast, self.as_text = tokenizer, fast, as_text is not False
        self.engine = engine_for(tokenizer, fast, as_text=False)
        self._tags = frozenset(tags)
        keeps_bos = as_text is None and not tokenizer.around_text.before
        self._own_bos = tokenizer.bos if keeps_bos else ""
        self._pattern = any_of(tokenizer.controls)
        alike = groupby(sorted(tokenizer.controls), lambda control: control[:2])
        openings = [os.path.commonprefix(list(group)) for _, group in alike]
        self._openings = [(first, [*some]) for first, some in groupby(openings, lambda one: one[0])]

    def holds_control(self, value: object) -> bool:
        """Say whether any text within a value spells a special token."""
        try:  # JSON text is the quickest way to all the strings within
            text = value if isinstance(value, str) else orjson.dumps(value).decode()
        except TypeError:
            return True
        for first, openings in self._openings:  # `in` is many times faster than the pattern
            if first in text and any(opening in text for opening in openings):
                return self._pattern.search(text.replace('\\"', '"')) is not None
        return False

    def guarded(self, value: _T) -> _T:
        """Mark the special tokens' text within a value, before a template adds its own."""
        if not value or not self.as_text or not self.holds_control(value):
            return value
        if isinstance(value, dict):
            return cast(_T, {self.guarded(name): self.guarded(value[name]) for name in value})
        if isinstance(value, list):
            return cast(_T, list(map(self.guarded, value)))
        return cast(_T, self._pattern.sub(self._guard, value)) if isinstance(value, str) else value

    def _guard(self, token: re.Match[str]) -> str:
        return token[0] if token[0] in self._tags else f"{token[0][0]}{_GUARD}{token[0][1:]}"

    def encode(self, texts: Sequence[Text], target: bool = False) -> Encoded:
        """Encode texts that are all of one kind: ids, rendered, or neither."""
        if not isinstance(texts[0].text, str):
            return Encoded(Tokens.join([text.text for text in texts]), {})
        engine, strings = self.engine, [text.text for text in texts]
        literal = []  # the numbers of the texts in which a special token's text must stay text
        if texts[0].rendered:
            engine = engine_for(self.tokenizer, self._fast, as_text=False, rendered=True)
            literal = [number for number, text in enumerate(strings) if _GUARD in text]
        elif self.as_text and self.holds_control("\0".join(strings)):
            literal = [number for number, text in enumerate(strings) if self.holds_control(text)]
        spans = [text.spans or () for text in texts]
        for number in literal:
            strings[number], spans[number] = "", ()
        engine.check([_middle(text) for text in strings[:: -(-len(strings) // _SAMPLES)]])
        if texts[0].spans is None:
            tokens, failures = _in_chunks(engine, strings, target), {}
            tokens.flags.fill(TARGET)
        else:
            tokens = engine.encode(strings)
            failures = engine.mark_targets(strings, spans, tokens)
        redone = {}
        for number in literal:
            try:
                redone[number] = self._in_segments(engine, texts[number], target)
            except RecordError as error:
                failures[number] = error
        if redone:
            tokens = replace_sequences(tokens, list(redone), Tokens.join(list(redone.values())))
        return Encoded(tokens, failures)

    def _in_segments(self, engine: Engine, text: Text, target: bool) -> Tokens:
        """Encode the real special tokens as such, and what spells others between them as text."""
        whole: str = text.text
        edges = [len(whole[:at].replace(_GUARD, "")) for span in text.spans or () for at in span]
        parts, start = [], 0
        for segment, by in self._segments(engine, text):
            part = _in_chunks(by, [segment], target)
            part.flags.fill(TARGET if text.spans is None else 0)
            within = [min(max(at - start, 0), len(segment)) for at in edges]
            spans = [(a, b) for a, b in zip(within[::2], within[1::2], strict=True) if a < b]
            failures = by.mark_targets([segment], [spans], part)
            if failures:
                raise failures[0]
            parts.append(part)
            start += len(segment)
        return _as_one(parts)

    def _segments(self, engine: Engine, text: Text) -> Iterator[tuple[str, Engine]]:
        """Yield the stretches of a text in order, each with the engine that is to encode it."""
        bos = self._own_bos if text.text.startswith(self._own_bos) else ""
        real = self._pattern if text.rendered else any_of(() if text.spans is None else self._tags)
        pieces = ["", bos, *real.split(text.text[len(bos) :])]
        as_text = engine_for(self.tokenizer, fast=False, as_text=True)
        control_ids, usual = list(self.tokenizer.controls.values()), ""
        for number, piece in enumerate(pieces):
            plain = piece.replace(_GUARD, "")
            if number % 2 or not self.holds_control(plain):
                usual += plain
                continue
            yield usual, engine
            usual = ""
            # A Unigram model can spell a special token by itself, unless its text is cut in two.
            cuts = []
            if np.isin(_in_chunks(as_text, [plain], False).ids, control_ids).any():
                cuts = [token.start() + 1 for token in self._pattern.finditer(plain)]
            yield from ((plain[a:b], as_text) for a, b in pairwise([0, *cuts, len(plain)]))
        yield usual, engine


def without_bos_eos(text: Text, tokenizer: Tokenizer, adds_eos: bool) -> Text:
    special = tokenizer.around_text
    bos = tokenizer.spelled(special.before)
    eos = tokenizer.spelled(special.after + special.eos if adds_eos else special.after)
    whole: str = text.text
    start, stop = 0, len(whole)
    while bos and whole[start:].lstrip().startswith(bos):
        start = whole.index(bos, start) + len(bos)
    while eos and whole[start:stop].rstrip().endswith(eos):
        stop = whole.rindex(eos, start, stop)
    if text.spans is None:
        return text._replace(text=whole[start:stop])
    spans = [(max(first, start) - start, min(last, stop) - start) for first, last in text.spans]
    return text._replace(text=whole[start:stop], spans=[(a, b) for a, b in spans if a < b])


def engine_for(tokenizer: Tokenizer, fast: bool, as_text: bool, rendered: bool = False) -> Engine:
    """`rendered` text comes from a chat template."""
    if tokenizer.info.fingerprint == BYTES:
        return BytesEngine(tokenizer, as_text=not rendered)  # only a template writes its EOS
    with _building:
        for old in [key for key in _built if key[0] != tokenizer.rules]:
            del _built[old]
        key = tokenizer.rules, fast, as_text
        if key not in _built:
            _built[key] = _build(tokenizer, fast, as_text)
        return _built[key]


def _build(tokenizer: Tokenizer, fast: bool, as_text: bool) -> Engine:
    if not tokenizer.source:
        return Engine(tokenizer, as_text)
    rules = orjson.loads(tokenizer.source)
    reference = TokenizersEngine(tokenizer, as_text, rules)
    if fast:
        candidate = FastBpeEngine if rules["model"]["type"] == "BPE" else FastWordsEngine
        with contextlib.suppress(FastMismatch):
            return candidate(reference, rules)
    return reference


def _as_one(parts: list[Tokens]) -> Tokens:
    return Tokens.join(parts)._replace(lengths=np.array([sum(len(part.ids) for part in parts)]))


def _middle(text: str) -> str:
    start = max(0, (len(text) - _SAMPLE) // 2)
    return text[start : start + _SAMPLE]


def _in_chunks(engine: Engine, texts: list[str], target: bool) -> Tokens:
    parts = []
    for is_huge, run in groupby(texts, lambda text: len(text) > 2 * _CHUNK):
        if not is_huge:
            parts.append(engine.encode(list(run), target))
            continue
        for text in run:
            parts.append(_as_one([engine.encode([one], target) for one in _chunks(engine, text)]))
    return Tokens.join(parts)


def _chunks(engine: Engine, text: str) -> Iterator[str]:
    """Cut a huge text only where the ids around the cut stay the same."""
    start = 0
    for near in range(_CHUNK, len(text) - _CHUNK, _CHUNK):
        for cut in islice(_CUTS.finditer(text, near, near + _CHUNK // 2), 20):
            skipped = _skipped_at_cut(engine, text, cut.start())
            if skipped is not None:
                yield text[start : cut.start()]
                start = cut.start() + skipped
                break
    yield text[start:]


def _skipped_at_cut(engine: Engine, text: str, at: int) -> int | None:
    """Return how many characters a cut must leave out to keep the ids; None if it cannot."""
    before, after = text[at - _CONTEXT : at], text[at : at + _CONTEXT]
    engine.check([before + after])
    whole = engine.encode([before + after]).ids
    for skipped in (0, 1):  # some tokenizers put a space before every text
        if np.array_equal(engine.encode([before, after[skipped:]]).ids, whole):
            return skipped
    return None
