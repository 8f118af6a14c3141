"""One template with one set of variables, and the spelling that it seems to read.

Short probe conversations give only a first guess. Each record is then checked by itself.
"""

import re
from collections.abc import Iterator
from functools import cached_property

from h5store.errors import RecordError
from h5store.preprocess.chat import sandbox
from h5store.preprocess.chat.extras import NO_EXTRAS, Extras
from h5store.preprocess.chat.spelling import HIDDEN, Spelling
from h5store.preprocess.chat.values import Message, text_part, to_json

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
# Reasoning that was hidden from the template takes the place of the empty block that it writes.
_EMPTY_BLOCK = re.compile(rf"(?:<think>\s*)?(?:</think>\s*)?(?=<{HIDDEN})")


class Dialect:
    def __init__(self, source: str, variables: Message, needs_tools: bool, image_text: str) -> None:
        self.source = source
        self._today = str(variables.get("today", sandbox.TODAY))
        self._context = {"documents": None, "add_generation_prompt": False} | variables
        sandbox.compiled(source, self._today)
        # A template named tool_use only ever runs with tools, and may fail without them.
        tool = {"type": "function", "function": _SCHEMA | {"name": "look"}}
        self._probe_extras = Extras([tool]) if needs_tools else NO_EXTRAS

        self.spelling = Spelling(own_roles=frozenset(re.findall(r"""['"](\w+)['"]""", source)))
        self._choose(strings=self._shows("zqreply", [USER, REPLY]))
        self._choose(image_text=None if self._shows_images() else image_text)
        self._choose(system_turns=self._shows("zqsystem", [SYSTEM, USER, REPLY], [SYSTEM, USER]))
        self._choose_tools()
        self._choose_calls()
        self._choose(tool_turns=self._shows("zqresult", [USER, CALLER, RESULT, REPLY]))
        self._choose_roles()
        self.thinks_in_text = False  # it has no form of its own for reasoning, and allows <think>
        self._choose_thoughts()

    def render(self, turns: list[Message], extras: Extras, **variables: object) -> str:
        """Run the template on turns that are spelled for it."""
        context = {**self._context, **variables, "messages": turns, "tools": extras.tools}
        if extras.documents:
            context["documents"] = extras.documents
        try:
            text = sandbox.render(sandbox.compiled(self.source, self._today), context)
        except Exception as error:  # a template is a program, and can fail in any way
            raise RecordError(
                f"the chat template refused the conversation: {error}", "refused by the template"
            ) from None
        return _EMPTY_BLOCK.sub("", text).replace(HIDDEN, "think>") if HIDDEN in text else text

    def probe(self, turns: list[Message], extras: Extras | None = None, **variables: object) -> str:
        """Spell and render; empty if the template raises."""
        try:
            return self.render(
                *self.spelling.write(turns, extras or self._probe_extras), **variables
            )
        except RecordError:
            return ""

    def may_think(self, **variables: object) -> bool:
        """Say whether a reply may start with <think> text: its prompt has not closed that block."""
        prompt = self.probe([USER], None, add_generation_prompt=True, **variables)
        return bool(prompt) and "</think>" not in prompt.partition("zquser")[2]

    @cached_property
    def may_hide_thought(self) -> bool:
        """Whether the last reply's reasoning may be put back where the template cuts it out."""
        return (
            "</think>" in self.source and self.may_think() and not self._switch_to_show([THINKER])
        )

    @cached_property
    def thinking_switch(self) -> str:
        """The setting, such as `thinking=true`, with which the last reply may think, if any."""
        switch = self._switch_to_show([THINKER]) or self._switch_to_show([THINKER | CALLER])
        if not switch and not self.may_think():
            switch = next((one for one in self._switches() if self.may_think(**one)), {})
        return ",".join(f"{name}={to_json(switch[name])}" for name in switch).replace('"', "")

    def _switch_to_show(self, replies: list[Message]) -> Message:
        if self.spelling.thoughts == "text" or self._shows("zqthought", [USER, *replies]):
            return {}
        showing = (
            one for one in self._switches() if "zqthought" in self.probe([USER, *replies], **one)
        )
        return next(showing, {})

    def _switches(self) -> Iterator[Message]:
        """Yield each variable of the template with each value that it may be waiting for."""
        for name in sorted(sandbox.caller_variables(self.source)):
            is_mode = re.search("think|reason|mode|effort", name)
            for value in (True, False, *(sandbox.compared_texts(self.source) if is_mode else ())):
                yield {name: value}

    def _choose(self, **choices: object) -> None:
        self.spelling = self.spelling._replace(**choices)  # type: ignore[arg-type]

    def _shows(
        self, word: str, *conversations: list[Message], extras: Extras | None = None
    ) -> bool:
        return any(word in self.probe(turns, extras) for turns in conversations)

    def _shows_parts(self, word: str, turns: list[Message], **variables: object) -> bool:
        """A template that wants strings may print a list of parts as Python or JSON does."""
        text = self.probe(turns, None, **variables)
        return word in text and not re.search(rf"""['"]: ['"]{word}""", text)

    def _shows_images(self) -> bool:
        words = [text_part("zquser")]
        shown = [USER | {"content": [{"type": "image"}, *words]}, REPLY]
        without = self.probe([USER | {"content": words}, REPLY])
        return self._shows_parts("zquser", shown) and self.probe(shown) != without

    def _choose_tools(self) -> None:
        conversations = [USER, REPLY], [SYSTEM, USER, REPLY], [USER]
        for way in ("as given", "wrapped", "text"):
            self._choose(tools=way)
            if self._shows("zqtool", *conversations, extras=Extras([_SCHEMA])):
                return

    def _choose_calls(self) -> None:
        for no_text in ("", None):
            self._choose(no_text=no_text, calls="json")
            as_json = self.probe([USER, CALLER])
            self._choose(calls="objects")
            if self._shows("zqvalue", [USER, CALLER]):
                arguments = _FUNCTION["arguments"]
                as_objects = self.probe([USER, CALLER]).replace(repr(arguments), to_json(arguments))
                if as_json == as_objects:  # it prints JSON text as it is
                    self._choose(calls="as given")
                return
            if "zqvalue" in as_json:
                return self._choose(calls="json")
        self._choose(no_text="", calls="text")

    def _choose_roles(self) -> None:
        turns = [SYSTEM, USER, CALLER, RESULT, REPLY]
        part_roles = set()
        for turn in (SYSTEM, USER, RESULT, REPLY):
            in_parts = turn | {"content": [text_part("zqfirst"), text_part("zqpart")]}
            if self._shows_parts("zqpart", [in_parts if one is turn else one for one in turns]):
                part_roles.add(turn["role"])
        self._choose(part_roles=frozenset(part_roles))
        if self._shows("environment", [USER, REPLY, RESULT | {"role": "environment"}, REPLY]):
            self._choose(own_roles=self.spelling.own_roles | {"environment"})

    def _choose_thoughts(self) -> None:
        """Find the template's own form, which it may show only beside a call or in one mode."""
        ways = [way for way in ("thinking", "reasoning") if way in self.spelling.own_roles]
        may_read_keys = re.search(r"""[.'"](reasoning|thinking|tool_plan)""", self.source)
        for variables in ({}, *self._switches()) if may_read_keys else ():
            for way in ("keys", *ways):
                self._choose(thoughts=way)
                if self._shows_thought(variables):
                    return
        self.thinks_in_text = self.may_think()
        self._choose(thoughts="text" if self.thinks_in_text and not may_read_keys else "keys")

    def _shows_thought(self, variables: Message) -> bool:
        as_text = REPLY | {"content": [text_part("zqthought"), text_part("zqreply")]}
        if (
            self.probe([USER, THINKER], **variables)
            == self.probe([USER, as_text], **variables)
            != ""
        ):
            return False  # it prints the text of any part
        replies = THINKER, THINKER | CALLER
        return any(self._shows_parts("zqthought", [USER, one], **variables) for one in replies)
