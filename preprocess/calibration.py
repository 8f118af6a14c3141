"""A few rows of tokens, straight from raw inputs, with no store between."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from h5store.errors import DataError, RecordError, UsageError
from h5store.format.schema import IGNORE
from h5store.format.tokens import TARGET, Tokens
from h5store.hashing import Indices, key
from h5store.order.shuffle import shuffled
from h5store.packing.fit import Fit
from h5store.preprocess.jobs.record_job import Job, Recognised, make_job
from h5store.preprocess.records.detect import recognise
from h5store.preprocess.records.examples import Dropped, located
from h5store.preprocess.settings import Settings
from h5store.preprocess.sources import Input, sampling
from h5store.preprocess.sources.inputs import Numbered, Record, Rows
from h5store.preprocess.sources.sampling import SampledRecord
from h5store.preprocess.stages.documents import rules_for, to_documents
from h5store.preprocess.stages.record_loop import example_blocks
from h5store.preprocess.tokenize import tokenizer as tokenizers
from h5store.preprocess.tokenize.engines import FastMismatch
from h5store.stores.decoding import BYTES, decode_bytes

_PEEK = 16
_ANY_ID = 2**32


class Chosen(NamedTuple):
    rows: list[tuple[Indices, Indices]]  # ids and labels, unpadded
    texts: list[str | None]  # None for a record that held ids
    pad_id: int


class _Document(NamedTuple):
    tokens: Tokens
    text: str | None


def choose(
    inputs: Sequence[Input],
    settings: Settings,
    loaded: Any,
    count: int,
    seed: int | None,
    full_rows: bool,
) -> Chosen:
    """Return up to `count` rows: a document each, or with `full_rows` documents end to end."""
    sampled = sampling.in_order(inputs) if seed is None else sampling.at_random(inputs, seed, count)
    first = _first(sampled, min(_PEEK, count))
    if not first:
        raise DataError(f"{inputs[0].name} holds no records.")
    if settings.tokenizer and loaded is None:
        loaded = tokenizers.load(settings.tokenizer, False)
    job = _job(inputs[0].name, [record for _, record in first], settings, loaded, full_rows)
    documents = _documents(job, chain(first, sampled))
    if full_rows:
        rows, texts = _full_rows(documents, count, job.fit.widths[0], seed, loaded)
    else:
        kept = list(islice(documents, count))
        rows, texts = [_labelled(one.tokens) for one in kept], [one.text for one in kept]
    return Chosen(rows, texts, job.tokenizer.info.pad_id)


def _first(sampled: Iterator[SampledRecord], least: int) -> list[tuple[str, Record]]:
    """Take enough records to recognise them by, of which the last is not all nulls."""
    first = []
    for place, record in sampled:
        if isinstance(record, RecordError):
            raise DataError(located(place, record))
        first.append((place, record))
        if len(first) >= least and any(map(_holds_something, record.values())):
            break
    return first


def _holds_something(value: object) -> bool:
    return bool(getattr(value, "ndim", 0) or (isinstance(value, str | list | dict) and value))


def _job(name: str, first: list[Record], settings: Settings, loaded: Any, whole: bool) -> Job:
    """Return a job that takes the first text of each record as plain text."""
    keys = {str(key).strip().lower() for record in first for key in record}
    if "input_ids" in keys and not settings.task:
        settings = settings.model_copy(update={"task": "tokens", "text_column": None})
    elif "text" in keys and not (settings.task or settings.text_column):
        settings = settings.model_copy(update={"task": "text"})  # whatever labels it has
    columns = recognise(first, settings, name, judges=False)
    if "label" in columns.needed:
        as_text = {"task": "text", "text_column": columns.by_role["text"]}
        settings = settings.model_copy(update=as_text)
        columns = recognise(first, settings, name, judges=False)
    any_ids = not settings.tokenizer
    if any_ids and not columns.is_tokenized:
        raise UsageError(f"{name} holds {columns.title}, so pass a tokenizer.")
    settings = settings.model_copy(update={"tokenizer": settings.tokenizer or BYTES})
    inputs = [Input(name, 0, "records", settings, rows=Rows(first))]
    job = make_job(settings, inputs, loaded, recognised=Recognised(first, columns))
    if job.images:
        raise UsageError(f"{name} has images. Prepare it, and pass the store.")
    tokenizer = job.tokenizer
    if any_ids:
        unknown = {"vocab_size": _ANY_ID, "pad_id": 0, "eos_id": None, "special_ids": ()}
        tokenizer = replace(tokenizer, info=tokenizer.info.model_copy(update=unknown))
    if columns.is_tokenized:
        tokenizer = replace(tokenizer, keeps_end=False)
    rules = rules_for(tokenizer, "text", plain=True)
    fit = Fit("text", rules, job.fit.widths[:1], "none", "split" if whole else "truncate")
    return replace(job, tokenizer=tokenizer, fit=fit)


def _documents(job: Job, sampled: Iterable[SampledRecord]) -> Iterator[_Document]:
    places: list[str] = []

    def records() -> Iterator[Numbered]:
        for place, record in sampled:
            places.append(place)
            yield len(places) - 1, record

    def refuse_bad(rejected: list[tuple[int, RecordError]]) -> None:
        for number, error in rejected:
            if not isinstance(error, Dropped) and error.reason != "null value":
                raise DataError(located(places[number], error))

    context = job.context(job.settings.fast_tokenizer)
    encoder = context.encoder
    for block in example_blocks(job, context, records(), most=1):
        refuse_bad(block.rejected)
        for example, number in zip(block.examples, block.lines, strict=True):
            source = example.texts[0].text
            text = source if isinstance(source, str) else None
            if text is not None and not text.strip():
                continue
            alone = [example._replace(texts=example.texts[:1])]
            try:
                outcome = to_documents(alone, [number], encoder, job.fit)
            except FastMismatch:
                encoder = job.context(fast=False).encoder
                outcome = to_documents(alone, [number], encoder, job.fit)
            refuse_bad(outcome.rejected)
            if outcome.documents.size:
                yield _Document(outcome.documents.sequences[0], text)


def _full_rows(
    documents: Iterator[_Document], count: int, width: int, seed: int | None, loaded: Any
) -> tuple[list[tuple[Indices, Indices]], list[str | None]]:
    kept, missing = [], count * width
    most = missing if seed is None else width  # one long document must not fill every row
    for document in documents:
        kept.append(document)
        missing -= min(len(document.tokens.ids), most)
        if missing <= 0:
            kept = [one._replace(tokens=one.tokens.head(most)) for one in kept]
            break
    if not kept:
        return [], []
    ids, labels = _labelled(Tokens.join([one.tokens for one in kept]))
    starts = np.arange(min(count, len(ids) // width)) * width
    if missing > 0 and seed is not None and len(ids) // width > count:
        # There are fewer documents than rows, so the rows are windows from all over them.
        starts = shuffled(np.arange(count), len(ids) // width, key("calibration", seed)) * width
    rows = [(ids[at : at + width], labels[at : at + width]) for at in starts.tolist()]
    texts = [one.text for one in kept]
    windows = len(kept) < len(rows) or (missing > 0 and len(ids) // width > count)
    if windows and None not in texts:
        decode = decode_bytes if loaded is None else loaded.decode
        texts = [decode(row.tolist()) for row, _ in rows]
    return rows, texts


def _labelled(tokens: Tokens) -> tuple[Indices, Indices]:
    ids = tokens.ids.astype(np.int64)
    return ids, np.where(tokens.flags & TARGET, ids, IGNORE)
