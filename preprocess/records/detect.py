"""Recognise what the records are, whether they are chats, and which template renders them."""

import contextlib
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import jinja2

from h5store.core.schema import LAYOUTS
from h5store.errors import DataError, UsageError
from h5store.preprocess import chat
from h5store.preprocess.chat.sandbox import variable_names
from h5store.preprocess.chat.spans import REASONING_TAG
from h5store.preprocess.inputs.input import Record
from h5store.preprocess.keys import KeyRules, folded, is_empty, texts_in
from h5store.preprocess.records import cells, presets
from h5store.preprocess.records.builders import BUILDERS
from h5store.preprocess.records.cells import Values, holds_turns, value_at
from h5store.preprocess.records.columns import GATHERED, Columns
from h5store.preprocess.records.conversations import is_laid_out, transcript_turns
from h5store.preprocess.records.images import TAG, Images
from h5store.preprocess.records.presets import INSTRUCTIONS, MESSAGES, Names, Preset
from h5store.preprocess.records.unused import first_sides
from h5store.preprocess.settings import Settings, flag
from h5store.preprocess.tokenize import tokenizer as tokenizers
from h5store.preprocess.tokenize.encoding import Text, without_bos_eos
from h5store.preprocess.tokenize.engines import any_of
from h5store.preprocess.tokenize.tokenizer import Loaded, Tokenizer

# These may hold a conversation within an object, as in `{"messages": [...], "tools": [...]}`.
_MAY_BE_WRAPPED = ("messages", "prompt", "chosen", "rejected")
# No column means anything else by these names.
_CERTAIN_VARIABLES = ("enable_thinking", "reasoning_effort")
_ANY_RECORD = ("train", "skip")
_ANY_PROMPT = ("context", "options")
_FOR_CHATS = ("chat_template", "template_variables", "assistant_header", "end_of_turn", "per_turn")
_TEXT_ROLES = ("text", "pair", "prompt", "instruction", "completion", "chosen", "rejected")
_TURN_START = re.compile(r"\W*(system|user|human|assistant|inst|start_of_turn)(?![a-z])", re.I)
_IMAGE_TAG = re.compile(r"image|img|vision|row_\d", re.I)
_MANY = 10  # so many special tokens in the first records are no accident

Source = str | dict[str, str]  # a template's Jinja text, or several by name


class _Evidence(list[Record]):
    """The records that decide. Every preset asks about much the same names, so answers are kept."""

    def __init__(self, records: Sequence[Record]) -> None:
        super().__init__(records)
        self._keys = list(dict.fromkeys(key for record in records for key in record))
        self._values: dict[str, object] = {}

    def value(self, name: str) -> object:
        """Return the first value that says what a column holds, else an empty one, else None."""
        if name not in self._values:
            self._values[name] = self._search(name) if cells.places(self._keys, name) else None
        return self._values[name]

    def _search(self, name: str) -> object:
        empty = None
        for record in self:
            value = value_at(record, name)
            if isinstance(value, bytes):  # Arrow may hold text as binary
                value = value.decode(errors="replace")
            if not is_empty(value):
                return value
            if empty is None:
                empty = value
        return empty


def recognise(
    first: Sequence[Record], settings: Settings, where: str, judges: bool = True
) -> Columns:
    """Return the columns of the first preset that fits these records and the settings.

    Where nothing will be trained, `judges` is False, and no unused column stops the run.
    """
    if len(first) == 1 and _is_a_table(first[0]) and not settings.flagged_columns():
        raise DataError(
            f"{where} is one object that holds a whole table, as pandas writes it by default. "
            "Write one record a line, with to_json(orient='records', lines=True)."
        )
    records = _Evidence(first)
    flagged = _flagged(records, settings, where)
    task = _task(settings, flagged)
    choices = [p for p in presets.PRESETS if task in (p.task, *p.also) or not (task or p.by_flag)]
    if settings.wants_images:
        choices = [preset for preset in choices if "image" in preset.needs | preset.takes]
    for preset in choices:
        columns = _match(preset, flagged, records, settings.key_rules)
        if columns:
            columns = _with_settings(replace(columns, judges=judges), task, settings)
            if columns.task == "text" and not settings.task:
                _refuse_json_as_text(columns.by_role["text"], records, where)
            return _checked(columns, records, where)
    usable = [p for p in choices if _as_roles_of(p, flagged).keys() <= (p.needs | p.takes).keys()]
    if usable:
        raise _unrecognised(records, usable, flagged, task, where)
    given = [flag(f"{role}_column") for role in flagged]
    if task:
        given.append(f"--task {task}")
    if settings.wants_images:
        given.append("the flags for images")
    raise UsageError(f"No kind of record takes {' with '.join(given)}.")


