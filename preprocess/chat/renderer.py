"""Render a record and find its targets, reusing what conversations of one outline share."""

import re
from itertools import accumulate
from typing import NamedTuple

from h5store.errors import RecordError
from h5store.preprocess.chat.dialect import Dialect
from h5store.preprocess.chat.edges import Edges
from h5store.preprocess.chat.extras import NO_EXTRAS, Extras
from h5store.preprocess.chat.losses import lossless_layout
from h5store.preprocess.chat.markers import body_range
from h5store.preprocess.chat.spans import Span, target_spans
from h5store.preprocess.chat.spelling import Spelling
from h5store.preprocess.chat.values import AS_GIVEN, PARTLY_MASKED, Message

_MAX_OUTLINES = 2048
_PLACEHOLDER = re.compile(r"zq(\d+)qz")
_MORE_THAN_TEXT = frozenset(("tool_calls", "reasoning_content", PARTLY_MASKED, AS_GIVEN))

# For each turn: its role, its mark, and the white space or tags before and after its words.
_Outline = tuple[tuple[str, bool | None, str, str], ...]
# A place in the text: after the words of so many turns, and so many other characters.
_Place = tuple[int, int]


class Rendered(NamedTuple):
    """A conversation's text, and the ranges of characters that are targets."""

    text: str
    spans: list[Span]


class _Skeleton(NamedTuple):
    """All that the template wrote around the words of the turns."""

    pieces: list[str]  # every second one stands for a turn's words
    suffix: str  # the end of the last piece, where h5store added it
    spans: list[tuple[_Place, _Place]]
    spelling: Spelling | None  # None where the template takes the turns as they are


class Renderer:
    """One template with one set of variables. `whole_text` makes its own text a target too."""

    def __init__(
        self, dialect: Dialect, edges: Edges, whole_text: bool, ignored: frozenset[str]
    ) -> None:
        self.dialect, self._edges = dialect, edges
        self._whole_text, self._ignored = whole_text, ignored
        self._skeletons: dict[_Outline, _Skeleton | None] = {}

    def render(self, messages: list[Message], extras: Extras) -> Rendered:
        if not extras.tools and not extras.documents:
            rendered = self._render_by_skeleton(messages)
            if rendered:
                return rendered
        layout, _ = lossless_layout(self.dialect, messages, extras, False, self._ignored)
        spans, suffix = target_spans(layout, self._edges, self._whole_text)
        return Rendered(layout.text + suffix, spans)

    def render_prompt(self, messages: list[Message], extras: Extras) -> Rendered:
        layout, _ = lossless_layout(self.dialect, messages, extras, True, self._ignored)
        return Rendered(layout.text, [])

    def _render_by_skeleton(self, messages: list[Message]) -> Rendered | None:
        """Spare the rendering with markers, if the text is an earlier one's with other words."""
        turns, bodies = [], []
        for message in messages:
            content = message["content"]
            if type(content) is not str or not _MORE_THAN_TEXT.isdisjoint(message):
                return None
            body = content.strip()
            lead = trail = ""
            if body is not content or body[:1] == "<" or body[-1:] == ">":
                start, stop = body_range(content)
                lead, body, trail = content[:start], content[start:stop], content[stop:]
            if not body or "think>" in lead:
                return None
            turns.append((message["role"], message.get("train"), lead, trail))
            bodies.append(body)
        outline = tuple(turns)
        skeleton = self._skeletons.get(outline)
        if not skeleton and outline not in self._skeletons and len(self._skeletons) < _MAX_OUTLINES:
            skeleton = self._skeletons[outline] = self._make_skeleton(outline)
        if skeleton is None:
            return None

        pieces = skeleton.pieces.copy()
        pieces[1::2] = bodies
        text = "".join(pieces)
        if skeleton.spelling:
            messages, _ = skeleton.spelling.write(messages, NO_EXTRAS)
        if text != self.dialect.render(messages, NO_EXTRAS) + skeleton.suffix:
            return None
        sizes = [0, *accumulate(map(len, bodies))]
        spans = [
            (start + sizes[turns_before], end + sizes[turns_to_end])
            for (turns_before, start), (turns_to_end, end) in skeleton.spans
        ]
        return Rendered(text, spans)

    def _make_skeleton(self, outline: _Outline) -> _Skeleton | None:
        messages = []
        for number, (role, trained, lead, trail) in enumerate(outline):
            message: Message = {"role": role, "content": f"{lead}zq{number}qz{trail}"}
            messages.append(message if trained is None else message | {"train": trained})
        try:
            layout, spelling = lossless_layout(
                self.dialect, messages, NO_EXTRAS, False, self._ignored
            )
            spans, suffix = target_spans(layout, self._edges, self._whole_text)
        except RecordError:
            return None
        placeholders = list(_PLACEHOLDER.finditer(layout.text))
        if [int(match[1]) for match in placeholders] != list(range(len(outline))):
            return None

        def place(offset: int) -> _Place:
            before = [match[0] for match in placeholders if match.end() <= offset]
            return len(before), offset - sum(map(len, before))

        places = [(place(start), place(end)) for start, end in spans]
        pieces = _PLACEHOLDER.split(layout.text + suffix)
        return _Skeleton(pieces, suffix, places, None if layout.turns == messages else spelling)
