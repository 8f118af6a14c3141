"""BPE by `fastokens`: byte-level (GPT-2, Llama 3, Qwen) and byte-fallback (Llama 2, Gemma)."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import orjson

from h5store.core.runs import Runs
from h5store.core.samples import TARGET, Tokens
from h5store.errors import RecordError
from h5store.hashing import Indices
from h5store.preprocess.tokenize.engines import (
    SPACE,
    FastEngine,
    FastMismatch,
    Spans,
    TokenizerJson,
    TokenizersEngine,
    normalizers_of,
    panics_as_mismatch,
)
from h5store.tokenizer import PROBE

# For `(?i:'s)`, the regular expressions of `tokenizers` take the long s as an s. fastokens' do not.
_LONG_S = "\u017f"
_TOKENS_PROBED, _OVERLAPS_PROBED = 300, 20_000
_SPACE_TO_SYMBOL: TokenizerJson = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_NFC = {"type": "NFC"}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class FastBpeEngine(FastEngine):
    name = "fastokens"

    def __init__(self, reference: TokenizersEngine, rules: TokenizerJson) -> None:
        """Raise FastMismatch if fastokens cannot give this tokenizer's ids."""
        super().__init__(reference)
        added = [token for token in rules["added_tokens"] if token["content"]]
        source = self.tokenizer.source
        self._no_space_before: tuple[str, ...] | None = None
        metaspace = rules["pre_tokenizer"] or {}
        if metaspace.get("type") == "Metaspace":
            source = orjson.dumps(_without_metaspace(rules)).decode()
            if metaspace["prepend_scheme"] == "first":
                self._no_space_before = (" ", SPACE, *(token["content"] for token in added))
        with panics_as_mismatch():
            import fastokens

            self._fast = fastokens.Tokenizer.from_json_str(source)
        self._sizes = _token_sizes(rules, self.tokenizer.info.vocab_size)
        self.check([*PROBE, *_added_token_probes(added)])

    def encode(self, texts: list[str], target: bool = False) -> Tokens:
        given, openings = texts, self._no_space_before
        if openings:
            given = [
                " " + text if text and not text.startswith(openings) else text for text in texts
            ]
        with panics_as_mismatch():
            ids, offsets = self._fast.encode_batch_flat(given, False, False)
        tokens = Tokens.of(np.frombuffer(ids, np.uint32), np.diff(np.frombuffer(offsets, np.int64)))
        return self._redo(texts, tokens, [n for n, text in enumerate(texts) if _LONG_S in text])

    def mark_targets(
        self, texts: list[str], spans: Sequence[Spans], tokens: Tokens
    ) -> dict[int, RecordError]:
        """fastokens gives no offsets, but where tokens spell out the text, their sizes do."""
        if self._sizes is None:
            return super().mark_targets(texts, spans, tokens)
        # Offsets are in bytes, from the start of the first text.
        offsets = np.zeros(len(tokens.ids) + 1, np.int64)
        np.cumsum(self._sizes.by_id.take(tokens.ids), out=offsets[1:])
        text_offsets = offsets[np.append(0, np.cumsum(tokens.lengths))]
        edges: list[int] = []
        counts, others = [0] * len(texts), list[Spans]([()] * len(texts))
        for number, size in enumerate(np.diff(text_offsets).tolist()):
            text = texts[number]
            if text.isascii() and len(text) == size:
                edges += chain(*spans[number])
            elif self._sizes.spell_out(text, size):
                edges += _byte_offsets(text, chain(*spans[number]))
            else:  # a byte was lost, a space added or white space stripped
                others[number] = spans[number]
                continue
            counts[number] = len(spans[number])
        owners = np.repeat(np.arange(len(texts)), counts)
        starts, stops = np.array(edges, np.int64).reshape(-1, 2).T + text_offsets[owners]
        first, last = offsets.searchsorted(starts, "right") - 1, offsets.searchsorted(stops)
        tokens.flags[Runs(first, last - first).numbers()] = TARGET
        return super().mark_targets(texts, others, tokens)


def _without_metaspace(rules: TokenizerJson) -> TokenizerJson:
    """Say what Metaspace does in terms that fastokens knows, but for a space before the text."""
    metaspace = rules["pre_tokenizer"]
    prepends_always = metaspace["prepend_scheme"] == "always"
    if rules["normalizer"] or metaspace["replacement"] != SPACE:
        raise FastMismatch
    for token in rules["added_tokens"]:
        # Such tokens would be matched against other text once a normalizer writes the spaces.
        touches_spaces = token["lstrip"] or token["rstrip"] or {" ", SPACE} & set(token["content"])
        if token["normalized"] and (prepends_always or touches_spaces):
            raise FastMismatch
        if token["single_word"] or token["content"].startswith(" "):
            raise FastMismatch
    steps = [_SPACE_TO_SYMBOL]
    if prepends_always:  # unless the text starts with a space already
        steps.append({"type": "Prepend", "prepend": SPACE})
        steps.append({"type": "Replace", "pattern": {"Regex": rf"\A{SPACE * 2}"}, "content": SPACE})
    split: TokenizerJson | None = None
    if metaspace.get("split", True):
        split = {"type": "Split", "pattern": {"String": SPACE}}
        split |= {"behavior": "MergedWithNext", "invert": False}
    return rules | {
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": split,
    }


