"""The many ways to write turns and their parts, turned into the one that transformers reads."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from h5store.errors import RecordError
from h5store.preprocess.chat import turn_keys
from h5store.preprocess.chat.turns import (
    NULL_TEXT,
    OWN_NAMES,
    REASONING_KEYS,
    THOUGHT_KEYS,
    Message,
    Piece,
    Turn,
    as_list,
    as_text,
    assembled,
    first_given,
    malformed,
    parse_json,
    text_part,
    to_json,
)
from h5store.preprocess.keys import KeyRules, folded, is_empty, snake_case, words

ROLE_KEYS = ("role", "from", "author", "speaker")
CONTENT_KEYS = ("content", "value", "parts", "message", "text")
_QUESTION_KEYS = ("human", "user", "input", "question", "prompt", "query", "instruction")
_ANSWER_KEYS = ("assistant", "gpt", "bot", "output", "answer", "response", "completion")
_ASSISTANT_ITEMS = ("reasoning", "function_call")
_RESULT_ITEM = "function_call_output"
_CALL_TYPES = ("function_call", "tool_call", "tool_use")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response", "environment"), "tool"),
    **dict.fromkeys((*_CALL_TYPES, "tool_calls", "function_calls"), "call"),
}
_PLAIN_ROLES = {n: role for n, role in _ROLES.items() if role != "call" and n not in OWN_NAMES}
# These leave the turn once they are read. Any other key stays, since a template may read it.
_CONSUMED = {"role", "from", "content", "value", "tool_calls", "function_call", *THOUGHT_KEYS}
_CONSUMED |= {"weight", "train", "training", "loss", turn_keys.CONTEXT, *turn_keys.DETAIL_KEYS}
_NO_RULES = KeyRules()
_IMAGE_TYPES = ("image", "image_url", "input_image")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_REASONING_TYPES = (*REASONING_KEYS, "reasoning_text", "summary_text")
_RESULT_TYPES = ("tool_result", "function_response", "function_call_output")
_FILE_TYPES = ("inline_data", "file_data")
_TEXTLESS_TYPES = ("redacted_thinking", "cache_point", "thought_signature")
_MEDIA_WORDS = frozenset(("audio", "video", "file", "document", "pdf", "speech"))
# Gemini's and Bedrock's parts have no type, but one key that names it.
_KEYS_AS_TYPES = (
    *("function_call", "tool_use", "function_response", "tool_result", "reasoning_content"),
    *(*_FILE_TYPES, "image", "image_url", "video", "audio", "document", "text", "json"),
    *_TEXTLESS_TYPES,
)
_TEXT_KEYS = ("text", "value", "content")
_IMAGE_SOURCE_KEYS = ("bytes", "path", "image", "image_url", "url")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_ID_KEYS = ("call_id", "tool_use_id", "toolUseId", "tool_call_id", "id")
_RESULT_KEYS = ("content", "response", "output", "result", "value", "text")
_CALL_AND_RESULT_KEYS = ("name", "function", *_ARGUMENT_KEYS, *_ID_KEYS, *_RESULT_KEYS)
_THOUGHT_FIRST = re.compile(r"\s*(?:<think>)?(.*?)</think>", re.S)
_CALL_START = re.compile(r'<tool_call>|(?:\[\s*)?\{\s*"')
_CALL_TAGS = re.compile(r"\s*</?tool_call>\s*")


def is_turn(value: object) -> bool:
    """Say whether a value looks like an item of a conversation, in any format that is read."""
    if not isinstance(value, dict):
        return False
    if first_given(value, *ROLE_KEYS[:2]) is not None:
        return any(key in value for key in (*CONTENT_KEYS, "tool_calls", "function_call"))
    if value.get("type") in (*_ASSISTANT_ITEMS, _RESULT_ITEM):
        return True
    return isinstance(value.get("parts"), list) or {"human", "assistant"} <= value.keys()


def normalize(
    turns: object, *, mask: list[bool] | None = None, rules: KeyRules = _NO_RULES
) -> list[Message]:
    """Turn a conversation in any known format, or its JSON text, into transformers' form.

    Reasoning ends up under `reasoning_content`. An assistant turn that is no target has
    `train: False`, and another turn that is one has `train: True`. `mask` has a flag for each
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


