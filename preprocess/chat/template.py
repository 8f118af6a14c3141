"""A chat template that also says which characters the assistant wrote.

What the template would throw away is spelled in another way, or else the record is refused.
"""

import json
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import jinja2

from h5store.errors import RecordError, UsageError
from h5store.preprocess.chat import turn_keys
from h5store.preprocess.chat.dialect import Dialect, Spelling
from h5store.preprocess.chat.extras import NO_EXTRAS, Extras
from h5store.preprocess.chat.sandbox import plain, variable_names
from h5store.preprocess.chat.spans import ADVICE, Edges, Label, Layout, body_range, target_spans
from h5store.preprocess.chat.turns import ANNOTATIONS, MASKED, OWN_NAMES, Message
from h5store.preprocess.keys import folded, is_empty

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""A minimal template for tokenizers that have none."""

_MAX_RENDERERS, _MAX_OUTLINES = 64, 2048
_MORE_THAN_TEXT = (ANNOTATIONS - {MASKED}) | {"tool_calls", "reasoning_content"}
_ROLES = frozenset(("system", "user", "assistant", "tool"))


# For each thought and text: role, place in its turn, mark, and the white space or tags around it.
_Outline = tuple[tuple[str, int, bool | None, str, str], ...]
# What --ignore-keys calls the two things that a template may drop and that have no key.
LAST_REASONING, CALL_TEXT = "last_reasoning", "call_text"
_KNOWN_KEYS = {"role", "content", "reasoning_content", "tool_calls", "train", *ANNOTATIONS}
_KNOWN_KEYS |= {"name", "tool_call_id"}  # the order of the turns says the same
_NO_THINKING = ("enable_thinking", False)  # as is so anyway, where a template lacks it
_THINKS_AGAIN = "</think><think>\n"
_OTHER_TEMPLATE = "Pass a --chat-template that shows it"


class Rendered(NamedTuple):
    """A conversation's text, and the ranges of characters that are targets."""

    text: str
    spans: list[tuple[int, int]]


class _Skeleton(NamedTuple):
    """All that the template wrote around the words of a conversation that is only text.

    Another with the same outline needs no markers, if its text is this one's with other words.
    """

    pieces: list[str]  # every second one is a turn's words
    suffix: str  # the end of turn that h5store added
    edges: list[tuple[int, int]]  # of the targets: after so many turns' words, and so much else
    spelling: Spelling | None  # None where the template takes the turns as they are


class _Renderer(NamedTuple):
    """One template with one set of variables."""

    dialect: Dialect
    edges: Edges
    skeletons: dict[_Outline, _Skeleton]


