"""The many ways to write a conversation, turned into the one that transformers reads."""

from collections.abc import Sequence
from typing import NamedTuple

from h5store.errors import RecordError
from h5store.preprocess.chat import masked_text, turn_keys
from h5store.preprocess.chat.parts import CALL_TYPES, Piece, Reader, is_text_or_parts
from h5store.preprocess.chat.turn_formats import CONTENT_KEYS, ROLE_KEYS, as_turns
from h5store.preprocess.chat.turn_keys import CONTEXT, DETAIL_KEYS, NO_RULES
from h5store.preprocess.chat.values import (
    AS_GIVEN,
    MASKED,
    OWN_NAMES,
    PARTLY_MASKED,
    THOUGHT_KEYS,
    as_list,
    as_text,
    first_given,
    malformed,
    parse_json,
    text_part,
    to_json,
)
from h5store.preprocess.chat.values import Message as Message
from h5store.preprocess.keys import KeyRules, folded, is_empty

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
_CONSUMED = {"role", "from", "content", "value", "tool_calls", "function_call", CONTEXT}
_CONSUMED |= {"weight", "train", "training", "loss", *THOUGHT_KEYS, *DETAIL_KEYS}


class _Turn(NamedTuple):
    """A turn that has been read, and may yet be joined with the next."""

    role: str
    pieces: list[Piece]
    trained: bool | None
    rest: Message  # the keys that were not read
    own_name: str | None = None


def normalize(
    turns: object, *, system: object = None, mask: object = None, rules: KeyRules = NO_RULES
) -> list[Message]:
    """Turn a conversation in any known format, or its JSON text, into transformers' form.

    Reasoning ends up under `reasoning_content`. An assistant turn that is no target has
    `train: False`, and another turn that is one has `train: True`. `system` opens the system turn.
    `mask` has a 0 or 1 for each turn, or for each assistant turn.
    """
    turns = parse_json(turns, "the conversation")
    if not isinstance(turns, list | tuple):
        raise malformed(f"the conversation must be a list of turns, not {turns!r:.60}")
    messages = _plain_messages(turns) if mask is None else None
    return with_system(messages or _messages(turns, rules, mask), system, rules)


def _plain_messages(turns: Sequence[object]) -> list[Message] | None:
    """Read a conversation whose turns hold only a role and text, as nearly all do."""
    messages = []
    for turn in turns:
        if type(turn) is not dict or len(turn) != 2:
            return None
        if "role" in turn:
            role, content = turn["role"], turn.get("content")
        else:
            role, content = turn.get("from"), turn.get("value")
        if type(content) is not str or type(role) is not str or role not in _PLAIN_ROLES:
            return None
        messages.append({"role": _PLAIN_ROLES[role], "content": content})
    return messages


def _messages(items: Sequence[object], rules: KeyRules, mask: object) -> list[Message]:
    turns: list[_Turn] = []
    for number, item in as_turns(items, rules):
        try:
            turns += _read_turn(item, rules)
        except RecordError as error:
            raise RecordError(f"turn {number}: {error}", error.reason) from None
    whole: list[_Turn] = []
    for turn in turns if mask is None else _with_mask(turns, mask):
        if whole and _is_one_reply(whole[-1], turn):
            turn = _joined(whole.pop(), turn)
        whole.append(turn)
    return list(map(_message, whole))


def _is_one_reply(first: _Turn, second: _Turn) -> bool:
    """Tools split a reply into its reasoning, its text and each call. Two texts are two replies."""
    if not first.role == second.role == "assistant":
        return False
    kinds = [{p.kind for p in turn.pieces if p.value.get("text") != ""} for turn in (first, second)]
    return "call" in kinds[0] | kinds[1] or kinds[0] == {"thought"}


def _joined(first: _Turn, second: _Turn) -> _Turn:
    pieces: list[Piece] = []
    for turn in (first, second):
        said = [piece for piece in turn.pieces if piece.value.get("text") != ""]
        if all(any(piece.kind == "text" for piece in some) for some in (pieces, said)):
            said.insert(0, Piece("text", text_part("\n\n")))
        pieces += [p._replace(trained=False) if turn.trained is False else p for p in said]
    return _Turn("assistant", pieces, None, first.rest | second.rest)


