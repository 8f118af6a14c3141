"""One template with one set of variables, and how to spell a conversation so that it reads it.

Short probe conversations give only a first guess. Each record is then checked by itself.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import Literal, NamedTuple

from jinja2.runtime import Context

from h5store.errors import RecordError
from h5store.preprocess.chat import sandbox
from h5store.preprocess.chat.extras import NO_EXTRAS, Extras, wrapped
from h5store.preprocess.chat.turns import (
    AS_GIVEN,
    HAS_MASKS,
    NULL_TEXT,
    THOUGHT_KEYS,
    Content,
    Message,
    text_part,
    to_json,
    with_masks,
)

HIDDEN = "zq~think>"  # in place of `think>`, so that a template does not cut the reasoning out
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
_PARAMETERS = {"type": "object", "properties": _KEY, "required": ["key"]}
_SCHEMA = {"name": "zqtool", "description": "A tool.", "parameters": _PARAMETERS}
# A template that wants strings may print a list of parts as Python does.
_PRINTED_PARTS = re.compile(r"""['"]type['"]: ['"](text|thinking|reasoning|thoughts)""")


class Spelling(NamedTuple):
    """The choices on which templates differ. "text" writes a thing into a turn's text."""

    strings: bool = True  # content may be a string, and need not be a list of parts
    part_roles: frozenset[str] = frozenset()  # whose content may be a list of text parts
    own_roles: frozenset[str] = frozenset()  # such as `developer`, which it knows by that name
    image_text: str | None = None  # stands for an image, where it takes no image parts
    system_turns: bool = True
    tool_turns: bool = True
    tools: Literal["as given", "wrapped", "text"] = "as given"
    calls: Literal["objects", "as given", "json", "text"] = "objects"  # by their arguments
    call_id: str = ""  # for a call that has none, if one is needed: formats its name and number
    call_text: bool = True  # the text beside a call is written
    null_text: Literal["never", "as given", "always"] = "never"  # for no text beside a call
    thoughts: Literal["keys", "blocks", "thinking", "reasoning", "text"] = (
        "keys"  # or a part's type
    )
    empty_thoughts: bool = False  # a reply must have reasoning, if only ""
    last_thought: Literal["as given", "moved", "hidden"] = "as given"  # see `_write_thought`
    lost_thoughts: frozenset[int] = frozenset()  # the replies, counted from 0, that go without

    def write(self, messages: list[Message], extras: Extras) -> tuple[list[Message], Extras]:
        """Return the turns and the extras as the template is given them."""
        turns = [dict(message) for message in messages]
        if extras.tools and self.tools == "wrapped":
            extras = extras._replace(tools=list(map(wrapped, extras.tools)))
        elif extras.tools and self.tools == "text":
            if not turns or turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": ""})
            listing = _tagged("tools", "\n".join(map(to_json, extras.tools)))
            turns[0]["content"] = _joined(turns[0]["content"], "\n\n", listing)
            extras = extras._replace(tools=None)
        if self.call_id:
            self._write_ids(turns)
        replies = [turn for turn in turns if turn["role"] == "assistant"]
        for number, reply in enumerate(replies):
            is_last, content = reply is turns[-1], reply["content"]
            if is_last and self.last_thought == "moved" and content.count("</think>") == 1:
                _move_thought(reply)
            if number in self.lost_thoughts:
                reply.pop("reasoning_content", None)
            self._write_reply(reply, is_last)
        if not (self.system_turns and self.tool_turns):
            turns = self._with_user_turns(turns)
        for turn in turns:
            self._write_content(turn)
        return turns, extras

    def _write_ids(self, turns: list[Message]) -> None:
        numbers, unanswered = count(), []
        for turn in turns:
            if "tool_calls" in turn:
                names = [call["function"]["name"] for call in turn["tool_calls"]]
                ids = map(self.call_id.format, names, numbers)
                turn["tool_calls"] = [{"id": next(ids)} | call for call in turn["tool_calls"]]
                unanswered = [call["id"] for call in turn["tool_calls"]]
            elif turn["role"] == "tool" and unanswered:
                turn.setdefault("tool_call_id", unanswered.pop(0))

    def _write_reply(self, reply: Message, is_last: bool) -> None:
        calls = reply.get("tool_calls")
        if calls and not self.call_text:
            reply["content"] = ""
        self._write_thought(reply, is_last)
        if calls and self.calls == "text":
            for call in reply.pop("tool_calls"):
                text = _tagged("tool_call", to_json(call["function"]))
                reply["content"] = _joined(reply["content"], "\n", text)
        elif calls and self.calls != "objects":
            reply["tool_calls"] = calls = [dict(call) for call in calls]
            texts = reply.get(AS_GIVEN, {}).get("arguments", [None] * len(calls))
            for call, given in zip(calls, texts, strict=True):
                if given or self.calls == "json":
                    arguments = given or to_json(call["function"]["arguments"])
                    call["function"] = call["function"] | {"arguments": arguments}

    def _write_thought(self, reply: Message, is_last: bool) -> None:
        """Write reasoning in the template's form, or else in the text with its tags "hidden"."""
        is_hidden = is_last and self.last_thought == "hidden"
        content, thought = reply["content"], reply.pop("reasoning_content", None)
        if not thought:
            if is_hidden and "</think>" in content:
                opened = content if "<think>" in content else f"<think>\n{content}"
                reply["content"] = opened.replace("think>", HIDDEN)
            if self.empty_thoughts:
                reply.update(dict.fromkeys(THOUGHT_KEYS, ""))
        elif is_hidden or self.thoughts == "text":
            block = f"<think>\n{thought}\n</think>"
            block = block.replace("think>", HIDDEN) if is_last else block
            reply["content"] = _joined(block, "\n\n", reply["content"])
        elif self.thoughts in ("keys", "blocks"):
            reply.update(dict.fromkeys(THOUGHT_KEYS, thought))
        else:
            pieces = _own_parts(reply, thought)
            typed = [(k if k == "text" else self.thoughts, t) for k, t in pieces or [["", thought]]]
            parts = [{"type": kind, kind: text, "text": text} for kind, text in typed]
            reply["content"] = parts if pieces else _joined(parts, "", reply["content"])

    def _with_user_turns(self, turns: list[Message]) -> list[Message]:
        """Make the user say what the template has no role for. Roles must go on alternating."""
        written: list[Message] = []
        after_moved = False
        for turn in turns:
            role, content = turn["role"], turn["content"]
            is_result = role == "tool" and not self.tool_turns
            is_moved = is_result or (role == "system" and not self.system_turns)
            if is_result:
                content = _tagged("tool_response", content)
            if is_moved:
                marks = {key: turn[key] for key in ("train", HAS_MASKS) if key in turn}
                turn = {"role": "user", "content": content} | marks
            follows_user = bool(written) and written[-1]["role"] == turn["role"] == "user"
            if follows_user and (is_moved or after_moved):
                _merge(written[-1], turn)
            else:
                written.append(turn)
            after_moved = is_moved
        return written

    def _write_content(self, turn: Message) -> None:
        content = turn["content"]
        if AS_GIVEN in turn:
            texts = [text for kind, text in _own_parts(turn) if kind == "text"]
            if len(texts) > 1 and turn["role"] in self.part_roles:
                content = list(map(text_part, texts))
            role = turn.pop(AS_GIVEN).get("role")
            if role in self.own_roles:
                turn["role"] = role
        has_images = isinstance(content, list) and any(part["type"] == "image" for part in content)
        if has_images and self.image_text:
            content = "".join(part.get("text", f"{self.image_text}\n") for part in content)
        nulls = ("as given", "always") if turn.pop(NULL_TEXT, False) else ("always",)
        is_null = self.null_text in nulls and not content and "tool_calls" in turn
        turn["content"] = None if is_null else content if self.strings else _parts(content)