@dataclass
class Template:
    """Renders normalized messages with an unedited chat template. Holds only plain data.

    `source` is the tokenizer's `chat_template`, `special_tokens` its `special_tokens_map`, and
    `control_tokens` the text of its added tokens. `variables` go to the template.
    `assistant_header` and `end_of_turn` replace what probing finds before and after a reply.
    """

    source: str | dict[str, str]
    special_tokens: dict[str, str]
    control_tokens: list[str]
    variables: Message | None = None
    assistant_header: str | None = None
    end_of_turn: str | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    ignored: frozenset[str] = frozenset()  # the folded names of what the template may leave out
    image_token: str = "<image>"  # stands for an image where the template takes only strings

    def __post_init__(self) -> None:
        self._sources = self.source if isinstance(self.source, dict) else {"default": self.source}
        if not self._sources.get("default"):
            raise UsageError("no default chat template; pass --chat-template FILE or plain")
        self._renderers: dict[tuple[str, str], _Renderer] = {}  # by name, and a record's variables
        try:
            self._default = self._make_renderer("default", {})
        except RecordError as error:
            raise UsageError(str(error)) from None

    @property
    def takes_image_parts(self) -> bool:
        return not self._default.dialect.spelling.image_text

    def render(
        self, messages: list[Message], extras: Extras = NO_EXTRAS, *, last_only: bool = False
    ) -> Rendered:
        """Render a conversation. With `last_only`, its last assistant turn is the only target."""
        renderer = self._renderer(extras)
        messages = _checked(renderer.dialect, messages, extras)
        if self.train_on == "all":
            messages = [{"train": MASKED not in message} | message for message in messages]
        if last_only or self.train_on == "last":
            last = _replies(messages)[-1:]
            messages = [m if [n] == last else m | {"train": False} for n, m in enumerate(messages)]
        for message in reversed(messages):
            if message.get("train", message["role"] == "assistant"):
                return self._render(renderer, messages, extras)
        raise _nothing_to_train_on(messages)

    def render_turns(self, messages: list[Message], extras: Extras = NO_EXTRAS) -> list[Rendered]:
        """Render one sample per assistant turn: the conversation up to it, with it as target."""
        replies = _replies(messages)[-1:] if self.train_on == "last" else _replies(messages)
        trained = [turn for turn in replies if messages[turn].get("train", True)]
        if not trained:
            raise _nothing_to_train_on(messages)
        return [self.render(messages[: turn + 1], extras, last_only=True) for turn in trained]

    def render_prompt(self, messages: list[Message], extras: Extras = NO_EXTRAS) -> Rendered:
        """Render a conversation that ends with the generation prompt. It has no targets."""
        dialect = self._renderer(extras).dialect
        messages = _checked(dialect, messages, extras)
        layout, _ = _lossless_layout(dialect, messages, extras, True, self.ignored)
        return Rendered(layout.text, [])

    def _render(self, renderer: _Renderer, messages: list[Message], extras: Extras) -> Rendered:
        dialect, edges, skeletons = renderer
        outline, bodies = ((), []) if extras.tools or extras.documents else _outline(messages)
        if outline in skeletons:
            rendered = _filled(skeletons[outline], bodies, dialect, messages)
            if rendered:
                return rendered
        layout, spelling = _lossless_layout(dialect, messages, extras, False, self.ignored)
        spans, suffix = target_spans(layout, edges, whole_text=self.train_on == "all")
        if outline and len(skeletons) < _MAX_OUTLINES:
            cuts = [0, *(marker.position for marker in layout.markers), len(layout.text)]
            pieces = [layout.text[start:stop] for start, stop in pairwise(cuts)]
            if pieces[1::2] == bodies:
                sizes = [0, *accumulate(map(len, bodies))]
                before = [(bisect_right(cuts[2:-1:2], at), at) for span in spans for at in span]
                places = [(count, at - sizes[count]) for count, at in before]
                needed = None if layout.turns == messages else spelling
                skeletons[outline] = _Skeleton(pieces, suffix, places, needed)
        return Rendered(layout.text + suffix, spans)

    def _renderer(self, extras: Extras) -> _Renderer:
        if extras is NO_EXTRAS:
            return self._default
        name = "tool_use" if extras.tools and "tool_use" in self._sources else "default"
        try:
            given = extras.variables or {}
            variables = _used_variables(given, self._sources[name], self.ignored)
            if name == "default" and not variables:
                return self._default
            # Variables such as enable_thinking move a reply's edges, so each set is probed.
            key = name, json.dumps(variables)
            renderer = self._renderers.get(key) or self._make_renderer(name, variables)
        except (UsageError, jinja2.TemplateError) as error:
            raise RecordError(str(error), "refused by the template") from None
        if len(self._renderers) >= _MAX_RENDERERS:
            self._renderers = {}
        self._renderers[key] = renderer
        return renderer

    def _make_renderer(self, name: str, variables: Message) -> _Renderer:
        try:
            variables = plain(self.special_tokens | (self.variables or {})) | variables
            dialect = Dialect(self._sources[name], variables, name != "default", self.image_token)
            named = [token for token in self.special_tokens.values() if isinstance(token, str)]
            controls = self.control_tokens + named
            edges = Edges(dialect, controls, self.assistant_header, self.end_of_turn)
        except (jinja2.TemplateError, ValueError) as error:
            raise UsageError(f"cannot compile the chat template: {error}") from None
        except RecordError as error:
            message = f"cannot use the {name} chat template: {error}. {ADVICE}."
            raise RecordError(message, "no certain mask") from None
        return _Renderer(dialect, edges, {})


def _checked(dialect: Dialect, messages: list[Message], extras: Extras) -> list[Message]:
    """Return the turns as plain data, once it is certain that the template reads all their keys."""
    is_plain = True
    for message in messages:
        if message["role"] not in _ROLES and message["role"] not in dialect.spelling.own_roles:
            advice = "use system, user, assistant or tool, or a role that the chat template names"
            raise RecordError(f"unknown role {message['role']!r:.60}; {advice}", "unknown role")
        is_plain = is_plain and len(message) == 2 and type(message["content"]) is str
    if not is_plain:
        messages = [m if len(m) == 2 and type(m["content"]) is str else plain(m) for m in messages]
        _check_turns(messages, lambda turns: dialect.spell_and_render(turns, extras))
    if extras.documents:
        _check_documents(extras, lambda extras: dialect.spell_and_render(messages, extras))
    return messages


