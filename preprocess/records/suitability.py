"""Whether a column suits a role, judged by its name and its first value."""

import re
from typing import Any

from h5store.preprocess.records import pairs
from h5store.preprocess.records.cells import (
    flag_of,
    holds_turns,
    is_prose,
    spells_turns,
    verdict_of,
)
from h5store.preprocess.records.paths import from_json_text, value_at

# Columns with these names have the role whatever they hold.
SURELY_MESSAGES = ("messages", "conversations")
SURELY_SYSTEM = ("system", "system_prompt")


def is_per_token(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return len(re.findall(r"\d+", value)) > 1
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def is_one_class(name: str, value: Any) -> bool:
    return not is_per_token(name, value)


def is_conversation(name: str, value: Any) -> bool:
    if name in SURELY_MESSAGES:
        return True
    return not isinstance(value, str) or value.lstrip()[:1] == "["  # a dialogue may be plain text


def is_turns(name: str, value: Any) -> bool:
    return holds_turns(value)


def is_json_of_turns(name: str, value: object) -> bool:
    return spells_turns(value) and holds_turns(value)


def awaits_a_reply(name: str, value: Any) -> bool:
    speaker = value_at(value, "-1.role") or value_at(value, "-1.from")
    return str(speaker).lower() in ("user", "human")


def is_input(name: str, value: Any) -> bool:
    return isinstance(value, str | int | float) and not holds_turns(value)


def is_history(name: str, value: Any) -> bool:
    is_list = isinstance(from_json_text(value), list)
    return (name == "history" and is_list) or holds_turns(value)


def is_passage(name: str, value: Any) -> bool:
    passages = value if isinstance(value, list) else [value]
    is_text = all(isinstance(passage, str) for passage in passages)
    return is_text and is_prose(value) and not holds_turns(value)


def is_system(name: str, value: Any) -> bool:
    return name in SURELY_SYSTEM or isinstance(value, str | list | dict)


def is_reply(name: str, value: Any) -> bool:
    return not isinstance(value, bool | int | float) and flag_of(value) is None and value != ""


def is_tools(name: str, value: Any) -> bool:
    schemas = from_json_text(value)
    return isinstance(schemas, list) and all(isinstance(from_json_text(s), dict) for s in schemas)


def is_verdict(name: str, value: Any) -> bool:
    return verdict_of(value) is not None


def is_segments(name: str, value: Any) -> bool:
    return flag_of(value_at(value, "0.label")) is not None


def is_scored(name: str, value: Any) -> bool:
    return pairs.scored_replies(value) is not None


def has_candidates(name: str, value: Any) -> bool:
    return pairs.candidate_replies(value) is not None
