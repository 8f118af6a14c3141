"""The keys of turns and parts: which mark targets, which are metadata, and which stop the run."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from h5store.errors import RecordError
from h5store.preprocess.chat.turns import Message, as_list, as_text, malformed, parse_json
from h5store.preprocess.keys import KeyRules, folded, is_empty, is_prose, snake_case, words

# The tools that define these read them on assistant turns only.
_WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale")
_TRAIN_FLAGS = ("train", "training", "trainable", "train_on", "compute_loss")
_MASKED_FLAGS = ("masked", "is_masked")
_MARKS = {*_WEIGHTS, *_TRAIN_FLAGS, "loss_mask", "step_loss_mask", *_MASKED_FLAGS}
DETAIL_KEYS = ("train_detail", "train_details", "training_detail", "training_details")

# A name with one of these words says which tokens or replies count, or how much.
_MARK_WORD = re.compile(
    "(un)?mask(s|ed)?|weight(s|ed)?|loss(es)?|train(able|ing|ed)?|learn(able)?|supervised?"
    "|ignored?|skip|excluded?|spans?"
).fullmatch
# Before one of these, such a word only describes the record: `train_id`, `training_date`.
_METADATA_WORD = re.compile(
    "ids?|uuid|ur[li]|date|time(stamp)?|source|file|path|name|version|split|(data)?set|count|num"
    "|hash|model|steps?|epoch|run"
).fullmatch
# With a value of yes or no, a name with one of these words may say whether to learn from a turn.
_VERDICT_WORD = re.compile(
    "label|target|keep|drop|use|include|active|enabled|good|bad|(in)?correct|wrong|valid|chosen"
    "|reject(ed)?|preferred|accepted|desirable|positive|negative|sft|(fine)?tune|grad(ient)?|kto"
    "|backprop|predict|frozen|freeze|hide|hidden|omit|discard|only|history|shot|demo|masking"
    "|supervision|approved|flagged"
).fullmatch
_YES, _NO = ("1", "1.0", "true", "yes"), ("0", "0.0", "false", "no")
_GOOD, _BAD = ("good", "correct", "thumbs_up"), ("bad", "incorrect", "wrong", "thumbs_down")
# A name that ends so holds media, or something that the model should read or write.
_MEDIA = re.compile(
    "(^|_)((audio|video|image|img|file|attachment)s?|speech|wav|voice|pdf|media)"
    "(_(urls?|uri|paths?|data|bytes|base_64|b_64|list))*$"
).search
_CONTENT = re.compile(
    "(^|_)((context|doc|document|passage|tool|function|call|result|observation|thought|instruction"
    "|input|output|response)s?|evidence|knowledge|options|choices|think(ing)?|reasoning|rationale"
    "|cot|plan|system|repl(y|ies)|answer|parts|chosen|rejected|kwargs)"
    "(_(texts?|contents?|details|blocks|list|json|message))*$"
).search
_MEANINGS = ("train", "skip", "reasoning", "context", "options")  # the others are for columns

CONTEXT = "\0context"  # collects the keys that `--key-meanings` makes part of a turn's text


def apply_rules(item: Message, rules: KeyRules, needed: Iterable[str] = ()) -> Message:
    """Return a copy of a turn or part without its ignored keys, and with known names for others.

    The rules also name columns, so they pass over the keys that this item cannot do without.
    """
    item = dict(item)
    if not rules.ignored and not rules.meanings:
        return item
    kept = {"role", "from", "content", "value", "text", "type", *map(folded, needed)}
    for name in rules.ignored - kept:
        _pop(item, name)
    meanings = {name: one for name, one in rules.meanings.items() if one in _MEANINGS}
    named = {name: _pop(item, name) for name in meanings if name not in kept}
    for name, value in named.items():
        meaning = meanings[name]
        if is_empty(value):
            continue
        if meaning == "train" and isinstance(value, list | tuple):
            item["train_detail"] = value
        elif meaning in ("train", "skip"):
            trained = _is_yes(name, value) == (meaning == "train")
            item["train"] = trained and item.get("train") not in (0, False)
        elif meaning == "reasoning":
            earlier = as_list(item.get("reasoning_content") or None)
            item["reasoning_content"] = "\n".join(map(as_text, [*earlier, *as_list(value)]))
        else:
            item[CONTEXT] = [*item.get(CONTEXT, ()), value]
    return item


def check_unknown(keys: Message) -> None:
    """Refuse the keys that are not understood, if they may be marks or may hold media."""
    for key, value in keys.items():
        if is_mark(key) or is_empty(value):
            continue
        name = snake_case(key)
        is_origin = isinstance(value, str) and re.search("(^|_)file(_|$)", name)
        if _MEDIA(name) and not is_origin and not isinstance(value, int | float):
            raise unsupported_media(key)
        doubts = [(key, value)] if _may_be_mark(key, value) else []
        for inner, flag in value.items() if isinstance(value, dict) else ():
            is_bad = flag is False and snake_case(inner).endswith(("label", *_GOOD))
            is_flag = isinstance(flag, int | float | list) and not is_empty(flag)
            if is_bad or (is_flag and _names_a_mark(str(inner))):
                doubts.append((f"{key}.{inner}", flag))
        if doubts:
            name, value = doubts[0]
            raise RecordError(
                f"the key {name!r} ({value!r:.40}) may say what to train on. Pass --key-meanings "
                f"{name}=train if true or 1 marks what to train on, --key-meanings {name}=skip if "
                f"it marks what to leave out, or --ignore-keys {name}",
                "unknown key",
            )


@lru_cache(maxsize=4096)
def is_mark(key: str) -> bool:
    """Say whether a key is one whose meaning as a mark is certain."""
    return snake_case(key) in _MARKS


def is_trained(item: Message, role: str) -> bool | None:
    """Read the marks of a turn or part. None if it has none; False if any of them says no."""
    trained = None
    for key in filter(is_mark, item):
        name, value = snake_case(key), item[key]
        if is_empty(value) or (name in _WEIGHTS and role != "assistant" and value != 0):
            continue
        if not isinstance(value, int | float) or value not in (0, 1):
            raise RecordError(
                f"its {key} must be 0, 1, false or true, not {value!r:.60}, since a token is "
                f"either a target or not. To train wherever it is above 0, pass --key-meanings "
                f"{key}=train. To leave it out, pass --ignore-keys {key}",
                "unknown key",
            )
        says_yes = bool(value) != (name in _MASKED_FLAGS)
        trained = says_yes and trained is not False
    return trained


def detail_ranges(detail: object, size: int) -> Iterator[tuple[int, int, bool]]:
    """Yield the start, stop and mark of each range of Axolotl's `train_detail`, in order."""
    ranges, done = [], 0
    for one in as_list(parse_json(detail, "train_detail")):
        match one:
            case {"begin_offset": int(start), "end_offset": int(last), "train": 0 | 1 as trained}:
                ranges.append((start, last + 1, bool(trained)))
            case _:
                wanted = "must list begin_offset, end_offset and train"
                raise malformed(f"its train_detail {wanted}, not {detail!r:.80}")
    for start, stop, trained in sorted(ranges):
        if not done <= start < stop <= size:
            raise malformed(
                f"its train_detail has the range {start} to {stop - 1}, which overlaps another or "
                f"lies outside the turn's {size} characters (a range includes its end_offset)"
            )
        done = stop
        yield start, stop, trained


