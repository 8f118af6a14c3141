"""The many ways to write a conversation, turned into the one that transformers reads."""

from collections.abc import Sequence

from h5store.errors import RecordError
from h5store.preprocess.chat import turn_keys
from h5store.preprocess.chat.parts import CALL_AND_RESULT_KEYS, CALL_TYPES, Reader
from h5store.preprocess.chat.turns import OWN_NAMES, THOUGHT_KEYS, Message, Piece, Turn, assembled
from h5store.preprocess.chat.values import as_list, first_given, malformed, parse_json, to_json
from h5store.preprocess.keys import KeyRules, folded, is_empty

ROLE_KEYS = ("role", "from", "author", "speaker")
CONTENT_KEYS = ("content", "value", "parts", "message", "text")
_QUESTION_KEYS = ("human", "user", "input", "question", "prompt", "query", "instruction")
_ANSWER_KEYS = ("assistant", "gpt", "bot", "output", "answer", "response", "completion")
_ASSISTANT_ITEMS = ("reasoning", "function_call")
_RESULT_ITEM = "function_call_output"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response", "environment"), "tool"),
    **dict.fromkeys((*CALL_TYPES, "tool_calls", "function_calls"), "call"),
}
_PLAIN_ROLES = {n: role for n, role in _ROLES.items() if role != "call" and n not in OWN_NAMES}
# These leave the turn once they are read. Any other key stays, since a template may read it.
_CONSUMED = {"role", "from", "content", "value", "tool_calls", "function_call", *THOUGHT_KEYS}
_CONSUMED |= {"weight", "train", "training", "loss", turn_keys.CONTEXT, *turn_keys.DETAIL_KEYS}
_NO_RULES = KeyRules()


def is_turn(value: object) -> bool:
    """Say whether a value looks like an item of a conversation, in any format that is read."""
    if not isinstance(value, dict):
        return False
    if first_given(value, *ROLE_KEYS[:2]) is not None:
        return any(key in value for key in (*CONTENT_KEYS, "tool_calls", "function_call"))
    if value.get("type") in (*_ASSISTANT_ITEMS, _RESULT_ITEM):
        return True
    return isinstance(value.get("parts"), list) or {"human", "assistant"} <= value.keys()


def normalize(turns: object, *, mask: object = None, rules: KeyRules = _NO_RULES) -> list[Message]:
    """Turn a conversation in any known format, or its JSON text, into transformers' form.

    Reasoning ends up under `reasoning_content`. An assistant turn that is no target has
    `train: False`, and another turn that is one has `train: True`. `mask` has a 0 or 1 for each
    turn, or for each assistant turn.
    """
    turns = parse_json(turns, "the conversation")
    if not isinstance(turns, list | tuple):
        raise malformed(f"the conversation must be a list of turns, not {turns!r:.60}")
    messages = _plain_messages(turns) if mask is None else None
    return messages or _messages(turns, rules, mask)


def _plain_messages(turns: Sequence[object]) -> list[Message] | None:
    """Read a conversation whose turns hold only a role and text, as nearly all do."""
    messages = []
    for turn in turns:
        if type(turn) is not dict or len(turn) != 2:
            return None
        role = turn.get("role") or turn.get("from")
        content = turn.get("content" if "role" in turn else "value")
        if type(content) is not str or type(role) is not str or role not in _PLAIN_ROLES:
            return None
        messages.append({"role": _PLAIN_ROLES[role], "content": content})
    return messages


def _messages(items: Sequence[object], rules: KeyRules, mask: object) -> list[Message]:
    turns: list[Turn] = []
    for number, item in enumerate(items, 1):
        if simple := _plain_messages([item]):
            pieces = [Piece("text", {"type": "text", "text": simple[0]["content"]})]
            turns.append(Turn(simple[0]["role"], pieces, None, {}))
            continue
        try:
            if not isinstance(item, dict):
                raise malformed(f"expected an object with role and content, not {item!r:.60}")
            needed = _needed_keys(item) if rules.ignored or rules.meanings else ()
            for turn in _with_roles(turn_keys.apply_rules(item, rules, needed)):
                turns += _read_turn(turn, rules)
        except RecordError as error:
            raise RecordError(f"turn {number}: {error}", error.reason) from None
    return assembled(turns if mask is None else _with_mask(turns, mask))


def _needed_keys(item: Message) -> list[str]:
    if item.get("type") in (*_ASSISTANT_ITEMS, _RESULT_ITEM):
        return list(CALL_AND_RESULT_KEYS)
    if first_given(item, *ROLE_KEYS, "parts") is None:
        return [*_QUESTION_KEYS, *_ANSWER_KEYS]
    content_keys = [key for key in CONTENT_KEYS if item.get(key) is not None]
    return [*ROLE_KEYS, "tool_calls", *content_keys[:1]]


def _with_roles(item: Message) -> list[Message]:
    """Give a role to an item of OpenAI's Responses, or make turns of a question and its answer."""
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
    # The pair's other keys, such as a mark, are about its reply.
    return [*turns[:-1], item | turns[-1]] if turns else [item]


