"""The characters of a rendered text that are targets, found by rendering it again with markers.

Searching for content would be fooled by a reply that repeats the question or looks like a header.
Markers cannot be, and taking them out again must give the real text, which proves their positions.
A marker that does not come out shows what the template threw away.
"""

import re
from itertools import groupby, takewhile
from os.path import commonprefix
from typing import Literal, NamedTuple

from h5store.errors import RecordError
from h5store.preprocess.chat.dialect import CALLER, REPLY, RESULT, THINKER, USER, Dialect
from h5store.preprocess.chat.extras import NO_EXTRAS, Extras
from h5store.preprocess.chat.turns import HAS_MASKS, THOUGHT_KEYS, Message, split_masks, unmasked

# What encloses reasoning within a text: <think>, </seed:think>, [THINK], <|END_THINKING|>.
REASONING_TAG = re.compile(
    r"[<\[◁][\w|｜/:~]{0,12}?(?i:think|thought|reasoning)[\w|｜]{0,12}[>\]▷]|<\|channel>|<channel\|>"
)
# Markers go inside what templates trim or test for, so that they do not change the rendering.
_LEAD = re.compile(rf"(?:\s|<tool_response>|{REASONING_TAG.pattern})*")
# "name" and "arguments" are those of a call.
Kind = Literal["text", "thought", "name", "arguments", "tools", "mask start", "mask end"]
Span = tuple[int, int]
ADVICE = "Pass --assistant-header and --end-of-turn to name them, or another --chat-template"
_TWO_ROUNDS = [USER, REPLY, USER | {"content": "zqagain"}, REPLY | {"content": "zqlast"}]
_MOST_GAPS, _LONGEST_GAP = 4096, 1000  # that are remembered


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

    Empty text gets no markers, since templates test for it. A tool's gets them where it can.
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
        markers, seen, position = list[Marker](), set[int](), 0
        for piece, digits in zip(pieces[::2], pieces[1::2], strict=False):
            if not digits.isdecimal():  # the template cut a marker in two
                return text, []
            position, number = position + len(piece), int(digits)
            label = self._labels[number]
            # A function's name may come again in the header of its result, or of one with its id.
            last = markers[-1].label if markers else label
            if last.kind == "name" and 0 <= label.turn < last.turn:
                seen.remove(markers.pop().number)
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
        elif content:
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
        role = self.turns[turn]["role"]
        may_think = kind == "text" and role == "assistant"
        has_tags = may_think and ("<" in text or "[" in text or "◁" in text)
        bodies = _reply_bodies(text) if has_tags else [(*body_range(text), kind)]
        bodies = [body for body in bodies if body[0] < body[1] or role == "tool"]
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


class _Run(NamedTuple):
    """The markers of one turn that stand together. An empty reply has none."""

    turn: int
    markers: list[Marker]
    high: int  # where the next marker is


