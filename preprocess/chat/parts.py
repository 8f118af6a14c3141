"""The parts of a turn's content, as transformers, the trainers and the hosted APIs write them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from h5store.errors import RecordError
from h5store.preprocess.chat import turn_keys
from h5store.preprocess.chat.turns import REASONING_KEYS, Message, Piece, text_part
from h5store.preprocess.chat.values import (
    as_list,
    as_text,
    first_given,
    malformed,
    parse_json,
    to_json,
)
from h5store.preprocess.keys import KeyRules, folded, words

CALL_TYPES = ("function_call", "tool_call", "tool_use")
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
CALL_AND_RESULT_KEYS = ("name", "function", *_ARGUMENT_KEYS, *_ID_KEYS, *_RESULT_KEYS)
_THOUGHT_FIRST = re.compile(r"\s*(?:<think>)?(.*?)</think>", re.S)
_CALL_START = re.compile(r'<tool_call>|(?:\[\s*)?\{\s*"')
_CALL_TAGS = re.compile(r"\s*</?tool_call>\s*")


@dataclass
class Reader:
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
            is_typed = all(
                part.get("type") in ("text", "input_text", *_IMAGE_TYPES) for part in parts
            )
        self.add_parts(content if is_typed or isinstance(content, str | None) else to_json(content))

    def add_calls(self, value: object, trained: bool | None = None) -> None:
        if isinstance(value, str) and value.lstrip()[:1] not in "[{":
            value = self._calls_after_text(value, trained)
        for given in as_list(parse_json(value, "a tool call")) if value else ():
            call = parse_json(given, "a tool call")
            if not isinstance(call, dict):
                raise malformed(f"a tool call needs a name and arguments, not {call!r:.60}")
            call = turn_keys.apply_rules(call, self.rules, CALL_AND_RESULT_KEYS)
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
        needed = CALL_AND_RESULT_KEYS if kind in (*CALL_TYPES, *_RESULT_TYPES) else ()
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
        elif kind in CALL_TYPES:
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
        result = turn_keys.apply_rules(result, self.rules, CALL_AND_RESULT_KEYS)
        key = _first_key(result, *_RESULT_KEYS)
        content = result.get(key, "")
        if isinstance(content, list) and all(map(_is_untyped_text_or_image, content)):
            inner = Reader("tool", self.rules)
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
    spelled = {"_".join(words(str(key))): key for key in part}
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
    in_bucket = source.get("s3Location")
    return _image_at(
        in_bucket.get("uri") if isinstance(in_bucket, dict) else data or source.get("url")
    )


def _image_at(source: object) -> Message:
    return {"type": "image", "image": source}