def _read_turn(item: Message, rules: KeyRules) -> list[Turn]:
    """Read one turn. The results of tools that a user's turn holds become turns of their own."""
    role_key = next((key for key in ROLE_KEYS if item.get(key) is not None), None)
    if role_key is None:
        raise RecordError(f"no role or from among the keys {list(item)}", "unknown role")
    speaker = folded(item.pop(role_key))
    holds_calls = _ROLES.get(speaker) == "call"
    role = "assistant" if holds_calls else _ROLES.get(speaker, speaker)
    reader = Reader(role, rules)
    _read_content(item, reader, holds_calls)
    if role != "assistant" and any(piece.kind in ("thought", "call") for piece in reader.pieces):
        raise malformed(f"a {speaker} turn cannot hold reasoning or tool calls")
    if role == "assistant" and reader.results:
        raise malformed("an assistant turn cannot hold a tool's result; give it a turn of its own")
    trained = turn_keys.is_trained(item, role)
    rest = {key: value for key, value in item.items() if key not in _CONSUMED and value is not None}
    turn_keys.check_unknown(rest)

    turns = []
    for result in reader.results:
        if result["train"] is None and trained is False:
            result["train"] = False
        turns += _read_turn(result, rules)
    if turns and not reader.pieces:
        return [*turns[:-1], turns[-1]._replace(rest=turns[-1].rest | rest)]
    own_name = speaker if role_key == "role" and speaker in OWN_NAMES else None
    return [*turns, Turn(role, reader.pieces, trained, rest, own_name)]


def _read_content(turn: Message, reader: Reader, holds_calls: bool) -> None:
    """Move all that the turn says into `reader`. The keys that are not read stay in `turn`."""
    key = next((key for key in (*CONTENT_KEYS, "refusal") if turn.get(key) is not None), None)
    value = turn.pop(key or "", None)
    if turn:  # most have nothing else
        _read_other_keys(turn, reader)
    if key is None:
        if not reader.pieces and not reader.results and turn.keys().isdisjoint(CONTENT_KEYS):
            raise malformed(f"no content or value among the keys {list(turn)}")
        return
    if turn.get("value") not in (None, value) and not is_empty(turn["value"]):
        raise malformed("it has both content and value, and they differ")
    if value == "" and turn.get("refusal"):
        value = turn.pop("refusal")
    start = len(reader.pieces)
    if holds_calls:
        reader.add_calls(value)
    elif reader.role == "tool" and key != "parts":
        reader.add_output(value)
    elif value != "" or not reader.results:
        reader.add_parts(value)
    detail = turn and first_given(turn, *turn_keys.DETAIL_KEYS)
    if detail and not is_empty(detail):
        reader.split_by_detail(start, detail)


def _read_other_keys(turn: Message, reader: Reader) -> None:
    reader.add_calls(turn.get("tool_calls"))
    reader.add_calls(turn.get("function_call"))
    for thought in {str(turn[key]): turn[key] for key in THOUGHT_KEYS if turn.get(key)}.values():
        reader.add_thought(thought)  # once, where a file repeats it under several keys
    reader.add_context(turn.get(turn_keys.CONTEXT, ()))
    for image in as_list(turn.pop("images", None)):
        reader.add_parts({"type": "image", "image": image})
    for result in as_list(turn.pop("tool_results", None)):  # Cohere's first API
        if not isinstance(result, dict) or not isinstance(result.get("call"), dict):
            raise malformed(f"a tool's result needs a call and outputs, not {result!r:.60}")
        name, outputs = result["call"].get("name"), to_json(result.get("outputs"))
        reader.add_parts({"type": "tool_result", "name": name, "content": outputs})


def _with_mask(turns: list[Turn], mask: object) -> list[Turn]:
    flags = parse_json(mask, "the mask")
    replies = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
    if not isinstance(flags, list | tuple) or len(flags) not in (len(turns), len(replies)):
        raise malformed(
            f"its mask must have one value for each of its {len(turns)} turns, or for each of "
            f"its {len(replies)} assistant turns, not {mask!r:.60}"
        )
    covered = range(len(turns)) if len(flags) == len(turns) else replies
    for number, flag in zip(covered, flags, strict=True):
        if not isinstance(flag, int | float) or flag not in (0, 1):
            raise malformed(f"its mask must hold only 0, 1, false or true, not {flag!r:.60}")
        trained = bool(flag) and turns[number].trained is not False
        turns[number] = turns[number]._replace(trained=trained)
    return turns


def with_system(messages: list[Message], system: object, rules: KeyRules) -> list[Message]:
    """Open the system turn with a record's system prompt. Many templates show only one."""
    text = _system_text(system, rules) if system else ""
    if not text:
        return messages
    own = messages[0]["content"] if messages and messages[0]["role"] == "system" else None
    if not isinstance(own, str):
        return [{"role": "system", "content": text}, *messages]
    if own and own != text:
        text = f"{text}\n\n{own}"
    return [messages[0] | {"content": text}, *messages[1:]]


def _system_text(system: object, rules: KeyRules) -> str:
    if isinstance(system, str):
        return system
    if isinstance(system, dict) and "type" not in system:  # Gemini writes it as a turn
        system = first_given(system, *CONTENT_KEYS) or system
    reader = Reader("system", rules)
    reader.add_parts(system)
    if reader.results or any(piece.kind != "text" for piece in reader.pieces):
        raise malformed(f"the system prompt must be text, not {system!r:.60}")
    return "\n\n".join(piece.value["text"] for piece in reader.pieces if piece.value["text"])
