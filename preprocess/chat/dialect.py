"""What one template understands, found by probing, and how to write the rest so that it does."""

import json
import re
from typing import Any

from h5store.errors import RecordError
from h5store.preprocess.chat.messages import REASONING_KEYS, Message
from h5store.preprocess.chat.sandbox import TODAY, compiled, plain

Tools = list[dict[str, Any]] | None
_KNOWN = {"role", "content", "reasoning_content", "tool_calls", "train"}

# Probe turns. Each holds a word that no template prints by itself.
SYSTEM: Message = {"role": "system", "content": "zqsystem"}
USER: Message = {"role": "user", "content": "zquser"}
REPLY: Message = {"role": "assistant", "content": "zqreply"}
THINKER: Message = REPLY | {"reasoning_content": "zqthought"}
_FUNCTION = {"name": "zqname", "arguments": {"key": "zqvalue"}}
_CALLS = [{"type": "function", "id": "call00001", "function": _FUNCTION}]
CALLER: Message = {"role": "assistant", "content": "", "tool_calls": _CALLS}
RESULT: Message = {"role": "tool", "content": "zqresult", "tool_call_id": "call00001"}
_KEY = {"key": {"type": "string", "description": "A key."}}
_SCHEMA = {
    "name": "zqtool",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": _KEY, "required": ["key"]},
}


class Dialect:
    """One template. Each ability starts out assumed, and is given up if a probe does not show."""

    def __init__(self, source: str, variables: dict[str, Any], needs_tools: bool) -> None:
        self.source, self.variables = source, plain(variables)
        self.today = str(variables.get("today", TODAY))
        compiled(source, self.today)
        # A template named tool_use only ever runs with tools, and may fail without them.
        tool = {"type": "function", "function": _SCHEMA | {"name": "look"}}
        self._probe_tools = [tool] if needs_tools else None
        self.system = self.tools = self.bare_tools = self.calls = self.results = True
        self.strings = self.images = self.reasoning = self.dict_arguments = True
        self.keys = _KNOWN | set(re.findall(r"""[.'"](\w+)""", source))  # those it may read

        self.strings = "zqreply" in self.probe([USER, REPLY])
        words = {"type": "text", "text": "zquser"}
        without = self.probe([USER | {"content": [words]}, REPLY])
        shown = self.probe([USER | {"content": [{"type": "image"}, words]}, REPLY])
        self.images = "zquser" in shown and shown != without and repr(words) not in shown
        if "zqname" not in self.probe([USER | {"name": "zqname"}, REPLY]):
            self.keys.discard("name")  # it was a function's name
        self.system = "zqsystem" in self.probe([SYSTEM, USER, REPLY])
        self.bare_tools = "zqtool" in self.probe([USER, REPLY], [_SCHEMA])
        self.tools = "zqtool" in self.probe([USER, REPLY], [_SCHEMA])
        exchange = [USER, CALLER, RESULT, REPLY]
        self.dict_arguments = "zqvalue" in self.probe([USER, CALLER])
        self.calls = "zqvalue" in self.probe([USER, CALLER])
        self.results = "zqresult" in self.probe(exchange)
        # Some templates show reasoning only beside a tool call, or only in their thinking mode.
        self.reasoning = any(
            "zqthought" in self.probe([USER, turn], enable_thinking=True)
            for turn in (THINKER, THINKER | CALLER)
        )

    def probe(self, messages: list[Message], tools: Tools = None, **variables: Any) -> str:
        """Adapt and render; empty if the template raises."""
        tools = tools or self._probe_tools
        try:
            return self.render(*self.adapt(messages, tools, "<image>", []), **variables)
        except RecordError:
            return ""

    def render(self, messages: list[Message], tools: Tools, **variables: Any) -> str:
        """Run the template on adapted messages."""
        context = {"documents": None, "add_generation_prompt": False} | self.variables | variables
        try:
            return compiled(self.source, self.today).render(context, messages=messages, tools=tools)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RecordError(
                f"the chat template refused the conversation: {error}", "refused by the template"
            ) from None

    def adapt(
        self, messages: list[Message], tools: Tools, image_token: str, notes: list[str]
    ) -> tuple[list[Message], Tools]:
        """Rewrite what the template would ignore, and add to `notes` what was rewritten."""
        turns: list[Message] = plain(messages)  # also a copy
        tools = plain(tools) or None
        if tools and not self.tools:
            if not turns or turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": ""})
            listing = _tagged("tools", "\n".join(map(_json, tools)))
            turns[0]["content"], tools = _joined(turns[0]["content"], "\n\n", listing), None
            notes.append("the template has no tools: they were listed in the system turn")
        elif tools and not self.bare_tools:
            tools = [t if "function" in t else {"type": "function", "function": t} for t in tools]

        adapted: list[Message] = []
        merge = False  # a turn that became a user turn joins its neighbours: roles must alternate
        for turn in turns:
            role = turn["role"]
            if role != "tool" and not turn.keys() <= self.keys:
                notes.append("the template does not read some extra keys of turns, such as name")
            if role == "assistant":
                self._adapt_assistant(turn, notes)
            elif role == "tool" and not self.results:
                reply = _joined("<tool_response>\n", "", turn["content"])
                turn = {"role": "user", "content": _joined(reply, "", "\n</tool_response>")}
                notes.append("the template has no tool turns: they were written as user turns")
            elif role == "system" and not self.system:
                turn = {"role": "user", "content": turn["content"]}
                notes.append("the template has no system turn: it was put in the user's turn")
            moved = turn["role"] != role
            if (merge or moved) and adapted and adapted[-1]["role"] == turn["role"] == "user":
                adapted[-1]["content"] = _joined(adapted[-1]["content"], "\n\n", turn["content"])
            else:
                adapted.append(turn)
            merge = moved

        for turn in adapted:
            if not self.images and isinstance(turn["content"], list):
                texts = (
                    part["text"] if part["type"] == "text" else image_token + "\n"
                    for part in turn["content"]
                )
                turn["content"] = "".join(texts)
            if not self.strings:
                turn["content"] = _parts(turn["content"])
        return adapted, tools

    def _adapt_assistant(self, turn: Message, notes: list[str]) -> None:
        if not (turn["content"] or turn.get("tool_calls") or turn.get("reasoning_content")):
            notes.append("an assistant turn is empty")
        if thought := turn.get("reasoning_content"):
            if self.reasoning:
                turn.update(dict.fromkeys(REASONING_KEYS, thought))
            else:
                del turn["reasoning_content"]
                turn["content"] = _joined(_tagged("think", thought), "\n\n", turn["content"])
                notes.append("the template has no reasoning: it was written as <think> text")
        if turn.get("tool_calls") and not self.calls:
            for call in turn.pop("tool_calls"):
                text = _tagged("tool_call", _json(call["function"]))
                turn["content"] = _joined(turn["content"], "\n", text)
            notes.append("the template has no tool calls: they were written as <tool_call> text")
        elif not self.dict_arguments:
            for call in turn.get("tool_calls", ()):
                call["function"]["arguments"] = _json(call["function"]["arguments"])


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _parts(content: str | list[Message]) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _joined(left: Any, separator: str, right: Any) -> Any:
    """Join two contents, each a string or a list of parts."""
    if not left or not right:
        return left or right
    if isinstance(left, str) and isinstance(right, str):
        return left + separator + right
    return _parts(left) + _parts(separator) + _parts(right)
