"""Where each message lands in the rendered text, found by rendering it again with marks in it.

Searching for content would be fooled by a reply that repeats the question or looks like a header.
Marks cannot be, and taking them out again must give the real text, which proves their positions.
"""

import re
from typing import NamedTuple

from h5store.errors import RecordError
from h5store.preprocess.chat.dialect import Dialect, Tools
from h5store.preprocess.chat.messages import REASONING_KEYS, Message

OPEN, CLOSE, THOUGHT, CALL = "o", "c", "t", "f"
# Marks go inside what templates trim or test for, so that they do not change the rendering.
_LEAD = re.compile(r"(?:\s|</?think>|<tool_response>)+")


class Mark(NamedTuple):
    position: int
    turn: int
    kind: str


def locate(
    dialect: Dialect, messages: list[Message], tools: Tools, notes: list[str]
) -> tuple[str, list[Mark]]:
    """Return the text and its marks in order. What the template left out is noted or refused."""
    text = dialect.render(messages, tools)
    for turn, message in enumerate(messages):
        # Images cannot carry marks, and the probe only showed that a user's are printed.
        if message["role"] != "user" and isinstance(parts := message["content"], list):
            words = [part for part in parts if part["type"] == "text"]
            without = [*messages[:turn], message | {"content": words}, *messages[turn + 1 :]]
            if words != parts and dialect.render(without, tools) == text:
                raise _dropped(f"an image in the {message['role']}'s turn")
    fence = "~7391^"
    while fence in text:
        fence = fence[:-1] + "5^"
    labels: list[tuple[int, str]] = []

    def mark(turn: int, kind: str) -> str:
        labels.append((turn, kind))
        return f"{fence}{len(labels) - 1}{fence}"

    def wrap(turn: int, value: str, first: str = OPEN, last: str = CLOSE) -> str:
        body = value.rstrip().removesuffix("</tool_response>").rstrip()
        start = lead.end() if (lead := _LEAD.match(body)) else 0
        body = body[start:]
        if first == OPEN and "<think>" in value[:start] and "</think>" in body:
            first = THOUGHT
        rest = value[start + len(body) :]
        return f"{value[:start]}{mark(turn, first)}{body}{mark(turn, last)}{rest}"

    marked = []
    for turn, message in enumerate(messages):
        message = dict(message)
        content, calls = message["content"], message.get("tool_calls")
        # Templates test for empty content, so it gets marks only if nothing else shows the turn.
        needed = not calls and message["role"] != "system"
        if isinstance(content, str):
            if content.strip() or needed:
                message["content"] = wrap(turn, content)
        else:
            if needed and not any(part.get("text") for part in content):
                content = [p for p in content if p["type"] != "text"]
                message["content"] = [*content, {"type": "text", "text": wrap(turn, "")}]
            else:
                message["content"] = [
                    p | {"text": wrap(turn, p["text"])} if p.get("text", "").strip() else p
                    for p in content
                ]
        if (thought := message.get("reasoning_content", "")).strip():
            message.update(dict.fromkeys(REASONING_KEYS, wrap(turn, thought, THOUGHT, THOUGHT)))
        if calls:
            names = [mark(turn, CALL) + call["function"]["name"] for call in calls]
            message["tool_calls"] = [
                call | {"function": call["function"] | {"name": name}}
                for call, name in zip(calls, names, strict=True)
            ]
        marked.append(message)

    pieces = dialect.render(marked, tools).split(fence)
    if "".join(pieces[::2]) != text:
        raise RecordError(
            "the chat template's layout depends on the text of a turn (an empty one, perhaps), "
            "so the assistant's part cannot be told apart",
            "no certain mask",
        )
    marks, seen, position = [], set(), 0
    for piece, number in zip(pieces[::2], map(int, pieces[1::2]), strict=False):
        position += len(piece)
        # A function's name may come again in the header of its result.
        if number not in seen or labels[number][1] != CALL:
            marks.append(Mark(position, *labels[number]))
        seen.add(number)
    if len(seen) < len(labels):
        lost = [label for number, label in enumerate(labels) if number not in seen]
        _report(lost, {mark.turn for mark in marks}, messages, notes)
    return text, marks


def _report(
    lost: list[tuple[int, str]], shown: set[int], messages: list[Message], notes: list[str]
) -> None:
    last = max((i for i, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
    for turn, kind in lost:
        role = messages[turn]["role"]
        if kind == CALL or role != "assistant" or turn not in shown:
            raise _dropped("a tool call" if kind == CALL else f"one of the {role}'s turns")
        if kind != THOUGHT:
            notes.append("the template left out some of an assistant turn's text")
        elif turn == last == len(messages) - 1:
            notes.append("the template left out the reasoning of the last turn")
        else:
            notes.append(
                "the template left out the reasoning of earlier turns (--per-turn keeps it)"
            )


def _dropped(what: str) -> RecordError:
    return RecordError(
        f"the chat template leaves out {what}; remove it or pass another --chat-template",
        "dropped by the template",
    )
