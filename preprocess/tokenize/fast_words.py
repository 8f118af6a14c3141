"""WordPiece (BERT) and Unigram (T5, XLM-R) by `tokie`, on the text where it is exact.

White space always separates these tokenizers' tokens. So a text is cut into stretches, and only
a stretch that tokie may get wrong goes to `tokenizers`.
"""

import re
import tempfile
import unicodedata
from itertools import chain
from typing import Any

import numpy as np
import orjson

from h5store.core.samples import Tokens
from h5store.preprocess.tokenize.engines import (
    SPACE,
    FastEngine,
    FastMismatch,
    TokenizerJson,
    TokenizersEngine,
    any_of,
    normalizers_of,
    panics_as_mismatch,
)
from h5store.tokenizer import PROBE

# In characters. From 64 KiB on, tokie cuts a text for its threads, even within a word.
_USUAL, _LONGEST = 4000, 16_000
_STRETCH = re.compile(rf".{{1,{_USUAL}}}(?=[ \n]|\Z)|.[^ \n]*", re.DOTALL)
_RENEWAL = 64 << 20  # characters, after which tokie is loaded anew: its cache of words only grows
# A character is tried in a word, alone, and where it may join a neighbour that is normalized.
_CONTEXTS = ("a{0}a {0} {0}a", "\xaa{0} {0}\u0301")
_DELETE = "\x7f"  # tokie's BERT normalizer leaves it in ASCII text
_METASPACE = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always", "split": True}
_WORDS_WITH_SPACE = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, _METASPACE]}


class FastWordsEngine(FastEngine):
    name = "tokie"

    def __init__(self, reference: TokenizersEngine, rules: TokenizerJson) -> None:
        """Raise FastMismatch if tokie cannot give this tokenizer's ids."""
        super().__init__(reference)
        model, tokens = rules["model"], rules["added_tokens"]
        added = [token["content"] for token in tokens]
        has_spaces = re.search(r"\s", unicodedata.normalize("NFKC", "".join(added)))
        if has_spaces or not _splits_at_spaces(rules):
            raise FastMismatch
        # An added token makes a stretch hard. tokie only has to find those in normalized text.
        self._added = any_of(added)
        normalized = [token | {"single_word": False} for token in tokens if token["normalized"]]
        new_ids = range(len(model["vocab"]), self.tokenizer.info.vocab_size)
        self._hard_ids = [*new_ids, *(token["id"] for token in normalized)]
        if model["type"] == "Unigram":
            if normalized:  # tokie would find them only at the start of a word
                raise FastMismatch
            model, sums_are_exact = _with_whole_scores(model, added)
            if not sums_are_exact:  # tokie scores an unknown character otherwise, which breaks ties
                self._hard_ids.append(model["unk_id"])
        self._rules = orjson.dumps(rules | {"added_tokens": normalized, "model": model})
        self._tried, self._wrong = set[str](), set[str]()  # characters
        self._load()
        singles = [*map(chr, range(128)), *added, *map(str.swapcase, added)]
        self.check([probe for one in singles for probe in (f"a{one}b", f"a {one} b")])
        self.check([*PROBE, *(f"word{space}" * (_USUAL // 4) for space in " \n")])

    def _load(self) -> None:
        with panics_as_mismatch(), tempfile.NamedTemporaryFile() as file:
            import tokie

            file.write(self._rules)
            file.flush()
            self._fast: Any = tokie.Tokenizer.from_json(file.name)  # its stubs lack a method
        self._characters = 0

    def encode(self, texts: list[str], target: bool = False) -> Tokens:
        if self._characters > _RENEWAL:
            self._load()
        self._characters += sum(map(len, texts))
        by_text = [_STRETCH.findall(text) if len(text) > _USUAL else [text] for text in texts]
        stretches = list(chain.from_iterable(by_text))
        tokens = self._by_tokie([one if self._is_easy(one) else "" for one in stretches])
        # Where a blank stretch should have no token, tokie may give one.
        hard = (tokens.lengths <= 1) | (tokens.each(np.isin(tokens.ids, self._hard_ids)) > 0)
        tokens = self._redo(stretches, tokens, np.flatnonzero(hard).tolist())
        firsts = np.cumsum([0, *map(len, by_text[:-1])])
        return tokens._replace(lengths=np.add.reduceat(tokens.lengths, firsts))

    def _by_tokie(self, texts: list[str]) -> Tokens:
        with panics_as_mismatch():  # one at a time, or it starts a thread and a cache for each core
            ids = [self._fast.encode_batch_flat([text], False)[0] for text in texts]
        return Tokens.of(np.concatenate(ids), list(map(len, ids)))

    def _is_easy(self, stretch: str) -> bool:
        if len(stretch) > _LONGEST or _DELETE in stretch or self._added.search(stretch):
            return False
        if stretch.isascii():
            return True
        characters = set(stretch)
        new = characters - self._tried
        if new and not self._are_exact(new):
            self._wrong.update([one for one in new if not self._are_exact({one})])
        self._tried.update(new)
        return self._wrong.isdisjoint(characters)

    def _are_exact(self, characters: set[str]) -> bool:
        """The two libraries know different versions of Unicode, and tokie ignores some options."""
        probes = [context.format(one) for one in characters for context in _CONTEXTS]
        return self._agrees(probes, self._by_tokie(probes))


def _splits_at_spaces(rules: TokenizerJson) -> bool:
    """Say whether the steps are those of BERT or T5. tokie would take others for one of these."""
    steps = [step["type"] for step in normalizers_of(rules)]
    model, splitter = rules["model"], rules["pre_tokenizer"]
    if model["type"] == "WordPiece":
        return steps == ["BertNormalizer"] and splitter == {"type": "BertPreTokenizer"}
    is_unigram = model["type"] == "Unigram" and model["unk_id"] is not None
    return is_unigram and steps == ["Precompiled"] and splitter == _WORDS_WITH_SPACE


def _with_whole_scores(model: TokenizerJson, added: list[str]) -> tuple[TokenizerJson, bool]:
    """Scale a Unigram's scores to integers, since tokie misreads a fraction's last digit.

    Also say whether their sums are never rounded, as for SentencePiece's 32-bit scores.
    """
    pieces, scores = zip(*model["vocab"], strict=True)
    ordinary = set(pieces).difference(added)
    # tokie has other rules for a character that is known only as part of a piece, and for these.
    is_odd = re.search(rf"<0x..>|\S{SPACE}", " ".join(pieces)) or len(set(pieces)) < len(pieces)
    if is_odd or not ordinary.issuperset("".join(ordinary)):
        raise FastMismatch
    for scale in (2.0**32, 2.0**56):  # a power of two changes no comparison
        scaled = np.array(scores) * scale
        whole = scaled.clip(-(2**62), 2**62).astype(np.int64)
        if np.array_equal(scaled, whole):
            vocabulary = list(zip(pieces, whole.tolist(), strict=True))
            return model | {"vocab": vocabulary}, abs(whole).max() < 2**39
    raise FastMismatch
