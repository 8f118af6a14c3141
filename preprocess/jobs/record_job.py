"""Work out from the settings and the first records all that every task needs."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from h5store.errors import UsageError
from h5store.format.layouts import LAYOUTS
from h5store.format.schema import ATTACHED_FIELD, Schema, id_dtype
from h5store.hashing import digest
from h5store.packing.fit import Fit
from h5store.preprocess import chat
from h5store.preprocess.jobs import template
from h5store.preprocess.jobs.base import BaseJob, deciding_settings, fit_of, fitted_schema, with_fit
from h5store.preprocess.records import images as image_records
from h5store.preprocess.records.cells import every_key
from h5store.preprocess.records.classes import Classes, collected, declared_by
from h5store.preprocess.records.columns import Columns
from h5store.preprocess.records.detect import recognise, with_template_variables
from h5store.preprocess.records.examples import Context
from h5store.preprocess.records.images import Images
from h5store.preprocess.records.record_fn import (
    RecordFn,
    all_records,
    first_records,
    identify,
    make_records,
    read_once,
)
from h5store.preprocess.settings import Settings
from h5store.preprocess.sources import Input
from h5store.preprocess.sources.inputs import Record
from h5store.preprocess.stages import kept_columns
from h5store.preprocess.stages.documents import rules_for
from h5store.preprocess.stages.kept_columns import KeptColumn
from h5store.preprocess.tokenize import tokenizer as tokenizers
from h5store.preprocess.tokenize.encoding import Encoder
from h5store.preprocess.tokenize.tokenizer import Tokenizer
from h5store.validation import suggest

_RECORDS_SEARCHED = 10_000  # for a kept column that the first records lack


@dataclass(frozen=True)
class Job(BaseJob):
    """A job that tokenizes records."""

    columns: Columns
    tokenizer: Tokenizer
    template: chat.Template | None
    template_text: str | dict[str, str] | None  # where it is not the tokenizer's own
    images: Images | None
    classes: Classes
    record_fn: RecordFn | None
    kept: tuple[KeptColumn, ...]

    @property
    def recognised(self) -> str:
        return str(self.columns)

    @property
    def has_dependencies(self) -> bool:
        """Whether its shards can change while its inputs and settings stay the same."""
        return bool(self.record_fn or self.images)

    def context(self, fast: bool) -> Context:
        as_text = self.settings.special_as_text
        return Context(
            Encoder(
                self.tokenizer, fast, as_text, template.working_tags(self.tokenizer, self.images)
            ),
            self.template,
            self.classes,
            self.settings.per_turn,
            self.images,
            self.settings.key_rules,
            self.settings.single_bos_eos and not as_text,
            self.settings.train_on == "all",
        )

    def tokenizer_files(self, loaded: Any) -> dict[str, bytes]:
        """Return the tokenizer as this job used it, by the names of its files in a store."""
        loaded = tokenizers.with_eos(loaded, self.settings.eos_token)
        if self.images:
            loaded = image_records.with_token(loaded, self.images.token)
        return tokenizers.saved_files(loaded, self.template_text)

    def warnings(self) -> list[str]:
        if not (self.images and self.images.added):
            return []
        return [
            f"The tokenizer had no {self.images.token}, so the store's copy has it as id "
            f"{self.images.token_id}. Resize the model's embeddings."
        ]


class Recognised(NamedTuple):
    """What the first records show, which takes no tokenizer."""

    first: list[Record]
    columns: Columns


def recognise_inputs(
    settings: Settings, inputs: Sequence[Input], record_fn: RecordFn | None
) -> Recognised:
    first = first_records(inputs, record_fn)
    _refuse_misspelt_meanings(settings, inputs, record_fn)
    return Recognised(first, recognise(first, settings, inputs[0].name))


def _refuse_misspelt_meanings(
    settings: Settings, inputs: Sequence[Input], record_fn: RecordFn | None
) -> None:
    """Search the records until each key that was given a meaning has turned up."""
    missing = {name.rpartition(".")[2]: name for name in settings.key_rules.meanings}
    if not missing:
        return
    records: Iterable[Record] = (record for _, record in all_records(inputs, record_fn))
    if read_once(inputs):
        records, _ = make_records(inputs, record_fn, _RECORDS_SEARCHED)
    present: set[str] = set()
    for record in records:
        present.update(every_key(record))
        if missing.keys() <= present:
            return
    for key in sorted(missing.keys() - present):
        hint = suggest(key, present - missing.keys())
        if hint or not (read_once(inputs) or settings.limit):  # else it may yet come
            raise UsageError(f"--key-meanings names {missing[key]}, which no record has{hint}.")


def make_job(
    settings: Settings,
    inputs: Sequence[Input],
    loaded: Any,
    record_fn: RecordFn | None = None,
    processor: Any = None,
    recognised: Recognised | None = None,
) -> Job:
    """`loaded` is transformers' tokenizer, or None for the built-in one.

    `processor` is a loaded one, which is used only if the records have images.
    """
    loaded = tokenizers.with_eos(loaded, settings.eos_token)
    first, columns = recognised or recognise_inputs(settings, inputs, record_fn)
    images, processor_template = _set_up_images(
        settings, columns, first, inputs[0], loaded, processor
    )
    if images:
        loaded = image_records.with_token(loaded, images.token)
    tokenizer = tokenizers.describe(loaded, settings.tokenizer)
    if processor_template or getattr(loaded, "chat_template", None) or settings.chat_template:
        columns = template.with_chat_by_default(settings, columns, first, tokenizer)
    template.refuse_meant_tokens(settings, columns, first, tokenizer, images, inputs[0].name)
    fit = _fit(settings, columns, tokenizer)
    settings = with_fit(settings, fit)
    chosen = template.choose_template(settings, columns, first, loaded, images, processor_template)
    if chosen.source:
        variables = template.template_variables(chosen.source)
        columns = with_template_variables(columns, variables, first, inputs[0].name)
    classes = _find_classes(settings, columns, inputs, record_fn)
    schema = fitted_schema(settings, _schema(settings, fit, tokenizer, classes, images), fit)
    kept_columns.refuse_taken_names(settings.keep_columns or (), schema)
    identity = deciding_settings(settings) | {
        "tokenizer": tokenizer.rules,
        "chat_template": chosen.source and digest(chosen.source),
        "task": columns.task,
        "as_chat": columns.as_chat,
        "columns": columns.identity,
        "class_names": list(classes.names),
        "image_mode": schema.images,
        "processor": images and digest(images.probed),
        "record_fn": record_fn and identify(record_fn, first),
    }
    return Job(
        settings=settings,
        schema=schema,
        fit=fit,
        identity=identity,
        columns=columns,
        tokenizer=tokenizer,
        template=chosen.template,
        template_text=chosen.replacement,
        images=images,
        classes=classes,
        record_fn=record_fn,
        kept=_kept_columns(settings, columns, first, inputs, record_fn),
    )


def _set_up_images(
    settings: Settings,
    columns: Columns,
    first: list[Record],
    input: Input,
    loaded: Any,
    processor: Any,
) -> tuple[Images | None, Any]:
    """Return how images are attached, if there are any, and their processor's chat template."""
    if not settings.wants_images and not columns.have_images(first):
        return None, None
    if not columns.builder.takes_images:
        raise UsageError(f"{input.name} has images, which a {columns.task} store cannot hold.")
    beside = os.path.dirname(input.name) if input.path and not input.filesystem else ""
    return image_records.set_up(settings, loaded, beside, processor)