class Edges:
    """Finds a reply's start and end in the gaps between markers, where no turn's text is.

    Probes show which tokens to look for. Where a reply starts is told by the record's own prompt.
    """

    def __init__(self, dialect: Dialect, controls: list[str], header: str | None, end: str | None):
        two_rounds = dialect.probe(_TWO_ROUNDS)
        if not all(turn["content"] in two_rounds for turn in _TWO_ROUNDS):
            dialect.spell_and_render(_TWO_ROUNDS, NO_EXTRAS)  # may say why
            raise RecordError("it does not print every turn")
        with_call = dialect.probe([USER, CALLER, RESULT, REPLY])
        asked = dialect.probe([USER], add_generation_prompt=True)
        printed = two_rounds + with_call + asked
        self._controls = {token for token in controls if token.strip() and token in printed}
        longest = sorted(self._controls, key=len, reverse=True)
        self._unit = re.compile("|".join([*map(re.escape, longest), r"<[^<>\s]+>|\w+|."]), re.S)
        self._first_gap = _gap(two_rounds, "zquser")
        units = self._unit.findall(two_rounds)
        self._opening = {*takewhile(lambda unit: unit in self._controls or unit.isspace(), units)}
        self._starts: dict[tuple[str, int, str], int] = {}

        self._header_was_given = bool(header)
        found = (header, "") if header else self._probe_header(dialect, two_rounds, asked)
        self.header, self._opener = found
        if not self.header or self.header not in self._first_gap:
            raise RecordError(f"found no assistant header in {self._first_gap!r}")

        middle, final = _gap(two_rounds, "zqreply"), _gap(two_rounds, "zqlast")
        self.ends = [end] if end else self._probe_ends(middle, final)
        # Some templates end a turn only when the next one starts. GLM's end is that one's header.
        self.last_end = end or ("" if self.ends else self._through_next_token(middle, final))
        self.ends_by_header = not self.ends
        self.ends = self.ends or self._tokens(self.last_end)
        if not any(one in middle + final for one in self.ends):
            raise RecordError(f"found no end-of-turn token in {middle!r} and {final!r}")

        middle, final = _gap(with_call, "zqvalue"), _gap(dialect.probe([USER, CALLER]), "zqvalue")
        self.last_call_end = self._through_next_token(middle, final) if self.ends_by_header else ""
        self._call_ends = self._tokens(self.last_call_end)
        if not self._call_ends and not any(one in middle for one in self.ends):
            self._call_ends = self._tokens(self._closing(middle, final))[-1:]

    def start(self, layout: Layout, run: _Run, anchor: Marker | None, low: int, after: str) -> int:
        """Return where a reply starts: past `low`, the last marker and a turn of role `after`."""
        offset = anchor.position if anchor else 0
        gap = layout.text[offset : run.markers[0].position if run.markers else run.high]
        key = gap, low - offset, after
        start = self._starts.get(key)
        if start is None:
            start = self._start(*key, layout.prompt_after(anchor, run.turn))
            if len(self._starts) < _MOST_GAPS and len(gap) < _LONGEST_GAP:
                self._starts[key] = start
        return offset + start

    def _start(self, gap: str, low: int, after: str, prompt: str) -> int:
        """`prompt` is the same gap as it is when the model is asked for this reply."""
        headers = [match.end() for match in re.finditer(re.escape(self.header), gap)]
        # The prompt's last header is the reply's. Documents or tools may have brought others.
        headers = headers[max(0, min(prompt.count(self.header), len(headers)) - 1) :]
        start = next((at for at in headers if at > low), None)
        if start is None:  # some templates go on with no header, as after a tool's result
            is_prompted = prompt and gap.startswith(prompt.rstrip())
            is_bare = after in ("system", "") and prompt.startswith(gap)  # such as a greeting
            if after not in ("tool", "assistant") and not is_prompted and not is_bare:
                raise _uncertain(f"the header {self.header!r} is not before a reply")
            return max(low, len(self._common(prompt, gap)))
        # What the prompt adds to the header, such as <think>, is no target either.
        opener = prompt.rpartition(self.header)[2] if self.header in prompt else self._opener
        for supplied in () if self._header_was_given else (opener, opener.rstrip()):
            if gap.startswith(supplied, start):
                return start + len(supplied)
        return start

    def end(self, text: str, low: int, high: int, last: bool) -> int | None:
        """Return where the first, or the `last`, end of turn in text[low:high] stops."""
        find = text.rfind if last else text.find
        for ends in (self.ends, self._call_ends) if last else (self.ends + self._call_ends,):
            places = [(at, at + len(end)) for end in ends if (at := find(end, low, high)) >= 0]
            if places:
                return max(places)[1] if last else min(places)[1]
        return None

    def _probe_header(self, dialect: Dialect, rounds: str, asked: str) -> tuple[str, str]:
        """Return what the generation prompt shares with every kind of reply, and the rest of it."""
        prompt, no_prompt = _gap(asked, "zquser"), _gap(dialect.probe([USER]), "zquser")
        gaps = [self._first_gap, _gap(rounds, "zqagain")]
        gaps = [gap for gap in gaps if gap.startswith(no_prompt)] or gaps  # a note to the last user
        if prompt == no_prompt and gaps[0].strip() != no_prompt.strip():
            prompt = self._common(prompt, *gaps) if len(no_prompt) > len(gaps[0]) else gaps[0]
        others = [_gap(dialect.probe([USER, turn]), "zquser") for turn in (THINKER, CALLER)]
        shared = self._common(prompt, *gaps, *filter(None, others)).partition("<think>")[0]
        added = shared[len(self._common(shared, no_prompt)) :]
        differs = not gaps[0].startswith(prompt.rstrip()) and gaps[0][len(shared) :].strip()
        if prompt != no_prompt and not added.strip() and differs:
            raise RecordError(f"its generation prompt {prompt!r} does not match {gaps[0]!r}")
        return (added if added.strip() else shared).lstrip(), prompt[len(shared) :]

    def _closing(self, middle: str, final: str) -> str:
        """Return what follows a reply both in the middle and at last, less any next header."""
        closing = self._common(middle, final)
        appended, tokens = self._unit.findall(final[len(closing) :].strip()), self._tokens(closing)
        if not (appended and tokens and appended[0] in self._first_gap):
            return closing.strip()
        while len(tokens) > 1 and tokens[-1] in self._opening:  # it opens the first turn too
            closing = closing.rpartition(tokens.pop())[0]
        return closing[: closing.rindex(tokens[-1]) + len(tokens[-1])].strip()

    def _probe_ends(self, middle: str, final: str) -> list[str]:
        """Return what follows a reply wherever it stands; or a token in the middle and one last."""
        closing = self._closing(middle, final)
        if closing and (self.header not in final or self._tokens(closing)):
            return [closing]
        if not self._tokens(final):
            return []
        return list(dict.fromkeys(self._tokens(middle)[:1] + self._tokens(final)[:1]))

    def _through_next_token(self, middle: str, final: str) -> str:
        """Return the token that follows a reply unless it is the last, with the space before it."""
        rest = middle[len(final) :] if middle.startswith(final) else ""
        tokens = self._tokens(rest)
        if not tokens or not rest.lstrip().startswith(tokens[0]) or tokens[0] in self.header:
            return ""
        return rest[: rest.index(tokens[0]) + len(tokens[0])]

    def _tokens(self, text: str) -> list[str]:
        return [unit for unit in self._unit.findall(text) if unit in self._controls]

    def _common(self, *texts: str) -> str:
        """Return the texts' common start, never cut inside a token, tag or word."""
        columns = zip(*map(self._unit.findall, texts), strict=False)
        return "".join(units[0] for units in takewhile(lambda c: len(set(c)) == 1, columns))


