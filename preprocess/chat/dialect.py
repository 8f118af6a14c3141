"""One template with one set of variables, and the spelling that it seems to read.

Short probe conversations give only a first guess. Each record is then checked by itself.
"""

import re
from collections.abc import Iterator
from functools import cached_property

from jinja2.runtime import Context

from h5store.errors import RecordError
from h5store.preprocess.chat import sandbox
from h5store.preprocess.chat.extras import NO_EXTRAS, Extras
from h5store.preprocess.chat.spelling import HIDDEN, Spelling
from h5store.preprocess.chat.turns import Message, text_part
from h5store.preprocess.chat.values import to_json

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
_PRINTED_PARTS = re.compile(r"""['"]type['"]: ['"](text|thinking|reasoning)""")


class Dialect:
    def __init__(self, source: str, variables: Message, needs_tools: bool, image_text: str) -> None:
        self.source = source
        self._today = str(variables.get("today", sandbox.TODAY))
        self._context = {"documents": None, "add_generation_prompt": False} | variables
        sandbox.compiled(source, self._today)
        # A template named tool_use only ever runs with tools, and may fail without them.
        tool = {"type": "function", "function": _SCHEMA | {"name": "look"}}
        self._tools = Extras([tool]) if needs_tools else NO_EXTRAS

        self._words = frozenset(re.findall(r"""['"](\w+)['"]""", source))  # that it quotes
        self.spelling = Spelling(own_roles=self._words)
        self._choose(strings="zqreply" in self.probe([USER, REPLY]))
        self._choose(image_text=None if self._shows_images() else image_text)
        shown = self.probe([SYSTEM, USER, REPLY]) + self.probe([SYSTEM, USER])
        self._choose(system_turns="zqsystem" in shown)
        self._choose_tools()
        self._choose_calls()
        self._choose(tool_turns="zqresult" in self.probe([USER, CALLER, RESULT, REPLY]))
        self._choose_roles()
        self.thinks_in_text = False  # it has no form of its own for reasoning, and allows <think>
        self._choose_thoughts()

    def render(self, turns: list[Message], extras: Extras, /, **variables: object) -> str:
        """Run the template on turns that are spelled for it."""
        template = sandbox.compiled(self.source, self._today)
        environment = template.environment
        context = {**environment.globals, **self._context, **variables}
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

    def _choose_calls(self) -> None:
        arguments = _FUNCTION["arguments"]
        as_objects = self.probe([USER, CALLER]).replace(repr(arguments), to_json(arguments))
        self._choose(calls="json")
        as_json = self.probe([USER, CALLER])
        if "zqvalue" in as_objects:  # if both agree, it prints JSON text as it is
            self._choose(calls="as given" if as_json == as_objects else "objects")
        elif "zqvalue" not in as_json:
            self._choose(calls="text")
        without_id = CALLER | {"tool_calls": [{"type": "function", "function": _FUNCTION}]}
        for call_id in ("call{1:05}", "functions.{0}:{1}"):  # as Mistral and Kimi want them
            if "zqname" not in self.probe([USER, without_id]):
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
        may_read_keys = re.search(r"""[.'"](reasoning|thinking|tool_plan)""", self.source)
        thinkers = THINKER, THINKER | CALLER
        for way in ("keys", *sorted(self._words & {"thinking", "reasoning"})):
            self._choose(thoughts=way)
            if may_read_keys and any(self._switch(turn) is not None for turn in thinkers):
                return
        self.thinks_in_text = self._may_think({})
        self._choose(thoughts="text" if self.thinks_in_text and not may_read_keys else "keys")