def _is_a_table(record: Record) -> bool:
    """Say whether each column of a record is an object with the same row numbers."""
    rows = {tuple(column) if isinstance(column, dict) else () for column in record.values()}
    return len(rows) == 1 and "".join(map(str, rows.pop())).isdecimal()


def _refuse_json_as_text(name: str, records: _Evidence, where: str) -> None:
    """Refuse a column of text in which most of the first values are turns, or whole records."""
    for key in ("text", "prompt", "instruction", "question", *presets.MESSAGES):
        inside = f"{name}.{key}"
        if 2 * sum(value_at(record, inside) is not None for record in records) > len(records):
            raise UsageError(
                f"{where}: the column {name} holds whole records. Name their parts with the column "
                f"flags, which take a path such as {inside}, or pass --task text to train on them "
                "as they are written."
            )
    if 2 * sum(cells.spells_turns(value_at(record, name)) for record in records) > len(records):
        raise UsageError(
            f"{where}: the column {name} holds conversations. Pass --messages-column {name} if "
            "they are JSON, or --task text to train on them as they are written."
        )


def _flagged(records: _Evidence, settings: Settings, where: str) -> Names:
    flagged: Names = {}
    for role in presets.FLAGGED_ROLES:
        name = getattr(settings, f"{role}_column")
        if not name:
            continue
        if records.value(name) is None:
            option = flag(f"{role}_column")
            raise DataError(
                f"{where} has no column {name!r} for {option}. {_column_listing(records)}"
            )
        flagged[role] = (name,)
    return flagged


def _task(settings: Settings, flagged: Names) -> str | None:
    if settings.class_names:
        if settings.task not in (None, "classification"):
            raise UsageError(f"--class-names is for classification, and --task is {settings.task}.")
        return "classification"
    if not settings.task and flagged.keys() == {"text"} and not settings.wants_images:
        return "text"
    return settings.task


def _match(preset: Preset, flagged: Names, records: _Evidence, rules: KeyRules) -> Columns | None:
    flagged = _as_roles_of(preset, flagged)
    names = preset.needs | preset.takes
    if not flagged.keys() <= names.keys():
        return None
    is_instruction = "prompt" in flagged and folded(flagged["prompt"][0]) == INSTRUCTIONS[0]
    if is_instruction and preset.takes and "input" not in preset.takes:  # a later preset takes it
        return None
    # A column that the user has spoken of has no other role.
    taken = {folded(name) for (name,) in flagged.values()} | rules.ignored | rules.meanings.keys()
    for role, choices in names.items():
        names[role] = tuple(name for name in choices if taken.isdisjoint(_with_outer(name)))
    names |= flagged
    by_role: dict[str, str] = {}
    for role in sorted(names, key=lambda role: role not in preset.needs):
        is_trusted = role in flagged and role != "label" and role not in preset.tests
        names[role] = _suited(preset, role, names[role], records, is_trusted)
        present = [name for name in names[role] if records.value(name) is not None]
        if present and (present[0] not in by_role.values() or role in flagged):
            by_role[role] = present[0]
        elif role in preset.needs:
            return None
    if not flagged.keys() <= by_role.keys():
        return None
    if "label" not in flagged and _has_per_token_column(preset.unless, records, taken):
        return None
    # A needed column is that one alone, or a null in it would be filled from another.
    names |= {role: (by_role[role],) for role in preset.needs if role != "messages"}
    _add_wrapped(names, by_role)
    return Columns(preset.task, preset, names, by_role, rules)


def _with_outer(name: str) -> tuple[str, str]:
    return folded(name), folded(name.partition(".")[0])


def _as_roles_of(preset: Preset, flagged: Names) -> Names:
    """Give each flag the name that its role has in this preset."""
    renamed = {"prompt": "instruction", "label": "verdict"}
    return {
        renamed[role] if renamed.get(role) in preset.needs else role: name
        for role, name in flagged.items()
    }


