"""Hash all that goes into a store: image files and a record function's results too."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import xxhash

from h5store.errors import RecordError
from h5store.hashing import digest
from h5store.preprocess import sources
from h5store.preprocess.jobs.record_job import Job, make_job
from h5store.preprocess.records.cells import from_json_text
from h5store.preprocess.records.record_fn import Reshaped, reshape
from h5store.preprocess.settings import Settings
from h5store.preprocess.sources import Input, Piece
from h5store.preprocess.sources.planner import hash_record

_VERSION = 1  # with another number, every cache is made again


class Dependencies:
    """Those of one piece of input. `hash` is empty for a job that has none."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._state = xxhash.xxh3_128()

    @property
    def hash(self) -> str:
        return self._state.hexdigest() if self._job.has_dependencies else ""

    def watch(self, records: Iterable[Reshaped]) -> Iterable[Reshaped]:
        """Pass the piece's records through, and hash them on the way."""
        return map(self._add, records) if self._job.has_dependencies else records

    def _add(self, numbered: Reshaped) -> Reshaped:
        line, result = numbered
        if self._job.record_fn:
            hash_record(self._state, line, result)
        if self._job.images and not isinstance(result, RecordError):
            for name in _possible_paths(result):
                self._state.update(self._job.images.reader.content(name))
        return numbered


def dependencies_now(job: Job, piece: Piece, lines_before: int = 0) -> str:
    """Return the hash that preparing a piece would give today, without tokenizing it."""
    dependencies = Dependencies(job)
    if job.has_dependencies:
        records = reshape(piece.read(), job.record_fn, piece.input, piece.name, lines_before)
        for _ in dependencies.watch(records):
            pass
    return dependencies.hash


def _possible_paths(value: object) -> Iterator[str]:
    """Yield every text of one line, since a column, a turn or a part may name an image."""
    value = from_json_text(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _possible_paths(inner)
    elif isinstance(value, str | os.PathLike) and "\n" not in str(value):
        yield os.fspath(value)


def content_key(inputs: Sequence[Input], settings: Settings, loaded: Any) -> str:
    """Name a store by what goes into it, for a cache."""
    job = make_job(settings, inputs, loaded)
    hashes = []
    for piece in chain.from_iterable(sources.plan(inputs, settings)):
        hashes.append(piece.digest() + dependencies_now(job, piece))
    return digest(_VERSION, job.identity, hashes)
