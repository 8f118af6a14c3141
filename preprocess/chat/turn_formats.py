"""Lists whose items are not one turn each: question and answer pairs, and OpenAI's Responses."""

from collections.abc import Iterator, Sequence

from h5store.preprocess.chat.parts import CALL_AND_RESULT_KEYS
from h5store.preprocess.chat.turn_keys import apply_rules
from h5store.preprocess.chat.values import Message, first_given, malformed
from h5store.preprocess.keys import KeyRules

ROLE_KEYS = ("role", "from", "author", "speaker")
CONTENT_KEYS = ("content", "value", "parts", "message", "text")

_QUESTION_KEYS = ("human", "user", "input", "question", "prompt", "query", "instruction")
_ANSWER_KEYS = ("assistant", "gpt", "bot", "output", "answer", "response", "completion")
_ASSISTANT_ITEMS = ("reasoning", "function_call")
_RESULT_ITEM = "function_call_output"


def is_turn(value: object) -> bool:
    """Say whether a value looks like an item of a conversation, in any format that is read."""
    if not isinstance(value, dict):
        return False
    if first_given(value, *ROLE_KEYS[:2]) is not None:
        return any(key in value for key in (*CONTENT_KEYS, "tool_calls", "function_call"))
    if value.get("type") in (*_ASSISTANT_ITEMS, _RESULT_ITEM):
        return True
    return isinstance(value.get("parts"), list) or {"human", "assistant"} <= value.keys()


def as_turns(items: Sequence[object], rules: KeyRules) -> Iterator[tuple[int, Message]]:
    """Yield turns that each have a role, with the number of the item that they come from."""
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            problem = f"expected an object with role and content, not {item!r:.60}"
            raise malformed(f"turn {number}: {problem}")
        needed = _needed_keys(item) if rules.ignored or rules.meanings else ()
        for turn in _with_roles(apply_rules(item, rules, needed)):
            yield number, turn


def _needed_keys(item: Message) -> list[str]:
    if item.get("type") in (*_ASSISTANT_ITEMS, _RESULT_ITEM):
        return list(CALL_AND_RESULT_KEYS)
    if first_given(item, *ROLE_KEYS, "parts") is None:
        return [*_QUESTION_KEYS, *_ANSWER_KEYS]
    content_keys = [key for key in CONTENT_KEYS if item.get(key) is not None]
    return [*ROLE_KEYS, "tool_calls", *content_keys[:1]]


def _with_roles(item: Message) -> list[Message]:
    if first_given(item, *ROLE_KEYS) is not None:
        return [item]
    if item.get("type") in _ASSISTANT_ITEMS:
        return [{"role": "assistant", "content": [item]}]
    if item.get("type") == _RESULT_ITEM:
        return [{"role": "user", "content": [item]}]
    if item.get("parts") is not None:  # Gemini leaves the user's role out
        return [item | {"role": "user"}]
    question = next((key for key in _QUESTION_KEYS if item.get(key) is not None), None)
    answer = next((key for key in _ANSWER_KEYS if item.get(key) is not None), None)
    if answer is None and question not in ("human", "user"):
        return [item]  # it is refused for having no role
    turns = []
    for role, key in (("system", "system"), ("user", question), ("assistant", answer)):
        content = item.pop(key or "", None)
        if content or (role == "assistant" and key):
            turns.append({"role": role, "content": content})
    if not turns:
        return [item]
    turns[-1] = item | turns[-1]  # the pair's other keys, such as a mark, are about its reply
    return turns
