"""What a source makes of its first records, as text."""

from dataclasses import replace

import numpy as np

from h5store.core.samples import Samples
from h5store.core.schema import layout_of
from h5store.display.sample import TokenRun, marked_text, runs_of, sample_tokens
from h5store.display.text import harmless
from h5store.packing.losses import Stats
from h5store.preprocess.documents.source import Covered, DocumentSource, TaskReader
from h5store.preprocess.inputs.input import few

_RECORDS_TRIED, _SAMPLES_SHOWN, _CHARACTERS_SHOWN = 100, 3, 1000


class _Preview:
    """A sink that keeps the first few documents that it is given, as text."""

    def __init__(self, source: DocumentSource, reader: TaskReader) -> None:
        self._source, self._reader = source, reader
        self.shown: list[tuple[int, str]] = []  # after their lines
        self.count = 0

    def add(self, documents: Samples) -> None:
        self.count += documents.size
        for number, line in enumerate(documents.marks["line"][:_SAMPLES_SHOWN].tolist()):
            sample = documents.take(np.array([number]))
            self.shown.append((line, _show(self._source, self._reader.place(line), sample)))

    def is_full(self) -> bool:
        return self.count > _RECORDS_TRIED


def preview(source: DocumentSource) -> str:
    limit = min(source.settings.limit or _RECORDS_TRIED, _RECORDS_TRIED)
    source = replace(source, settings=source.settings.model_copy(update={"limit": limit}))
    stats, shown, covered = Stats(), list[str](), list[Covered]()
    for task in source.tasks():
        reader = source.reader(task, fast=False)
        sink = _Preview(source, reader)
        sinks = dict.fromkeys(source.splits, sink)
        for of_split in reader.pour(sinks, until=sink.is_full).values():
            stats.add(of_split)
        shown += [text for _, text in sorted(sink.shown, key=lambda item: item[0])]
        covered += reader.covered
        if stats.counts["documents"] > _RECORDS_TRIED:
            break
    counts, account = stats.counts, source.account(covered, "")
    made = "documents"
    if source.settings.seq_len:
        made = f"rows of {source.settings.seq_len:,}, packing {source.fit.packing}"
    lines = [
        ("inputs", few(source.names)),
        ("recognised", source.recognised),
        ("would make", made),
        ("tried", f"{counts['records']:,} records, which gave {counts['documents']:,} documents"),
    ]
    lines += [("dropped", f"{n:,}: {why}") for why, n in stats.dropped.items() if n]
    lines += [("note", f"{n:,}: {note}") for note, n in sorted((+stats.notes).items())]
    lines += [("note", note) for note in account.notes]
    warnings = stats.warnings(source.fit, flags=True) | account.warnings
    lines += [("warning", warning) for warning in warnings.values()]
    head = harmless("\n".join(f"{name:<11}{text}" for name, text in lines))
    end = "⟦targets⟧ are in brackets. Nothing was written."
    return "\n\n".join([head, *shown[:_SAMPLES_SHOWN], end])


def _show(source: DocumentSource, place: str, sample: Samples) -> str:
    tokens = sum(len(sequence.ids) for sequence in sample.sequences)
    lines = [harmless(f"{place} ({tokens:,} tokens)")]
    for sequence in sample_tokens(sample, layout_of(source.schema), None):
        runs = runs_of(sequence._replace(starts=np.zeros_like(sequence.starts)), source.decode)
        text = "".join(marked_text(_shortened(run), color=False) for run in runs)
        lines.append(text if sequence.name == "input" else f"{sequence.name}: {text}")
    if "label" in sample.marks:
        lines.append(harmless(f"label: {source.schema.class_names[sample.marks['label'][0]]}"))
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