def _move_thought(reply: Message) -> None:
    """Take the first block of reasoning out of a reply's text."""
    if "reasoning_content" not in reply and HAS_MASKS not in reply:
        thought, _, text = reply["content"].partition("</think>")
        reply["reasoning_content"] = thought.replace("<think>", "", 1).strip()
        reply["content"] = text.lstrip()


def _in_blocks(reply: Message) -> Message:
    """Write a reply as Apertus reads it. Its markers must be in place by now."""
    texts = {"thoughts": reply.get("reasoning_content"), "response": reply["content"]}
    blocks = [{"type": kind, "text": text} for kind, text in texts.items() if text]
    return reply | {"content": {"blocks": blocks or [{"type": "response", "text": ""}]}}


def _own_parts(turn: Message, thought: str | None = None) -> list[list[str]]:
    """Return the kind and text of each part that the data had, if they still say the same."""
    parts: list[list[str]] = [] if HAS_MASKS in turn else turn.get(AS_GIVEN, {}).get("parts", [])
    said = "".join(text for kind, text in parts if kind == "text")
    thoughts = "\n".join(text for kind, text in parts if kind == "thought")
    return parts if said == turn["content"] and thought in (None, thoughts) else []


def _merge(first: Message, second: Message) -> None:
    """Add a user turn to the one before. If only one is a target, the other's text is masked."""
    if first.get("train", False) != second.get("train", False):
        untrained = second if first.get("train") else first
        untrained["content"] = with_masks(untrained["content"], True)
        first |= {"train": True, HAS_MASKS: True}
    elif HAS_MASKS in second:
        first[HAS_MASKS] = True
    first["content"] = _joined(first["content"], "\n\n", second["content"])


