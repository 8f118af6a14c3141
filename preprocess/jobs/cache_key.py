"""Name a store by what goes into it."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from h5store.hashing import digest
from h5store.preprocess import sources
from h5store.preprocess.jobs.dependencies import dependencies_now
from h5store.preprocess.jobs.record_job import make_job
from h5store.preprocess.settings import Settings
from h5store.preprocess.sources import Input

_VERSION = 1  # another number would orphan every cache, and the loader states that go with them


def content_key(inputs: Sequence[Input], settings: Settings, loaded: Any) -> str:
    job = make_job(settings, inputs, loaded)
    hashes = []
    for piece in chain.from_iterable(sources.plan(inputs, settings)):
        hashes.append(piece.digest() + dependencies_now(job, piece))
    return digest(_VERSION, job.identity, hashes)
