"""How long documents are, and what each usual row length would cut and pad."""

from collections.abc import Mapping

import numpy as np

from h5store.core.schema import LAYOUTS, Json
from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.packing.fit import PACKINGS, Fit, Rules, choose_fit
from h5store.packing.plans import WINDOW, best_fit

_ROW_LENGTHS = [1 << power for power in range(7, 18)]
_MOST_ROW_LENGTHS = 6
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_SIGNIFICANT_BITS = 7
LONGEST_EXACT = 1 << _SIGNIFICANT_BITS  # in a histogram


def length_histogram(lengths: Indices) -> dict[str, int]:
    """Count documents by their length. The counts are JSON, and add up over blocks and tasks.

    Lengths over 128 are rounded up by under 1.6%, never past a power of two.
    """
    shifts = np.maximum(np.frexp(lengths)[1] - _SIGNIFICANT_BITS, 0)
    values, counts = np.unique(-(-lengths.astype(np.int64) >> shifts) << shifts, return_counts=True)
    return dict(zip(map(str, values.tolist()), counts.tolist(), strict=True))


def length_report(
    lengths: Indices | Mapping[str, int], layout: str = "text", rules: Rules | None = None
) -> Json:
    """Describe the lengths of some documents, or a `length_histogram` of them, as plain data.

    Give the longer sequence's length where a document has two. Each entry of `rows` has a
    `seq_len`, the share of documents that are `longer`, and `packings`. Those give, for each
    packing that is allowed, its default `overlong`, the share of tokens `lost` by that, and the
    share of the rows that is `padding`.
    """
    if isinstance(lengths, Mapping):
        listed = sorted((int(length), count) for length, count in lengths.items())
        values, counts = np.array(listed, np.int64).reshape(-1, 2).T
    else:
        values, counts = np.unique(lengths.astype(np.int64), return_counts=True)
    if not (values * counts).any():
        return {"percentiles": {}, "rows": []}
    rules = rules or Rules(splittable=LAYOUTS[layout].packable)
    ends = np.cumsum(counts)
    percentiles = {
        name: int(values[np.searchsorted(ends, ends[-1] * percent / 100)])
        for name, percent in _PERCENTILES.items()
    }
    rows = []
    for seq_len in _row_lengths(percentiles):
        packings = {}
        for packing in PACKINGS:
            try:
                fit = choose_fit(layout, rules, seq_len, packing)
            except UsageError:
                continue  # it would spoil these documents
            packings[packing] = _estimate(fit, values, counts)
        longer = float(counts[values > seq_len].sum() / ends[-1])
        rows.append({"seq_len": seq_len, "longer": longer, "packings": packings})
    return {"percentiles": percentiles, "rows": rows}


def _row_lengths(percentiles: Mapping[str, int]) -> list[int]:
    """Return those from about the median document up to the first that holds the longest."""
    useful = [length for length in _ROW_LENGTHS if percentiles["p50"] < 2 * length]
    useful = [length for length in useful if length < max(2 * percentiles["max"], 4096)]
    return useful[:_MOST_ROW_LENGTHS] or _ROW_LENGTHS[-1:]


def _estimate(fit: Fit, values: Indices, counts: Indices) -> Json:
    width, total = fit.widths[0], int((values * counts).sum())
    full_rows = 0
    if fit.overlong == "split":
        full_rows = int((values // width * counts).sum())
        values = values % width
    elif fit.overlong == "truncate":
        values = np.minimum(values, width)
    else:
        values = values * (values <= width)
    values, counts = values[values > 0], counts[values > 0]
    kept = full_rows * width + int((values * counts).sum())
    if fit.packing == "concat":
        rows = float(-(-kept // width))
    elif fit.packing == "none":
        rows = full_rows + int(counts.sum())
    else:
        rows = full_rows + _best_fit_rows(values, counts, width)
    padding = max(0.0, 1 - kept / (rows * width)) if rows else 0.0
    return {"overlong": fit.overlong, "lost": 1 - kept / total, "padding": padding}


def _best_fit_rows(values: Indices, counts: Indices, width: int) -> float:
    """Pack one window of evenly spread lengths, and scale it up."""
    if not len(values):
        return 0
    documents = int(counts.sum())
    size = min(documents, WINDOW)
    places = (np.arange(size) + 0.5) * (documents / size)
    sample = np.sort(values[np.searchsorted(np.cumsum(counts), places)])[::-1]
    rows = len(best_fit(sample, width)[1])
    return rows * float((values * counts).sum() / sample.sum())
