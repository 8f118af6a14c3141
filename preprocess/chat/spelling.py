"""Write a conversation in the form that one template reads."""

from itertools import count
from typing import Literal, NamedTuple

from h5store.preprocess.chat.extras import Extras, wrapped
from h5store.preprocess.chat.turns import (
    AS_GIVEN,
    HAS_MASKS,
    THOUGHT_KEYS,
    Content,
    Message,
    text_part,
    with_masks,
)
from h5store.preprocess.chat.values import to_json

HIDDEN = "zq~think>"  # in place of `think>`, so that a template does not cut the reasoning out


class Spelling(NamedTuple):
    """The choices on which templates differ. "text" writes a thing into a turn's text."""

    strings: bool = True  # content may be a string, and need not be a list of parts
    part_roles: frozenset[str] = frozenset()  # whose content may be a list of text parts
    own_roles: frozenset[str] = frozenset()  # such as `developer`, which it knows by that name
    image_text: str | None = None  # stands for an image, where it takes no image parts
    system_turns: bool = True
    tool_turns: bool = True
    tools: Literal["as given", "wrapped", "text"] = "as given"
    calls: Literal["objects", "as given", "json", "text"] = "objects"  # by their arguments
    call_id: str = ""  # for a call that has none, if one is needed: formats its name and number
    call_text: bool = True  # the text beside a call is written
    thoughts: Literal["keys", "thinking", "reasoning", "text"] = "keys"  # or a type of part
    last_thought: Literal["as given", "moved", "hidden"] = "as given"  # see `_write_thought`
    lost_thoughts: frozenset[int] = frozenset()  # the replies, counted from 0, that go without

    def write(self, messages: list[Message], extras: Extras) -> tuple[list[Message], Extras]:
        """Return the turns and the extras as the template is given them."""
        turns = [dict(message) for message in messages]
        if extras.tools and self.tools == "wrapped":
            extras = extras._replace(tools=list(map(wrapped, extras.tools)))
        elif extras.tools and self.tools == "text":
            if not turns or turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": ""})
            listing = _tagged("tools", "\n".join(map(to_json, extras.tools)))
            turns[0]["content"] = _joined(turns[0]["content"], "\n\n", listing)
            extras = extras._replace(tools=None)
        if self.call_id:
            self._write_ids(turns)
        replies = [turn for turn in turns if turn["role"] == "assistant"]
        for number, reply in enumerate(replies):
            if number in self.lost_thoughts:
                reply.pop("reasoning_content", None)
            self._write_reply(reply, is_last=reply is turns[-1])
        if not (self.system_turns and self.tool_turns):
            turns = self._with_user_turns(turns)
        for turn in turns:
            self._write_content(turn)
        return turns, extras

    def _write_ids(self, turns: list[Message]) -> None:
        numbers, unanswered = count(), []
        for turn in turns:
            if "tool_calls" in turn:
                names = [call["function"]["name"] for call in turn["tool_calls"]]
                ids = map(self.call_id.format, names, numbers)
                turn["tool_calls"] = [{"id": next(ids)} | call for call in turn["tool_calls"]]
                unanswered = [call["id"] for call in turn["tool_calls"]]
            elif turn["role"] == "tool" and unanswered:
                turn.setdefault("tool_call_id", unanswered.pop(0))

    def _write_reply(self, reply: Message, is_last: bool) -> None:
        calls = reply.get("tool_calls")
        if calls and not self.call_text:
            reply["content"] = ""
        self._write_thought(reply, is_last)
        if calls and self.calls == "text":
            for call in reply.pop("tool_calls"):
                text = _tagged("tool_call", to_json(call["function"]))
                reply["content"] = _joined(reply["content"], "\n", text)
        elif calls and self.calls != "objects":
            reply["tool_calls"] = calls = [dict(call) for call in calls]
            texts = reply.get(AS_GIVEN, {}).get("arguments", [None] * len(calls))
            for call, given in zip(calls, texts, strict=True):
                if given or self.calls == "json":
                    arguments = given or to_json(call["function"]["arguments"])
                    call["function"] = call["function"] | {"arguments": arguments}

    def _write_thought(self, reply: Message, is_last: bool) -> None:
        """Reasoning in the text stays there, unless it is "moved" out, or its tags are "hidden"."""
        way = self.last_thought if is_last else "as given"
        content, thought = reply["content"], reply.get("reasoning_content")
        has_tags = way != "as given" and not thought and "</think>" in content
        if has_tags and way == "hidden":
            opened = content if "<think>" in content else f"<think>\n{content}"
            reply["content"] = opened.replace("think>", HIDDEN)
        elif has_tags and content.count("</think>") == 1 and HAS_MASKS not in reply:
            thought, _, text = content.partition("</think>")
            thought, reply["content"] = thought.replace("<think>", "", 1).strip(), text.lstrip()
        if not thought:
            return
        reply.pop("reasoning_content", None)
        if way == "hidden" or self.thoughts == "text":
            block = f"<think>\n{thought}\n</think>"
            block = block.replace("think>", HIDDEN) if is_last else block
            reply["content"] = _joined(block, "\n\n", reply["content"])
        elif self.thoughts == "keys":
            reply.update(dict.fromkeys(THOUGHT_KEYS, thought))
        else:
            pieces = _own_parts(reply, thought)
            typed = [(k if k == "text" else self.thoughts, t) for k, t in pieces or [["", thought]]]
            parts = [{"type": kind, kind: text, "text": text} for kind, text in typed]
            reply["content"] = parts if pieces else _joined(parts, "", reply["content"])

    def _with_user_turns(self, turns: list[Message]) -> list[Message]:
        """Make the user say what the template has no role for. Roles must go on alternating."""
        written: list[Message] = []
        after_moved = False
        for turn in turns:
            role, content = turn["role"], turn["content"]
            is_result = role == "tool" and not self.tool_turns
            is_moved = is_result or (role == "system" and not self.system_turns)
            if is_result:
                content = _tagged("tool_response", content)
            if is_moved:
                marks = {key: turn[key] for key in ("train", HAS_MASKS) if key in turn}
                turn = {"role": "user", "content": content} | marks
            follows_user = bool(written) and written[-1]["role"] == turn["role"] == "user"
            if follows_user and (is_moved or after_moved):
                _merge(written[-1], turn)
            else:
                written.append(turn)
            after_moved = is_moved
        return written

    def _write_content(self, turn: Message) -> None:
        content = turn["content"]
        if AS_GIVEN in turn:
            texts = [text for kind, text in _own_parts(turn) if kind == "text"]
            if len(texts) > 1 and turn["role"] in self.part_roles:
                content = list(map(text_part, texts))
            role = turn.pop(AS_GIVEN).get("role")
            if role in self.own_roles:
                turn["role"] = role
        has_images = isinstance(content, list) and any(part["type"] == "image" for part in content)
        if has_images and self.image_text:
            content = "".join(part.get("text", f"{self.image_text}\n") for part in content)
        turn["content"] = content if self.strings else _parts(content)