def _messages(items: Sequence[object], rules: KeyRules, mask: list[bool] | None) -> list[Message]:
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
        return list(_CALL_AND_RESULT_KEYS)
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
    reader = _Reader(role, rules)
    null = {NULL_TEXT: True} if item.get("tool_calls") and item.get("content") is None else {}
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
    return [*turns, Turn(role, reader.pieces, trained, rest | null, own_name)]


def _read_content(turn: Message, reader: "_Reader", holds_calls: bool) -> None:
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


def _read_other_keys(turn: Message, reader: "_Reader") -> None:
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


def _with_mask(turns: list[Turn], mask: list[bool]) -> list[Turn]:
    replies = [number for number, turn in enumerate(turns) if turn.role == "assistant"]
    if len(mask) not in (len(turns), len(replies)):
        raise malformed(
            f"its mask must have one value for each of its {len(turns)} turns, or for each of "
            f"its {len(replies)} assistant turns, not {mask!r:.60}"
        )
    covered = range(len(turns)) if len(mask) == len(turns) else replies
    for number, flag in zip(covered, mask, strict=True):
        trained = flag and turns[number].trained is not False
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
    reader = _Reader("system", rules)
    reader.add_parts(system)
    if reader.results or any(piece.kind != "text" for piece in reader.pieces):
        raise malformed(f"the system prompt must be text, not {system!r:.60}")
    return "\n\n".join(piece.value["text"] for piece in reader.pieces if piece.value["text"])


