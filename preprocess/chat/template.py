"""A chat template that also says which characters the assistant wrote."""

from itertools import groupby
from typing import Any, NamedTuple

import jinja2

from h5store.errors import RecordError, UsageError
from h5store.preprocess.chat.dialect import Dialect, Tools
from h5store.preprocess.chat.edges import FLAGS, Edges
from h5store.preprocess.chat.marks import CLOSE, locate
from h5store.preprocess.chat.messages import Message

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""A minimal template for tokenizers that have none."""


class Rendered(NamedTuple):
    """A conversation's text, the character ranges that are targets, and phrases for the summary."""

    text: str
    spans: list[tuple[int, int]]
    notes: tuple[str, ...]


class Template:
    """Renders normalized messages with an unedited chat template. Holds only plain data.

    `source` is the tokenizer's `chat_template`, `special_tokens` its `special_tokens_map`, and
    `control_tokens` the text of its added tokens. `variables` go to the template. The last two
    arguments replace what probing finds before and after a reply.
    """

    image_token = "<image>"  # stands for an image where the template takes only strings

    def __init__(
        self,
        source: str | dict[str, str],
        special_tokens: dict[str, str],
        control_tokens: list[str],
        *,
        variables: dict[str, Any] | None = None,
        assistant_header: str | None = None,
        end_of_turn: str | None = None,
    ) -> None:
        sources = source if isinstance(source, dict) else {"default": source}
        if not sources.get("default"):
            raise UsageError(
                "there is no default chat template; pass --chat-template FILE or plain"
            )
        controls = [*control_tokens, *(t for t in special_tokens.values() if isinstance(t, str))]
        self._forms: dict[str, tuple[Dialect, Edges]] = {}
        self._broken_tool_use = ""
        for name in ("default", "tool_use"):
            if name not in sources:
                continue
            try:
                dialect = Dialect(
                    sources[name], special_tokens | (variables or {}), name != "default"
                )
                self._forms[name] = dialect, Edges(dialect, controls, assistant_header, end_of_turn)
            except (jinja2.TemplateError, ValueError) as error:
                raise UsageError(f"cannot compile the chat template: {error}") from None
            except RecordError as error:
                problem = f"cannot use the {name} chat template: {error}. {FLAGS}, or pass another"
                if name == "default":
                    raise UsageError(f"{problem} --chat-template.") from None
                self._broken_tool_use = f"{problem} --chat-template."  # matters only with tools

    @property
    def takes_image_parts(self) -> bool:
        return self._forms["default"][0].images

    def render(
        self, messages: list[Message], tools: Tools = None, *, last_only: bool = False
    ) -> Rendered:
        """Render a conversation. Every assistant turn is a target, or with `last_only` the last."""
        dialect, edges = self._form(tools)
        notes: list[str] = []
        messages, tools = dialect.adapt(messages, tools, self.image_token, notes)
        targets = _targets(messages, last_only)
        text, marks = locate(dialect, messages, tools, notes)
        if last_only:  # the earlier turns are a prompt, and inference drops the same from it
            notes = [note for note in notes if "--per-turn" not in note]

        spans = []
        runs = [list(run) for _, run in groupby(marks, lambda mark: mark.turn)]
        low, after = 0, "system"
        for run, following in zip(runs, [*runs[1:], None], strict=True):
            first, last = run[0], run[-1]
            role, end = messages[first.turn]["role"], last.position
            if role == "assistant":
                high = following[0].position if following else len(text)
                if edges.given_end and not following and not text[end:].strip():
                    notes.append("the template has no end-of-turn token after the last turn")
                else:
                    end = edges.end(text, end, high, last.kind == CLOSE)
                if first.turn in targets:
                    spans.append((edges.start(text, low, first.position, after), end))
            low, after = end, role
        if any(start >= end for start, end in spans):
            raise RecordError("an assistant turn is empty", "no assistant turn")
        return Rendered(text, spans, tuple(dict.fromkeys(notes)))

    def render_turns(self, messages: list[Message], tools: Tools = None) -> list[Rendered]:
        """Render one sample per assistant turn: the conversation up to it, with it as target."""
        dialect, _ = self._form(tools)
        samples = []
        for turn in _targets(messages, last_only=False):
            sample = self.render(messages[: turn + 1], tools, last_only=True)
            before = dialect.adapt(messages[:turn], tools, self.image_token, [])
            if turn and not sample.text.startswith(
                dialect.render(*before, add_generation_prompt=True)
            ):
                note = "the template's prompt at inference differs from the one that it trains on"
                sample = sample._replace(notes=(*sample.notes, note))
            samples.append(sample)
        return samples

    def _form(self, tools: Tools) -> tuple[Dialect, Edges]:
        if tools and self._broken_tool_use:
            raise RecordError(self._broken_tool_use, "no certain mask")
        return self._forms["tool_use" if tools and "tool_use" in self._forms else "default"]


def _targets(messages: list[Message], last_only: bool) -> list[int]:
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    targets = [t for t in (turns[-1:] if last_only else turns) if messages[t].get("train", True)]
    if not targets:
        cause = (
            "the assistant's turns are marked as not for training" if turns else "no assistant turn"
        )
        raise RecordError(f"{cause}, so nothing to train on", "no assistant turn")
    return targets
