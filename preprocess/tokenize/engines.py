"""The reference libraries that turn text into ids. None of them adds special tokens."""

import contextlib
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np
import orjson

from h5store.core.samples import TARGET, Ids, Tokens
from h5store.errors import RecordError
from h5store.preprocess.tokenize.tokenizer import Tokenizer
from h5store.tokenizer import BYTES, BYTES_EOS, BYTES_EOS_TEXT

Spans = Sequence[tuple[int, int]]
TokenizerJson = dict[str, Any]  # a parsed tokenizer.json, or an object within it
SPACE = "\u2581"  # how SentencePiece writes a space


class FastMismatch(Exception):
    """A fast engine failed, or gave other ids than `tokenizers`."""


@contextlib.contextmanager
def panics_as_mismatch() -> Iterator[None]:
    """Around a fast library, which may be missing, refuse the rules, or fail on a text."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        raise FastMismatch from error


class Engine:
    """transformers' own object: slow, and right for any tokenizer."""

    name = "transformers"

    def __init__(self, tokenizer: Tokenizer, as_text: bool) -> None:
        self.tokenizer, self.as_text = tokenizer, as_text
        self._lock = threading.Lock()
        if tokenizer.unigram_model:
            model = _exact_unigram(orjson.loads(tokenizer.unigram_model))
            tokenizer.whole.backend_tokenizer.model = model

    def encode(self, texts: list[str], target: bool = False) -> Tokens:
        options = {"split_special_tokens": True} if self.as_text else {}
        given = {"text_target" if target else "text": texts}
        with self._lock:
            encoded = self.tokenizer.whole(
                **given, add_special_tokens=False, verbose=False, **options
            )
        return _flat(encoded["input_ids"])

    def check(self, texts: list[str]) -> None:
        """Raise FastMismatch unless these texts get transformers' ids."""

    def mark_targets(
        self, texts: list[str], spans: Sequence[Spans], tokens: Tokens
    ) -> dict[int, RecordError]:
        """Flag the tokens that overlap each text's spans. Return the failures, by number."""
        starts, lengths, failures = tokens.starts.tolist(), tokens.lengths.tolist(), {}
        for number in compress(range(len(texts)), spans):
            start = starts[number]
            ids = tokens.ids[start : start + lengths[number]]
            try:
                located = self.locate(texts[number], ids, spans[number])
            except RecordError as error:
                failures[number] = error
                continue
            for first, last in located:
                tokens.flags[start + first : start + last] = TARGET
        return failures

    def locate(self, text: str, ids: Ids, spans: Spans) -> Spans:
        """Find the tokens that overlap each span of characters, here by encoding prefixes."""
        edges = []
        for number, edge in enumerate(chain(*spans)):
            prefix = self.encode([text[:edge]]).ids[: len(ids)]
            same = int(np.argmin(np.append(prefix == ids[: len(prefix)], False)))
            if same < len(prefix) and number % 2:
                raise RecordError(
                    "this tokenizer cannot tell where a reply ends", "no certain mask"
                )
            edges.append(same)
        return list(zip(edges[::2], edges[1::2], strict=True))


class BytesEngine(Engine):
    name = BYTES

    def encode(self, texts: list[str], target: bool = False) -> Tokens:
        data = [text.encode() for text in texts]
        if not self.as_text:  # no UTF-8 holds the byte 0xFF
            data = [item.replace(BYTES_EOS_TEXT.encode(), b"\xff") for item in data]
        tokens = Tokens.of(np.frombuffer(b"".join(data), np.uint8), list(map(len, data)))
        tokens.ids[tokens.ids == 0xFF] = BYTES_EOS
        return tokens


class TokenizersEngine(Engine):
    """Hugging Face's `tokenizers`, on which transformers' own object runs."""

    name = "tokenizers"

    def __init__(self, tokenizer: Tokenizer, as_text: bool, rules: TokenizerJson) -> None:
        super().__init__(tokenizer, as_text)
        self.backend = _backend(tokenizer, rules)
        self.backend.encode_special_tokens = as_text

    def encode(self, texts: list[str], target: bool = False) -> Tokens:
        return _flat([one.ids for one in self.backend.encode_batch_fast(texts, False, False)])

    def locate(self, text: str, ids: Ids, spans: Spans) -> Spans:
        encoded = self.backend.encode(text, add_special_tokens=False)
        if not np.array_equal(encoded.ids, ids):
            raise FastMismatch
        starts, stops = np.array(encoded.offsets, np.int64).reshape(-1, 2).T
        stops = np.maximum(stops, starts + 1)
        return [(int(stops.searchsorted(a + 1)), int(starts.searchsorted(b))) for a, b in spans]


class FastEngine(Engine):
    """A faster way to the ids of a reference engine, which checks it and takes the hard texts."""

    def __init__(self, reference: TokenizersEngine) -> None:
        super().__init__(reference.tokenizer, reference.as_text)
        self.reference = reference

    def check(self, texts: list[str]) -> None:
        if not self._agrees(texts, self.encode(texts)):
            raise FastMismatch

    def _agrees(self, texts: list[str], fast: Tokens) -> bool:
        slow = self.reference.encode(texts)
        return np.array_equal(fast.ids, slow.ids) and np.array_equal(fast.lengths, slow.lengths)

    def locate(self, text: str, ids: Ids, spans: Spans) -> Spans:
        return self.reference.locate(text, ids, spans)

    def _redo(self, texts: list[str], tokens: Tokens, hard: list[int]) -> Tokens:
        """Replace the ids of the hard texts, chosen by number, with the reference's."""
        if not hard:
            return tokens
        return replace_sequences(tokens, hard, self.reference.encode([texts[n] for n in hard]))


def replace_sequences(tokens: Tokens, numbers: list[int], others: Tokens) -> Tokens:
    order = np.arange(len(tokens.lengths))
    order[numbers] = len(tokens.lengths) + np.arange(len(numbers))
    return Tokens.join([tokens, others]).take(order)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Match, as one group, the longest of the texts."""
    return re.compile(f"({'|'.join(map(re.escape, sorted(texts, key=len)[::-1])) or '(?!)'})")


def normalizers_of(rules: TokenizerJson) -> list[TokenizerJson]:
    normalizer = rules["normalizer"]
    return normalizer.get("normalizers", [normalizer]) if normalizer else []


def _backend(tokenizer: Tokenizer, rules: TokenizerJson) -> Any:
    import tokenizers

    if rules["model"]["type"] != "Unigram":
        return tokenizers.Tokenizer.from_str(tokenizer.source)
    # A stand-in that gives the added tokens their ids spares building the real model twice.
    added = {token["content"]: token["id"] for token in rules["added_tokens"]}
    stand_in = {"type": "WordLevel", "vocab": added, "unk_token": ""}
    backend = tokenizers.Tokenizer.from_str(orjson.dumps(rules | {"model": stand_in}).decode())
    backend.model = tokenizer.loaded_unigram or _exact_unigram(rules["model"])
    return backend


def _exact_unigram(model: TokenizerJson) -> Any:
    """`tokenizers` reads the last digit of some scores wrongly from JSON, which breaks ties."""
    from tokenizers.models import Unigram

    vocabulary = [(piece, score) for piece, score in model["vocab"]]
    return Unigram(vocabulary, model["unk_id"], model.get("byte_fallback", False))


def _flat(lists: list[list[int]]) -> Tokens:
    lengths = list(map(len, lists))
    return Tokens.of(np.fromiter(chain.from_iterable(lists), np.uint32, sum(lengths)), lengths)