def _read_turn(item: Message, rules: KeyRules) -> list[_Turn]:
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
    for key, value in rest.items():
        turn_keys.check_unknown(key, value)

    turns = []
    for result in reader.results:
        if result["train"] is None and trained is False:
            result["train"] = False
        turns += _read_turn(result, rules)
    if turns and not reader.pieces:
        return [*turns[:-1], turns[-1]._replace(rest=turns[-1].rest | rest)]
    own_name = speaker if role_key == "role" and speaker in OWN_NAMES else None
    return [*turns, _Turn(role, reader.pieces, trained, rest, own_name)]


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
    if holds_calls:
        reader.add_calls(value)
    elif reader.role == "tool" and key != "parts" and not is_text_or_parts(value):
        reader.add_text(to_json(value))
    elif value != "" or not reader.results:
        start = len(reader.pieces)
        reader.add_parts(value)
        detail = turn and first_given(turn, *DETAIL_KEYS)
        if detail and not is_empty(detail):
            reader.pieces[start:] = _split_by_detail(reader.pieces[start:], detail)


def _read_other_keys(turn: Message, reader: Reader) -> None:
    reader.add_calls(turn.get("tool_calls"))
    reader.add_calls(turn.get("function_call"))
    thoughts = [as_text(turn[key]) for key in THOUGHT_KEYS if turn.get(key)]
    for thought in dict.fromkeys(thoughts):  # some files repeat it
        reader.add_thought(thought)
    reader.add_context(turn.get(CONTEXT, ()))
    for image in as_list(turn.pop("images", None)):
        reader.add_parts({"type": "image", "image": image})
    for result in as_list(turn.pop("tool_results", None)):  # Cohere's first API
        if not isinstance(result, dict) or not isinstance(result.get("call"), dict):
            raise malformed(f"a tool's result needs a call and outputs, not {result!r:.60}")
        name, outputs = result["call"].get("name"), to_json(result.get("outputs"))
        reader.add_parts({"type": "tool_result", "name": name, "content": outputs})


def _split_by_detail(pieces: list[Piece], detail: object) -> list[Piece]:
    if any(piece.trained is not None or piece.kind != "text" for piece in pieces):
        raise malformed("train_detail needs plain text, with no images and no marks on its parts")
    text = "".join(piece.value["text"] for piece in pieces)
    stretches = masked_text.split_by_detail(text, parse_json(detail, "train_detail"))
    return [Piece("text", text_part(stretch), trained) for stretch, trained in stretches]


def _with_mask(turns: list[_Turn], mask: object) -> list[_Turn]:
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


def _message(turn: _Turn) -> Message:
    """Put a turn together, with the marks of the turn and of its pieces settled."""
    pieces, marks = turn.pieces, {}
    if turn.trained is not None or any(piece.trained is not None for piece in pieces):
        pieces, marks = _settle_marks(turn)
    by_kind: dict[str, list[Piece]] = {"text": [], "image": [], "thought": [], "call": []}
    for piece in pieces:
        by_kind[piece.kind].append(piece)
    texts, images, thoughts, calls = by_kind.values()

    message: Message = {"role": turn.role, "content": "".join([p.value["text"] for p in texts])}
    as_given: Message = {"role": turn.own_name} if turn.own_name else {}
    if images:
        message["content"] = [piece.value for piece in pieces if piece.kind in ("text", "image")]
    elif (len(texts) > 1 or len(thoughts) > 1) and PARTLY_MASKED not in marks:
        as_given["parts"] = [[p.kind, p.value["text"]] for p in pieces if p.kind != "call"]
    if thoughts:
        message["reasoning_content"] = "\n".join(piece.value["text"] for piece in thoughts)
    if calls:
        message["tool_calls"] = [piece.value for piece in calls]
        if any(piece.arguments for piece in calls):
            as_given["arguments"] = [piece.arguments for piece in calls]
    if as_given:
        message[AS_GIVEN] = as_given
    return message | marks | turn.rest


def _settle_marks(turn: _Turn) -> tuple[list[Piece], Message]:
    """Return a turn's pieces, masked where they differ from the rest, and its own marks."""
    is_reply = turn.role == "assistant"
    said = [piece for piece in turn.pieces if piece.kind == "call" or piece.value.get("text")]
    asks_for_training = turn.trained or any(piece.trained for piece in said)
    # Where one part of a user's turn is marked as a target, the unmarked ones are none.
    inherited = is_reply or bool(turn.trained) or not asks_for_training
    untrained = [p for p in said if not (inherited if p.trained is None else p.trained)]
    if turn.trained is False or (said and len(untrained) == len(said)):
        return turn.pieces, {"train": False} if is_reply else {MASKED: True}
    marks: Message = {"train": True} if asks_for_training and not is_reply else {}
    if not untrained:
        return turn.pieces, marks
    if any(piece.kind == "call" for piece in untrained):
        raise malformed("a tool call cannot be masked while the rest of its turn is a target")
    masked_text.check_can_be_masked(piece.value.get("text", "") for piece in said)
    pieces = [
        p._replace(value=text_part(masked_text.mask(p.value["text"]))) if p in untrained else p
        for p in turn.pieces
    ]
    return pieces, marks | {PARTLY_MASKED: True}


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