def _suited(
    preset: Preset, role: str, choices: tuple[str, ...], records: _Evidence, is_trusted: bool
) -> tuple[str, ...]:
    """Return the choices less those whose values do not suit the role."""
    suited = []
    for name in choices:
        value = records.value(name)
        if role in _MAY_BE_WRAPPED and value is not None:
            inner = [f"{name}.{key}" for key in MESSAGES if holds_turns(value_at(value, key))]
            if inner:
                name, value = inner[0], records.value(inner[0])
        if is_trusted or value is None or preset.suits(role, name, value):
            suited.append(name)
        elif is_empty(value) and role in preset.takes and name == choices[0]:
            suited.append(name)  # later records may fill it
    return tuple(suited)


def _has_per_token_column(names: Names, records: _Evidence, taken: set[str]) -> bool:
    choices = [name for choices in names.values() for name in choices if name not in taken]
    return any(presets.is_per_token(records.value(name)) for name in choices)


def _add_wrapped(names: Names, by_role: dict[str, str]) -> None:
    """Look for tools and the like beside a conversation that lies within an object."""
    for role in ("messages", "prompt", "chosen"):
        outer, _, inner = by_role.get(role, "").rpartition(".")
        if outer and inner in MESSAGES:
            for other in names.keys() & {"system", "tools", "functions", "documents", "variables"}:
                names[other] += tuple(f"{outer}.{name}" for name in names[other][:1])


def _with_settings(columns: Columns, task: str | None, settings: Settings) -> Columns:
    as_chat = task == "chat" or bool(settings.as_chat)
    if task is None or LAYOUTS[columns.builder.layout].paired:  # pairs stay pairs as chats
        task = columns.task
    if settings.chat_template and columns.preset.by_flag:
        as_chat = True
    builder = BUILDERS[task]
    if as_chat and (not builder.may_chat or "segments" in columns.needed):
        raise UsageError(f"--as-chat is for prompts and replies, and these are {columns.title}.")
    kept = frozenset(map(folded, settings.keep_columns or ()))
    return replace(columns, task=task, as_chat=as_chat and not builder.always_chat, kept=kept)


def _with_meanings(columns: Columns, records: _Evidence) -> Columns:
    """Give the columns named by --key-meanings their roles. Other names there are keys of turns."""
    names, by_role = dict(columns.names), dict(columns.by_role)
    builder = BUILDERS[columns.task]
    for name, meaning in columns.rules.meanings.items():
        value = records.value(name)
        if meaning in _ANY_RECORD:
            is_possible = True
        elif meaning in _ANY_PROMPT:
            is_possible = columns.task not in ("text", "caption") and "ids" not in by_role
        elif meaning == "reasoning":
            is_possible = builder.may_chat and "completion" in by_role
        else:
            is_possible = builder.may_chat
        if not is_possible:
            if value is None:
                continue
            raise UsageError(f"--key-meanings {name}={meaning}: {columns.title} have no {meaning}.")
        names[meaning] = (*names.get(meaning, ()), name)
        if meaning not in GATHERED:
            names[meaning] = (name, *names[meaning][:-1])
        if value is None:
            continue
        is_list = isinstance(cells.from_json_text(value), list)
        role = "mask" if meaning in _ANY_RECORD and is_list else meaning
        by_role[role] = f"{by_role[role]}, {name}" if role in by_role and role in GATHERED else name
    return replace(columns, names=names, by_role=by_role)


def _checked(columns: Columns, records: _Evidence, where: str) -> Columns:
    """Refuse now what the first records would stop the run for, and list their unused columns."""
    columns = _with_meanings(columns, records)
    unused = [name for record in records for name in columns.left_out(record)]
    used = set(columns.by_role.values())
    unused = [name for name in unused if name not in used]
    columns = replace(columns, not_used=tuple(dict.fromkeys(unused)), sides=first_sides(records))
    columns.refuse_doubts(records, where)
    return columns


def with_template_variables(
    columns: Columns, source: Source, records: Sequence[Record], where: str
) -> Columns:
    """Account for the columns that have the name of one of the chat template's variables."""
    variables: frozenset[str] = frozenset()
    for text in source.values() if isinstance(source, dict) else [source]:
        with contextlib.suppress(jinja2.TemplateError):  # one that is never used may be broken
            variables |= variable_names(text, assigned=False)
    certain = sorted(variables.intersection(_CERTAIN_VARIABLES) - columns.rules.ignored)
    columns = replace(
        columns,
        names=columns.names | {"variable": (*columns.names.get("variable", ()), *certain)},
        not_used=tuple(name for name in columns.not_used if name not in certain),
        variables=variables,
    )
    columns.refuse_doubts(records, where)
    return columns


