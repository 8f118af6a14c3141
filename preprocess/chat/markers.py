"""Where each turn lands in the rendered text, found by rendering it again with markers in it.

Searching for content would be fooled by a reply that repeats the question or looks like a header.
Markers cannot be, and taking them out again must give the real text, which proves their positions.
A marker that does not come out shows what the template threw away.
"""

import re
from os.path import commonprefix
from typing import Literal, NamedTuple

from h5store.errors import RecordError
from h5store.preprocess.chat.dialect import Dialect
from h5store.preprocess.chat.extras import Extras
from h5store.preprocess.chat.turns import HAS_MASKS, THOUGHT_KEYS, Message, split_masks, unmasked

# What encloses reasoning within a text: <think>, </seed:think>, [THINK], <|END_THINKING|>.
REASONING_TAG = re.compile(
    r"[<\[◁][\w|｜/:~]{0,12}?(?i:think|thought|reasoning)[\w|｜]{0,12}[>\]▷]|<\|channel>|<channel\|>"
)
# Markers go inside what templates trim or test for, so that they do not change the rendering.
_LEAD = re.compile(rf"(?:\s|<tool_response>|{REASONING_TAG.pattern})*")
# "name" and "arguments" are those of a call.
Kind = Literal["text", "thought", "name", "arguments", "tools", "mask start", "mask end"]


class Label(NamedTuple):
    """What a marker stands for. A mask's true edge may be before `skipped`, or after `ahead`."""

    turn: int  # -1 for the tools
    kind: Kind
    skipped: str = ""
    ahead: str = ""


class Marker(NamedTuple):
    position: int
    number: int
    label: Label

    def mask_edge(self, text: str) -> int:
        """Return where a mask starts or ends, as far as the template kept the text up to there."""
        _, _, skipped, ahead = self.label
        before = text[max(0, self.position - len(skipped)) : self.position]
        after = text[self.position : self.position + len(ahead)]
        back = len(commonprefix([before[::-1], skipped[::-1]]))
        return self.position - back + len(commonprefix([after, ahead]))


def body_range(text: str, start: int = 0, stop: int | None = None) -> tuple[int, int]:
    """Return the part of text[start:stop] that no template trims."""
    stop = start + len(text[start:stop].rstrip().removesuffix("</tool_response>").rstrip())
    lead = _LEAD.match(text, start, stop)
    return lead.end() if lead else start, stop


