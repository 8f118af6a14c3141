"""Work out from the settings and the first records all that every task needs."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import cast

from h5store.core.schema import ATTACHED_FIELD, LAYOUTS, Schema, id_dtype
from h5store.display.sample import Decode
from h5store.errors import UsageError
from h5store.hashing import digest
from h5store.packing.fit import Fit
from h5store.preprocess.documents import kept_columns
from h5store.preprocess.documents.from_records import RecordFiles
from h5store.preprocess.documents.kept_columns import KeptColumn
from h5store.preprocess.documents.source import deciding_settings, fit_of, fitted_schema, with_fit
from h5store.preprocess.documents.tokenizing import rules_for
from h5store.preprocess.inputs.input import Input
from h5store.preprocess.inputs.reading import read_once
from h5store.preprocess.records import images as image_records
from h5store.preprocess.records import template
from h5store.preprocess.records.cells import every_key
from h5store.preprocess.records.classes import Classes, collected, declared_by
from h5store.preprocess.records.columns import Columns
from h5store.preprocess.records.detect import recognise, with_template_variables
from h5store.preprocess.records.images import Images
from h5store.preprocess.records.record_fn import RecordInputs, identify
from h5store.preprocess.settings import Settings
from h5store.preprocess.tokenize import tokenizer as tokenizers
from h5store.preprocess.tokenize.tokenizer import Loaded, Tokenizer
from h5store.tokenizer import decode_bytes, saved_files
from h5store.validation import suggest

_RECORDS_SEARCHED = 10_000  # for a column that the first records lack


def recognise_inputs(settings: Settings, records: RecordInputs) -> Columns:
    """Return what the first records show, which takes no tokenizer."""
    _refuse_misspelt_meanings(settings, records)
    return recognise(records.first, settings, records.name)


def _refuse_misspelt_meanings(settings: Settings, records: RecordInputs) -> None:
    """Search the records until each key that was given a meaning has turned up."""
    missing = {name.rpartition(".")[2]: name for name in settings.key_rules.meanings}
    if not missing:
        return
    once = read_once(records.inputs)
    present: set[str] = set()
    for record in records.ahead(_RECORDS_SEARCHED) if once else (one for _, one in records):
        present.update(every_key(record))
        if missing.keys() <= present:
            return
    for name in sorted(missing.keys() - present):
        hint = suggest(name, present - missing.keys())
        if hint or not (once or settings.limit):  # else it may yet come
            raise UsageError(f"--key-meanings names {missing[name]}, which no record has{hint}.")


def record_files(
    settings: Settings,
    records: RecordInputs,
    columns: Columns,
    loaded: Loaded,
    processor: object = None,
) -> RecordFiles:
    """`processor` is a loaded one, which is used only if the records have images."""
    first, record_fn = records.first, records.record_fn
    loaded = tokenizers.with_eos(loaded, settings.eos_token)
    images, processor_template = None, None
    if settings.wants_images or columns.have_images(first):
        if not columns.builder.takes_images:
            raise UsageError(
                f"{records.name} has images, which a {columns.task} store cannot hold."
            )
        input = records.inputs[0]
        beside = os.path.dirname(input.name) if input.path and not input.filesystem else ""
        images, processor_template = image_records.set_up(settings, loaded, beside, processor)
        loaded = image_records.with_token(loaded, images.token)
    tokenizer = tokenizers.describe(loaded, settings.tokenizer)
    if processor_template or getattr(loaded, "chat_template", None) or settings.chat_template:
        columns = template.with_chat_by_default(settings, columns, first, tokenizer)
    template.refuse_meant_tokens(settings, columns, first, tokenizer, images, records.name)
    fit = _fit(settings, columns, tokenizer)
    settings = with_fit(settings, fit)
    chosen = template.choose_template(settings, columns, first, loaded, images, processor_template)
    if chosen.source:
        variables = template.template_variables(chosen.source)
        columns = with_template_variables(columns, variables, first, records.name)
    classes = _find_classes(settings, columns, records)
    schema = fitted_schema(settings, _schema(settings, fit, tokenizer, classes, images), fit)
    kept = _kept_columns(settings, schema, columns, records)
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
    depends_on = "an image file" if images else ""
    return RecordFiles(
        settings=settings,
        schema=schema,
        fit=fit,
        identity=identity,
        recognised=str(columns),
        size=bytes_to_read(records.inputs),
        names=[input.name for input in records.inputs],
        inputs=records.inputs,
        depends_on="what the record function gives" if record_fn else depends_on,
        needs_little_python=columns.is_plain_text and tokenizer.whole is None,
        columns=columns,
        tokenizer=tokenizer,
        template=chosen.template,
        images=images,
        classes=classes,
        record_fn=record_fn,
        kept=kept,
        saved_tokenizer=partial(saved_files, loaded, chosen.replacement),
        decode=decode_bytes if loaded is None else cast(Decode, loaded.decode),
    )


def bytes_to_read(inputs: Sequence[Input]) -> int:
    """Return 0 where that is not known."""
    return 0 if inputs[0].options.limit else sum(input.size for input in inputs)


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
    settings: Settings, schema: Schema, columns: Columns, records: RecordInputs
) -> tuple[KeptColumn, ...]:
    names, first, inputs = settings.keep_columns, records.first, records.inputs
    if not names:
        return ()
    for name in names:
        if name in (field.name for field in schema.fields):
            raise UsageError(
                f"A store of these documents has its own {name!r}, so no kept column can have "
                "that name. Leave it out of --keep-columns, or rename it with --record-fn."
            )
    if kept_columns.unknown_names(names, first):
        first = records.ahead(_RECORDS_SEARCHED)
    counts = [kept_columns.token_count(columns.present(record)) for record in first]
    from_text: set[str] = set()
    if not records.record_fn and any(input.format in ("csv", "tsv") for input in inputs):
        files = replace(records, inputs=[input for input in inputs if not input.rows])
        from_text = kept_columns.typed_in_tables(names, files, settings.on_error == "skip")
    return kept_columns.find_columns(names, first, counts, inputs, from_text)


def _find_classes(settings: Settings, columns: Columns, records: RecordInputs) -> Classes:
    if "label" not in columns.needed:
        return Classes(columns.builder.class_names)
    declared = None if records.record_fn else declared_by(records.inputs, columns.by_role["label"])
    names = settings.class_names
    if names and declared and set(declared.names) == set(names):  # the same, perhaps reordered
        return Classes(names, declared.names)
    if names:
        return Classes(names, names if declared else ())
    if declared:
        return declared
    if read_once(records.inputs):
        raise UsageError("A generator cannot be searched for its classes first. Pass class_names.")
    return collected(columns.present(record).get("label") for _, record in records)
