"""One self-contained page about a store, to look at before training on it."""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from h5store.core.samples import LABEL, Fields, Samples
from h5store.core.schema import Json
from h5store.display.html import render
from h5store.display.sample import Decode, ShownSample, class_name, sample_tokens
from h5store.display.text import counted
from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.inspection.description import (
    describe,
    info_with_lengths,
    packing_table,
    percentiles_text,
    schema_in,
    what_would_be_smaller,
)
from h5store.interop.modelzoo.rows import is_model_zoo
from h5store.opening import open_store
from h5store.source import Source, Stores
from h5store.storage.folder import Location, replace_file
from h5store.urls import is_url
from h5store.validation import integer

_BINS, _MOST_CLASSES, _MOST_INPUTS = 32, 20, 20
_REJECTED_READ, _REJECTED_BY_REASON = 100_000, 3
_MOST_SAMPLES, _MOST_BYTES, _BYTES_AT_ONCE = 5000, 128 << 20, 4 << 20
_BYTES_A_TOKEN = 8  # so that few long documents are read


@dataclass
class _Survey:
    """Each list has one value for each sample that was read, but `documents` and `numbers`."""

    samples: list[int]
    widths: dict[str, int] = field(default_factory=dict)  # of rows, by the name of a sequence
    lengths: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    targets: list[int] = field(default_factory=list)
    documents: list[int] = field(default_factory=list)  # their tokens, within one row
    labels: list[int] = field(default_factory=list)
    # The values of fields and columns, by the title of their chart
    numbers: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def tokens(self) -> list[int]:
        return [sum(lengths) for lengths in zip(*self.lengths.values(), strict=True)]


class _Chart(NamedTuple):
    title: str
    facts: str
    bars: list[tuple[float, str]]  # the height and the label of each
    axis: list[str]


def write_report(
    store: Stores,
    out: Location,
    *,
    rows: int = 12,
    image_dir: Location | None = None,
    decode: Decode | None = None,
) -> None:
    """Write an HTML page with a store's counts, charts, dropped records and some `rows`.

    Images that are kept as paths are looked for in `image_dir`. `decode` turns ids into text
    where the store holds no tokenizer. Of a big store, a fixed random sample is charted.
    """
    rows = integer("rows", rows, 0)
    if is_url(os.fspath(out)) or os.path.isdir(out):
        raise UsageError("The report's path must name a local file, such as report.html.")
    if image_dir is not None and not os.path.isdir(image_dir):
        raise UsageError(f"The image folder {image_dir} is not a local folder.")
    text = _page(open_store(store), rows, image_dir, decode)
    with replace_file(out) as file:
        file.write(text.encode())


def _page(store: Source, rows: int, image_dir: Location | None, decode: Decode | None) -> str:
    info, survey = info_with_lengths(store), _survey_of(store)
    parts, lengths = [part.info() for part in store.leaves], info.get("lengths", {})
    has_lengths, read = lengths.get("percentiles"), len(survey.samples)
    surveyed = "all" if read == len(store) else f"a random sample of {read:,} of the"
    slots = np.linspace(0, read - 1, min(rows, read)).round().astype(int)
    dropped = _dropped(parts)
    return render(
        "report.html",
        store=store,
        survey=survey,
        surveyed=f"{surveyed} {counted(len(store), store.schema.unit.removesuffix('s'))}",
        tiles=_tiles(info, survey),
        warnings=_warnings(parts, survey, store.schema.unit),
        charts=_charts(store.schema.unit, survey),
        classes=_classes(store, survey),
        percentiles=has_lengths and percentiles_text(lengths, info["documents"]),
        packings=has_lengths and packing_table(lengths),
        dropped=dropped,
        rejected=dropped and _rejected(store),
        samples=[ShownSample(store, survey.samples[slot], decode) for slot in slots],
        image_dir=image_dir,
        making=map(_making, parts),
    )


