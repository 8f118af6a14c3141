"""Stretches of a turn's text that are no targets, although the turn is one.

Two noncharacters enclose each stretch. Unlike offsets, they stay in place while image tags,
reasoning and special tokens are rewritten around them. They never reach the template.
"""

import re
from collections.abc import Callable, Iterable

from h5store.preprocess.chat.values import PARTLY_MASKED, THOUGHT_KEYS, Content, Message, malformed

_START, _STOP = "\ufdd0", "\ufdd1"
_EDGE = re.compile(f"[{_START}{_STOP}]")


def mask(text: str) -> str:
    """Make all of a text one stretch."""
    return f"{_START}{text}{_STOP}" if text else text


def mask_content(content: Content) -> Content:
    """Mask all the text of a turn's content, some of which may be masked already."""
    return _map_text(content, lambda text: mask(_EDGE.sub("", text)))


def unmask_message(message: Message) -> Message:
    """Return a turn as the template is to see it."""
    if PARTLY_MASKED not in message:
        return message
    message = {key: value for key, value in message.items() if key != PARTLY_MASKED}
    for key in message.keys() & {"content", *THOUGHT_KEYS}:
        if message[key]:
            message[key] = _map_text(message[key], lambda text: _EDGE.sub("", text))
    return message


def _map_text(content: Content, function: Callable[[str], str]) -> Content:
    if isinstance(content, str):
        return function(content)
    return [
        part | dict.fromkeys(("text", part["type"]), function(part["text"]))
        if "text" in part
        else part
        for part in content
    ]


def check_can_be_masked(texts: Iterable[str]) -> None:
    if any(map(_EDGE.search, texts)):
        raise malformed("text with the noncharacter U+FDD0 or U+FDD1 cannot be masked in part")


def unmask(text: str) -> tuple[str, list[int]]:
    """Return the text itself, and the offsets at which stretches start and stop, in turn."""
    pieces = _EDGE.split(text.replace(_STOP + _START, ""))
    offsets, size = [], 0
    for piece in pieces[:-1]:
        size += len(piece)
        offsets.append(size)
    return "".join(pieces), offsets


def split_by_detail(text: str, detail: object) -> list[tuple[str, bool]]:
    """Cut a text by Axolotl's `train_detail`, and say of each piece whether it is a target.

    A range includes its `end_offset`. Text outside every range is no target.
    """
    if not isinstance(detail, list | tuple) or not all(map(_is_range, detail)):
        raise malformed(
            f"its train_detail must list begin_offset, end_offset and train, not {detail!r:.80}"
        )
    pieces, done = [], 0
    for one in sorted(detail, key=lambda one: one["begin_offset"]):
        start, stop = one["begin_offset"], one["end_offset"] + 1
        if not done <= start < stop <= len(text):
            raise malformed(
                f"its train_detail has the range {start} to {stop - 1}, which overlaps another or "
                f"lies outside the turn's {len(text)} characters (a range includes its end_offset)"
            )
        pieces += [(text[done:start], False), (text[start:stop], bool(one["train"]))]
        done = stop
    pieces.append((text[done:], False))
    return [piece for piece in pieces if piece[0]]


def _is_range(one: object) -> bool:
    if not isinstance(one, dict) or one.get("train") not in (0, 1):
        return False
    return type(one.get("begin_offset")) is int and type(one.get("end_offset")) is int