@dataclass
class _Reader:
    """Gathers all that one turn holds, in order."""

    role: str
    rules: KeyRules
    pieces: list[Piece] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # each becomes a tool turn

    def add_text(self, text: object, trained: bool | None = None) -> None:
        self.pieces.append(Piece("text", text_part(as_text(text)), trained))

    def add_thought(self, value: object, trained: bool | None = None) -> None:
        if isinstance(value, dict):  # Bedrock's, which may be encrypted
            value = first_given(value, "reasoningText", "text")
        texts = [one.get("text") if isinstance(one, dict) else one for one in as_list(value)]
        if texts:
            self.pieces.append(Piece("thought", text_part("\n".join(map(as_text, texts))), trained))

    def add_parts(self, content: object) -> None:
        for part in as_list(content):
            if isinstance(part, dict):
                self._add_part(part)
            else:
                self.add_text(part)

    def add_output(self, content: object) -> None:
        """Add a tool's result: text or typed parts, or else data, which becomes its JSON."""
        parts = content if isinstance(content, list) else []
        is_typed = bool(parts) and all(isinstance(part, dict) for part in parts)
        if is_typed and not any(map(_is_media_part, parts)):
            is_typed = all(p.get("type") in ("text", "input_text", *_IMAGE_TYPES) for p in parts)
        self.add_parts(content if is_typed or isinstance(content, str | None) else to_json(content))

    def add_calls(self, value: object, trained: bool | None = None) -> None:
        if isinstance(value, str) and value.lstrip()[:1] not in "[{":
            value = self._calls_after_text(value, trained)
        for given in as_list(parse_json(value, "a tool call")) if value else ():
            call = parse_json(given, "a tool call")
            if not isinstance(call, dict):
                raise malformed(f"a tool call needs a name and arguments, not {call!r:.60}")
            call = turn_keys.apply_rules(call, self.rules, _CALL_AND_RESULT_KEYS)
            own_mark = turn_keys.is_trained(call, self.role)
            self.pieces.append(_call(call, trained if own_mark is None else own_mark))
            _account(call, "function", "name", *_ARGUMENT_KEYS, *_ID_KEYS)

    def _calls_after_text(self, text: str, trained: bool | None) -> object:
        """Take the reasoning and the words before a call's JSON, as LLaMA-Factory allows them."""
        thought = _THOUGHT_FIRST.match(text)
        if thought:
            self.add_thought(thought[1].strip(), trained)
            text = text[thought.end() :]
        start = _CALL_START.search(text)
        if not start:
            return text
        if text[: start.start()].strip():
            self.add_text(text[: start.start()].strip(), trained)
        calls = filter(None, _CALL_TAGS.split(text[start.start() :]))
        return [call for one in calls for call in as_list(parse_json(one, "a tool call"))]

    def add_context(self, values: Iterable[object]) -> None:
        for value in values:
            self.add_text(f"{value if isinstance(value, str) else to_json(value)}\n\n")

    def split_by_detail(self, first: int, detail: object) -> None:
        """Cut the text from the piece `first` on by Axolotl's ranges. Outside them is no target."""
        pieces, self.pieces, done = self.pieces[first:], self.pieces[:first], 0
        if any(piece.trained is not None or piece.kind != "text" for piece in pieces):
            raise malformed("train_detail needs plain text, with no images and no marked parts")
        text = "".join(piece.value["text"] for piece in pieces)
        for start, stop, trained in turn_keys.detail_ranges(detail, len(text)):
            self.add_text(text[done:start], False)
            self.add_text(text[start:stop], trained)
            done = stop
        self.add_text(text[done:], False)

    def _add_part(self, part: Message) -> None:
        part = {key: value for key, value in part.items() if value is not None}
        kind, key = _type_of(part)
        needed = _CALL_AND_RESULT_KEYS if kind in (*_CALL_TYPES, *_RESULT_TYPES) else ()
        part = turn_keys.apply_rules(part, self.rules, (key, *needed))
        trained = turn_keys.is_trained(part, self.role)
        self.add_context(part.pop(turn_keys.CONTEXT, ()))
        if kind in _TEXT_TYPES:
            key = _first_key(part, *_TEXT_KEYS, "refusal")
            is_thought = isinstance(part.get("thought"), bool) and part.pop("thought")  # Gemini's
            (self.add_thought if is_thought else self.add_text)(part.get(key), trained)
        elif kind in _REASONING_TYPES:
            key = _first_key(part, *_TEXT_KEYS, *REASONING_KEYS, "summary", key)
            self.add_thought(part.get(key), trained)
        elif kind in _CALL_TYPES:
            key = _first_key(part, "value", "text", key)
            if not part.get(key):  # the part is the call
                return self.add_calls(part)
            self.add_calls(part[key], trained)
        elif kind in _RESULT_TYPES:
            if not isinstance(part.get(key), dict):  # the part is the result
                return self._add_result(part, trained)
            self._add_result(part[key], trained)
        elif kind in _IMAGE_TYPES:
            self.pieces.append(Piece("image", _image(part)))
            return _account(part, *_IMAGE_SOURCE_KEYS, "value", "content", "source")
        elif kind in _FILE_TYPES:
            self._add_file(part.get(key))
        elif kind == "json":
            self.add_text(to_json(part.get(key)), trained)
        else:
            return self._skip(kind)
        return _account(part, key)

    def _add_result(self, result: Message, trained: bool | None) -> None:
        result = turn_keys.apply_rules(result, self.rules, _CALL_AND_RESULT_KEYS)
        key = _first_key(result, *_RESULT_KEYS)
        content = result.get(key, "")
        if isinstance(content, list) and all(map(_is_untyped_text_or_image, content)):
            inner = _Reader("tool", self.rules)
            inner.add_parts(content)
            content = [piece.value for piece in inner.pieces]
        turn = {"role": "tool", "content": content, "name": result.get("name")}
        turn |= {"tool_call_id": first_given(result, *_ID_KEYS), "train": trained}
        self.results.append(turn)
        _account(result, "name", key, *_ID_KEYS)

    def _add_file(self, file: object) -> None:
        if not isinstance(file, dict):
            raise malformed(f"a file part needs a MIME type and data, not {file!r:.60}")
        mime_type = str(first_given(file, "mimeType", "mime_type") or "file")
        if not mime_type.startswith("image/"):
            family = mime_type.partition("/")[0]
            self._skip(family if family in ("audio", "video") else "file")
        elif file.get("data") is not None:
            self.pieces.append(Piece("image", _image_at(f"data:{mime_type};base64,{file['data']}")))
        else:
            self.pieces.append(Piece("image", _image_at(first_given(file, "fileUri", "file_uri"))))

    def _skip(self, kind: str) -> None:
        """Leave out a part that has nothing to read or that the user gave up; refuse any other."""
        if kind in _TEXTLESS_TYPES or folded(kind) in self.rules.ignored:
            return
        if not _MEDIA_WORDS.isdisjoint(words(kind)):
            raise turn_keys.unsupported_media(kind)
        raise RecordError(
            f"unknown part type {kind!r:.60}; use text, image, reasoning, tool_call or "
            f"tool_result. To leave such parts out, pass --ignore-keys {kind:.60}",
            "unknown part type",
        )


