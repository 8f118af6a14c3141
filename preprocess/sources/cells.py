"""Check that a parsed value is a record, and defer the errors of cells that may go unused."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from h5store.errors import RecordError

MAX_DEPTH = 200
_NESTING = frozenset({dict, list})
_SPEAKER_KEYS = ("role", "from")


@dataclass(frozen=True)
class BadCell:
    """Stands for a value that cannot be read. It spoils a record only if its column is used."""

    message: str
    reason: str

    def error(self) -> RecordError:
        return RecordError(self.message, self.reason)

    def __format__(self, spec: str) -> str:
        raise self.error()  # a record function is putting it into a text


def used_value(value: object) -> object:
    """Return the value of a column that is used as text or turns, with any bytes decoded."""
    if isinstance(value, BadCell):
        raise value.error()
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise RecordError("a cell holds bytes that are not UTF-8 text", "not UTF-8") from None
    turns = value if type(value) is list else []
    if turns and type(turns[0]) is dict and bytes in map(type, turns[0].values()):
        return [_with_text(turn) for turn in turns]
    return value


def _with_text(turn: object) -> object:
    if not isinstance(turn, dict):
        return turn
    return {
        key: cell if key in ("bytes", "image") else used_value(cell) for key, cell in turn.items()
    }


def is_turn(value: object) -> bool:
    return isinstance(value, dict) and any(key in value for key in _SPEAKER_KEYS)


def is_conversation(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def _is_exchange(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"prompt", "completion"}


def too_deep() -> RecordError:
    return RecordError(f"nested more than {MAX_DEPTH} levels deep", "nested too deeply")


def as_record(value: object) -> dict[str, Any] | RecordError:
    """Return a parsed value as a record, or say why it is none."""
    if type(value) is dict and _NESTING.isdisjoint(map(type, value.values())):  # most records
        return value
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, Mapping):
        value = dict(value)
    if isinstance(value, list) and value and all(map(_is_exchange, value)):
        said = [text for pair in value for text in (pair["prompt"], pair["completion"])]
        roles = cycle(("user", "assistant"))
        value = [{"role": role, "content": text} for text, role in zip(said, roles, strict=False)]
    if is_conversation(value):
        value = {"messages": value}
    if not isinstance(value, dict):
        kind = "null" if value is None else type(value).__name__
        return RecordError(f"expected an object with named columns, found {kind}", "not an object")
    level: Iterable[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = {}  # by id, so that a value which holds itself cannot multiply
        for parent in level:
            cells = parent.values() if isinstance(parent, dict) else parent
            if not _NESTING.isdisjoint(map(type, cells)):
                children.update({id(cell): cell for cell in cells if type(cell) in _NESTING})
        if not children:
            return value
        level = children.values()
    return too_deep()
