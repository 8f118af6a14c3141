"""From the markers of a rendered conversation to the ranges of characters that are targets."""

from functools import partial
from itertools import groupby
from typing import NamedTuple

from h5store.preprocess.chat.edges import Edges
from h5store.preprocess.chat.markers import Kind, Layout, Marker
from h5store.preprocess.chat.values import PARTLY_MASKED

Span = tuple[int, int]


class _Run(NamedTuple):
    """The markers of one turn that stand together. An empty reply has none."""

    turn: int
    markers: list[Marker]
    high: int  # where the next marker is


def target_spans(layout: Layout, edges: Edges, whole_text: bool) -> tuple[list[Span], str]:
    """Return the targets, and the end of turn that must be added after the last reply, if any.

    An assistant turn is trained on unless it has `train: False`, and another if `train: True`.
    With `whole_text`, all is a target but the turns that are not trained on.
    """
    text, runs = layout.text, _runs(layout)
    targets: list[Span] = []
    masked: list[Span] = []
    anchor: Marker | None = None  # the last marker so far
    end, previous_role, suffix = 0, "", ""
    for number, run in enumerate(runs):
        turn = layout.turns[run.turn] if run.turn >= 0 else {"role": "tools", "train": whole_text}
        role = turn["role"]
        trained = turn.get("train", role == "assistant")
        if role == "assistant":
            start = _reply_start(layout, edges, run, anchor, end, previous_role)
            following = runs[number + 1] if number + 1 < len(runs) else None
            end, suffix = _reply_end(layout, edges, run, following, start)
        else:
            start, end = run.markers[0].position, run.markers[-1].position
            if trained != whole_text:
                end = _end_of_other_turn(text, end, run.high, edges)
        if trained != whole_text:
            (targets if trained else masked).append((start, end))
        if trained and PARTLY_MASKED in turn:
            masked += _masked_stretches(text, run.markers, start)
        anchor, previous_role = run.markers[-1] if run.markers else anchor, role
    if whole_text:
        targets = [(0, len(text) + len(suffix))]
    return _subtract(targets, masked), suffix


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


def _reply_start(
    layout: Layout, edges: Edges, run: _Run, anchor: Marker | None, low: int, after: str
) -> int:
    gap_start = anchor.position if anchor else 0
    gap = layout.text[gap_start : run.markers[0].position if run.markers else run.high]
    prompt = partial(layout.prompt_after, anchor, run.turn)
    return gap_start + edges.start(gap, low - gap_start, after, prompt)


def _reply_end(
    layout: Layout, edges: Edges, run: _Run, following: _Run | None, start: int
) -> tuple[int, str]:
    text, turns = layout.text, layout.turns
    low = run.markers[-1].position if run.markers else start
    is_last = run.turn == len(turns) - 1
    # Arguments may hold an end of turn, and reasoning may have one of its own. So the last counts,
    # unless the gap holds an empty turn too.
    last = bool(run.markers) and run.markers[-1].label.kind is not Kind.TEXT
    if not is_last:
        last = last and bool(following and following.markers and following.turn == run.turn + 1)
    end = edges.end(text, low, run.high, last)
    if end is not None:
        return end, ""
    if following and following.turn > run.turn:
        roles = [turn["role"] for turn in turns[run.turn + 1 : following.turn + 1]]
        if roles[-1] == "assistant" and "user" not in roles:  # the template joins the two
            return low, ""
    suffix = ("tool_calls" in turns[run.turn] and edges.last_call_end) or edges.last_end
    if following or not suffix:
        raise edges.missing_end(bool(turns[run.turn]["content"]))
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
        if marker.label.kind is Kind.MASK_START and opened is None:
            # What the template writes before masked text is no target either.
            opened = start if marker.position <= markers[0].position else marker.mask_edge(text)
        elif marker.label.kind is Kind.MASK_END:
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