def may_be_content(key: str, value: object) -> bool:
    """Say whether a key seems to hold something that a reply depends on."""
    if key == "channel":
        return value == "analysis"  # gpt-oss's name for reasoning
    if not isinstance(value, str | list | tuple | dict) or is_empty(value):
        return False
    texts = [text for text in as_list(value) if isinstance(text, str)]
    return any(map(is_prose, texts)) or _CONTENT(snake_case(key)) is not None


def unsupported_media(name: str) -> RecordError:
    advice = f"To train without it, pass --ignore-keys {name}"
    message = f"it has {name}, and a store holds only text and images. {advice}"
    return RecordError(message, "unsupported media")


@lru_cache(maxsize=4096)
def _names_a_mark(name: str) -> bool:
    """Say whether a name sounds like a mask, a weight, a training flag or a span."""
    parts = words(name)
    return any(map(_MARK_WORD, parts)) and not _METADATA_WORD(parts[-1])


def _may_be_mark(key: str, value: object) -> bool:
    parts = words(str(key))
    is_yes_or_no = isinstance(value, str | int | float) and folded(value) in _YES + _NO
    if _names_a_mark(str(key)):  # but `training_stage: "warm-up"` only describes the turn
        return is_yes_or_no or not isinstance(value, str) or _names_a_mark(parts[-1])
    if is_yes_or_no:
        return any(map(_VERDICT_WORD, parts)) and parts[-1] not in ("id", "index", "count")
    if isinstance(value, str):
        return bool({"label", "verdict", "rating", "feedback"} & {*parts}) and folded(value) in _BAD
    if not isinstance(value, list | tuple):
        return False
    if not isinstance(value[0], dict):
        return parts[-1:] in (("labels",), ("targets",), ("ranges",), ("offsets",))
    has_offsets = re.search("begin|start|end|offset", str(list(value[0])), re.I) is not None
    return has_offsets and any(_names_a_mark(str(name)) for name in value[0])


def _is_yes(name: str, value: object) -> bool:
    if isinstance(value, int | float) and value >= 0:
        return bool(value)
    if folded(value) not in _YES + _NO + _GOOD + _BAD:
        raise RecordError(f"its {name} is {value!r:.60}, not yes or no", "unknown key")
    return folded(value) in _YES + _GOOD


def _pop(item: Message, name: str) -> object:
    """Take out a key, or a field of an object such as `meta.keep`. The object is not changed."""
    outer, _, inner = name.partition(".")
    for key, value in item.items():
        if folded(key) == name:
            return item.pop(key)
        if inner and folded(key) == outer and isinstance(value, dict):
            item[key] = dict(value)
            return _pop(item[key], inner)
    return None
