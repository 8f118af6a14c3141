"""Recognise from their columns what the records are."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from h5store.errors import DataError, RecordError, UsageError
from h5store.preprocess.settings import Settings, flag
from h5store.preprocess.sources.inputs import Record

Names = dict[str, tuple[str, ...]]  # by role, the columns that may hold it


class Form(NamedTuple):
    """One way in which data sets lay out a task."""

    task: str
    title: str
    needs: Names
    takes: Names
    also: tuple[str, ...] = ()  # the tasks that --task may make of it


_MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue")
_ANSWERS = ("output", "response", "answer", "completion", "solution")
_LABELS = ("label", "labels", "class", "category", "sentiment", "target")
_IMAGES = ("images", "image")
_CHAT: Names = {"system": ("system", "system_prompt"), "tools": ("tools",), "image": _IMAGES}
_ALPACA: Names = {"input": ("input", "context"), "history": ("history",)} | _CHAT
_PROMPTS = ("prompt", *_MESSAGES, "instruction", "question")
_PAIRED = ("chat", "seq2seq", "completion")
_MASKS: Names = {
    "label": ("labels",),
    "mask": ("loss_mask", "completion_mask", "assistant_masks"),
    "attention_mask": ("attention_mask",),
}

# The first form whose columns are all there wins.
FORMS = (
    Form("tokens", "token ids", {"ids": ("input_ids",)}, _MASKS),
    Form(
        "preference",
        "preference pairs",
        {"chosen": ("chosen",), "rejected": ("rejected",)},
        {"prompt": _PROMPTS} | _ALPACA,
    ),
    Form("chat", "conversations", {"messages": _MESSAGES}, _CHAT),
    Form(
        "completion",
        "prompts and completions",
        {"prompt": ("prompt",), "completion": ("completion",)},
        _CHAT,
        _PAIRED,
    ),
    Form(
        "completion",
        "instructions and responses",
        {
            "instruction": ("instruction", "question", "query", "problem", "prompt"),
            "completion": _ANSWERS,
        },
        _ALPACA,
        _PAIRED,
    ),
    Form(
        "classification",
        "pairs of texts with classes",
        {
            "text": ("sentence1", "premise", "question1", "text1", "question", "text"),
            "pair": ("sentence2", "hypothesis", "question2", "text2", "sentence", "text_pair"),
            "label": _LABELS,
        },
        {},
    ),
    Form(
        "classification",
        "texts with classes",
        {"text": ("text", "sentence", "content", "review"), "label": ("label", "labels")},
        {},
    ),
    Form("caption", "images with captions", {"image": _IMAGES, "text": ("caption",)}, {}),
    Form("text", "text", {"text": ("text",)}, {}),
    Form("caption", "images with captions", {"image": _IMAGES, "text": ("text",)}, {}),
    Form(
        "completion",
        "instructions and responses",
        {"instruction": ("input", "inputs"), "completion": (*_ANSWERS, "outputs")},
        _CHAT,
        _PAIRED,
    ),
    Form(
        "seq2seq",
        "sources and targets",
        {
            "prompt": (
                "source",
                "src",
                "input",
                "inputs",
                "input_text",
                "document",
                "article",
                "dialogue",
                "text",
            ),
            "completion": ("target", "tgt", "targets", "target_text", "summary", "highlights"),
        },
        {},
        _PAIRED,
    ),
    Form("text", "text", {"text": ("content", "sentence")}, {}),
    Form(
        "classification",
        "texts with classes",
        {"text": ("text", "sentence", "content", "review"), "label": _LABELS},
        {},
    ),
)
_FLAGGED = (
    "text",
    "pair",
    "label",
    "ids",
    "prompt",
    "completion",
    "messages",
    "chosen",
    "rejected",
    "image",
)


@dataclass(frozen=True)
class Columns:
    task: str
    title: str
    names: Names
    needed: tuple[str, ...]
    found: dict[str, str]  # by role, the column in the first records
    unused: tuple[str, ...]

    def present(self, record: Record) -> dict[str, Any]:
        """Return a record's values by role."""
        return _values(self.names, record)

    def values(self, record: Record) -> dict[str, Any]:
        """Return a record's values by role, or say which is missing."""
        values = _values(self.names, record)
        for role in self.needed:
            if role not in values:
                name = self.found[role]
                if name in record or name.strip().lower() in _folded(record):
                    raise RecordError(f"{name} is null", "null value")
                columns = ", ".join(map(str, record)) or "none"
                raise RecordError(f"no column {name!r} (it has: {columns:.300})", "missing column")
        return values

    def __str__(self) -> str:
        shown = [name if name == role else f"{name} as {role}" for role, name in self.found.items()]
        unused = f"; not used: {', '.join(self.unused):.200}" if self.unused else ""
        return f"{self.title} (columns: {', '.join(shown)}{unused})"