def _tagged(tag: str, content: Content) -> Content:
    return _joined(_joined(f"<{tag}>\n", "", content), "", f"\n</{tag}>")


def _parts(content: Content) -> list[Message]:
    return [text_part(content)] if isinstance(content, str) else content


def _joined(left: Content, separator: str, right: Content) -> Content:
    if not left or not right:
        return left or right
    if isinstance(left, str) and isinstance(right, str):
        return left + separator + right
    return [*_parts(left), *(_parts(separator) if separator else ()), *_parts(right)]


class Dialect:
    def __init__(self, source: str, variables: Message, needs_tools: bool, image_text: str) -> None:
        self.source = source
        self._today = str(variables.get("today", sandbox.TODAY))
        self._context = {"documents": None, "add_generation_prompt": False} | variables
        sandbox.compiled(source, self._today)
        self._words = frozenset(re.findall(r"""['"](\w+)['"]""", source))  # that it quotes
        self.spelling = Spelling(own_roles=self._words)
        # A template for tool use may fail without tools.
        tools, self._tools = Extras([wrapped(_SCHEMA | {"name": "look"})]), NO_EXTRAS
        if needs_tools or (not self.probe([USER, REPLY]) and self.probe([USER, REPLY], tools)):
            self._tools = tools
        if not self.probe([USER, REPLY]) and self.probe([USER, THINKER]):
            self._choose(empty_thoughts=True)
        self._choose(strings="zqreply" in self.probe([USER, REPLY]))
        self._choose(image_text=None if self._shows_images() else image_text)
        shown = self.probe([SYSTEM, USER, REPLY]) + self.probe([SYSTEM, USER])
        self._choose(system_turns="zqsystem" in shown)
        self._choose_tools()
        self._choose_calls()
        self._choose_null_text()
        self._choose(tool_turns="zqresult" in self.probe([USER, CALLER, RESULT, REPLY]))
        self._choose_roles()
        self.thinks_in_text = False  # it has no form of its own for reasoning, and allows <think>
        self._choose_thoughts()

    def render(self, turns: list[Message], extras: Extras, /, **variables: object) -> str:
        """Run the template on turns that are spelled for it."""
        template = sandbox.compiled(self.source, self._today)
        environment = template.environment
        context = {**environment.globals, **self._context, **variables}
        if self.spelling.thoughts == "blocks":
            turns = [_in_blocks(turn) if turn["role"] == "assistant" else turn for turn in turns]
        context["messages"], context["tools"] = turns, extras.tools
        if extras.documents:
            context["documents"] = extras.documents
        try:  # as `template.render` does, without its copies of the variables
            pieces = template.root_render_func(Context(environment, context, None, template.blocks))
            text = "".join(pieces)
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"the chat template refused the conversation: {error}"
            raise RecordError(message, "refused by the template") from None
        if HIDDEN not in text:
            return text
        # Hidden reasoning takes the place of the empty block that the template writes.
        before, _, rest = text.partition(f"<{HIDDEN}")
        for tag in ("</think>", "<think>"):
            if before.rstrip().endswith(tag):
                before = before.rstrip().removesuffix(tag)
        return f"{before}<think>{rest}".replace(HIDDEN, "think>")

    def spell_and_render(self, turns: list[Message], extras: Extras, /, **more: object) -> str:
        turns, extras = self.spelling.write(turns, extras)
        return self.render(turns, extras, **more)

    def probe(self, turns: list[Message], tools: Extras | None = None, /, **more: object) -> str:
        """Spell and render; empty if the template raises."""
        try:
            return self.spell_and_render(turns, tools or self._tools, **more)
        except RecordError:
            return ""

    @cached_property
    def may_hide_thought(self) -> bool:
        """Whether the last reply's reasoning may be put back where the template cuts it out."""
        return "</think>" in self.source and self._may_think({}) and not self._switch(THINKER)

    @cached_property
    def thinking_switch(self) -> str:
        """The setting, such as `thinking=true`, with which the last reply may think, if any."""
        switch = self._switch(THINKER) or self._switch(THINKER | CALLER) or {}
        if not switch and not self._may_think({}):
            switch = next(filter(self._may_think, self._switches()), {})
        return "".join(f"{name}={to_json(switch[name])}" for name in switch).replace('"', "")

    def _may_think(self, variables: Message) -> bool:
        """Say whether a reply may start with <think> text: its prompt has not closed that block."""
        prompt = self.probe([USER], add_generation_prompt=True, **variables)
        return bool(prompt) and "</think>" not in prompt.partition("zquser")[2]

    def _switch(self, reply: Message) -> Message | None:
        """Return the variable, if any, with which a reply's reasoning is shown in its own form."""
        for variables in () if self.spelling.thoughts == "text" else ({}, *self._switches()):
            if self._shows("zqthought(?!\\s*zqreply)", [USER, reply], **variables):
                return variables
        return None

    def _switches(self) -> Iterator[Message]:
        """Yield each variable of the template with each value that it may be waiting for."""
        for name in sorted(sandbox.variable_names(self.source, assigned=False)):
            modes = sorted(self._words) if re.search("think|reason|mode|effort", name) else ()
            yield from ({name: value} for value in (True, False, *modes))

    def _choose(self, **choices: object) -> None:
        self.spelling = self.spelling._replace(**choices)  # type: ignore[arg-type]

    def _shows(self, word: str, turns: list[Message], /, **variables: object) -> bool:
        text = self.probe(turns, **variables)
        return re.search(word, text) is not None and not _PRINTED_PARTS.search(text)

    def _shows_images(self) -> bool:
        words = [text_part("zquser")]
        shown = [USER | {"content": [{"type": "image"}, *words]}, REPLY]
        without = self.probe([USER | {"content": words}, REPLY])
        return self._shows("zquser", shown) and self.probe(shown) != without

    def _choose_tools(self) -> None:
        conversations = [USER, REPLY], [SYSTEM, USER, REPLY], [USER]
        for way in ("as given", "wrapped", "text"):
            self._choose(tools=way)
            if any("zqtool" in self.probe(turns, Extras([_SCHEMA])) for turns in conversations):
                return

    def _choose_null_text(self) -> None:
        """Use null only where it changes a call, is not printed, and the turn still has its end."""
        usual, usual_text = self.spelling, self.probe([USER, CALLER])
        self._choose(null_text="always", calls="objects")
        self._choose_calls()
        text, end = self.probe([USER, CALLER]), self.probe([USER, REPLY]).partition("zqreply")[2]
        is_sound = self.spelling.calls != "text" and "None" not in text and text.endswith(end)
        if text == usual_text or not is_sound:
            self.spelling = usual
        elif usual.calls != "text":
            self.spelling = usual._replace(null_text="as given")

    def _choose_calls(self) -> None:
        arguments = _FUNCTION["arguments"]
        as_objects = self.probe([USER, CALLER]).replace(repr(arguments), to_json(arguments))
        self._choose(calls="json")
        as_json = self.probe([USER, CALLER])
        if "zqvalue" in as_objects:  # if both agree, it prints JSON text as it is
            self._choose(calls="as given" if as_json == as_objects else "objects")
        elif "zqvalue" not in as_json:
            self._choose(calls="text")
        without_ids = [USER, CALLER | {"tool_calls": [{"type": "function", "function": _FUNCTION}]}]
        if self.probe([USER, CALLER, RESULT, REPLY]):  # its result may need the id too
            without_ids += [{"role": "tool", "content": "zqresult"}, REPLY]
        for call_id in ("call{1:05}", "functions.{0}:{1}"):  # as Mistral and Kimi want them
            if "zqname" not in self.probe(without_ids):
                self._choose(call_id=call_id)

    def _choose_roles(self) -> None:
        turns = [SYSTEM, USER, CALLER, RESULT, REPLY]
        for turn in (SYSTEM, USER, RESULT, REPLY):
            in_parts = turn | {"content": [text_part("zqfirst"), text_part("zqpart")]}
            if self._shows("zqpart", [in_parts if one is turn else one for one in turns]):
                self._choose(part_roles=self.spelling.part_roles | {turn["role"]})
        if self._shows("environment", [USER, REPLY, RESULT | {"role": "environment"}, REPLY]):
            self._choose(own_roles=self.spelling.own_roles | {"environment"})

    def _choose_thoughts(self) -> None:
        """Find the template's own form, which it may show only beside a call or in one mode."""
        may_read_keys = re.search(r"""[.'"](reasoning|thinking|thoughts|tool_plan)""", self.source)
        thinkers = THINKER, THINKER | CALLER
        for way in ("keys", *sorted(self._words & {"thinking", "reasoning"}), "blocks"):
            self._choose(thoughts=way)
            if may_read_keys and any(self._switch(turn) is not None for turn in thinkers):
                return
        self.thinks_in_text = self._may_think({})
        self._choose(thoughts="text" if self.thinks_in_text and not may_read_keys else "keys")
