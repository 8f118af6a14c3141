"""Find a value in a record by a name such as `answers.text.0`, and tell what it is."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from h5store.errors import RecordError
from h5store.preprocess import chat
from h5store.preprocess.keys import folded, texts_in

Values = dict[str, Any]  # a record's, by role

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_VERDICTS = (
    _FLAGS
    | dict.fromkeys(("good", "desirable", "chosen", "accepted", "preferred", "correct"), True)
    | dict.fromkeys(("bad", "undesirable", "rejected", "incorrect", "wrong"), False)
    | dict.fromkeys(("yes", "thumbs_up", "thumbs up", "up", "like", "pass"), True)
    | dict.fromkeys(("no", "-1", "thumbs_down", "thumbs down", "down", "dislike", "fail"), False)
)
# As Python, numpy and people write a list in a cell: `[False, True]`, `[0 1]`, `0,1`.
_PRINTED_FLAG = r"(?:[01](?:\.0?)?|True|False)"
_PRINTED_FLAGS = re.compile(rf"[\[(]?\s*{_PRINTED_FLAG}(?:[,\s]+{_PRINTED_FLAG})+\s*[\])]?")
_SPOKEN = ("prompt", "instruction", "completion", "chosen", "rejected")
_MAY_HOLD_TURNS = frozenset({*_SPOKEN, "history"})
_SPELLED_TURNS = re.compile(
    r"""\s*\[\s*\{(?=.*?['"](role|from)['"]\s*:)\s*['"](role|from|content|value)['"]\s*:""", re.S
)


class Place(NamedTuple):
    """Where a name leads: a key, and the path within its value. The path is mostly empty."""

    key: str
    path: str

    @property
    def name(self) -> str:
        return f"{self.key}.{self.path}" if self.path else str(self.key)


def places(keys: Iterable[str], name: str) -> list[Place]:
    """Return where a name may lead among these keys, its exact spelling first."""
    wanted = folded(name)
    exact, alike, inside = [], [], []
    for key in keys:
        spelled = folded(key)
        if key == name:
            exact.append(Place(key, ""))
        elif spelled == wanted:
            alike.append(Place(key, ""))
        elif wanted.startswith(spelled + "."):
            inside.append(Place(key, name.strip()[len(spelled) + 1 :]))
    return exact + alike[::-1] + inside


def value_at(container: object, name: str) -> Any:
    """Return what a name leads to in a record, an object or a list, or None."""
    container = _opened(container)
    if isinstance(container, dict):
        for key, path in places(container, name):
            value = value_at(container[key], path) if path else container[key]
            if not is_null(value):
                return value
    elif isinstance(container, list | tuple):
        index, _, path = name.partition(".")
        if index.removeprefix("-").isdecimal() and -len(container) <= int(index) < len(container):
            value = container[int(index)]
            return value_at(value, path) if path else value
    return None


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def unread(name: str, value: object, read: Collection[str]) -> Iterator[tuple[str, object]]:
    """Yield the names and values within a column that the folded paths in `read` leave out."""
    if folded(name) in read:
        return
    prefix = folded(name) + "."
    if not any(path.startswith(prefix) for path in read):
        yield name, value
        return
    value = _opened(value)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from unread(f"{name}.{key}", inner, read)
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            from_end = f"{folded(name)}.{index - len(value)}"
            if any(f"{path}.".startswith(from_end + ".") for path in read):
                index -= len(value)
            yield from unread(f"{name}.{index}", inner, read)


def every_key(value: object) -> Iterator[str]:
    """Yield the last part of each key's folded name, and each list's places, at any depth."""
    waiting = [value]
    while waiting:
        value = from_json_text(waiting.pop())
        if isinstance(value, dict):
            yield from (folded(key).rpartition(".")[2] for key in value)
            waiting += value.values()
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
            yield from map(str, range(-len(value), len(value)))
            waiting += value


def leaves(name: object, value: object, depth: int = 3) -> Iterator[tuple[str, object]]:
    """Yield the paths and values within a column, through the first item of each list."""
    if depth and isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from leaves(f"{name}.{key}", inner, depth - 1)
    elif depth and isinstance(value, list) and value and not isinstance(value[0], int | float):
        yield from leaves(f"{name}.0", value[0], depth - 1)
    else:
        yield str(name), value


def from_json_text(value: object) -> Any:
    """Return the list or object that a table's cell holds as JSON text, or else the value."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def _opened(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else from_json_text(value)


def string(values: Values, role: str) -> str:
    value = values.get(role, "")
    if isinstance(value, str):
        return value
    if role != "text" and isinstance(value, int | float):  # an answer such as 42
        return json.dumps(value)
    raise RecordError(f"the {role} is {value!r:.60}, not a string", "not a string")


def flag_of(value: object) -> bool | None:
    """Return what true, false, 1 or 0 says, in any spelling. Return None for all else."""
    return _FLAGS.get(_spelled(value))


def verdict_of(value: object) -> bool | None:
    """As `flag_of`, for words such as `good` and `bad` too."""
    return _VERDICTS.get(_spelled(value))


def _spelled(value: object) -> str:
    if isinstance(value, list | tuple | dict) or getattr(value, "ndim", None):
        return ""
    return str(value)[:16].strip().lower()


def flags_of(value: object) -> list[bool] | None:
    """Return a list of flags, or None if the value is not one."""
    value = _opened(value)
    if isinstance(value, str) and _PRINTED_FLAGS.fullmatch(value):
        value = [flag.rstrip(".") for flag in re.findall(_PRINTED_FLAG, value)]
    if not isinstance(value, list | tuple) or not value or flag_of(value[0]) is None:
        return None
    flags = [flag for flag in map(flag_of, value) if flag is not None]
    return flags if len(flags) == len(value) else None


def holds_turns(value: object) -> bool:
    """Say whether a value is a turn, a list of turns, or the JSON text of either."""
    value = from_json_text(value)
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(first, dict) and chat.is_turn(first)


def spells_turns(value: object) -> bool:
    """Say whether a text is a list of turns, as JSON or as Python prints it."""
    return isinstance(value, str) and _SPELLED_TURNS.match(value) is not None


def is_prose(value: object) -> bool:
    """Tell a sentence from a short label such as `customer support`, or an address."""
    for text in texts_in(from_json_text(value)):
        text = text.strip()
        if text.count(" ") > 1 or "\n" in text or text.endswith((".", "?", "!")):
            return True
        if len(text) > 7 and not text.isascii():  # a script that puts no spaces between words
            return True
    return False


def parse_turns(values: Values) -> None:
    """Replace JSON text, which is how a table holds turns or a history, by what it stands for."""
    if "history" in values and isinstance(values["history"], str):
        values["history"] = from_json_text(values["history"])
    for role in _SPOKEN:
        text = values.get(role)
        if not isinstance(text, str) or text[:1] not in ("[", "{"):
            continue
        parsed = from_json_text(text)
        first = parsed[0] if isinstance(parsed, list) and parsed else parsed
        # A reply may well be JSON of its own, so only the plainest turns count.
        keys = first.keys() if isinstance(first, dict) else set()
        if keys >= {"role", "content"} or keys >= {"from", "value"} or keys >= {"role", "parts"}:
            values[role] = parsed
        elif parsed is text and spells_turns(text):
            message = f"the {role} holds turns as Python prints them; write them as JSON"
            raise RecordError(message, "malformed conversation")


def is_conversational(values: Values) -> bool:
    """Say whether a record goes through the chat template."""
    if "messages" in values or "as_chat" in values or "reasoning" in values:
        return True
    for role, value in values.items():
        if type(value) is str or role not in _MAY_HOLD_TURNS:
            continue
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, dict):
            return True
    return False