def _outline(messages: list[Message]) -> tuple[_Outline, list[str]]:
    """Return a conversation's outline and each turn's words. Both are empty if it holds more."""
    turns, bodies = [], []
    for message in messages:
        content = message["content"]
        if type(content) is not str or (len(message) > 2 and _MORE_THAN_TEXT & message.keys()):
            return (), []
        for number, text in enumerate(content.split("</think>")):
            body, lead, trail = text.strip(), "", ""
            if body is not text or not body or body[0] in "<[◁" or body[-1] == ">":
                start, stop = body_range(text)
                lead, body, trail = text[:start], text[start:stop], text[stop:]
            if not body:
                return (), []
            turns.append((message["role"], number, message.get("train"), lead, trail))
            bodies.append(body)
    return tuple(turns), bodies


def _filled(
    skeleton: _Skeleton, bodies: list[str], dialect: Dialect, turns: list[Message]
) -> Rendered | None:
    """Put other words into a skeleton. Return None unless the template gives the same text."""
    pieces = skeleton.pieces.copy()
    pieces[1::2] = bodies
    if skeleton.spelling:
        turns, _ = skeleton.spelling.write(turns, NO_EXTRAS)
    text = dialect.render(turns, NO_EXTRAS)
    if text != "".join(pieces):
        return None
    sizes = [0, *accumulate(map(len, bodies))]
    edges = [sizes[count] + rest for count, rest in skeleton.edges]
    return Rendered(text + skeleton.suffix, list(zip(edges[::2], edges[1::2], strict=True)))


def _replies(messages: list[Message]) -> list[int]:
    return [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]


def _nothing_to_train_on(messages: list[Message]) -> RecordError:
    cause = "the assistant's turns are masked" if _replies(messages) else "no assistant turn"
    return RecordError(f"{cause}, so nothing to train on", "no assistant turn")


def _lossless_layout(
    dialect: Dialect, messages: list[Message], extras: Extras, prompt: bool, ignored: frozenset[str]
) -> tuple[Layout, Spelling]:
    """Render a record, and spell it anew until the template shows all that must not go."""
    spelling = dialect.spelling._replace(call_text=CALL_TEXT not in ignored)
    while True:
        layout, better = Layout(dialect, *spelling.write(messages, extras), prompt), spelling
        # An earlier reply's <think> text has no place after a block that the template has closed.
        misplaced = [
            label
            for at, _, label in (layout.markers if spelling.thoughts == "text" else ())
            if label.turn < len(layout.turns) - 1 and layout.text.endswith(_THINKS_AGAIN, 0, at)
        ]
        for label in layout.lost + misplaced:
            if label.kind == "thought":
                may_go = prompt or LAST_REASONING in ignored
                better = _keeping_thought(dialect, layout, label.turn, spelling, better, may_go)
        if better == spelling:
            for label in layout.lost:
                better = _keeping(layout, label, spelling, better)
        if better == spelling:
            return layout, spelling
        spelling = better


def _keeping_thought(
    dialect: Dialect, layout: Layout, turn: int, tried: Spelling, new: Spelling, may_go: bool
) -> Spelling:
    turns, replies = layout.turns, _replies(layout.turns)
    if dialect.thinks_in_text and tried.thoughts != "text":
        return new._replace(thoughts="text")
    if may_go or turn != replies[-1] or not turns[turn].get("train", True):
        if tried.thoughts != "text":
            return new
        # The white space that we put after a <think> block must go with it.
        return new._replace(lost_thoughts=new.lost_thoughts | {replies.index(turn)})
    if turn < len(turns) - 1:
        advice = "Other turns follow it, so pass --per-turn"
    elif tried.last_thought == "as given" and tried.thoughts != "text":
        return new._replace(last_thought="moved")
    elif tried.last_thought != "hidden" and dialect.may_hide_thought:
        return new._replace(last_thought="hidden")
    elif dialect.thinking_switch:
        advice = f"Pass --template-variables {dialect.thinking_switch}"
    else:
        advice = _OTHER_TEMPLATE
    raise _dropped("the reasoning of the last reply", advice, LAST_REASONING)