def _added_token_probes(added: list[TokenizerJson]) -> Iterator[str]:
    """Yield texts in which added tokens meet white space, words and each other.

    `tokenizers` looks for those that are not normalized first, and then for the others in the
    normalized rest. fastokens looks for all at once.
    """
    kinds = defaultdict(list)
    for token in added:
        flags = tuple(token[flag] for flag in ("normalized", "lstrip", "rstrip", "single_word"))
        kinds[flags, token["special"], token["content"].isspace()].append(token["content"])
    for contents in kinds.values():
        for content in contents[:_TOKENS_PROBED]:
            yield f"a {content} b{content}\n {content}{content}"
            yield f"{content}a{content}b {content.replace(SPACE, ' ')}"
    for content in (token["content"] for token in added):
        if not content.isascii():
            yield f"a {unicodedata.normalize('NFD', content)} b"
    examples = [content for contents in kinds.values() for content in contents[:3]]
    for first in examples:
        for second in examples:
            yield f"a {first}{second} b{first} {second}c"
    yield from islice(_overlaps(list(kinds.values())), _OVERLAPS_PROBED)


def _overlaps(kinds: list[list[str]]) -> Iterator[str]:
    """Yield texts in which a token starts inside one of another kind."""
    by_first_character = defaultdict(list)
    for kind, contents in enumerate(kinds):
        for content in contents:
            by_first_character[content[0]].append((kind, content))
    for kind, contents in enumerate(kinds):
        others = {
            character: [content for other, content in candidates if other != kind]
            for character, candidates in by_first_character.items()
        }
        for first in contents:
            for at, character in enumerate(first):
                for second in others.get(character, ()):
                    if second.startswith(first[at:]):
                        yield f"a{first[:at]}{second} b"
                    elif first.startswith(second, at):
                        yield f"a{first} b"


def _byte_offsets(text: str, offsets: Iterator[int]) -> Iterator[int]:
    return accumulate(len(text[start:stop].encode()) for start, stop in pairwise([0, *offsets]))


class TokenSizes(NamedTuple):
    by_id: Indices
    needs_nfc: bool = False
    writes_spaces: bool = False  # as SPACE, so that one in the text cannot be told from them

    def spell_out(self, text: str, size: int) -> bool:
        """Say whether a text is, byte for byte, its tokens, whose sizes add up to `size`."""
        if self.writes_spaces and SPACE in text:
            return False
        if self.needs_nfc and not unicodedata.is_normalized("NFC", text):
            return False
        return len(text.encode()) == size


def _token_sizes(rules: TokenizerJson, vocab_size: int) -> TokenSizes | None:
    """Return None where the rules change text in ways that a sum of sizes would not show."""
    normalizers, steps = normalizers_of(rules), json.dumps(rules["pre_tokenizer"])
    vocabulary = rules["model"]["vocab"]
    by_id = np.zeros(vocab_size, np.int64)
    if '"ByteLevel"' in steps:
        adds_spaces = re.search('"add_prefix_space": true|Metaspace', steps)
        if normalizers not in ([], [_NFC]) or adds_spaces:
            return None
        by_id[list(vocabulary.values())] = list(map(len, vocabulary))
        sizes = TokenSizes(by_id, needs_nfc=bool(normalizers))
    elif rules["model"].get("byte_fallback") and _only_writes_spaces(rules, normalizers):
        by_id[list(vocabulary.values())] = list(map(_piece_size, vocabulary))
        sizes = TokenSizes(by_id, writes_spaces=True)
    else:
        return None
    for token in rules["added_tokens"]:
        if sizes.writes_spaces:
            by_id[token["id"]] = _piece_size(token["content"])
        else:
            by_id[token["id"]] = len(token["content"].encode())
    return sizes


def _only_writes_spaces(rules: TokenizerJson, normalizers: list[TokenizerJson]) -> bool:
    """A space that is added shows in the sum of the sizes, unless something is lost as well."""
    step = rules["pre_tokenizer"] or {}
    keeps_all = not step or step["type"] == "Metaspace" or step.get("pattern") == {"String": " "}
    strips = any(token["lstrip"] or token["rstrip"] for token in rules["added_tokens"])
    has_every_byte = all(f"<0x{byte:02X}>" in rules["model"]["vocab"] for byte in range(256))
    return keeps_all and has_every_byte and not strips and normalizers in ([], [_SPACE_TO_SYMBOL])


def _piece_size(piece: str) -> int:
    return 1 if _BYTE_TOKEN.fullmatch(piece) else len(piece.replace(SPACE, " ").encode())
