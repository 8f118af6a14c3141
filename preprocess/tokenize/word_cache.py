"""Tokenize each word once, where white space always separates tokens: BERT, T5, XLM-R."""

import re
import string
import unicodedata
from array import array
from itertools import chain

import numpy as np

from h5store.core.samples import Tokens
from h5store.preprocess.tokenize.engines import (
    FastEngine,
    FastMismatch,
    TokenizerJson,
    TokenizersEngine,
    normalizers_of,
)
from h5store.tokenizer import PROBE

_SEPARATORS = " \t\n\r"
# What these do to a word does not depend on the words around it.
_NORMALIZERS = {"BertNormalizer", "Lowercase", "StripAccents", "Strip", "Precompiled"}
_NORMALIZERS |= {"NFC", "NFD", "NFKC", "NFKD"}
_SQUEEZE_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
_LATER_STEPS = {*_SPLITTERS, "Punctuation", "Digits"}
# Beside marks and format characters, these form one grapheme with a space next to them.
_JOINERS = frozenset("\u0d4e\u0e33\u0eb3\uff9e\uff9f") | set(map(chr, range(0x1F3FB, 0x1F400)))
_PUNCTUATION = re.escape(string.punctuation).encode()
_PIECE = re.compile(b"[%s]|[^%s]+" % (_PUNCTUATION, _PUNCTUATION))
_MAX_BYTES, _BYTES_AN_ENTRY = 64 << 20, 130


class WordCacheEngine(FastEngine):
    name = "tokenizers"

    def __init__(self, reference: TokenizersEngine, rules: TokenizerJson) -> None:
        """Raise FastMismatch if a word's ids may depend on its neighbours."""
        super().__init__(reference)
        if not _words_are_independent(rules):
            raise FastMismatch
        self._by_grapheme = "Precompiled" in {step["type"] for step in normalizers_of(rules)}
        self._cuts_at_punctuation = rules["pre_tokenizer"]["type"] == "BertPreTokenizer" and all(
            step["type"] == "BertNormalizer" for step in normalizers_of(rules)
        )
        self._added_tokens = _added_token_pattern(rules)
        self._ids: dict[bytes, bytes] = {}  # uint32s, which bytes.join puts together fastest
        self._size = 0
        added = [token["content"] for token in rules["added_tokens"][:300]]
        self.check([*PROBE, *(f"a{space}b{space}{space}c" for space in _SEPARATORS)])
        self.check([f"a {token} b{token}\n {token}{token}" for token in added])

    def encode(self, texts: list[str], target: bool = False) -> Tokens:
        if self._size > _MAX_BYTES:
            self._ids, self._size = {}, 0
        known = self._ids  # another thread may start a new cache meanwhile
        # bytes.split() also cuts at these two, which some normalizers delete.
        hard = {number for number, text in enumerate(texts) if "\v" in text or "\f" in text}
        words = [text.encode().split() for text in texts]
        new = set(chain.from_iterable(words)).difference(known)
        dependent = set(filter(_may_join_a_space, new)) if self._by_grapheme else set()
        if dependent:
            hard |= {number for number, some in enumerate(words) if not dependent.isdisjoint(some)}
        for number in hard:
            words[number] = []
        self._learn(new - dependent, known)
        encoded = [b"".join(map(known.__getitem__, some)) for some in words]
        ids = np.frombuffer(b"".join(encoded), np.uint32)
        tokens = Tokens.of(ids, [len(one) // ids.itemsize for one in encoded])
        return self._redo(texts, tokens, hard.__contains__)

    def _learn(self, words: set[bytes], known: dict[bytes, bytes]) -> None:
        compounds = {}
        if self._cuts_at_punctuation:  # so `word,` and `(word)` need no more than `word`
            candidates = (word for word in words if not word.isalnum() and word.isascii())
            compounds = {
                word: _PIECE.findall(word)
                for word in candidates
                if not self._added_tokens.search(word)
            }
        pieces = set(chain.from_iterable(compounds.values())).difference(known)
        unknown = list(words.difference(compounds) | pieces)
        texts = [word.decode() for word in unknown]
        encodings = self.reference.backend.encode_batch_fast(texts, False, False)
        ids = [array("I", encoding.ids).tobytes() for encoding in encodings]
        known.update(zip(unknown, ids, strict=True))
        for word, its_pieces in compounds.items():
            known[word] = b"".join(map(known.__getitem__, its_pieces))
        learned = words | pieces
        self._size += _BYTES_AN_ENTRY * len(learned) + 5 * sum(map(len, learned))


def _added_token_pattern(rules: TokenizerJson) -> re.Pattern[bytes]:
    """Match every ASCII word in which the reference may find an added token."""
    tokens = rules["added_tokens"]
    if any(token["normalized"] or token["single_word"] for token in tokens):
        return re.compile(b"")
    return re.compile(b"|".join(re.escape(token["content"].encode()) for token in tokens) or b"$^")


def _words_are_independent(rules: TokenizerJson) -> bool:
    if not rules["pre_tokenizer"] or rules["model"].get("dropout"):
        return False
    first, *later = rules["pre_tokenizer"].get("pretokenizers") or [rules["pre_tokenizer"]]
    if first["type"] not in _SPLITTERS:
        return False
    for step in later:
        if step["type"] not in _LATER_STEPS and step.get("prepend_scheme") != "always":
            return False
    for step in normalizers_of(rules):
        if step["type"] not in _NORMALIZERS and step != _SQUEEZE_SPACES:
            return False
    # A normalizer may turn other characters of an added token into spaces.
    contents = (unicodedata.normalize("NFKC", one["content"]) for one in rules["added_tokens"])
    return not any(character.isspace() for content in contents for character in content)


def _may_join_a_space(word: bytes) -> bool:
    """SentencePiece's normalizer works on graphemes, and a space can be part of one."""
    if word.isascii():
        return False
    text = word.decode()
    if text[0] in _JOINERS or text[-1] == "\u0d4e":
        return True
    return unicodedata.category(text[0])[0] in "MC" or unicodedata.category(text[-1])[0] == "C"