def _account(item: Message, *read: str) -> None:
    """Refuse the other keys of a part or a call, unless they are metadata."""
    others = {key: item[key] for key in item if key not in read and key != "type"}
    turn_keys.check_unknown(others)
    for key, value in others.items():
        if (key in turn_keys.DETAIL_KEYS and value) or turn_keys.may_be_content(key, value):
            raise RecordError(
                f"the key {key!r} of a part or call would not reach the model. Move it into the "
                f"turn's text, or to leave it out, pass --ignore-keys {key}",
                "unknown key",
            )


def _is_media_part(part: Message) -> bool:
    """A file search may well answer with `{"type": "video", "title": ...}`, which is text."""
    kind = str(part.get("type"))
    if kind == "document":  # Cohere's holds a tool's result as text, and Anthropic's a file
        return isinstance(part.get("source"), dict)
    has_data = first_given(part, kind, "data", "file_data", "file_id") is not None
    return has_data and not _MEDIA_WORDS.isdisjoint(words(kind))


def _is_untyped_text_or_image(part: object) -> bool:
    given = [key for key in part if part[key] is not None] if isinstance(part, dict) else []
    return len(given) == 1 and given[0] in ("text", "json", "image", "video", "document")


def _type_of(part: Message) -> tuple[str, str]:
    """Return a part's type, and the key that holds its value if the type names that key."""
    if "type" in part:
        return str(part["type"]), str(part["type"])
    spelled = {snake_case(key): key for key in part}
    kind = next((kind for kind in _KEYS_AS_TYPES if kind in spelled), str(next(iter(part), "text")))
    return kind, spelled.get(kind, kind)


def _first_key(part: Message, *keys: str) -> str:
    """Return the first key that holds something; failing that, the first that is there."""
    present = [key for key in keys if part.get(key) is not None]
    filled = [key for key in present if part[key] != []]
    return (filled or present or keys)[0]


def _call(call: Message, trained: bool | None) -> Piece:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise malformed(f"a tool call needs a name and arguments, not {call!r:.60}")
    given = first_given(function, *_ARGUMENT_KEYS) or {}
    called = {"name": function["name"], "arguments": parse_json(given, "a tool call's arguments")}
    result: Message = {"type": "function", "function": called}
    call_id = first_given(call, *_ID_KEYS)
    if call_id is not None:
        result["id"] = call_id
    return Piece("call", result, trained, given if isinstance(given, str) else None)


def _image(part: Message) -> Message:
    holder = part["image"] if isinstance(part.get("image"), dict) else part
    source = holder.get("source")
    if not isinstance(source, dict):
        elsewhere = first_given(part, "value", "content", "source")
        if elsewhere and not any(map(part.get, _IMAGE_SOURCE_KEYS)):
            return _image_at(elsewhere)
        return {key: part[key] for key in part if key != "text"} | {"type": "image"}
    data = first_given(source, "data", "bytes")  # Anthropic's and Bedrock's
    if isinstance(data, str):
        return _image_at(f"data:image;base64,{data}")
    bucket = source.get("s3Location")
    return _image_at(bucket.get("uri") if isinstance(bucket, dict) else data or source.get("url"))


def _image_at(source: object) -> Message:
    return {"type": "image", "image": source}
