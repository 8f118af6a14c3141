"""The settings of `prepare`, the same from flags, YAML and Python."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, ValidationError, field_validator

from h5store.errors import UsageError
from h5store.order import selection
from h5store.preprocess.inputs.input import Listed, ReadOptions
from h5store.preprocess.keys import MEANINGS, KeyRules
from h5store.validation import explain

Task = Literal[
    "text",
    "tokens",
    "completion",
    "chat",
    "preference",
    "classification",
    "seq2seq",
    "caption",
    "prompt",
    "unpaired",
]


def _column(what: str) -> Any:
    return Field(default=None, description=f"The column with {what}.")


class Settings(ReadOptions):
    """Each field is a keyword of `prepare`, a key of its YAML file and a flag of the command."""

    tokenizer: str = ""
    """A transformers tokenizer's name or folder, or 'bytes'."""
    seq_len: int | None = Field(default=None, ge=2, le=1 << 26)
    """Export rows of this length. Default: documents."""
    packing: Literal["concat", "best-fit", "none"] | None = None
    """How documents fill rows. Default: concat for text, else none."""
    overlong: Literal["split", "truncate", "drop"] | None = None
    """For a document longer than a row. Default: split text, cut one to classify, else stop."""
    compact: bool = False
    """Leave the plain labels and attention_mask out of the shards."""
    keep_columns: Listed | None = None
    """Columns to keep beside each document: id,meta.score."""
    compress: bool = False
    """Compress the tokens of a document store."""
    shuffle: int | None = Field(default=None, ge=0)
    """Shuffle the documents of each task, with this seed."""
    where: str | None = None
    """Keep those documents of a store for which this is true."""
    unique: bool = False
    """Keep only the first of a store's equal documents."""
    decontaminate: Listed | None = None
    """Leave out a store's documents that hold an item of these files: a.jsonl,b.csv."""
    splits: dict[str, float] | None = None
    """One store a split, by content: train=0.99,val=0.01."""
    on_error: Literal["fail", "skip"] = "fail"
    """Stop at a bad record, or list it in the store and go on."""
    workers: int | None = Field(default=None, ge=1)
    """Tasks at once. Default: cores."""
    fast_tokenizer: bool = True
    """Use fastokens or tokie wherever it gives transformers' ids."""
    eos_token: str | None = Field(default=None, min_length=1)
    """The token that ends a text. Default: the model's."""
    single_bos_eos: bool = True
    """Add no second BOS or EOS to a text that spells them already."""
    special_as_text: bool | None = None
    """Keep a special token's text as text. Default: yes, unless it seems meant."""

    task: Task | None = None
    """What the records are. Default: by columns."""
    text_column: str | None = _column("the text")
    pair_column: str | None = _column("the second text of a pair to classify")
    label_column: str | None = _column("the class, the verdict, or the labels of tokenized records")
    ids_column: str | None = _column("token ids")
    prompt_column: str | None = _column("the prompt, or the source for seq2seq")
    completion_column: str | None = _column("the completion, or the target for seq2seq")
    messages_column: str | None = _column("the conversation")
    chosen_column: str | None = _column("the preferred reply")
    rejected_column: str | None = _column("the other reply")
    ignore_keys: Listed | None = None
    """Columns, or keys of turns and parts, to leave out: weight,notes."""
    key_meanings: dict[str, str] | None = None
    """What unknown keys mean: keep=train,passage=context,notes=ignore."""
    class_names: tuple[str, ...] | None = None
    """Classes in order: neg,pos. Default: found in the data."""
    target_seq_len: int | None = Field(default=None, ge=2, le=1 << 26)
    """Tokens in a seq2seq target. Default: seq_len."""

    as_chat: bool | None = None
    """Put plain prompts and replies through the chat template. Default: if any."""
    chat_template: str | None = None
    """A Jinja file, or 'plain'. Default: the tokenizer's template."""
    template_variables: dict[str, Any] | None = None
    """For the chat template: enable_thinking=false,today=2030-01-02."""
    assistant_header: str | None = None
    """The text before a reply. Default: found in the template."""
    end_of_turn: str | None = None
    """The text that ends a reply. Default: found in the template."""
    train_on: Literal["assistant", "last", "all"] | None = None
    """The targets of a chat: every reply (default), the last, or all of its text."""
    per_turn: bool = False
    """One sample for each assistant turn."""

    image_column: str | None = _column("an image, or a list of them")
    image_dir: str | None = None
    """The folder that image paths start from. Default: the input's."""
    image_mode: Literal["embedded", "paths"] | None = None
    """Keep the images in the shards (default), or only their paths."""
    processor: str | None = None
    """The model's processor, for image slots. Default: the tokenizer's."""
    image_tokens: int | None = Field(default=None, ge=1, le=1 << 20)
    """Slots for each image, in place of a processor."""
    image_token: str | None = Field(default=None, min_length=1)
    """The token in a slot. Default: the model's."""

    @property
    def key_rules(self) -> KeyRules:
        return KeyRules.of(self.ignore_keys, self.key_meanings)

    @property
    def wants_images(self) -> bool:
        return any(value for name, value in self if name.startswith(("image_", "processor")))

    @field_validator("tokenizer", "chat_template", "image_dir", "processor", mode="before")
    @classmethod
    def _path_as_text(cls, given: object) -> object:
        return os.fspath(given) if isinstance(given, os.PathLike) else given

    @field_validator("decontaminate", mode="before")
    @classmethod
    def _paths_as_text(cls, given: object) -> object:
        listed = [given] if isinstance(given, os.PathLike) else given
        return list(map(cls._path_as_text, listed)) if isinstance(listed, list | tuple) else given

    @field_validator("class_names", mode="before")
    @classmethod
    def _distinct_names(cls, given: object) -> object:
        if isinstance(given, str):
            given = [name.strip() for name in given.split(",")]
        if isinstance(given, list | tuple):
            if any(isinstance(name, bool) for name in given):
                raise ValueError("put quotes around names such as yes, no and true")
            given = tuple(map(str, given))
            if len(set(given)) < len(given):
                raise ValueError("a class is named twice")
        return given

    @field_validator("splits", "template_variables", "key_meanings", mode="before")
    @classmethod
    def _pairs(cls, given: object) -> object:
        if not isinstance(given, str):
            return given
        if given.lstrip().startswith("{"):
            return json.loads(given)
        pairs = [part.partition("=") for part in given.split(",")]
        if not all(sign for _, sign, _ in pairs) or len({p[0] for p in pairs}) < len(pairs):
            raise ValueError("write each name once, as name=value,name=value")
        return {name.strip(): _json_or_text(value) for name, _, value in pairs}

    @field_validator("keep_columns")
    @classmethod
    def _each_once(cls, given: tuple[str, ...] | None) -> tuple[str, ...] | None:
        return None if given is None else tuple(dict.fromkeys(filter(None, given)))

    @field_validator("shuffle", mode="before")
    @classmethod
    def _seed_not_switch(cls, given: object) -> object:
        if isinstance(given, bool):  # False would be taken for the seed 0
            raise ValueError("give a seed, such as 0, or leave it out")
        return given

    @field_validator("key_meanings")
    @classmethod
    def _known_meanings(cls, given: dict[str, str] | None) -> dict[str, str] | None:
        for meaning in (given or {}).values():
            if meaning not in MEANINGS:
                raise ValueError(f"{meaning!r} is none of: {', '.join(MEANINGS)}")
        return given

    @field_validator("template_variables")
    @classmethod
    def _plain_data(cls, given: object) -> object:
        return json.loads(json.dumps(given, default=str))  # YAML reads 2030-01-02 as a date

    @field_validator("splits")
    @classmethod
    def _whole_split(cls, given: dict[str, float] | None) -> dict[str, float] | None:
        if given is None:
            return None
        total = sum(selection.shares(given, "ratio").values())
        if not math.isclose(total, 1) or not all(given.values()):
            raise ValueError(f"the ratios must be positive and add up to 1, not {float(total):g}")
        for name in given:
            if not name.replace("-", "").replace("_", "").isalnum():
                raise ValueError(f"{name!r} cannot name a folder; use letters, digits, - and _")
        return given


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return text.strip()


def settings_from(values: Mapping[str, object]) -> Settings:
    try:
        settings = Settings.model_validate(dict(values))
    except ValidationError as error:
        problems = explain(error, Settings.model_fields)
        raise UsageError(f"Bad settings: {problems}. See `h5store prepare --help`.") from None
    _refuse_other_kind_of_store(settings)
    return settings


def _refuse_other_kind_of_store(settings: Settings) -> None:
    """Some settings are only for a store of rows, and some only for one of documents."""
    for name in ("packing", "overlong", "target_seq_len"):
        value = getattr(settings, name)
        if value and settings.seq_len is None:
            raise UsageError(
                f"{flag(name)} is for rows, and without --seq-len the store holds whole documents. "
                f"Choose it when loading, with dataset.pack(seq_len, {name}={value!r}), or pass "
                "--seq-len."
            )
    for name in ("keep_columns", "compress"):
        if getattr(settings, name) and settings.seq_len is not None:
            raise UsageError(
                f"{flag(name)} is for a store of documents, and --seq-len makes one of rows. Leave "
                f"--seq-len out, and make the rows when loading: dataset.pack({settings.seq_len})."
            )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
