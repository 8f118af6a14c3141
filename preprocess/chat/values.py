"""Read the JSON values of a conversation, and say what is wrong with those that do not fit."""

import json
from collections.abc import Mapping

from h5store.errors import RecordError

to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def parse_json(value: object, what: str) -> object:
    """Parse JSON text. A value that is no string is already parsed."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise malformed(f"cannot read {what} as JSON ({error}): {value!r:.60}") from None


def first_given(mapping: Mapping[str, object], *keys: str) -> object:
    """Return the first value that is not null."""
    for key in keys:
        if mapping.get(key) is not None:
            return mapping[key]
    return None


def as_list(value: object) -> list[object]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def as_text(value: object) -> str:
    if not isinstance(value, str):
        raise malformed(f"expected text, not {value!r:.60}")
    return value


def malformed(message: str) -> RecordError:
    return RecordError(message, "malformed conversation")