def _own_parts(turn: Message, thought: str | None = None) -> list[list[str]]:
    """Return the kind and text of each part that the data had, if they still say the same."""
    parts: list[list[str]] = [] if HAS_MASKS in turn else turn.get(AS_GIVEN, {}).get("parts", [])
    said = "".join(text for kind, text in parts if kind == "text")
    thoughts = "\n".join(text for kind, text in parts if kind == "thought")
    return parts if said == turn["content"] and thought in (None, thoughts) else []


def _merge(first: Message, second: Message) -> None:
    """Add a user turn to the one before. If only one is a target, the other's text is masked."""
    if first.get("train", False) != second.get("train", False):
        untrained = second if first.get("train") else first
        untrained["content"] = with_masks(untrained["content"], True)
        first |= {"train": True, HAS_MASKS: True}
    elif HAS_MASKS in second:
        first[HAS_MASKS] = True
    first["content"] = _joined(first["content"], "\n\n", second["content"])


def _tagged(tag: str, content: Content) -> Content:
    return _joined(_joined(f"<{tag}>\n", "", content), "", f"\n</{tag}>")


def _parts(content: Content) -> list[Message]:
    return [text_part(content)] if isinstance(content, str) else content


def _joined(left: Content, separator: str, right: Content) -> Content:
    if not left or not right:
        return left or right
    if isinstance(left, str) and isinstance(right, str):
        return left + separator + right
    return [*_parts(left), *(_parts(separator) if separator else ()), *_parts(right)]
