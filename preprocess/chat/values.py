"""Read the JSON values of a conversation, and say what is wrong with those that do not fit."""

import json
import re
from typing import Any

from h5store.errors import RecordError

# A turn, part, call or tool. Its keys and values are the data's, and templates read any of them.
Message = dict[str, Any]
Content = str | list[Message]  # of a turn: its text, or its parts

# What `normalize` keeps beside a turn. No file has keys of these names, and no template sees them.
AS_GIVEN = "\0as given"  # the turn's own "role", "parts" or "arguments", if they were rewritten
MASKED = "\0masked"  # not the assistant's turn, and no target even with `--train-on all`
PARTLY_MASKED = "\0partly masked"  # see masked_text.py
ANNOTATIONS = frozenset((AS_GIVEN, MASKED, PARTLY_MASKED))

# A template that knows one of these roles gets it by that name, and not as system or tool.
OWN_NAMES = ("developer", "environment", "ipython", "observation")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
THOUGHT_KEYS = (*REASONING_KEYS, "tool_plan")  # the last is Cohere's, for that before a call
# What encloses reasoning within a text: <think>, </seed:think>, [THINK], <|END_THINKING|>.
REASONING_TAG = re.compile(
    r"[<\[◁][\w|｜/:~]{0,12}?(?i:think|thought|reasoning)[\w|｜]{0,12}[>\]▷]|<\|channel>|<channel\|>"
)


def without_annotations(messages: list[Message]) -> list[Message]:
    """Return what a conversation says, which is all that may decide its split."""
    for message in messages:
        if len(message) > 2 and not ANNOTATIONS.isdisjoint(message):
            return [{key: turn[key] for key in turn if key not in ANNOTATIONS} for turn in messages]
    return messages


def parse_json(value: object, what: str) -> object:
    """Parse JSON text. A value that is no string is already parsed."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise malformed(f"cannot read {what} as JSON ({error}): {value!r:.60}") from None


to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def first_given(mapping: Message, *keys: str) -> object:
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
