"""What one task writes for one store: shards, counts, and the list of rejected records."""

import contextlib
import json
from typing import IO

import numpy as np
import xxhash

from h5store.errors import Error, RecordError
from h5store.format.layouts import layout_of
from h5store.format.samples import Samples
from h5store.format.tokens import TARGET
from h5store.hashing import key
from h5store.io.folder import Folder
from h5store.packing.lengths import length_histogram
from h5store.preprocess.jobs.base import BaseJob
from h5store.preprocess.records.examples import Dropped
from h5store.preprocess.run import receipts
from h5store.preprocess.run.receipts import Output
from h5store.preprocess.run.shuffling import Shuffler
from h5store.preprocess.stages.packing import Packer
from h5store.preprocess.stages.stats import Stats
from h5store.shards.opening import WRITERS


class Cancelled(Error):
    """The job has ended, so this task's work is not wanted."""


class SplitWriter:
    """The part of a task's output that goes to one store. `cleanup` deletes its drafts."""

    def __init__(
        self, job: BaseJob, folder: Folder, split: str, task: int, cleanup: contextlib.ExitStack
    ) -> None:
        self.stats = Stats()
        self._folder, self._cleanup = folder, cleanup
        self._schema, self._layout = job.schema, layout_of(job.schema)
        self._writer = WRITERS[job.schema.unit](
            folder / split,
            job.schema,
            task,
            compact=job.settings.compact,
            compress=job.settings.compress,
        )
        self._packer = Packer(job.schema) if job.schema.unit == "rows" else None
        self._shuffler = None
        if job.settings.shuffle is not None:
            order = key("documents", job.settings.shuffle, task)
            self._shuffler = Shuffler(job.schema, order, folder, cleanup)
        self._rejected: IO[bytes] | None = None
        self._rejected_hash = xxhash.xxh3_64()

    def add(self, documents: Samples) -> None:
        if self._shuffler:
            self._shuffler.add(documents)
        else:
            self._pack(documents)

    def reject(self, line: int, error: RecordError) -> None:
        if not isinstance(error, Dropped):
            self.stats.counts["bad_records"] += 1
        self.stats.dropped[error.reason] += 1
        if self._rejected is None:
            self._rejected = self._cleanup.enter_context(self._folder.draft("rejected.jsonl"))
        data = json.dumps([line, error.reason, str(error)]).encode() + b"\n"
        self._rejected.write(data)
        self._rejected_hash.update(data)

    def finish(self) -> Output:
        if self._shuffler:
            for documents in self._shuffler.finish():
                self._pack(documents)
        if self._packer:
            for rows in self._packer.finish():
                self._write(rows)
        self._writer.flush()
        shards, columns = self._writer.shards, self._writer.columns
        hashed = ""
        if self._rejected:
            hashed = self._rejected_hash.hexdigest()
            self._folder.publish(self._rejected, receipts.rejected_name(hashed))
        return Output(shards=shards, stats=self.stats, rejected=hashed, columns=columns)

    def _pack(self, documents: Samples) -> None:
        for samples in self._packer.add(documents) if self._packer else [documents]:
            self._write(samples)

    def _write(self, samples: Samples) -> None:
        self._writer.write(samples)
        counts, widths = self.stats.counts, self._layout.widths(self._schema)
        counts["rows"] += samples.size
        for sequence, width, tokens in zip(
            self._layout.sequences, widths, samples.sequences, strict=True
        ):
            counts["tokens"] += len(tokens.ids)
            if self._packer:
                counts["padding_tokens"] += samples.size * width - len(tokens.ids)
            if sequence.targets == "masked":
                counts["target_tokens"] += int(np.count_nonzero(tokens.flags & TARGET))
            elif sequence.targets == "all":
                counts["target_tokens"] += len(tokens.ids)
        if not self._packer:
            longest = np.max([tokens.lengths for tokens in samples.sequences], axis=0)
            self.stats.lengths.update(length_histogram(longest))
