"""What the report says, section by section."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from h5store.display.markup import Html, table, tag
from h5store.display.runs import Decode
from h5store.display.sample import class_name, decoder_of, show_sample
from h5store.display.text import counted
from h5store.inspection import lengths
from h5store.inspection.description import describe, schema_in, what_would_be_smaller
from h5store.inspection.report.page import histogram, page
from h5store.inspection.report.survey import Survey, survey_of
from h5store.interop.modelzoo.rows import is_model_zoo
from h5store.io.folder import Location
from h5store.source import Source

_MOST_CLASSES, _MOST_INPUTS, _REJECTED_READ, _REJECTED_BY_REASON = 20, 20, 100_000, 3


def report(store: Source, rows: int, image_dir: Location | None, decode: Decode | None) -> str:
    info, survey = lengths.info_with_lengths(store), survey_of(store)
    parts = [part.info() for part in store.leaves]
    body = [
        tag("h1", store.path),
        tag("p", _about(store), kind="soft"),
        tag("div", *_tiles(info, survey), kind="tiles"),
        *(tag("p", text, kind="warning") for text in _warnings(parts, survey, store.schema.unit)),
        *_charts(store, survey),
        *_classes(store, survey),
        *_row_lengths(info),
        *_dropped(store, parts),
        *_rows(store, survey, rows, image_dir, decode or decoder_of(store)),
        tag("h2", "How it was made"),
        *(html for part in parts for html in _making(part)),
    ]
    return page(f"{store.path} · h5store report", body)


def _about(store: Source) -> str:
    schema = store.schema
    about = [f"{schema.layout} layout"]
    about.append(f"packing {schema.packing}" if schema.unit == "rows" else "whole documents")
    if schema.tokenizer:
        about.append(f"tokenizer {schema.tokenizer.name}")
    return " · ".join([*about, f"fingerprint {store.fingerprint}"])


def _tile(name: str, value: str, note: str = "") -> Html:
    return tag("div", tag("small", name), tag("b", value), tag("small", note), kind="tile")


def _tiles(info: dict[str, Any], survey: Survey) -> Iterator[Html]:
    samples, summary = info["rows"], info.get("summary") or {}
    size = f", {info['bytes'] / 1e6:,.1f} MB" if "bytes" in info else ""
    shards = f"in {counted(info['shards'], 'shard')}{size}"
    yield _tile(info["unit"].capitalize(), f"{samples:,}", shards)
    if not survey.lengths:
        yield _tile("Fields", f"{len(info['fields']) + len(info.get('columns', ())):,}")
        return
    if "documents" in summary and survey.widths:
        records = f"from {counted(summary['records'], 'record')}" if "records" in summary else ""
        yield _tile("Documents", f"{summary['documents']:,}", records)

    def total(name: str, measured: int) -> tuple[int, str]:
        """Return a count that was recorded, or else an estimate and its sign."""
        if name in summary:
            return summary[name], ""
        scale = samples / len(survey.samples)
        return round(measured * scale), "≈ " if scale > 1 else ""

    tokens, sign = total("tokens", sum(survey.tokens))
    if info["unit"] == "documents":
        tokens, sign = info["tokens"], ""
    yield _tile("Tokens", f"{sign}{tokens:,}", "without padding")
    if survey.targets:
        targets, about = total("target_tokens", sum(survey.targets))
        share = targets / max(tokens, 1)
        if about:
            share = sum(survey.targets) / max(sum(survey.tokens), 1)
        yield _tile("Targets", f"{about}{share:.1%}", f"{about}{targets:,} tokens")
    if survey.widths:
        padding = samples * sum(survey.widths.values()) - tokens
        share = padding / max(tokens + padding, 1)
        yield _tile("Padding", f"{sign}{share:.1%}", f"{sign}{padding:,} tokens")
    if summary.get("tokens_in"):
        lost = summary["tokens_in"] - tokens
        records = counted(sum(summary["dropped"].values()), "record")
        yield _tile("Tokens dropped", f"{lost / summary['tokens_in']:.1%}", f"{lost:,}; {records}")


def _warnings(parts: list[dict[str, Any]], survey: Survey, unit: str) -> Iterator[str]:
    for part in parts:
        summary = part.get("summary") or {}
        for warning in [*summary.get("warnings", ()), *what_would_be_smaller(part)]:
            yield f"{part['path']}: {warning}" if len(parts) > 1 else warning
    idle = survey.targets.count(0)
    if idle:
        read = len(survey.samples)
        yield f"{idle:,} of the {read:,} {unit} read have no target, so teach nothing."


def _charts(store: Source, survey: Survey) -> Iterator[Html]:
    units = store.schema.unit
    unit, tokens = units.removesuffix("s"), np.array(survey.tokens)
    charts = []
    for name, values in survey.lengths.items():
        title = "Tokens" if name == "input" else f"{name.capitalize()} tokens"
        top = survey.widths.get(name) or max(*values, 1)
        charts.append(histogram(f"{title} in a {unit}", values, units, top))
    if survey.documents:
        title = "Tokens of a document in a row"
        charts.append(histogram(title, survey.documents, "documents", survey.widths["input"]))
    if survey.widths:
        padding = 100 - 100 * tokens / sum(survey.widths.values())
        charts.append(histogram("Padding in a row", padding, units, 100, "%"))
    if survey.targets:
        share = 100 * np.array(survey.targets) / np.maximum(tokens, 1)
        charts.append(histogram(f"Targets among a {unit}'s tokens", share, units, 100, "%"))
    charts += [histogram(title, values, units) for title, values in survey.numbers.items()]
    read = "all"
    if len(survey.samples) < len(store):
        read = f"a random sample of {len(survey.samples):,} of the"
    yield tag("h2", f"What the {units} hold")
    yield tag("p", f"From {read} {counted(len(store), unit)}.", kind="soft")
    yield tag("div", *charts, kind="charts")


def _classes(store: Source, survey: Survey) -> Iterator[Html]:
    counts, total = Counter(survey.labels), len(survey.labels)
    if not counts:
        return
    shown = counts.most_common(_MOST_CLASSES)
    lines = [(class_name(store.schema, label), count) for label, count in shown]
    others = total - sum(count for _, count in shown)
    if others:
        lines.append((f"{len(counts) - len(shown):,} other classes", others))
    cells = (
        (name, f"{count:,}", f"{count / total:.1%}", tag("meter", value=count / total))
        for name, count in lines
    )
    yield tag("h2", "Classes")
    yield table(("Class", store.schema.unit.capitalize(), "Share", ""), cells)


def _row_lengths(info: dict[str, Any]) -> Iterator[Html]:
    report = info.get("lengths")
    if not report or not report["percentiles"]:
        return
    head, *lines = lengths.packing_table(report)
    yield tag("h2", "Choosing a row length")
    yield tag("p", f"Tokens in a document: {lengths.percentiles_text(report, info['documents'])}.")
    legend = "How many documents are longer than a row, and what each packing would pad and lose."
    yield tag("p", legend, kind="soft")
    yield table(head, lines)


def _dropped(store: Source, parts: list[dict[str, Any]]) -> Iterator[Html]:
    summaries = [part["summary"] for part in parts if "dropped" in (part.get("summary") or {})]
    if not summaries:
        return
    records, tokens = (
        sum((Counter(summary[name]) for summary in summaries), Counter[str]())
        for name in ("dropped", "tokens_dropped")
    )
    yield tag("h2", "What was dropped")
    reasons = list(records | tokens)
    if not reasons:
        yield tag("p", "Nothing.", kind="soft")
        return
    lines = ((reason, f"{records[reason]:,}", f"{tokens[reason]:,}") for reason in reasons)
    yield table(("Reason", "Records", "Tokens"), lines)
    examples: dict[str, list[tuple[str, str, str]]] = {}
    for record in islice(store.rejected(), _REJECTED_READ):
        some = examples.setdefault(record["reason"], [])
        if len(some) < _REJECTED_BY_REASON:
            where = f"{record['file']}, line {record['line']}"
            some.append((record["reason"], where, f"{record['message']:.300}"))
    if examples:
        lines = (line for some in examples.values() for line in some)
        yield table(("The first for each reason", "Where", "What was found"), lines)


def _rows(
    store: Source,
    survey: Survey,
    count: int,
    image_dir: Location | None,
    decode: Decode | None,
) -> Iterator[Html]:
    count = min(count, len(survey.samples))
    if not count:
        return
    yield tag("h2", f"Sample {store.schema.unit}")
    if survey.lengths:
        legend = tag("mark", "Targets"), " are trained on. ", tag("span", kind="start")
        ids = None if decode else " These are ids: for the text, pass --tokenizer."
        yield tag("p", *legend, " starts a document.", ids, kind="soft")
    for slot in np.linspace(0, len(survey.samples) - 1, count).round().astype(int):
        yield show_sample(store, survey.samples[slot], decode).article(image_dir)


def _making(info: dict[str, Any]) -> Iterator[Html]:
    yield tag("div", tag("pre", describe(info, with_lengths=False)), kind="table")
    inputs = info.get("inputs")
    if inputs:
        lines = ((one["path"], f"{one['lines']:,}", f"{one['size']:,}") for one in inputs)
        first = f", the first {_MOST_INPUTS}" if len(inputs) > _MOST_INPUTS else ""
        title = tag("summary", counted(len(inputs), "input") + first)
        yield tag("details", title, table(("Path", "Lines", "Bytes"), islice(lines, _MOST_INPUTS)))
    # Another program's settings can hold an access token, and this page gets passed around.
    settings = info.get("settings")
    if settings and not is_model_zoo(schema_in(info)):
        given = ((k, f"{json.dumps(v):.2000}") for k, v in settings.items() if v is not None)
        yield tag("details", tag("summary", "Settings"), table((), given))
