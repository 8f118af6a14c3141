"""Load a tokenizer once, and boil it down to plain data that workers use without transformers."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from xxhash import xxh3_64_hexdigest as _hashed

from h5store.core.schema import TokenizerInfo
from h5store.errors import UsageError
from h5store.hashing import digest
from h5store.tokenizer import (
    BYTES,
    BYTES_EOS,
    BYTES_EOS_TEXT,
    PROBE,
    bare_ids,
    probe_ids,
    rules_as_json,
    special_tokens,
    tokenizer_info,
)
from h5store.tokenizer import load as load

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizer, PreTrainedTokenizerFast

Pretrained: TypeAlias = "PreTrainedTokenizer | PreTrainedTokenizerFast"
Loaded: TypeAlias = "Pretrained | None"  # None is the built-in one, of bytes


@dataclass(frozen=True)
class SpecialTokens:
    """The special tokens around a text."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    eos: tuple[int, ...] = ()  # what h5store adds after those


@dataclass(frozen=True)
class PairSpecialTokens:
    """The special tokens before, between and after two texts, and the token type of each."""

    parts: tuple[tuple[int, ...], ...] = ((), (), ())
    types: tuple[tuple[int, ...], ...] = ((), (0,), (), (0,), ())  # with one for each text


@dataclass(frozen=True)
class Tokenizer:
    info: TokenizerInfo
    rules: str  # a digest of everything that decides ids
    controls: dict[str, int]  # the special tokens that text can turn into
    around_text: SpecialTokens
    around_target: SpecialTokens
    around_pair: PairSpecialTokens | None = PairSpecialTokens()
    keeps_end: bool = False  # truncation_side is "left"
    probe_ids: tuple[int, ...] = ()
    bos: str = ""
    source: str = field(default="", repr=False)  # tokenizer.json, if that alone gives the ids
    whole: Any = field(default=None, repr=False)  # else transformers' own object
    unigram_model: bytes = field(default=b"", repr=False)  # of `whole`, as JSON: pickles round it
    # transformers' own Unigram model, which spares the process that loaded it a second one.
    loaded_unigram: Any = field(default=None, repr=False, compare=False)

    def spelled(self, ids: Sequence[int]) -> str:
        """Return the text of special tokens."""
        return "".join(text for one in ids for text, i in self.controls.items() if i == one)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"loaded_unigram": None}


def with_eos(loaded: Loaded, token: str | None) -> Loaded:
    """Return the tokenizer, or a copy of it whose EOS is `token`."""
    own = BYTES_EOS_TEXT if loaded is None else loaded.eos_token
    if token is None or token == own:
        return loaded
    added = [] if loaded is None else list(loaded.get_added_vocab())
    if loaded is None or token not in added:
        # Any other would become a special token when the tokenizer is saved, and change its ids.
        choices = ", ".join(added[:20] or [own])
        raise UsageError(
            f"--eos-token {token} is none of the tokenizer's special or added tokens: {choices}."
        )
    changed = copy_of(loaded)
    changed.eos_token = token
    return changed


def copy_of(loaded: Pretrained) -> Pretrained:
    """Copy a tokenizer. The copy shares its model, since copying that rounds a Unigram's scores."""
    copied = copy.deepcopy(loaded)
    if hasattr(loaded, "backend_tokenizer"):
        copied.backend_tokenizer.model = loaded.backend_tokenizer.model
    return copied


def describe(loaded: Loaded, name: str) -> Tokenizer:
    if loaded is None:
        info, around = tokenizer_info(None, name, ""), SpecialTokens(eos=(BYTES_EOS,))
        return Tokenizer(info, BYTES, {BYTES_EOS_TEXT: BYTES_EOS}, around, around)
    vocabulary = loaded.get_vocab()
    specials = special_tokens(loaded, vocabulary)
    model: Any = getattr(getattr(loaded, "backend_tokenizer", None), "model", None)
    # A model of bytes knows all text, so what it calls the unknown token has another use.
    has_unknown = getattr(model, "unk_token", True) and loaded.unk_token_id != loaded.eos_token_id
    unknown = loaded.unk_token_id if has_unknown else None
    source, merges = rules_as_json(loaded)
    arounds = _tokens_around(loaded, "text"), _tokens_around(loaded, "text_target")
    info = tokenizer_info(loaded, name, merges, vocabulary)
    pair, keeps_end = _tokens_around_pair(loaded), loaded.truncation_side == "left"
    added = [vars(special) for special in (*arounds, pair) if special]
    rules = digest(info.model_dump(exclude={"name"}), _hashed(source.encode()), added, keeps_end)
    controls = {token: i for token, i in specials.items() if i != unknown}
    bos = loaded.bos_token or ""
    tokenizer = Tokenizer(info, rules, controls, *arounds, pair, keeps_end, probe_ids(loaded), bos)
    unigram = model if type(model).__name__ == "Unigram" else None
    if source:
        return replace(tokenizer, source=source, loaded_unigram=unigram)
    unigram_model = unigram.__getstate__() if unigram else b""
    return replace(tokenizer, whole=loaded, unigram_model=unigram_model)


def _gaps(whole: list[int], parts: Sequence[list[int]]) -> list[range] | None:
    """Return the stretches of `whole` before, between and after its parts."""
    gaps, start = [], 0
    for part in parts:
        places = range(start, len(whole) - len(part) + 1)
        at = next((at for at in places if whole[at : at + len(part)] == part), None)
        if at is None or not part:
            return None
        gaps.append(range(start, at))
        start = at + len(part)
    return [*gaps, range(start, len(whole))]


def _tokens_around(loaded: Pretrained, role: str) -> SpecialTokens:
    whole = list(loaded(**{role: PROBE[0]}, verbose=False)["input_ids"])
    gaps = _gaps(whole, [bare_ids(loaded, PROBE[0], role)])
    if not gaps:
        raise UsageError(f"Cannot tell which special tokens {loaded.name_or_path} adds to a text.")
    before, after = (tuple(whole[i] for i in gap) for gap in gaps)
    eos = loaded.eos_token_id
    return SpecialTokens(before, after, () if eos is None or eos in after else (eos,))


def _tokens_around_pair(loaded: Pretrained) -> PairSpecialTokens | None:
    texts = "one two three", "four five"
    encoded = loaded(*texts)
    whole = list(encoded["input_ids"])
    types = list(encoded.get("token_type_ids") or [0] * len(whole))
    gaps = _gaps(whole, [bare_ids(loaded, text) for text in texts])
    if not gaps or max(types) > 1:
        return None
    first, middle, last = (tuple(types[i] for i in gap) for gap in gaps)
    of_texts = (types[gaps[0].stop],), (types[gaps[1].stop],)
    parts = tuple(tuple(whole[i] for i in gap) for gap in gaps)
    return PairSpecialTokens(parts, (first, of_texts[0], middle, of_texts[1], last))


def template_inputs(loaded: Loaded) -> tuple[dict[str, str], list[str]]:
    """Return the special tokens by name, and the text of all added tokens."""
    if loaded is None:
        return {"eos_token": BYTES_EOS_TEXT}, []
    added = [token.content for token in loaded.added_tokens_decoder.values()]
    return dict(loaded.special_tokens_map), added
