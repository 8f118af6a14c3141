"""Decide whether records are chats, or were rendered already, and choose the chat template."""

import contextlib
import os
import re
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import jinja2

from h5store.core.schema import LAYOUTS
from h5store.errors import UsageError
from h5store.preprocess import chat
from h5store.preprocess.chat.markers import REASONING_TAG
from h5store.preprocess.chat.sandbox import variable_names
from h5store.preprocess.inputs.input import Record
from h5store.preprocess.records.cells import Values
from h5store.preprocess.records.columns import Columns
from h5store.preprocess.records.conversations import NO_TEMPLATE, transcript_turns
from h5store.preprocess.records.images import TAG, Images
from h5store.preprocess.records.prompts import is_laid_out
from h5store.preprocess.settings import Settings, flag
from h5store.preprocess.tokenize import tokenizer as tokenizers
from h5store.preprocess.tokenize.encoding import Text, any_of, without_bos_eos
from h5store.preprocess.tokenize.tokenizer import Loaded, Tokenizer

_FOR_CHATS = ("chat_template", "template_variables", "assistant_header", "end_of_turn", "per_turn")
_TEXT_ROLES = ("text", "pair", "prompt", "instruction", "completion", "chosen", "rejected")
_TURN_START = re.compile(r"\W*(system|user|human|assistant|inst|start_of_turn)(?![a-z])", re.I)
_IMAGE_TAG = re.compile(r"image|img|vision|row_\d", re.I)
_MANY = 10  # records, among the first, whose special tokens are no accident

Source = str | dict[str, str]  # a template's Jinja text, or several by name


class ChosenTemplate(NamedTuple):
    template: chat.Template | None = None
    source: Source | None = None
    replacement: Source | None = None  # the same, where it is not the tokenizer's own


def choose_template(
    settings: Settings,
    columns: Columns,
    first: list[Record],
    loaded: Loaded,
    images: Images | None,
    processor_template: Source | None,
) -> ChosenTemplate:
    _check_train_on(settings, columns)
    if not columns.are_chats(first):
        _refuse_chat_settings(settings, columns)
        return ChosenTemplate()
    replacement = _given_text(settings.chat_template, loaded) or processor_template
    source = replacement or getattr(loaded, "chat_template", None)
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


def with_chat_by_default(
    settings: Settings, columns: Columns, first: list[Record], tokenizer: Tokenizer
) -> Columns:
    """Put plain prompts through the template, unless they were written to be joined as text."""
    said_plain = settings.as_chat is False or (settings.task and not columns.preset.by_flag)
    may_chat = columns.builder.may_chat and "segments" not in columns.needed
    if said_plain or not may_chat or columns.are_chats(first):
        return columns
    records = list(map(columns.present, first))
    as_chat = 2 * sum(map(_is_question, records)) > len(records)
    return replace(columns, as_chat=as_chat and not _are_rendered(records, tokenizer))


def _is_question(values: Values) -> bool:
    """Tell a question from the start of a text, which a space or a heading joins to the rest."""
    prompt = str(values.get("instruction", values.get("prompt", "")))
    reply = str(values.get("completion", values.get("chosen", "")))
    if not prompt:
        return transcript_turns(reply) is not None
    if is_laid_out(prompt):
        return transcript_turns(prompt) is not None
    return "instruction" in values or not (prompt[-1].isspace() or reply[:1].isspace())


def working_tags(tokenizer: Tokenizer, images: Images | None) -> list[str]:
    """Return the special tokens that a prompt or a reply may spell: for reasoning and images."""
    slots = images.token + "".join(one.text for one in images.probed) if images else ""
    tags = [token for token in tokenizer.controls if REASONING_TAG.fullmatch(token)]
    return tags + [t for t in tokenizer.controls if images and (t in slots or _IMAGE_TAG.search(t))]


def refuse_meant_tokens(
    settings: Settings,
    columns: Columns,
    first: list[Record],
    tokenizer: Tokenizer,
    images: Images | None,
    where: str,
) -> None:
    """Stop if the first records seem to spell special tokens on purpose."""
    if settings.special_as_text is not None or columns.are_chats(first):
        return
    usual = {tokenizer.bos, tokenizer.spelled(tokenizer.around_text.eos)}
    if not columns.all_targets:
        usual.update(working_tags(tokenizer, images))
    unusual = any_of(tokenizer.controls.keys() - usual)
    records = list(map(columns.present, first))
    bare = (without_bos_eos(Text(" ".join(_texts(one))), tokenizer, True) for one in records)
    if _are_rendered(records, tokenizer):
        cause = "look already rendered with a chat template"
    elif sum(unusual.search(one.text) is not None for one in bare) >= max(_MANY, len(first) / 2):
        cause = "mostly spell special tokens"
    else:
        return
    raise UsageError(
        f"The first records of {where} {cause}. Pass --no-special-as-text to make those tokens of "
        "their text, or --special-as-text to keep it as text."
    )


def _texts(values: Values) -> list[str]:
    return [values[role] for role in _TEXT_ROLES if isinstance(values.get(role), str)]


def _are_rendered(records: list[Values], tokenizer: Tokenizer) -> bool:
    """Say whether a text opens with a special token that starts a turn, or ends with a header."""
    token = any_of(tokenizer.controls)
    for text in chain.from_iterable(map(_texts, records)):
        _, *pieces = token.split(text[:200]) if token.match(text.lstrip()) else [""]
        if any(map(_TURN_START.match, pieces)) or (is_laid_out(text) and token.search(text[-60:])):
            return True
    return False


def template_variables(source: Source) -> frozenset[str]:
    """Return the names that a template, or any of several, takes from its caller."""
    names: set[str] = set()
    for text in source.values() if isinstance(source, dict) else [source]:
        with contextlib.suppress(jinja2.TemplateError):  # one that is never used may be broken
            names |= variable_names(text, assigned=False)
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
            advice = " To render them as chats, pass --as-chat." if columns.builder.may_chat else ""
            raise UsageError(f"{flag(name)} is for conversations, not {columns.title}.{advice}")


def _given_text(given: str | None, loaded: Loaded) -> str | None:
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
