"""Measure the samples of a store, or a fixed random choice of them."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from h5store.display.runs import sample_tokens
from h5store.format.samples import LABEL, Fields, Samples
from h5store.hashing import Indices
from h5store.source import Source

_MOST_SAMPLES, _MOST_BYTES, _BYTES_AT_ONCE = 5000, 128 << 20, 4 << 20
_BYTES_A_TOKEN = 8  # so that few long documents are read


@dataclass
class Survey:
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


def survey_of(store: Source) -> Survey:
    sample_bytes = store.schema.dtype.itemsize
    if store.width is None:
        sample_bytes += _BYTES_A_TOKEN * store.tokens // len(store)
    count = min(len(store), _MOST_SAMPLES, max(8, _MOST_BYTES // sample_bytes))
    chosen = np.sort(np.random.default_rng(0).choice(len(store), count, False))
    survey, step = Survey(chosen.tolist()), max(1, _BYTES_AT_ONCE // sample_bytes)
    for indices in np.split(chosen, range(step, count, step)):
        if store.layout.sequences:
            samples = store.read(indices, Fields(marks=(LABEL,) * store.layout.labelled))
            for slot in range(len(indices)):
                _add_tokens(survey, samples.take(np.array([slot])), store)
        if store.width is None or not store.layout.sequences:
            _add_columns(survey, store, indices)
    return survey


def _add_columns(survey: Survey, store: Source, indices: Indices) -> None:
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


def _add_tokens(survey: Survey, sample: Samples, store: Source) -> None:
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
