"""What a job would make of its first records, as text."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from h5store.display.runs import Decode, RecordTokens, TokenRun, runs_of
from h5store.display.sample import marked_text
from h5store.display.text import harmless
from h5store.errors import DataError, RecordError
from h5store.format.layouts import layout_of
from h5store.format.samples import Samples
from h5store.format.tokens import TARGET
from h5store.preprocess import sources
from h5store.preprocess.jobs.base import BaseJob
from h5store.preprocess.records.examples import Dropped, UnclearKey, located
from h5store.preprocess.records.record_fn import all_results
from h5store.preprocess.run.plan import RecordRun, Run, StoreRun
from h5store.preprocess.run.store_worker import chosen_documents
from h5store.preprocess.sources.inputs import Notices
from h5store.preprocess.stages.documents import fit_documents
from h5store.preprocess.stages.kept_columns import ColumnKeeper
from h5store.preprocess.stages.record_loop import example_blocks
from h5store.preprocess.stages.stats import Stats
from h5store.stores.decoding import decode_bytes

_RECORDS_TRIED, _SAMPLES_SHOWN, _CHARACTERS_SHOWN = 100, 3, 1000


class _Trial(NamedTuple):
    samples: list[tuple[str, Samples]]  # where each came from, and it alone
    stats: Stats
    decode: Decode | None
    warnings: list[str]
    notes: list[str]


def preview(run: Run) -> str:
    job = run.job
    if isinstance(run, RecordRun):
        trial = _try_records(run)
    else:
        assert isinstance(run, StoreRun)
        trial = _try_store(run)
    counts, names = trial.stats.counts, run.input_names
    made = "documents"
    if job.settings.seq_len:
        made = f"rows of {job.settings.seq_len:,}, packing {job.fit.packing}"
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    lines = [
        ("inputs", ", ".join(names[:3]) + more),
        ("recognised", job.recognised),
        ("would make", made),
        ("tried", f"{counts['records']:,} records, which gave {counts['documents']:,} documents"),
    ]
    lines += [("dropped", f"{n:,}: {why}") for why, n in trial.stats.dropped.items() if n]
    lines += [("note", f"{n:,}: {note}") for note, n in sorted((+trial.stats.notes).items())]
    lines += [("note", note) for note in trial.notes]
    warnings = trial.stats.warnings(job.settings, job.fit) + trial.warnings
    lines += [("warning", warning) for warning in warnings]
    parts = [harmless("\n".join(f"{name:<11}{text}" for name, text in lines))]
    parts += [_show(job, *sample, trial.decode) for sample in trial.samples[:_SAMPLES_SHOWN]]
    return "\n\n".join([*parts, "⟦targets⟧ are in brackets. Nothing was written."])


def _try_records(run: RecordRun) -> _Trial:
    job, notices = run.job, Notices()
    tried = list(islice(all_results(run.inputs, job.record_fn, notices), _RECORDS_TRIED))
    places = [place for place, _ in tried]

    def account_for(rejected: list[tuple[int, RecordError]]) -> None:
        for number, error in rejected:
            bad = not isinstance(error, Dropped)
            if isinstance(error, UnclearKey) or (bad and job.settings.on_error == "fail"):
                raise DataError(located(places[number], error))
            stats.counts["bad_records"] += bad
            stats.dropped[error.reason] += 1

    first = enumerate(result for _, result in tried)
    context, stats, samples = job.context(fast=False), Stats(), []
    keeper = ColumnKeeper(job.kept) if job.kept else None
    for block in example_blocks(job, context, first, keeper):
        stats.add(block.stats)
        stats.counts["records"] += block.records
        account_for(block.rejected)
        if block.examples:
            outcome = block.tokenize(job, context, keeper)
            stats.add(outcome.stats)
            account_for(outcome.rejected)
            samples += _first(outcome.documents)
    samples.sort(key=lambda one: one.marks["line"][0])
    shown = [(places[one.marks["line"][0]], one) for one in samples]
    decode = run.loaded.decode if run.loaded else decode_bytes
    return _Trial(shown, stats, decode, job.warnings(), sources.report(run.inputs, notices))


def _try_store(run: StoreRun) -> _Trial:
    stats, samples = Stats(), []
    piece = next(run.tasks()).pieces[0]
    for documents in islice(chosen_documents(run.job, piece, stats), 1):
        outcome = fit_documents(documents, run.job.fit)
        stats.add(outcome.stats)
        for _, error in outcome.rejected:
            if isinstance(error, UnclearKey):
                raise DataError(f"A document of {piece.name} does not fit: {error}.")
        stats.counts["records"] += documents.size
        stats.dropped.update(error.reason for _, error in outcome.rejected)
        samples = [(piece.name, one) for one in _first(outcome.documents)]
    decode = piece.store.decode if run.job.schema.tokenizer else None
    return _Trial(samples, stats, decode, [], run.account([]).notes)


def _first(documents: Samples) -> list[Samples]:
    return [documents.take(np.array([n])) for n in range(min(_SAMPLES_SHOWN, documents.size))]


def _show(job: BaseJob, place: str, sample: Samples, decode: Decode | None) -> str:
    tokens = sum(len(sequence.ids) for sequence in sample.sequences)
    lines = [harmless(f"{place} ({tokens:,} tokens)")]
    for (prefix, targets), sequence in zip(
        layout_of(job.schema).sequences, sample.sequences, strict=True
    ):
        mask = sequence.flags & TARGET > 0
        if targets != "masked":
            mask = np.full(len(mask), targets == "all")
        runs = runs_of(RecordTokens(prefix, sequence.ids, mask, np.zeros_like(mask), 0), decode)
        text = "".join(marked_text(_shortened(one), color=False) for one in runs)
        lines.append(f"{prefix.rstrip('_')}: {text}" if prefix else text)
    if "label" in sample.marks:
        lines.append(harmless(f"label: {job.schema.class_names[sample.marks['label'][0]]}"))
    if sample.images:
        lines.append(f"images: {len(sample.images[0])}")
    for name, (values, valid, counts) in sample.columns.items():
        value = None
        if valid[0]:
            value = values[0] if counts is None else values
        lines.append(harmless(f"{name}: {value!s:.200}"))
    return "\n".join(lines)


def _shortened(run: TokenRun) -> TokenRun:
    """Keep both ends of a long run, since they show where targets start and stop."""
    if len(run.text) <= _CHARACTERS_SHOWN:
        return run
    half = _CHARACTERS_SHOWN // 2
    return run._replace(text=f"{run.text[:half]} … {run.text[-half:]}")