def _fit(settings: Settings, columns: Columns, tokenizer: Tokenizer) -> Fit:
    layout, plain = columns.builder.layout, columns.all_targets
    pair = "pair" in columns.needed
    if pair and tokenizer.around_pair is None:
        raise UsageError(
            "Cannot tell how this tokenizer joins two texts. Join them with --record-fn."
        )
    return fit_of(settings, layout, rules_for(tokenizer, layout, plain, pair), columns.title)


def _schema(
    settings: Settings, fit: Fit, tokenizer: Tokenizer, classes: Classes, images: Images | None
) -> Schema:
    """Return the schema of the whole documents."""
    layout = fit.layout
    pair = tokenizer.around_pair if fit.rules.pair else None
    token_types = pair is not None and any(chain(*pair.types))
    dtype = id_dtype(tokenizer.info.vocab_size)
    fields = LAYOUTS[layout].fields(dtype, [1] * len(fit.widths), token_types)
    return Schema(
        layout=layout,
        fields=(*fields, ATTACHED_FIELD) if images else fields,
        tokenizer=tokenizer.info,
        class_names=classes.names,
        images=(settings.image_mode or "embedded") if images else None,
        details={"image_token_id": images.token_id} if images else {},
        unit="documents",
    )


def _kept_columns(
    settings: Settings,
    columns: Columns,
    records: list[Record],
    inputs: Sequence[Input],
    record_fn: RecordFn | None,
) -> tuple[KeptColumn, ...]:
    names = settings.keep_columns
    if not names:
        return ()
    if kept_columns.unknown_names(names, records):
        records, _ = make_records(inputs, record_fn, _RECORDS_SEARCHED)
    counts = [kept_columns.token_count(columns.present(record)) for record in records]
    from_text: set[str] = set()
    if not record_fn and any(input.format in ("csv", "tsv") for input in inputs):
        skips = settings.on_error == "skip"
        files = [input for input in inputs if not input.rows]
        from_text = kept_columns.typed_in_tables(names, all_records(files, None), skips)
    return kept_columns.find_columns(names, records, counts, inputs, from_text)


def _find_classes(
    settings: Settings, columns: Columns, inputs: Sequence[Input], record_fn: RecordFn | None
) -> Classes:
    if "label" not in columns.needed:
        return Classes(columns.builder.class_names)
    declared = None if record_fn else declared_by(inputs, columns.by_role["label"])
    names = settings.class_names
    if names and declared and set(declared.names) == set(names):  # the same, perhaps reordered
        return Classes(names, declared.names)
    if names:
        return Classes(names, names if declared else ())
    if declared:
        return declared
    if read_once(inputs):
        raise UsageError("A generator cannot be searched for its classes first. Pass class_names.")
    records = all_records(inputs, record_fn)
    return collected(columns.present(record).get("label") for _, record in records)
