"""The keys of turns and parts: which mark targets, which are metadata, and which stop the run."""

from collections.abc import Iterable
from functools import lru_cache

from h5store.errors import RecordError
from h5store.preprocess.chat.values import Message, as_list, as_text
from h5store.preprocess.keys import KeyRules, folded, is_empty, mark_advice, names_a_mark, words


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The tools that define these read them on assistant turns only.
_WEIGHTS = frozenset(("weight", "loss", "loss_weight", "loss_scale"))
_TRAIN_FLAGS = frozenset(
    ("train", "training", "trainable", "train_on", "loss_mask", "step_loss_mask", "compute_loss")
)
_MASKED_FLAGS = frozenset(("masked", "is_masked"))
_MARKS = _WEIGHTS | _TRAIN_FLAGS | _MASKED_FLAGS
DETAIL_KEYS = ("train_detail", "train_details", "training_detail", "training_details")

# With a value of yes or no, a name with one of these words may say whether to learn from a turn.
_VERDICT_WORDS = _word_set(
    "label target keep drop use include active enabled good bad correct incorrect wrong valid "
    "chosen rejected reject preferred accepted desirable positive negative sft tune finetune "
    "grad gradient backprop predict kto frozen freeze hide hidden omit discard "
    "only history shot demo masking supervision"
)
_YES_OR_NO = ("0", "1", "0.0", "1.0", "true", "false", "yes", "no")
_GOOD, _BAD = ("good", "correct", "thumbs_up"), ("bad", "incorrect", "wrong", "thumbs_down")
_JUDGING_WORDS = _word_set("label verdict rating feedback")
_OFFSET_WORDS = frozenset(("begin", "start", "end", "offset"))
_MEDIA_WORDS = _word_set(
    "audio audios video videos speech wav voice image images img imgs pdf file files attachment "
    "attachments media"
)
_LOCATION_WORDS = _word_set("url urls uri path paths data bytes base64 b64 list")
# A name that ends with one of these holds something that the model should read or write.
_CONTENT_WORDS = _word_set(
    "context contexts document documents doc docs passage passages evidence knowledge options "
    "choices tool tools function functions call calls result results observation observations "
    "thought thoughts think thinking reasoning rationale cot plan system instruction instructions "
    "input inputs output outputs response responses reply replies answer parts chosen rejected "
    "kwargs"
)
_CONTAINER_WORDS = _word_set("text texts content contents details list json message")
_WORDS_OF_PROSE = 8  # under any name; a label, a date or an address has fewer
_MEANINGS = ("train", "skip", "reasoning", "context", "options")  # the others are for columns

CONTEXT = "\0context"  # collects the keys that `--key-meanings` makes part of a turn's text
NO_RULES = KeyRules()


def apply_rules(item: Message, rules: KeyRules, needed: Iterable[str] = ()) -> Message:
    """Return a copy of a turn or part without its ignored keys, and with known names for others.

    The rules also name columns, so they pass over the keys that this item cannot do without.
    """
    item = dict(item)
    if not rules.ignored and not rules.meanings:
        return item
    kept = {"role", "from", "content", "value", "text", "type", *map(folded, needed)}
    if rules.ignored:
        skipped = rules.ignored - kept
        item = {key: value for key, value in item.items() if folded(key) not in skipped}
        for name in skipped:
            if "." in name:
                _pop(item, name)
    named = [
        (name, meaning, _pop(item, name))
        for name, meaning in rules.meanings.items()
        if meaning in _MEANINGS and name not in kept
    ]
    for name, meaning, value in named:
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


def check_unknown(key: str, value: object) -> None:
    """Refuse a key that is not understood, if it may be a mark or may hold media."""
    if is_mark(key) or is_empty(value):
        return
    if _holds_media(key, value):
        raise unsupported_media(key)
    if _may_be_mark(key, value):
        raise _uncertain_mark(key, value)
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            is_flag_or_list = isinstance(inner, int | float | list) and not is_empty(inner)
            is_bad = inner is False and _last_word(inner_key, frozenset()) in ("label", *_GOOD)
            if is_bad or (is_flag_or_list and names_a_mark(str(inner_key))):
                raise _uncertain_mark(f"{key}.{inner_key}", inner)