class Layout:
    """A rendered conversation: its `text`, its `markers` in order, and the labels of those `lost`.

    Empty text gets no markers, since templates test for it.
    """

    def __init__(self, dialect: Dialect, turns: list[Message], extras: Extras, prompt: bool):
        self.turns, self._dialect = turns, dialect
        self.text = dialect.render(list(map(unmasked, turns)), extras, add_generation_prompt=prompt)
        self._fence = "~7391^"
        while self._fence in self.text:
            self._fence = self._fence[:-1] + "5^"
        for marks_all in (True, False):
            self._labels: list[Label] = []
            self._extras = self._mark_tools(extras) if marks_all else extras
            self._marked = [
                self._mark_turn(number, turn) if marks_all or self._needs_markers(turn) else turn
                for number, turn in enumerate(turns)
            ]
            text, self.markers = self._render(self._marked, prompt)
            if text == self.text:
                shown = {marker.number for marker in self.markers}
                self.lost = [label for n, label in enumerate(self._labels) if n not in shown]
                return
        raise RecordError(
            "the chat template cuts or rewrites the text of a turn, or its layout depends on that "
            "text, so the assistant's part cannot be told apart. Pass another --chat-template",
            "no certain mask",
        )

    def prompt_after(self, anchor: Marker | None, reply: int) -> str:
        """Return what follows a marker when the turns before a reply are rendered as a prompt."""
        turns = self._marked[:reply]
        if anchor and anchor.label.turn > reply:  # its text comes after the results of its calls
            turns += [self._marked[reply] | {"content": ""}]
            turns += self._marked[reply + 1 : anchor.label.turn + 1]
        try:
            text, markers = self._render(turns, prompt=True)
        except RecordError:
            return ""
        stop = len(text)
        for marker in reversed(markers):
            if anchor and marker.number == anchor.number:
                return text[marker.position : stop]
            stop = marker.position
        return "" if anchor else text[:stop]

    def _needs_markers(self, turn: Message) -> bool:
        """Some templates compare the user's turns, or take a /command out of them.

        Such a turn can do without markers if it is no target, and all its words are shown.
        """
        content = turn["content"]
        if turn["role"] == "assistant" or turn.get("train") or not isinstance(content, str):
            return True
        return not all(word in self.text or word[0] == "/" for word in content.split())

    def _render(self, turns: list[Message], prompt: bool) -> tuple[str, list[Marker]]:
        text = self._dialect.render(turns, self._extras, add_generation_prompt=prompt)
        pieces = text.split(self._fence)
        markers, seen, position = [], set(), 0
        for piece, digits in zip(pieces[::2], pieces[1::2], strict=False):
            if not digits.isdecimal():  # the template cut a marker in two
                return text, []
            position, number = position + len(piece), int(digits)
            label = self._labels[number]
            # A function's name may come again in the header of its result.
            if number not in seen or label.kind != "name":
                markers.append(Marker(position, number, label))
            seen.add(number)
        return "".join(pieces[::2]), markers

    def _marker(self, turn: int, kind: Kind, skipped: str = "", ahead: str = "") -> str:
        self._labels.append(Label(turn, kind, skipped, ahead))
        return f"{self._fence}{len(self._labels) - 1}{self._fence}"

    def _mark_tools(self, extras: Extras) -> Extras:
        *others, tool = extras.tools or [{}]
        function = tool.get("function", tool)
        if not isinstance(function, dict) or "name" not in function:
            return extras
        function = function | {"name": f"{self._marker(-1, 'tools')}{function['name']}"}
        tool = tool | {"function": function} if "function" in tool else function
        return extras._replace(tools=[*others, tool])

    def _mark_turn(self, number: int, turn: Message) -> Message:
        turn, content = dict(turn), turn["content"]
        if isinstance(content, str):
            turn["content"] = self._mark_text(number, content, "text")
        else:
            turn["content"] = [self._mark_part(number, part) for part in content]
        if turn.get("reasoning_content"):
            thought = self._mark_text(number, turn["reasoning_content"], "thought")
            turn.update(dict.fromkeys(THOUGHT_KEYS, thought))
        if turn.get("tool_calls"):
            turn["tool_calls"] = [self._mark_call(number, call) for call in turn["tool_calls"]]
        return turn

    def _mark_part(self, turn: int, part: Message) -> Message:
        if part["type"] == "image":
            return part
        kind: Kind = "text" if part["type"] == "text" else "thought"
        text = self._mark_text(turn, part["text"], kind)
        return part | {"text": text, part["type"]: text}

    def _mark_call(self, turn: int, call: Message) -> Message:
        name = self._marker(turn, "name") + call["function"]["name"]
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str) and '"' in arguments:
            arguments = arguments.replace('"', '"' + self._marker(turn, "arguments"), 1)
        elif isinstance(arguments, dict) and arguments:
            longest = max(arguments, key=lambda key: len(str(key)))  # it keeps its sorted place
            marked = f"{longest}{self._marker(turn, 'arguments')}"
            arguments = {marked if key == longest else key: arguments[key] for key in arguments}
        return call | {"function": {"name": name, "arguments": arguments}}

    def _mark_text(self, turn: int, text: str, kind: Kind) -> str:
        text, mask_edges = split_masks(text) if HAS_MASKS in self.turns[turn] else (text, [])
        may_think = kind == "text" and self.turns[turn]["role"] == "assistant"
        has_tags = may_think and ("<" in text or "[" in text or "◁" in text)
        bodies = _reply_bodies(text) if has_tags else [(*body_range(text), kind)]
        bodies = [body for body in bodies if body[0] < body[1]]
        pieces, done, passed = [], 0, 0
        for start, stop, body_kind in bodies:
            pieces += [text[done:start], self._marker(turn, body_kind)]
            done = start
            for edge in mask_edges[passed:]:
                if edge > stop and stop != bodies[-1][1]:
                    break
                place = min(max(start, edge), stop)
                edge_kind: Kind = "mask end" if passed % 2 else "mask start"
                marker = self._marker(turn, edge_kind, text[edge:place], text[place:edge])
                pieces += [text[done:place], marker]
                done, passed = place, passed + 1
            pieces += [text[done:stop], self._marker(turn, body_kind)]
            done = stop
        return "".join(pieces) + text[done:]


def _reply_bodies(text: str) -> list[tuple[int, int, Kind]]:
    """Cut a reply's text at its reasoning tags, since a template may show each piece or not."""
    tags = list(REASONING_TAG.finditer(text))
    thought = 0 if tags and "/" in tags[0][0] else 1  # the prompt may have opened the block
    starts = [0, *(tag.end() for tag in tags)]
    stops = [*(tag.start() for tag in tags), len(text)]
    return [
        (*body_range(text, start, stop), "thought" if number == thought else "text")
        for number, (start, stop) in enumerate(zip(starts, stops, strict=True))
    ]
