"""Choose a job's chat template: the user's, the processor's or the tokenizer's."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from h5store.errors import UsageError
from h5store.format.layouts import LAYOUTS
from h5store.preprocess import chat
from h5store.preprocess.chat.sandbox import caller_variables
from h5store.preprocess.records.columns import Columns
from h5store.preprocess.records.conversations import NO_TEMPLATE
from h5store.preprocess.records.images import TAG, Images
from h5store.preprocess.settings import Settings, flag
from h5store.preprocess.sources.inputs import Record
from h5store.preprocess.tokenize import tokenizer as tokenizers

_FOR_CHATS = ("chat_template", "template_variables", "assistant_header", "end_of_turn", "per_turn")


class ChosenTemplate(NamedTuple):
    template: chat.Template | None = None
    source: Any = None  # its Jinja text, or several by name
    replacement: str | None = None  # the same, where it is not the tokenizer's own


def choose_template(
    settings: Settings,
    columns: Columns,
    first: list[Record],
    loaded: Any,
    images: Images | None,
    processor_template: Any,
) -> ChosenTemplate:
    _check_train_on(settings, columns)
    if not columns.are_chats(first):
        _refuse_chat_settings(settings, columns)
        return ChosenTemplate()
    replacement = _given_text(settings.chat_template, loaded) or processor_template
    source = replacement or loaded.chat_template
    if not source:
        raise UsageError(NO_TEMPLATE)
    for name in settings.template_variables or ():
        if name != "today" and not re.search(rf"\b{re.escape(name)}\b", str(source)):
            raise UsageError(f"The chat template has no variable {name!r}. Check its spelling.")
    template = chat.Template(
        source,
        *tokenizers.template_inputs(loaded),
        variables=settings.template_variables,
        assistant_header=settings.assistant_header,
        end_of_turn=settings.end_of_turn,
        train_on=settings.train_on or "assistant",
        ignored=settings.key_rules.ignored,
        image_token=images.token if images else TAG,
    )
    return ChosenTemplate(template, source, replacement)


def unused_template_warnings(settings: Settings, columns: Columns) -> list[str]:
    """Warn of plain prompts for a model that expects chats, unless the user chose them."""
    if not columns.builder.may_chat or settings.as_chat is False or "segments" in columns.needed:
        return []
    if columns.preset.by_flag:
        advice = "Pass --as-chat to use it, or --no-as-chat"
    elif settings.task:
        return []
    else:
        advice = f"Pass --task chat to use it, or --task {columns.task}"
    return [
        f"The tokenizer has a chat template, and these {columns.title} were prepared without it. "
        f"{advice} to say that plain text is meant."
    ]


def template_variables(source: Any) -> frozenset[str]:
    """Return the names that a template, or any of several, takes from its caller."""
    names: set[str] = set()
    for text in source.values() if isinstance(source, dict) else [source]:
        with contextlib.suppress(jinja2.TemplateError):  # one that is never used may be broken
            names |= caller_variables(text)
    return frozenset(names)


def _check_train_on(settings: Settings, columns: Columns) -> None:
    if settings.train_on == "all" and settings.per_turn:
        raise UsageError("--per-turn trains on one reply a sample, so leave --train-on all out.")
    if settings.train_on and not columns.builder.may_chat:
        raise UsageError(f"--train-on is for chats and completions, and these are {columns.title}.")
    layout = LAYOUTS[columns.builder.layout]
    if layout.open_ended and (settings.train_on or settings.per_turn):
        raise UsageError("A prompt has no targets, so leave --train-on and --per-turn out.")
    if settings.train_on == "all" and layout.labelled:
        raise UsageError("A verdict is on the reply alone, so leave --train-on all out.")
    if settings.train_on == "all" and layout.paired:
        raise UsageError("A preference pair compares its replies, so leave --train-on all out.")


def _refuse_chat_settings(settings: Settings, columns: Columns) -> None:
    for name in _FOR_CHATS:
        if getattr(settings, name):
            message = f"{flag(name)} is for conversations, and these are {columns.title}."
            if columns.builder.may_chat:
                advice = "--as-chat" if columns.preset.by_flag else "--task chat"
                message += f" To render them as chats, pass {advice}."
            raise UsageError(message)


def _given_text(given: str | None, loaded: Any) -> str | None:
    """Return the Jinja text that --chat-template names or is."""
    if given == "plain" or (given is None and loaded is None):
        return chat.PLAIN_TEMPLATE
    if given is None or "{{" in given or "{%" in given:
        return given
    try:
        return Path(os.path.expanduser(given)).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", error)
        raise UsageError(f"Cannot read the chat template {given}: {reason}.") from None