def _gap(text: str, word: str) -> str:
    """Return what a probe shows between `word` and the next probe word."""
    return re.split("zq(?!name)" if word == "zqvalue" else "zq", text.partition(word)[2])[0]


def _uncertain(cause: str) -> RecordError:
    return RecordError(f"cannot work out the mask: {cause}. {ADVICE}", "no certain mask")


def target_spans(layout: Layout, edges: Edges, whole_text: bool) -> tuple[list[Span], str]:
    """Return the targets, and the end of turn that must be added after the last reply, if any.

    An assistant turn is trained on unless it has `train: False`, and another if `train: True`.
    With `whole_text`, all is a target but the turns that are not trained on.
    """
    text, runs = layout.text, _runs(layout)
    targets: list[Span] = []
    masked: list[Span] = []
    tools: Message = {"role": "tools", "train": whole_text}
    anchor: Marker | None = None  # the last marker so far
    end, previous_role, suffix = 0, "", ""
    for number, run in enumerate(runs):
        turn = layout.turns[run.turn] if run.turn >= 0 else tools
        role = turn["role"]
        trained = turn.get("train", role == "assistant")
        if role == "assistant":
            start = edges.start(layout, run, anchor, end, previous_role)
            following = runs[number + 1] if number + 1 < len(runs) else None
            end, suffix = _reply_end(layout, edges, run, following, start)
        else:
            start, end = run.markers[0].position, run.markers[-1].position
            if trained != whole_text:
                end = _end_of_other_turn(text, end, run.high, edges)
        if trained != whole_text:
            (targets if trained else masked).append((start, end))
        if trained and HAS_MASKS in turn:
            masked += _masked_stretches(text, run.markers, start)
        anchor, previous_role = run.markers[-1] if run.markers else anchor, role
    return _subtract([(0, len(text) + len(suffix))] if whole_text else targets, masked), suffix