def _keeping(layout: Layout, label: Label, tried: Spelling, new: Spelling) -> Spelling:
    if label.kind == "tools":
        return new._replace(tools="text")
    turn = layout.turns[label.turn]
    if label.kind not in ("text", "name", "arguments"):
        return new
    if turn["role"] in OWN_NAMES:
        return new._replace(own_roles=new.own_roles - {turn["role"]})
    if label.turn == 0 and turn["role"] == "system" and tried.system_turns:
        return new._replace(system_turns=False)
    if "tool_calls" not in turn:
        raise _dropped(f"one of the {turn['role']}'s turns, or a part of it", _OTHER_TEMPLATE)
    if label.kind == "text" or (tried.null_text == "always" and turn["content"]):
        raise _dropped("the text beside a tool call", _OTHER_TEMPLATE, CALL_TEXT)
    if label.kind == "arguments" or Label(label.turn, "arguments") in layout.lost:
        raise _dropped("a call", "Put each result before the next call, or pass --chat-template")
    for call in turn["tool_calls"]:  # some show the id in place of the name
        name, call_id = call["function"]["name"], str(call.get("id"))
        if name not in call_id or call_id not in layout.text:
            advice = f"If it shows a call's id, write ids such as functions.{name}:0"
            raise _dropped("a tool call, or its name", f"{advice}; else pass --chat-template")
    return new


def _check_turns(turns: list[Message], render: Callable[[list[Message]], str]) -> None:
    """Refuse what can carry no marker, if the text is the same without it: keys, and images."""

    def is_unread(number: int, changes: Message, key: str = "") -> bool:
        without = {name: value for name, value in turns[number].items() if name != key} | changes
        return render([*turns[:number], without, *turns[number + 1 :]]) == render(turns)

    for number, turn in enumerate(turns):
        if turn["role"] != "user" and type(turn["content"]) is list:  # a probe showed a user's
            words = [part for part in turn["content"] if part["type"] != "image"]
            if is_unread(number, {"content": words}):
                raise _dropped(f"an image in the {turn['role']}'s turn", _OTHER_TEMPLATE)
        for key in [key for key in turn if key not in _KNOWN_KEYS]:
            matters = turn_keys.may_be_content(key, turn[key]) and not _repeats_the_turn(turn, key)
            if matters and is_unread(number, {}, key):
                what = f"a key of one {turn['role']} turn: {key!r} may hold something that matters"
                advice = f"Pass --key-meanings {key}=context or --key-meanings {key}=reasoning"
                raise _dropped(what, advice, key)


def _repeats_the_turn(turn: Message, key: str) -> bool:
    reasoning = turn.get("reasoning_content", "")
    if key == "reasoning_details":  # OpenRouter's second copy
        return bool(reasoning)
    return isinstance(turn[key], str) and turn[key] in f"{reasoning}{turn['content']}"


def _check_documents(extras: Extras, render: Callable[[Extras], str]) -> None:
    """Refuse documents unless the longest text of each is printed."""
    given = [document for document in extras.documents or () if not is_empty(document)]
    words = [f"zqdocument{number}qz" for number in range(len(given))]
    text = render(extras._replace(documents=list(map(_with_word, given, words))))
    if not all(word in text for word in words):
        advice = f"{_OTHER_TEMPLATE}, or --key-meanings documents=context to put them in the prompt"
        raise _dropped("the text of its documents", advice, "documents")


def _with_word(document: Message, word: str) -> Message:
    """Return a copy of a document with a word before its longest text."""
    bodies = [key for key in ("content", "text") if document.get(key)]  # a title may be longer
    key = bodies[0] if bodies else max(document, key=lambda key: len(str(document[key] or "")))
    first, *others = document[key] if isinstance(document[key], list) else [document[key]]
    first = _with_word(first, word) if first and isinstance(first, dict) else f"{word}{first}"
    return document | {key: [first, *others] if isinstance(document[key], list) else first}


def _used_variables(variables: Message, source: str, ignored: frozenset[str]) -> Message:
    """Return the variables that the template reads. Any other must be empty or ignored."""
    used = {}
    for name, value in variables.items():
        if folded(name) in ignored:
            continue
        if name == "today" or name in variable_names(source):
            used[name] = value
        elif not is_empty(value) and (name, value) != _NO_THINKING:
            advice = f"It has no variable {name!r}, so pass a --chat-template that reads it"
            raise _dropped("one of the record's variables", advice, name)
    return used


def _dropped(what: str, advice: str, key: str = "") -> RecordError:
    advice += f". To go without it, pass --ignore-keys {key}" if key else ""
    return RecordError(f"the chat template leaves out {what}. {advice}", "dropped by the template")
