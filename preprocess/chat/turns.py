"""Put turns together in the form in which they are handed on, with what is no target marked.

Two noncharacters enclose each masked stretch of text. Unlike offsets, they stay in place while
images, reasoning and special tokens are rewritten around them. They never reach the template.
"""

import json
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from h5store.errors import RecordError

# A turn, part, call or tool. Its keys and values are the data's, and templates read any of them.
Message = dict[str, Any]
Content = str | list[Message]  # of a turn: its text, or its parts

# What `normalize` keeps beside a turn. No file has keys of these names.
AS_GIVEN = "\0as given"  # the turn's own "role", "parts" or "arguments", if they were rewritten
MASKED = "\0masked"  # not the assistant's turn, and no target even with `--train-on all`
HAS_MASKS = "\0has masks"  # some of its text is in masked stretches
NULL_TEXT = "\0null text"  # its content was null, and not ""
ANNOTATIONS = frozenset((AS_GIVEN, MASKED, HAS_MASKS, NULL_TEXT))

# A template that knows one of these roles gets it by that name, and not as system or tool.
OWN_NAMES = ("developer", "environment", "ipython", "observation")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
THOUGHT_KEYS = (*REASONING_KEYS, "tool_plan")  # the last is Cohere's, for that before a call
_START, _END = "\ufdd0", "\ufdd1"
_EDGE = re.compile(f"[{_START}{_END}]")
to_json = json.JSONEncoder(ensure_ascii=False, default=str).encode


class Piece(NamedTuple):
    """One thing that a turn holds. `value` is a part or a call, and a thought is a text part."""

    kind: Literal["text", "image", "thought", "call"]
    value: Message
    trained: bool | None = None  # None where it has no mark of its own
    arguments: str | None = None  # of a call, where the data has them as JSON text


class Turn(NamedTuple):
    """A turn that has been read, and may yet be joined with the next."""

    role: str
    pieces: list[Piece]
    trained: bool | None
    rest: Message  # the keys that were not read
    own_name: str | None = None


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def assembled(turns: list[Turn]) -> list[Message]:
    """Return the turns in transformers' form, with each reply as one turn."""
    whole: list[Turn] = []
    for one in turns:
        whole.append(_joined(whole.pop(), one) if whole and _is_one_reply(whole[-1], one) else one)
    return list(map(_message, whole))


def _is_one_reply(first: Turn, second: Turn) -> bool:
    """Tools split a reply into its reasoning, its text and each call. Two texts are two replies."""
    if not first.role == second.role == "assistant":
        return False
    kinds = [{p.kind for p in turn.pieces if p.value.get("text") != ""} for turn in (first, second)]
    return "call" in kinds[0] | kinds[1] or kinds[0] == {"thought"}


def _joined(first: Turn, second: Turn) -> Turn:
    pieces: list[Piece] = []
    for turn in (first, second):
        said = [piece for piece in turn.pieces if piece.value.get("text") != ""]
        if all(any(piece.kind == "text" for piece in some) for some in (pieces, said)):
            said.insert(0, Piece("text", text_part("\n\n")))
        pieces += [p._replace(trained=False) if turn.trained is False else p for p in said]
    return Turn("assistant", pieces, None, first.rest | second.rest)


def _message(turn: Turn) -> Message:
    """Put a turn together, with the marks of the turn and of its pieces settled."""
    is_marked = turn.trained is not None or any(p.trained is not None for p in turn.pieces)
    if not (is_marked or turn.own_name) and [p.kind for p in turn.pieces] == ["text"]:
        return {"role": turn.role, "content": turn.pieces[0].value["text"], **turn.rest}
    pieces, marks = _settle_marks(turn) if is_marked else (turn.pieces, {})
    by_kind: dict[str, list[Piece]] = {"text": [], "image": [], "thought": [], "call": []}
    for piece in pieces:
        by_kind[piece.kind].append(piece)
    texts, images, thoughts, calls = by_kind.values()

    message: Message = {"role": turn.role, "content": "".join([p.value["text"] for p in texts])}
    as_given: Message = {"role": turn.own_name} if turn.own_name else {}
    if images:
        message["content"] = [piece.value for piece in pieces if piece.kind in ("text", "image")]
    elif max(len(texts), len(thoughts)) > 1 or (thoughts and pieces[0].kind == "text"):
        as_given["parts"] = [[p.kind, p.value["text"]] for p in pieces if p.kind != "call"]
    if thoughts:
        message["reasoning_content"] = "\n".join(piece.value["text"] for piece in thoughts)
    if calls:
        message["tool_calls"] = [piece.value for piece in calls]
        if any(piece.arguments for piece in calls):
            as_given["arguments"] = [piece.arguments for piece in calls]
    if as_given:
        message[AS_GIVEN] = as_given
    return message | marks | turn.rest


def _settle_marks(turn: Turn) -> tuple[list[Piece], Message]:
    """Return a turn's pieces, masked where they differ from the rest, and its own marks."""
    is_reply = turn.role == "assistant"
    said = [piece for piece in turn.pieces if piece.kind == "call" or piece.value.get("text")]
    asks_for_training = turn.trained or any(piece.trained for piece in said)
    # Where one part of a user's turn is marked as a target, the unmarked ones are none.
    inherited = is_reply or bool(turn.trained) or not asks_for_training
    untrained = [p for p in said if not (inherited if p.trained is None else p.trained)]
    if turn.trained is False or (said and len(untrained) == len(said)):
        return turn.pieces, {"train": False} if is_reply else {MASKED: True}
    marks: Message = {"train": True} if asks_for_training and not is_reply else {}
    if not untrained:
        return turn.pieces, marks
    if any(piece.kind == "call" for piece in untrained):
        raise malformed("a tool call cannot be masked while the rest of its turn is a target")
    if any(_EDGE.search(piece.value.get("text", "")) for piece in said):
        raise malformed("text with the noncharacter U+FDD0 or U+FDD1 cannot be masked in part")
    masked = [p._replace(value=_masked(p.value)) if p in untrained else p for p in turn.pieces]
    return masked, marks | {HAS_MASKS: True}


def without_annotations(messages: list[Message]) -> list[Message]:
    """Return what a conversation says, which is all that may decide its split."""
    for message in messages:
        if len(message) > 2 and not ANNOTATIONS.isdisjoint(message):
            return [{key: turn[key] for key in turn if key not in ANNOTATIONS} for turn in messages]
    return messages


def with_masks(content: Content, masked: bool) -> Content:
    """Make all of a turn's text, or of its reasoning, one masked stretch, or take its masks off."""
    if not isinstance(content, str):
        return [_masked(part, masked) if "text" in part else part for part in content]
    text = _EDGE.sub("", content)
    return f"{_START}{text}{_END}" if masked and text else text


def _masked(part: Message, masked: bool = True) -> Message:
    return part | dict.fromkeys(("text", part["type"]), with_masks(part["text"], masked))


def split_masks(text: str) -> tuple[str, list[int]]:
    """Return the text itself, and the offsets at which masked stretches start and end, in turn."""
    stretches = _EDGE.split(text.replace(_END + _START, ""))
    return "".join(stretches), list(accumulate(map(len, stretches[:-1])))


def unmasked(turn: Message) -> Message:
    """Return a turn as the template is to see it."""
    keys = [key for key in ("content", *THOUGHT_KEYS) if turn.get(key)] if HAS_MASKS in turn else ()
    return turn | {key: with_masks(turn[key], False) for key in keys} if keys else turn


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
