"""A chat template that also says which characters the assistant wrote."""

import json
from typing import Literal

import jinja2

from h5store.errors import RecordError, UsageError
from h5store.preprocess.chat import losses
from h5store.preprocess.chat.dialect import Dialect
from h5store.preprocess.chat.edges import ADVICE, Edges
from h5store.preprocess.chat.extras import NO_EXTRAS, Extras
from h5store.preprocess.chat.renderer import Rendered, Renderer
from h5store.preprocess.chat.sandbox import plain
from h5store.preprocess.chat.values import MASKED, Message

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""A minimal template for tokenizers that have none."""

_MAX_RENDERERS = 64
_ROLES = frozenset(("system", "user", "assistant", "tool"))


class Template:
    """Renders normalized messages with an unedited chat template. Holds only plain data.

    `source` is the tokenizer's `chat_template`, `special_tokens` its `special_tokens_map`, and
    `control_tokens` the text of its added tokens. `variables` go to the template.
    `assistant_header` and `end_of_turn` replace what probing finds before and after a reply.
    `ignored` are the folded names of what the template may leave out. `image_token` stands for an
    image where the template takes only strings.
    """

    def __init__(
        self,
        source: str | dict[str, str],
        special_tokens: dict[str, str],
        control_tokens: list[str],
        *,
        variables: Message | None = None,
        assistant_header: str | None = None,
        end_of_turn: str | None = None,
        train_on: Literal["assistant", "last", "all"] = "assistant",
        ignored: frozenset[str] = frozenset(),
        image_token: str = "<image>",
    ) -> None:
        self._sources = source if isinstance(source, dict) else {"default": source}
        if not self._sources.get("default"):
            raise UsageError(
                "there is no default chat template; pass --chat-template FILE or plain"
            )
        self.train_on, self._ignored, self._image_token = train_on, ignored, image_token
        self._variables = plain(special_tokens | (variables or {}))
        self._header, self._end = assistant_header, end_of_turn
        named_tokens = [token for token in special_tokens.values() if isinstance(token, str)]
        self._controls = [*control_tokens, *named_tokens]
        self._renderers: dict[tuple[str, str], Renderer] = {}  # by name, and a record's variables
        try:
            self._default = self._make_renderer("default", {})
        except RecordError as error:
            raise UsageError(str(error)) from None

    @property
    def takes_image_parts(self) -> bool:
        return not self._default.dialect.spelling.image_text

    def render(
        self, messages: list[Message], extras: Extras = NO_EXTRAS, *, last_only: bool = False
    ) -> Rendered:
        """Render a conversation. With `last_only`, its last assistant turn is the only target."""
        renderer = self._renderer(extras)
        messages = _checked(renderer.dialect, messages, extras)
        if self.train_on == "all":
            messages = [{"train": MASKED not in message} | message for message in messages]
        if last_only or self.train_on == "last":
            last = _replies(messages)[-1:]
            messages = [m if [n] == last else m | {"train": False} for n, m in enumerate(messages)]
        for message in reversed(messages):
            if message.get("train", message["role"] == "assistant"):
                return renderer.render(messages, extras)
        raise _nothing_to_train_on(messages)

    def render_turns(self, messages: list[Message], extras: Extras = NO_EXTRAS) -> list[Rendered]:
        """Render one sample per assistant turn: the conversation up to it, with it as target."""
        replies = _replies(messages)[-1:] if self.train_on == "last" else _replies(messages)
        trained = [turn for turn in replies if messages[turn].get("train", True)]
        if not trained:
            raise _nothing_to_train_on(messages)
        return [self.render(messages[: turn + 1], extras, last_only=True) for turn in trained]

    def render_prompt(self, messages: list[Message], extras: Extras = NO_EXTRAS) -> Rendered:
        """Render a conversation that ends with the generation prompt. It has no targets."""
        renderer = self._renderer(extras)
        return renderer.render_prompt(_checked(renderer.dialect, messages, extras), extras)

    def _renderer(self, extras: Extras) -> Renderer:
        if extras is NO_EXTRAS:
            return self._default
        name = "tool_use" if extras.tools and "tool_use" in self._sources else "default"
        variables = {}
        try:
            if extras.variables:
                source = self._sources[name]
                variables = losses.used_variables(extras.variables, source, self._ignored)
            if name == "default" and not variables:
                return self._default
            # Variables such as enable_thinking move a reply's edges, so each set is probed.
            key = name, json.dumps(variables)
            renderer = self._renderers.get(key) or self._make_renderer(name, variables)
        except (UsageError, jinja2.TemplateError) as error:
            raise RecordError(str(error), "refused by the template") from None
        if len(self._renderers) >= _MAX_RENDERERS:
            self._renderers = {}
        self._renderers[key] = renderer
        return renderer

    def _make_renderer(self, name: str, variables: Message) -> Renderer:
        try:
            variables = self._variables | variables
            dialect = Dialect(self._sources[name], variables, name != "default", self._image_token)
            edges = Edges(dialect, self._controls, self._header, self._end)
        except (jinja2.TemplateError, ValueError) as error:
            raise UsageError(f"cannot compile the chat template: {error}") from None
        except RecordError as error:
            raise RecordError(
                f"cannot use the {name} chat template: {error}. {ADVICE}.",
                "no certain mask",
            ) from None
        return Renderer(dialect, edges, self.train_on == "all", self._ignored)


def _checked(dialect: Dialect, messages: list[Message], extras: Extras) -> list[Message]:
    """Return the turns as plain data, once it is certain that the template reads all their keys."""

    def render(turns: list[Message], extras: Extras) -> str:
        return dialect.render(*dialect.spelling.write(turns, extras))

    is_plain = True
    for message in messages:
        if message["role"] not in _ROLES and message["role"] not in dialect.spelling.own_roles:
            advice = "use system, user, assistant or tool, or a role that the chat template names"
            raise RecordError(f"unknown role {message['role']!r:.60}; {advice}", "unknown role")
        is_plain = is_plain and len(message) == 2 and type(message["content"]) is str
    if not is_plain:
        messages = plain(messages)
        losses.check_turn_keys(messages, lambda turns: render(turns, extras))
    if extras.documents:
        losses.check_documents(extras, lambda extras: render(messages, extras))
    return messages


def _replies(messages: list[Message]) -> list[int]:
    return [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]


def _nothing_to_train_on(messages: list[Message]) -> RecordError:
    cause = "no assistant turn"
    if _replies(messages):
        cause = "the assistant's turns are marked as not for training"
    return RecordError(f"{cause}, so nothing to train on", "no assistant turn")