def _tiles(info: Json, survey: _Survey) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the figure and a note for each."""
    samples, summary = info["rows"], info.get("summary") or {}
    size = f", {info['bytes'] / 1e6:,.1f} MB" if "bytes" in info else ""
    shards = f"in {counted(info['shards'], 'shard')}{size}"
    yield info["unit"].capitalize(), f"{samples:,}", shards
    if not survey.lengths:
        yield "Fields", f"{len(info['fields']) + len(info.get('columns', ())):,}", ""
        return
    if "documents" in summary and survey.widths:
        records = f"from {counted(summary['records'], 'record')}" if "records" in summary else ""
        yield "Documents", f"{summary['documents']:,}", records

    def total(name: str, measured: int) -> tuple[int, str]:
        """Return a count that was recorded, or else an estimate and its sign."""
        if name in summary:
            return summary[name], ""
        scale = samples / len(survey.samples)
        return round(measured * scale), "≈ " if scale > 1 else ""

    tokens, sign = total("tokens", sum(survey.tokens))
    if info["unit"] == "documents":
        tokens, sign = info["tokens"], ""
    yield "Tokens", f"{sign}{tokens:,}", "without padding"
    if survey.targets:
        targets, about = total("target_tokens", sum(survey.targets))
        share = targets / max(tokens, 1)
        if about:
            share = sum(survey.targets) / max(sum(survey.tokens), 1)
        yield "Targets", f"{about}{share:.1%}", f"{about}{targets:,} tokens"
    if survey.widths:
        padding = samples * sum(survey.widths.values()) - tokens
        share = padding / max(tokens + padding, 1)
        yield "Padding", f"{sign}{share:.1%}", f"{sign}{padding:,} tokens"
    if summary.get("tokens_in"):
        lost = summary["tokens_in"] - tokens
        records = counted(sum(summary["dropped"].values()), "record")
        yield "Tokens dropped", f"{lost / summary['tokens_in']:.1%}", f"{lost:,}; {records}"


def _warnings(parts: list[Json], survey: _Survey, unit: str) -> Iterator[str]:
    for part in parts:
        summary = part.get("summary") or {}
        for warning in [*summary.get("warnings", ()), *what_would_be_smaller(part)]:
            yield f"{part['path']}: {warning}" if len(parts) > 1 else warning
    idle = survey.targets.count(0)
    if idle:
        read = len(survey.samples)
        yield f"{idle:,} of the {read:,} {unit} read have no target, so teach nothing."


def _charts(units: str, survey: _Survey) -> Iterator[_Chart]:
    unit, tokens = units.removesuffix("s"), np.array(survey.tokens)
    for name, values in survey.lengths.items():
        title = "Tokens" if name == "input" else f"{name.capitalize()} tokens"
        top = survey.widths.get(name) or max(*values, 1)
        yield _histogram(f"{title} in a {unit}", values, units, top)
    if survey.documents:
        title = "Tokens of a document in a row"
        yield _histogram(title, survey.documents, "documents", survey.widths["input"])
    if survey.widths:
        padding = 100 - 100 * tokens / sum(survey.widths.values())
        yield _histogram("Padding in a row", padding, units, 100, "%")
    if survey.targets:
        share = 100 * np.array(survey.targets) / np.maximum(tokens, 1)
        yield _histogram(f"Targets among a {unit}'s tokens", share, units, 100, "%")
    for title, numbers in survey.numbers.items():
        yield _histogram(title, numbers, units)


def _histogram(
    title: str, values: ArrayLike, unit: str, top: float | None = None, suffix: str = ""
) -> _Chart:
    """Chart how many `unit` have each value, from 0 to `top` or over the values' own range."""
    given = np.asarray(values)
    finite = given[np.isfinite(given)]
    if not len(finite):
        return _Chart(title, "No value is finite.", [], [])

    def shown(value: float) -> str:
        digits = f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.3g}"
        return digits + suffix

    low, high = (float(finite.min()), float(finite.max())) if top is None else (0, top)
    spans: list[tuple[float, float]]
    if given.dtype.kind == "i":  # bins of equally many whole numbers, or the bars would alternate
        size = math.ceil(high / _BINS) or 1
        counts = np.bincount(np.maximum(finite - 1, 0) // size, minlength=math.ceil(high / size))
        spans = [(n * size + bool(n), min((n + 1) * size, high)) for n in range(len(counts))]
    else:
        size_of_bin = high / _BINS - low / _BINS
        places = (finite / _BINS - low / _BINS) / (size_of_bin or 1) * _BINS
        counts = np.bincount(places.astype(int).clip(0, _BINS - 1), minlength=_BINS)
        spans = [(low + n * size_of_bin, low + (n + 1) * size_of_bin) for n in range(_BINS)]
    heights = np.maximum(counts / counts.max(), 0.015 * (counts > 0)).tolist()
    labels = [
        f"{shown(start)} to {shown(stop)}: {count:,} {unit}"
        for count, (start, stop) in zip(counts, spans, strict=True)
    ]
    least, median, most = map(shown, np.quantile(finite, [0, 0.5, 1], method="lower"))
    facts = f"least {least} · median {median} · most {most}"
    if len(finite) < len(given):
        facts += f" · {len(given) - len(finite):,} not finite"
    axis = [shown(low), f"tallest: {counts.max():,} {unit}", shown(high)]
    return _Chart(title, facts, list(zip(heights, labels, strict=True)), axis)


def _classes(store: Source, survey: _Survey) -> list[tuple[str, int]]:
    counts = Counter(survey.labels)
    lines = [(class_name(store.schema, label), n) for label, n in counts.most_common(_MOST_CLASSES)]
    others = counts.total() - sum(count for _, count in lines)
    if others:
        lines.append((f"{len(counts) - len(lines):,} other classes", others))
    return lines


def _dropped(parts: list[Json]) -> list[tuple[str, int, int]] | None:
    """Return each reason with its records and tokens, or None if no store counted them."""
    summaries = [part["summary"] for part in parts if "dropped" in (part.get("summary") or {})]
    if not summaries:
        return None
    records, tokens = (
        sum((Counter(summary[name]) for summary in summaries), Counter[str]())
        for name in ("dropped", "tokens_dropped")
    )
    return [(reason, records[reason], tokens[reason]) for reason in records | tokens]


def _rejected(store: Source) -> list[tuple[str, str, str]]:
    by_reason: dict[str, list[tuple[str, str, str]]] = {}
    for record in islice(store.rejected(), _REJECTED_READ):
        examples = by_reason.setdefault(record["reason"], [])
        if len(examples) < _REJECTED_BY_REASON:
            where = f"{record['file']}, line {record['line']}"
            examples.append((record["reason"], where, f"{record['message']:.300}"))
    return list(chain(*by_reason.values()))


def _making(info: Json) -> tuple[str, str, list[tuple[str, int, int]], list[tuple[str, str]]]:
    """Return a store's description, a title for its inputs, the first of them, and its settings."""
    inputs = info.get("inputs", [])
    first = f", the first {_MOST_INPUTS}" if len(inputs) > _MOST_INPUTS else ""
    # Another program's settings can hold an access token, and this page gets passed around.
    settings = {} if is_model_zoo(schema_in(info)) else info.get("settings", {})
    return (
        describe(info, with_lengths=False),
        counted(len(inputs), "input") + first,
        [(file["path"], file["lines"], file["size"]) for file in inputs[:_MOST_INPUTS]],
        [
            (name, f"{json.dumps(value):.2000}")
            for name, value in settings.items()
            if value is not None
        ],
    )


def _survey_of(store: Source) -> _Survey:
    sample_bytes = store.schema.dtype.itemsize
    if store.width is None:
        sample_bytes += _BYTES_A_TOKEN * store.tokens // len(store)
    count = min(len(store), _MOST_SAMPLES, max(8, _MOST_BYTES // sample_bytes))
    chosen = np.sort(np.random.default_rng(0).choice(len(store), count, False))
    survey, step = _Survey(chosen.tolist()), max(1, _BYTES_AT_ONCE // sample_bytes)
    for indices in np.split(chosen, range(step, count, step)):
        if store.layout.sequences:
            samples = store.read(indices, Fields(marks=(LABEL,) * store.layout.labelled))
            for slot in range(len(indices)):
                _add_tokens(survey, samples.take(np.array([slot])), store)
        if store.width is None or not store.layout.sequences:
            _add_columns(survey, store, indices)
    return survey


def _add_columns(survey: _Survey, store: Source, indices: Indices) -> None:
    """Of a document's columns, single numbers are charted. So is the mean of a row's field."""
    numbers = {
        name: info
        for name, info in store.columns.items()
        if info.kind == "number" and (store.width is not None or not info.shape)
    }
    read = store.read(indices, Fields(tokens=False, columns=numbers))
    for name, (values, valid, _) in read.columns.items():
        title = f"{name}, a row's mean" if values.ndim > 1 else name
        with np.errstate(all="ignore"):
            means = values.reshape(len(values), -1).mean(axis=1, dtype=np.float64)
        survey.numbers[title] += means[valid].tolist()


def _add_tokens(survey: _Survey, sample: Samples, store: Source) -> None:
    schema, sequences = store.schema, sample_tokens(sample, store.layout, store.width)
    for tokens in sequences:
        length = len(tokens.ids)
        survey.lengths[tokens.name].append(length)
        if schema.unit == "rows":
            width = length + tokens.padding
            survey.widths[tokens.name] = max(survey.widths.get(tokens.name, 0), width)
        if schema.unit == "rows" and schema.packing != "none":
            starts = np.flatnonzero(tokens.starts[1:]) + 1
            survey.documents += np.diff(starts, prepend=0, append=length).tolist()
    if store.layout.labelled:
        survey.labels.append(int(sample.marks[LABEL][0]))
    else:
        survey.targets.append(sum(int(tokens.targets.sum()) for tokens in sequences))