def _column_listing(records: Sequence[Record]) -> str:
    names = dict.fromkeys(str(name) for record in records for name in record)
    return f"Its columns are: {', '.join(names) or 'none':.500}."


def _unrecognised(
    records: _Evidence, usable: list[Preset], flagged: Names, task: str | None, where: str
) -> DataError:
    """Return the error. `usable` are the presets that take the flags which were given."""
    problem = f"{where} has no column that h5store knows to train on. {_column_listing(records)}"
    if any(_is_tree(value) for value in records[0].values()):
        return DataError(
            f"{problem} They hold a tree of replies, and no column flag can choose its branches. "
            "Pass --record-fn with a function that returns {'messages': [...]} for each branch."
        )
    if task or flagged:
        advice = f"Name the right one with {' and '.join(_missing_flags(usable, flagged))}."
    else:
        advice = (
            "Name them with --text-column for plain text; --text-column, --label-column and "
            "perhaps --pair-column for classes; --messages-column; --prompt-column and "
            "--completion-column; or --chosen-column and --rejected-column. Or reshape the "
            "records with --record-fn. A table with no header row needs --column-names."
        )
    if not task and any(records.value(name) for name in ("prompt", *INSTRUCTIONS)):
        advice += " For prompts with no replies, pass --task prompt."
    nested = [
        cells.leaves(key, value) for key, value in records[0].items() if not holds_turns(value)
    ]
    paths = [path for path, value in chain(*nested) if isinstance(value, str) and "." in path]
    if paths:
        advice += f" A flag can reach into a column, as in: {', '.join(paths[:6]):.300}."
    return DataError(f"{problem} {advice}")


def _missing_flags(usable: list[Preset], flagged: Names) -> list[str]:
    as_flag = {"instruction": "prompt", "verdict": "label"}
    needs = [{as_flag.get(role, role) for role in preset.needs} for preset in usable]
    missing = [roles - flagged.keys() for roles in needs if roles <= set(presets.FLAGGED_ROLES)]
    fewest = min(filter(None, missing), key=len, default=flagged.keys())
    return sorted(flag(f"{role}_column") for role in fewest)


def _is_tree(value: object) -> bool:
    branches = [value_at(value, key) for key in ("replies", "children")]
    return any(isinstance(one, list) and one and isinstance(one[0], dict) for one in branches)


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
        raise UsageError(
            "The records are conversations, and the tokenizer has no chat template. Pass "
            "--chat-template FILE, or --chat-template plain for `User:` and `Assistant:` lines."
        )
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
    is_continued = settings.task == "completion" and "instruction" not in columns.needed
    may_chat = columns.builder.may_chat and "segments" not in columns.needed
    if settings.as_chat is False or is_continued or not may_chat or columns.are_chats(first):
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
    if settings.special_as_text is not None:
        return
    are_chats = columns.are_chats(first)
    tags = working_tags(tokenizer, images) if are_chats or not columns.all_targets else ()
    unusual = any_of(tokenizer.controls.keys() - tags)
    records = list(map(columns.present, first))
    counts = [_count_within(unusual, values, tokenizer) for values in records]
    if not are_chats and _are_rendered(records, tokenizer):
        cause = "look already rendered with a chat template"
    elif sum(counts) >= _MANY and 2 * counts.count(0) <= len(counts):
        cause = "mostly spell special tokens"
    else:
        return
    raise UsageError(
        f"The first records of {where} {cause}. Pass --no-special-as-text to make those tokens of "
        "their text, or --special-as-text to keep it as text."
    )


def _count_within(token: re.Pattern[str], values: Values, tokenizer: Tokenizer) -> int:
    """Count the first few matches in a record's texts, less the BOS and EOS around each."""
    spoken = [cells.from_json_text(values.get(role)) for role in (*_TEXT_ROLES, "messages")]
    bare = (without_bos_eos(Text(text), tokenizer, True).text for text in texts_in(spoken))
    matches = (token.finditer(text.lstrip().removeprefix(tokenizer.bos)) for text in bare)
    return len(list(islice(chain.from_iterable(matches), _MANY)))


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
    if layout.paired and (settings.train_on == "all" or settings.per_turn):
        given = "--per-turn" if settings.per_turn else "--train-on all"
        raise UsageError(f"A preference pair compares two whole replies, so leave {given} out.")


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