def _snake_case(key: str) -> str:
    return "_".join(words(str(key)))


@lru_cache(maxsize=4096)
def is_mark(key: str) -> bool:
    """Say whether a key is one whose meaning as a mark is certain."""
    return _snake_case(key) in _MARKS


def is_trained(item: Message, role: str) -> bool | None:
    """Read the marks of a turn or part. None if it has none; False if any of them says no."""
    trained = None
    for key in filter(is_mark, item):
        name, value = _snake_case(key), item[key]
        if value is None or value != value:
            continue
        if name in _WEIGHTS and role != "assistant" and value != 0:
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


def may_be_content(key: str, value: object) -> bool:
    """Say whether a key seems to hold something that a reply depends on."""
    if key == "channel":
        return bool(value == "analysis")  # gpt-oss's name for reasoning
    if not isinstance(value, str | list | tuple | dict):
        return False
    if isinstance(value, str) and value.count(" ") >= _WORDS_OF_PROSE and value.strip():
        return True
    return _last_word(key, _CONTAINER_WORDS) in _CONTENT_WORDS and not is_empty(value)


def unread_content(key: str) -> RecordError:
    return RecordError(
        f"the key {key!r} may hold something that a reply depends on, and it would not reach the "
        f"model. Say what it is with --key-meanings {key}=context (text to put first in its "
        f"turn) or --key-meanings {key}=reasoning. To leave it out, pass --ignore-keys {key}",
        "unknown key",
    )


def unsupported_media(name: str) -> RecordError:
    return RecordError(
        f"it has {name}, and a store holds only text and images. To train without it, pass "
        f"--ignore-keys {name}",
        "unsupported media",
    )


def _uncertain_mark(key: str, value: object) -> RecordError:
    return RecordError(
        f"the key {key!r} ({value!r:.40}) may say what to train on, and its meaning is not "
        f"certain. {mark_advice(key)}",
        "unknown key",
    )


@lru_cache(maxsize=4096)
def _last_word(key: str, suffixes: frozenset[str]) -> str:
    """Return the word that says what a key holds: `audio` in `input_audio_url`."""
    return next((word for word in reversed(words(str(key))) if word not in suffixes), "")


def _holds_media(key: str, value: object) -> bool:
    if isinstance(value, int | float):
        return False
    word = _last_word(key, _LOCATION_WORDS)
    if word == "file" and isinstance(value, str):  # where the turn came from
        return False
    return word in _MEDIA_WORDS


def _may_be_mark(key: str, value: object) -> bool:
    parts = words(str(key))
    is_yes_or_no = isinstance(value, str | int | float) and folded(value) in _YES_OR_NO
    if names_a_mark(str(key)):  # but `training_stage: "warm-up"` only describes the turn
        return is_yes_or_no or not isinstance(value, str) or names_a_mark(parts[-1])
    if is_yes_or_no:
        return not _VERDICT_WORDS.isdisjoint(parts) and parts[-1] not in ("id", "index", "count")
    if isinstance(value, str):
        return not _JUDGING_WORDS.isdisjoint(parts) and folded(value) in _BAD
    if not isinstance(value, list | tuple):
        return False
    if not isinstance(value[0], dict):
        return parts[-1:] in (("labels",), ("targets",), ("ranges",), ("offsets",))
    inner_keys = [str(inner_key) for inner_key in value[0]]
    has_offsets = any(not _OFFSET_WORDS.isdisjoint(words(name)) for name in inner_keys)
    return has_offsets and any(map(names_a_mark, inner_keys))


def _is_yes(name: str, value: object) -> bool:
    if isinstance(value, int | float) and value >= 0:
        return bool(value)
    if folded(value) not in (*_YES_OR_NO, *_GOOD, *_BAD):
        raise RecordError(f"its {name} is {value!r:.60}, not yes or no", "unknown key")
    return folded(value) in ("1", "1.0", "true", "yes", *_GOOD)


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
