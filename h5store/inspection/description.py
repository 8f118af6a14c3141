"""What `h5store info` prints, and what `prepare` prints when it is done."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from h5store.display.text import counted, harmless
from h5store.format.layouts import layout_of
from h5store.format.schema import Schema
from h5store.inspection import lengths
from h5store.interop.modelzoo.rows import KINDS, is_model_zoo, kind_of
from h5store.shards.rows import plain_datasets

Lines = Iterator[tuple[str, str]]

# What a document store takes beside its ids: flags and checksums, and an index entry.
_BYTES_BESIDE_TOKEN, _BYTES_BESIDE_DOCUMENT = 0.3, 16


def describe(info: Mapping[str, Any], with_lengths: bool = True) -> str:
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


def schema_in(info: Mapping[str, Any]) -> Schema:
    return Schema.model_validate({name: info[name] for name in Schema.model_fields if name in info})


def what_would_be_smaller(info: Mapping[str, Any]) -> list[str]:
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


def _contents(info: Mapping[str, Any], schema: Schema, summary: Mapping[str, Any]) -> Lines:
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


def _column(column: Mapping[str, Any]) -> str:
    text = f"{column['name']} {column['dtype'] or 'null'}{column['shape'] or ''}"
    texts = {
        "string": f"{column['name']} string",
        "token": f"{text} for each token",
        "ragged": f"{text} of any length",
    }
    return texts.get(column["kind"], text)


def _counts(info: Mapping[str, Any], schema: Schema, summary: Mapping[str, Any]) -> Lines:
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


def _lengths(info: Mapping[str, Any], schema: Schema, summary: Mapping[str, Any]) -> Lines:
    report = info.get("lengths")
    if report is None and "lengths" in summary:
        report = lengths.report_of(summary["lengths"], schema)
    if not report or not report["percentiles"]:
        return
    yield "lengths", lengths.percentiles_text(report, info.get("documents", 0))
    table = lengths.packing_table(report)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for number, line in enumerate(table):
        cells = [cell.ljust(width) for cell, width in zip(line, widths, strict=True)]
        yield "" if number else "if packed", "  ".join(cells).rstrip()


def _size(size: float) -> str:
    for unit, scale in [("GB", 1e9), ("MB", 1e6)]:
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1e3:,.0f} kB"