def _folded(record: Record) -> Record:
    return {str(name).strip().lower(): value for name, value in record.items()}


def _values(names: Names, record: Record) -> dict[str, Any]:
    values, folded = {}, None
    for role, choices in names.items():
        for name in choices:
            if (value := record.get(name)) is None:
                folded = _folded(record) if folded is None else folded
                value = folded.get(name.strip().lower())
                if value is None and "." in name:  # a field of an object, as in translation.en
                    outer, _, inner = name.partition(".")
                    if isinstance(record.get(outer), dict):
                        value = _values({role: (inner,)}, record[outer]).get(role)
            if value is not None:
                values[role] = value
                break
    return values


def _match(form: Form, flagged: Names, records: Sequence[Record]) -> Columns | None:
    if "instruction" in form.needs and "prompt" in flagged:
        flagged = {"instruction" if role == "prompt" else role: n for role, n in flagged.items()}
    names = form.needs | form.takes
    if not flagged.keys() <= names.keys():
        return None
    taken = {name for (name,) in flagged.values()}
    names = {role: tuple(n for n in choices if n not in taken) for role, choices in names.items()}
    names |= flagged
    found = {}
    for role, choices in names.items():
        for name in choices:
            seen = (_values({role: (name,)}, record).get(role) for record in records)
            value = next((value for value in seen if value is not None), None)
            if value is not None and (role in flagged or _fits(role, name, value)):
                found[role] = name
                break
    if not form.needs.keys() | flagged.keys() <= found.keys():
        return None
    # A needed column is that one alone, or a null in it would be filled from another.
    names |= {role: (found[role],) for role in form.needs if role != "messages"}
    used = {name.partition(".")[0].strip().lower() for name in found.values()}
    unused = [name for name in _all(records) if name.strip().lower() not in used]
    return Columns(form.task, form.title, names, tuple(form.needs), found, tuple(unused))


def _fits(role: str, name: str, value: Any) -> bool:
    if role == "messages":  # "dialogue" is plain text in summarization data
        return name in _MESSAGES[:2] or not isinstance(value, str) or value.lstrip()[:1] == "["
    return True


def _all(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(str(name) for record in records for name in record))


def recognise(records: Sequence[Record], settings: Settings, where: str) -> Columns:
    flagged: Names = {r: (name,) for r in _FLAGGED if (name := getattr(settings, f"{r}_column"))}
    columns = f"Its columns are: {', '.join(_all(records)) or 'none':.500}"
    for role, (name,) in flagged.items():
        if not any(_values({role: (name,)}, record) for record in records):
            raise DataError(
                f"{where} has no column {name!r} for {flag(role + '_column')}. {columns}."
            )
    task = settings.task
    if not task and flagged.keys() == {"text"} and not settings.wants_images:
        task = "text"
    forms = [form for form in FORMS if task in (None, form.task, *form.also)]
    if settings.wants_images:
        forms = [form for form in forms if "image" in form.needs | form.takes]
    for form in forms:
        if found := _match(form, flagged, records):
            if task or "label" not in map(str.lower, found.unused) or form.task != "completion":
                return replace(found, task=task or form.task)
            raise UsageError(
                f"{where} has a label beside its completions, so some may be bad examples. To "
                "train on all of them, pass --task completion; to choose, pass --record-fn."
            )
    usable = [form for form in forms if flagged.keys() <= form.needs.keys() | form.takes.keys()]
    if not usable:
        given = [flag(f"{role}_column") for role in flagged] + [f"--task {task}"] * bool(task)
        given += ["the flags for images"] * settings.wants_images
        raise UsageError(f"No kind of record takes {' with '.join(given)}.")
    if task or flagged:
        roles = min((form.needs for form in usable), key=len).keys() - flagged.keys()
        flags = sorted(flag(f"{'prompt' if r == 'instruction' else r}_column") for r in roles)
        advice = f"Name the right one with {' and '.join(flags)}."
    else:
        advice = (
            "Name them with --text-column, --messages-column, or --prompt-column and "
            "--completion-column, or reshape the records with --record-fn."
        )
    raise DataError(f"{where} has no column that h5store knows to train on. {columns}. {advice}")
