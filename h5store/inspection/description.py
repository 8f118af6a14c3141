"""What `h5store info` prints, and what `prepare` prints when it is done."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from h5store.core.schema import Json, Schema, layout_of
from h5store.display.text import aligned, counted, harmless
from h5store.hashing import Indices
from h5store.interop.modelzoo.rows import KINDS, is_model_zoo, kind_of
from h5store.packing.fit import rules_of
from h5store.packing.lengths import LONGEST_EXACT, length_histogram, length_report
from h5store.shards.rows import plain_datasets
from h5store.source import Source, documents_of

Lines = Iterator[tuple[str, str]]

# What a document store takes beside its ids: flags and checksums, and an index entry.
_BYTES_BESIDE_TOKEN, _BYTES_BESIDE_DOCUMENT = 0.3, 16
# Of a store that recorded no lengths, this many evenly spread runs of documents are measured.
_RUNS, _RUN_DOCUMENTS = 256, 1024
_LOST = {"drop": "dropped", "truncate": "cut", "split": "lost"}


def describe(info: Json, with_lengths: bool = True) -> str:
    """Return `Store.info()` as lines of text."""
    schema, summary = schema_in(info), info.get("summary") or {}
    lines = [*_contents(info, schema, summary), *_counts(info, schema, summary)]
    if info.get("rejected_file"):
        lines.append(("rejected", f"listed in {info['rejected_file']}"))
    if with_lengths:
        lines += _lengths(info, schema, summary)
    if "loading" in info:
        lines.append(("loading", info["loading"]))
    lines += [("smaller", advice) for advice in what_would_be_smaller(info)]
    lines += [("note", note) for note in summary.get("file_notes", ())]
    lines += [("warning", warning) for warning in summary.get("warnings", ())]
    return harmless("\n".join(f"{name:<11}{text}" for name, text in lines))


def schema_in(info: Json) -> Schema:
    return Schema.model_validate({name: info[name] for name in Schema.model_fields if name in info})


def what_would_be_smaller(info: Json) -> list[str]:
    """Say how a row store that is mostly padding, or mostly plain labels, could shrink."""
    schema, summary = schema_in(info), info.get("summary") or {}
    layout = layout_of(schema)
    if schema.unit != "rows" or "recognised" not in summary or not layout.sequences:
        return []
    advice, rows = [], info["rows"]
    plain = 0
    if not info["compact"]:
        datasets = plain_datasets(layout, np.zeros(1, schema.dtype)).values()
        plain = rows * sum(values.nbytes for values in datasets)
    row_bytes = plain + rows * schema.dtype.itemsize
    tokens, padding = summary["tokens"], summary["padding_tokens"]
    if padding > tokens and 2 * row_bytes > info["bytes"]:
        id_bytes = np.dtype(layout.id_fields(schema)[0].dtype).itemsize
        size = tokens * (id_bytes + _BYTES_BESIDE_TOKEN) + info["bytes"] - row_bytes
        size += summary["documents"] * _BYTES_BESIDE_DOCUMENT
        advice.append(
            f"Most of the rows is padding. Prepared without --seq-len, as documents, the store "
            f"would take about {_size(size)}, not {_size(info['bytes'])}."
        )
    elif 2 * plain > info["bytes"]:
        advice.append(
            "Most of the store is plain labels and masks, which only other HDF5 readers use. With "
            f"--compact, or without --seq-len, it would take about {_size(info['bytes'] - plain)}."
        )
    return advice


def _contents(info: Json, schema: Schema, summary: Json) -> Lines:
    yield "store", f"{info['path']} (fingerprint {info['fingerprint']})"
    size = f", {info['bytes'] / 1e6:,.1f} MB" if "bytes" in info else ""
    if info.get("compression"):
        size += ", compressed"
    yield schema.unit, f"{info['rows']:,} in {counted(info['shards'], 'shard')}{size}"
    if info.get("checksums") is False:
        yield "format", f"{info['format']}, read in place, with no checksums"
    yield "layout", _layout(schema)
    fields = []
    for field in schema.fields:
        # The width of a document's tokens is its own.
        shape = list(field.shape) if field.shape and schema.unit == "rows" else ""
        fields.append(f"{field.name} {field.dtype}{shape}")
    if fields:
        yield "fields", ", ".join(fields)
    if info.get("columns"):
        yield "columns", ", ".join(map(_column, info["columns"]))
    if schema.images:
        yield "images", "in the shards" if schema.images == "embedded" else "kept as paths"
    if schema.tokenizer:
        engine = f", by {summary['engine']}" if "engine" in summary else ""
        yield "tokenizer", f"{schema.tokenizer.name} ({schema.tokenizer.vocab_size:,} ids{engine})"
    if schema.class_names:
        yield "classes", f"{len(schema.class_names):,}: {', '.join(schema.class_names):.200}"


def _layout(schema: Schema) -> str:
    if not is_model_zoo(schema):
        return schema.layout + ("" if schema.unit == "documents" else f", packing {schema.packing}")
    if schema.packing == "best-fit":
        return f"{schema.layout}, variable-length documents"
    return f"{schema.layout}, {KINDS[kind_of(schema)].holds}"


def _column(column: Json) -> str:
    text = f"{column['name']} {column['dtype'] or 'null'}{column['shape'] or ''}"
    texts = {
        "string": f"{column['name']} string",
        "token": f"{text} for each token",
        "ragged": f"{text} of any length",
    }
    return texts.get(column["kind"], text)


def _counts(info: Json, schema: Schema, summary: Json) -> Lines:
    """Account for what `prepare` or `pack` kept and dropped."""
    if "tokens_in" not in summary:
        if info.get("tokens"):
            yield "tokens", f"{info['tokens']:,}"
        return
    if "recognised" in summary:
        yield "recognised", summary["recognised"]
    documents = f"{summary['documents']:,} kept"
    if "records" in summary:
        documents += f", from {counted(summary['records'], 'record')}"
    for fate in ("split", "truncated"):
        if summary.get(f"documents_{fate}"):
            documents += f"; {summary[f'documents_{fate}']:,} {fate}"
    if schema.unit == "rows":
        yield "documents", documents
    else:
        yield "records", f"{summary['records']:,} read, {summary['documents']:,} kept"
    kept, padding = summary["tokens"], summary["padding_tokens"]
    lost = summary["tokens_in"] - kept
    chosen = " after --where" if summary.get("identity", {}).get("where") else ""
    yield "tokens", f"{summary['tokens_in']:,} in{chosen} = {kept:,} kept + {lost:,} dropped"
    if "target_tokens" in summary:
        targets = summary["target_tokens"]
        yield "targets", f"{targets:,} tokens ({targets / max(kept, 1):.1%})"
    if schema.unit == "rows":
        yield "padding", f"{padding:,} tokens ({padding / max(kept + padding, 1):.1%} of the rows)"
    by_unit = {"record": summary["dropped"], "token": summary["tokens_dropped"]}
    for reason in dict.fromkeys([*summary["dropped"], *summary["tokens_dropped"]]):
        parts = [counted(some[reason], unit) for unit, some in by_unit.items() if reason in some]
        yield "dropped", f"{', '.join(parts)}: {reason}"
    for note, count in summary.get("notes", {}).items():
        yield "note", f"{counted(count, 'record')}: {note}"


def _lengths(info: Json, schema: Schema, summary: Json) -> Lines:
    report = info.get("lengths")
    if report is None and "lengths" in summary:
        report = _report_of(summary["lengths"], schema)
    if not report or not report["percentiles"]:
        return
    yield "lengths", percentiles_text(report, info.get("documents", 0))
    for number, line in enumerate(aligned(packing_table(report), str.ljust)):
        yield "" if number else "if packed", line


def _size(size: float) -> str:
    for unit, scale in [("GB", 1e9), ("MB", 1e6)]:
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1e3:,.0f} kB"


def info_with_lengths(store: Source) -> Json:
    """Return `store.info()`, with the `lengths` of its documents if it has any."""
    info = store.info()
    if store.width is not None or not store.layout.sequences:
        return info
    summaries = [part.info().get("summary") or {} for part in store.leaves]
    histogram: Counter[str] = Counter()
    if all("lengths" in summary for summary in summaries):
        for summary in summaries:
            histogram.update(summary["lengths"])
    else:
        spans = documents_of(store, "info").spans(_spread(len(store)))
        histogram.update(length_histogram(spans.lengths.max(axis=1)))
    return info | {"lengths": _report_of(histogram, store.schema)}


def _report_of(histogram: Mapping[str, int], schema: Schema) -> Json:
    report = length_report(histogram, schema.layout, rules_of(schema))
    return report | {"documents": sum(histogram.values())}


def percentiles_text(report: Json, documents: int) -> str:
    lengths = report["percentiles"]
    text = (
        f"min {lengths['min']:,}, median {lengths['p50']:,}, p90 {lengths['p90']:,}, "
        f"p99 {lengths['p99']:,}, max {lengths['max']:,}"
    )
    if lengths["max"] > LONGEST_EXACT:
        text += ", rounded up by under 2%"
    if report["documents"] < documents:
        text += f" (of a sample of {report['documents']:,} documents)"
    return text


def packing_table(report: Json) -> list[list[str]]:
    """Return a head, and a line for each row length."""
    packings = list(dict.fromkeys(name for row in report["rows"] for name in row["packings"]))
    lines = [["seq_len", "longer", *packings]]
    for row in report["rows"]:
        outcomes = [_outcome(row["packings"].get(name)) for name in packings]
        lines.append([f"{row['seq_len']:,}", _percent(row["longer"]), *outcomes])
    return lines


def _outcome(estimate: Json | None) -> str:
    if estimate is None:
        return "-"
    text = f"{_percent(estimate['padding'])} padding"
    if estimate["lost"]:
        text += f", {_percent(estimate['lost'])} {_LOST[estimate['overlong']]}"
    return text


def _percent(share: float) -> str:
    """A little is not shown as nothing."""
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def _spread(documents: int) -> Indices:
    if documents <= _RUNS * _RUN_DOCUMENTS:
        return np.arange(documents)
    firsts = np.arange(_RUNS) * (documents // _RUNS)
    return (firsts[:, None] + np.arange(_RUN_DOCUMENTS)).ravel()
