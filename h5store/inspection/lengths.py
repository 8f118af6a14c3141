"""How long a store's documents are, and what rows of the usual lengths would cut and pad."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from h5store.format.schema import Schema
from h5store.hashing import Indices
from h5store.packing.lengths import LONGEST_EXACT, length_histogram, length_report
from h5store.packing.rules import rules_of
from h5store.source import Source, documents_of

# Of a store that recorded no lengths, this many evenly spread runs of documents are measured.
_RUNS, _RUN_DOCUMENTS = 256, 1024
_LOST = {"drop": "dropped", "truncate": "cut", "split": "lost"}


def info_with_lengths(store: Source) -> dict[str, Any]:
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
    return info | {"lengths": report_of(histogram, store.schema)}


def report_of(histogram: Mapping[str, int], schema: Schema) -> dict[str, Any]:
    report = length_report(histogram, schema.layout, rules_of(schema))
    return report | {"documents": sum(histogram.values())}


def percentiles_text(report: Mapping[str, Any], documents: int) -> str:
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


def packing_table(report: Mapping[str, Any]) -> list[list[str]]:
    """Return a head, and a line for each row length."""
    packings = list(dict.fromkeys(name for row in report["rows"] for name in row["packings"]))
    lines = [["seq_len", "longer", *packings]]
    for row in report["rows"]:
        outcomes = [_outcome(row["packings"].get(name)) for name in packings]
        lines.append([f"{row['seq_len']:,}", _percent(row["longer"]), *outcomes])
    return lines


def _outcome(estimate: Mapping[str, Any] | None) -> str:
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
