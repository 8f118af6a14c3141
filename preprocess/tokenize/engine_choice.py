"""Choose the fastest engine that gives a tokenizer's ids, and build it once a process."""

import contextlib
import threading

import orjson

from h5store.preprocess.tokenize.engines import (
    BytesEngine,
    BytesWithEosEngine,
    Engine,
    FastMismatch,
    TokenizersEngine,
)
from h5store.preprocess.tokenize.fast_bpe import FastBpeEngine
from h5store.preprocess.tokenize.tokenizer import Tokenizer
from h5store.preprocess.tokenize.word_cache import WordCacheEngine
from h5store.tokenizer import BYTES

_built: dict[tuple[str, bool, bool], Engine] = {}
_building = threading.Lock()


def engine_for(tokenizer: Tokenizer, fast: bool, as_text: bool, rendered: bool = False) -> Engine:
    """`rendered` text comes from a chat template."""
    if tokenizer.info.fingerprint == BYTES:
        return (BytesWithEosEngine if rendered else BytesEngine)(tokenizer, as_text)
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
    reference = _built.get((tokenizer.rules, False, as_text))
    if not isinstance(reference, TokenizersEngine):
        reference = TokenizersEngine(tokenizer, as_text, rules)
        _built[tokenizer.rules, False, as_text] = reference
    if not fast:
        return reference
    candidates = [FastBpeEngine] if rules["model"]["type"] == "BPE" else []
    for candidate in (*candidates, WordCacheEngine):
        with contextlib.suppress(FastMismatch):
            return candidate(reference, rules)
    return reference
