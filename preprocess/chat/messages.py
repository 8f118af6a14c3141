"""The many ways to write a conversation, turned into the one that transformers reads."""

import json
from typing import Any

from h5store.errors import RecordError

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_KINDS = ("function_call", "tool_call", "tool_use")
_IMAGE_KINDS = ("image", "image_url", "input_image")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(_CALL_KINDS, "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_TRAIN_KEYS = ("weight", "train", "training", "loss")
_READ = {"role", "from", "content", "value", "tool_calls", "function_call"}
_READ |= {*REASONING_KEYS, *_TRAIN_KEYS}


def normalize(turns: object, *, system: str | None = None) -> list[Message]:
    """Turn `messages` or ShareGPT turns, or the JSON text of either, into transformers' form.

    Reasoning ends up under `reasoning_content`, and a turn that is no target has `train: False`.
    `system` opens the system turn.
    """
    turns = _parsed(turns, "the conversation")
    if not isinstance(turns, list | tuple):
        raise _bad(f"the conversation must be a list of turns, not {turns!r:.60}")
    messages = []
    for number, turn in enumerate(turns, 1):
        try:
            messages.append(_message(turn))
        except RecordError as error:
            raise RecordError(f"turn {number}: {error}", error.reason) from None
    if system:
        first = _message({"role": "system", "content": system})
        own = messages[0]["content"] if messages and messages[0]["role"] == "system" else None
        if not isinstance(own, str):
            messages.insert(0, first)
        elif own != first["content"]:  # many templates show only one system turn
            messages[0]["content"] = f"{first['content']}\n\n{own}" if own else first["content"]
    return messages


def normalize_tools(tools: object) -> list[dict[str, Any]] | None:
    """Turn a list of tool schemas, or its JSON text, into a list of dicts; None for no tools."""
    if tools is None or (isinstance(tools, str) and not tools.strip()):
        return None
    schemas = [_parsed(tool, "a tool") for tool in _listed(_parsed(tools, "tools"))]
    if not all(isinstance(schema, dict) for schema in schemas):
        raise _bad(f"tools must be a list of JSON objects, not {tools!r:.60}")
    return schemas or None


def _message(turn: object) -> Message:
    if not isinstance(turn, dict):
        raise _bad(f"expected an object with role and content, not {turn!r:.60}")
    speaker = _first(turn, "role", "from")
    kind = str(speaker).strip().lower()
    if kind not in _ROLES:
        raise RecordError(
            f"unknown role {speaker!r:.60}; use system, user, assistant or tool", "unknown role"
        )
    content = _first(turn, "content", "value")
    if len(turn) == 2 and isinstance(content, str) and kind not in _CALL_KINDS:
        return {"role": _ROLES[kind], "content": content}  # nearly every turn, so it goes first
    calls = _calls(turn.get("tool_calls")) + _calls(turn.get("function_call"))
    thoughts = [_text(thought) for key in REASONING_KEYS if (thought := turn.get(key))]
    thoughts = list(dict.fromkeys(thoughts))  # some files repeat it under two keys
    if content is None and not (calls or thoughts or "content" in turn or "value" in turn):
        raise _bad(f"no content or value among the keys {list(turn)}")
    if kind in _CALL_KINDS:
        calls, content = calls + _calls(content), None
    elif _ROLES[kind] == "tool" and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)

    message: Message = {"role": _ROLES[kind], "content": _content(content, thoughts, calls)}
    if (thoughts or calls) and message["role"] != "assistant":
        raise _bad(f"a {kind} turn cannot hold reasoning or tool calls")
    if thoughts:
        message["reasoning_content"] = "\n".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    if (flag := _first(turn, *_TRAIN_KEYS)) is not None and message["role"] == "assistant":
        if flag not in (0, 1):
            raise _bad(f"a turn's weight or train flag must be 0, 1, false or true, not {flag!r}")
        if not flag:
            message["train"] = False
    # Templates read further keys, such as name and tool_call_id.
    return message | {k: v for k, v in turn.items() if k not in _READ and v is not None}


def _is_parts(content: object) -> bool:
    """Tell text or typed parts from a tool's structured reply."""
    if isinstance(content, list) and content:
        return all(
            isinstance(p, dict) and p.get("type") in ("text", *_IMAGE_KINDS) for p in content
        )
    return content is None or isinstance(content, str)


def _content(content: object, thoughts: list[str], calls: list[Message]) -> str | list[Message]:
    """Return the text and images, and add reasoning and call parts to the two lists."""
    if isinstance(content, str):
        return content
    parts: list[Message] = []
    for part in _listed(content):
        if not isinstance(part, dict):
            part = {"type": "text", "text": part}
        kind = part.get("type")
        if kind in ("text", "input_text", "output_text"):
            parts.append({"type": "text", "text": _text(_first(part, "text", "value", "content"))})
        elif kind in REASONING_KEYS:
            thoughts.append(_text(_first(part, "text", "value", "content", *REASONING_KEYS)))
        elif kind in _CALL_KINDS:
            calls += _calls(_first(part, "value", "text", kind) or part)
        elif kind in _IMAGE_KINDS:
            parts.append({k: v for k, v in part.items() if v is not None} | {"type": "image"})
        else:
            raise RecordError(
                f"unknown part type {kind!r:.60}; use text, image, reasoning or tool_call",
                "unknown part type",
            )
    if any(part["type"] == "image" for part in parts):
        return parts
    return "".join(part["text"] for part in parts)


def _calls(value: object) -> list[Message]:
    calls = []
    for call in _listed(_parsed(value, "a tool call")) if value else ():
        call = _parsed(call, "a tool call")
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise _bad(f"a tool call needs a name and arguments, not {call!r:.60}")
        given = _first(function, "arguments", "parameters", "args", "input")
        arguments = _parsed(given or {}, "a tool call's arguments")
        body = {"name": function["name"], "arguments": arguments}
        calls.append({"type": "function", "function": body})
        if call.get("id") is not None:
            calls[-1]["id"] = call["id"]
    return calls


def _parsed(value: object, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise _bad(f"cannot read {what} as JSON ({error}): {value!r:.60}") from None


def _first(mapping: Message, *keys: str) -> Any:
    for key in keys:
        if mapping.get(key) is not None:
            return mapping[key]
    return None


def _listed(value: object) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise _bad(f"expected text, not {value!r:.60}")
    return value


def _bad(message: str) -> RecordError:
    return RecordError(message, "malformed conversation")
