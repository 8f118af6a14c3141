"""Keep what a template would throw away by spelling it in another way, or refuse the record."""

from collections.abc import Callable

from h5store.errors import RecordError
from h5store.preprocess.chat import turn_keys
from h5store.preprocess.chat.dialect import Dialect
from h5store.preprocess.chat.extras import Extras
from h5store.preprocess.chat.markers import Label, Layout
from h5store.preprocess.chat.sandbox import variable_names
from h5store.preprocess.chat.spelling import Spelling
from h5store.preprocess.chat.turns import ANNOTATIONS, OWN_NAMES, Message
from h5store.preprocess.keys import folded, is_empty

# What --ignore-keys calls the two things that a template may drop and that have no key.
LAST_REASONING, CALL_TEXT = "last_reasoning", "call_text"
_KNOWN_KEYS = {"role", "content", "reasoning_content", "tool_calls", "train", *ANNOTATIONS}
_KNOWN_KEYS |= {"name", "tool_call_id"}  # the order of the turns says the same
_NO_THINKING = ("enable_thinking", False)  # as is so anyway, where a template lacks it
_OTHER_TEMPLATE = "Pass a --chat-template that shows it"


def lossless_layout(
    dialect: Dialect, messages: list[Message], extras: Extras, prompt: bool, ignored: frozenset[str]
) -> tuple[Layout, Spelling]:
    """Render a record, and spell it anew until the template shows all that must not go."""
    spelling = dialect.spelling._replace(call_text=CALL_TEXT not in ignored)
    while True:
        layout, better = Layout(dialect, *spelling.write(messages, extras), prompt), spelling
        for label in layout.lost:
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
    turns = layout.turns
    replies = [number for number, one in enumerate(turns) if one["role"] == "assistant"]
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
    if label.kind == "text":
        raise _dropped("the text beside a tool call", _OTHER_TEMPLATE, CALL_TEXT)
    if label.kind == "arguments" or Label(label.turn, "arguments") in layout.lost:
        raise _dropped("a call", "Put each result before the next call, or pass --chat-template")
    for call in turn["tool_calls"]:  # some show the id in place of the name
        name, call_id = call["function"]["name"], str(call.get("id"))
        if name not in call_id or call_id not in layout.text:
            advice = f"If it shows a call's id, write ids such as functions.{name}:0"
            raise _dropped("a tool call, or its name", f"{advice}; else pass --chat-template")
    return new


def check_turns(turns: list[Message], render: Callable[[list[Message]], str]) -> None:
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
                what = f"a key of a {turn['role']} turn: {key!r} may hold something that matters"
                advice = f"Pass --key-meanings {key}=context or --key-meanings {key}=reasoning"
                raise _dropped(what, advice, key)


def _repeats_the_turn(turn: Message, key: str) -> bool:
    reasoning = turn.get("reasoning_content", "")
    if key == "reasoning_details":  # OpenRouter's second copy
        return bool(reasoning)
    return isinstance(turn[key], str) and turn[key] in f"{reasoning}{turn['content']}"


def check_documents(extras: Extras, render: Callable[[Extras], str]) -> None:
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


def used_variables(variables: Message, source: str, ignored: frozenset[str]) -> Message:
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