def _runs(layout: Layout) -> list[_Run]:
    groups = [(turn, list(run)) for turn, run in groupby(layout.markers, lambda m: m.label.turn)]
    highs = [markers[0].position for _, markers in groups] + [len(layout.text)]
    runs = [_Run(*group, high) for group, high in zip(groups, highs[1:], strict=True)]
    shown = {run.turn for run in runs}
    for number, turn in enumerate(layout.turns):
        if number not in shown and turn["role"] == "assistant":
            before = [(run.turn, at) for at, run in enumerate(runs) if run.turn < number]
            at = max(before)[1] + 1 if before else 0
            runs.insert(at, _Run(number, [], runs[at - 1].high if at else highs[0]))
    return runs


def _reply_end(
    layout: Layout, edges: Edges, run: _Run, following: _Run | None, start: int
) -> tuple[int, str]:
    text, turns = layout.text, layout.turns
    low = run.markers[-1].position if run.markers else start
    # Arguments may hold an end of turn, and reasoning may have one of its own. So the last counts,
    # unless the gap holds an empty turn too.
    next_shown = following.turn if following and following.markers else len(turns)
    is_open = bool(run.markers) and run.markers[-1].label.kind != "text"
    end = edges.end(text, low, run.high, last=is_open and next_shown == run.turn + 1)
    if end is not None:
        return end, ""
    roles = [turn["role"] for turn in turns[run.turn + 1 : following.turn + 1]] if following else []
    is_joined = roles[-1:] == ["assistant"] and "user" not in roles
    if is_joined or (edges.ends_by_header and roles == ["system"] and not is_open):
        # No end follows, only any tag that closes its text. A system's header is no target.
        return low + len(text[low : body_range(text, low)[0]].rstrip()), ""
    suffix = ("tool_calls" in turns[run.turn] and edges.last_call_end) or edges.last_end
    if following or not suffix:
        which = "a reply" if turns[run.turn]["content"] else "a reply that has no text"
        raise _uncertain(f"the template writes no end of turn, {edges.ends[0]!r}, after {which}")
    return len(text) + len(suffix), suffix


def _end_of_other_turn(text: str, low: int, high: int, edges: Edges) -> int:
    """Take in the end-of-turn token, where a user's or a tool's turn has the same as a reply."""
    gap = text[low:high]
    for end in () if edges.ends_by_header else edges.ends:
        if gap.lstrip().startswith(end):
            return low + gap.index(end) + len(end)
    return low


def _masked_stretches(text: str, markers: list[Marker], start: int) -> list[Span]:
    """Pair up a turn's mask markers. One may have gone with reasoning that the template dropped."""
    stretches: list[Span] = []
    opened: int | None = None
    for marker in markers:
        if marker.label.kind == "mask start" and opened is None:
            # What the template writes before masked text is no target either.
            opened = start if marker.position <= markers[0].position else marker.mask_edge(text)
        elif marker.label.kind == "mask end":
            stretches.append((start if opened is None else opened, marker.mask_edge(text)))
            opened = None
    if opened is not None:
        stretches.append((opened, markers[-1].position))
    return stretches


def _subtract(spans: list[Span], holes: list[Span]) -> list[Span]:
    holes, remaining = sorted(holes), []
    for start, end in spans:
        for hole_start, hole_end in holes:
            if max(start, hole_start) < min(end, hole_end):
                remaining.append((start, hole_start))
                start = hole_end
        remaining.append((start, end))
    return [(start, end) for start, end in remaining if start < end]
