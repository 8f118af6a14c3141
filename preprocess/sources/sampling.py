"""Sample records from inputs in a seeded order, reading as little as each kind of input allows."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import count, islice

import numpy as np

from h5store.errors import RecordError
from h5store.hashing import derive, key
from h5store.order.shuffle import shuffled
from h5store.preprocess import sources
from h5store.preprocess.sources import Input
from h5store.preprocess.sources.inputs import Record, Rows

_BUFFER = 4  # a stream is sampled from this many times the records that are wanted

SampledRecord = tuple[str, Record | RecordError]  # after its input and line, for messages


def in_order(inputs: Sequence[Input]) -> Iterator[SampledRecord]:
    for input in inputs:
        for line, record in sources.records(input):
            yield f"{input.name}, line {line}", record


def at_random(inputs: Sequence[Input], seed: int, wanted: int) -> Iterator[SampledRecord]:
    """Yield every record once. `wanted` is about how many will be taken."""
    order, rows = key("sampling", seed), inputs[0].rows
    if len(inputs) == 1 and rows and rows.size is not None:
        return _by_index(inputs[0].name, rows, rows.size, order, wanted)
    if any(input.rows and input.rows.size is None for input in inputs):
        return _from_buffers(inputs, order, _BUFFER * wanted)
    return _by_lowest_keys(inputs, order, _BUFFER * wanted)


def _by_index(
    name: str, rows: Rows, size: int, order: np.uint64, step: int
) -> Iterator[SampledRecord]:
    for start in range(0, size, step):
        positions = np.arange(start, min(size, start + step))
        for index in shuffled(positions, size, order).tolist():
            yield f"{name}, line {index + 1}", rows.at(index)


def _from_buffers(inputs: Sequence[Input], order: np.uint64, size: int) -> Iterator[SampledRecord]:
    """Shuffle a buffer at a time, since a stream may have no end."""
    stream = in_order(inputs)
    for buffer in iter(lambda: list(islice(stream, size)), []):
        for index in shuffled(np.arange(len(buffer)), len(buffer), order).tolist():
            yield buffer[index]


def _by_lowest_keys(
    inputs: Sequence[Input], order: np.uint64, size: int
) -> Iterator[SampledRecord]:
    """Keep the records with the lowest keys in one pass. Another follows if more are taken."""
    done = 0
    while True:
        lowest = heapq.nsmallest(size, zip(_keys(order), in_order(inputs), strict=False))
        yield from (sampled for _, sampled in lowest[done:])
        if len(lowest) < size:
            return
        done, size = size, 8 * size


def _keys(order: np.uint64) -> Iterator[int]:
    for start in count(0, 4096):
        yield from derive(order, np.arange(start, start + 4096)).tolist()
