"""One task that reads parts of stores."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from h5store.errors import DataError
from h5store.format.columns import Column
from h5store.format.samples import Fields, Samples
from h5store.hashing import Indices
from h5store.io.folder import Folder
from h5store.packing.truncation import EMPTY
from h5store.preprocess.from_stores.inputs import StorePiece
from h5store.preprocess.from_stores.job import StoreJob
from h5store.preprocess.from_stores.reading import read_concat_rows, read_documents
from h5store.preprocess.records.examples import UnclearKey
from h5store.preprocess.run import receipts
from h5store.preprocess.run.outputs import Cancelled, SplitWriter
from h5store.preprocess.run.receipts import Covered, Receipt
from h5store.preprocess.stages.documents import fit_documents
from h5store.preprocess.stages.record_loop import SplitChooser
from h5store.preprocess.stages.stats import Stats

NOT_CHOSEN = "left out by --where"
_AT_ONCE = 1 << 16  # documents whose lengths and columns are read together


def copy_documents(
    job: StoreJob,
    folder: Folder,
    number: int,
    pieces: list[StorePiece],
    cancelled: threading.Event | None,
) -> Receipt:
    with contextlib.ExitStack() as cleanup:
        writers = {name: SplitWriter(job, folder, name, number, cleanup) for name in job.splits}
        splitter = _Splitter(job)
        for piece in pieces:
            for documents in chosen_documents(job, piece, writers[job.splits[0]].stats):
                if cancelled and cancelled.is_set():
                    raise Cancelled
                for split, some in splitter.divide(documents):
                    outcome, writer = fit_documents(some, job.fit), writers[split]
                    writer.stats.counts["records"] += some.size
                    writer.stats.add(outcome.stats)
                    for line, error in outcome.rejected:
                        if isinstance(error, UnclearKey):
                            raise DataError(f"A document of {piece.name} does not fit: {error}.")
                        writer.reject(line, error)
                    writer.add(outcome.documents)
        outputs = {name: writer.finish() for name, writer in writers.items()}
    # The documents' lines count from the first file, so no task adds any to the next one's.
    covered = [Covered(input=piece.input, digest=piece.digest(), lines=0) for piece in pieces]
    return Receipt(pieces=covered, outputs=outputs, engine="", revision=receipts.REVISION)


def chosen_documents(job: StoreJob, piece: StorePiece, stats: Stats) -> Iterator[Samples]:
    """Yield the documents that the job keeps of a piece, and count the others in `stats`."""
    store = piece.store
    if store.width:
        for documents in read_concat_rows(store, piece.first, piece.stop):
            lengths = documents.sequences[0].lengths
            nulls = {name: Column.nulls(info, len(lengths)) for name, info in job.columns.items()}
            documents.marks["line"] += piece.lines_before
            yield documents.take(_choose(job, nulls, lengths, stats))
        return
    marks = ["line", "label", *job.fit.rules.marks(job.fit.layout, bool(job.schema.images))]
    kept = [name for name in job.kept if name in store.columns]
    for first in range(piece.first, piece.stop, _AT_ONCE):
        numbers = np.arange(first, min(first + _AT_ONCE, piece.stop))
        names = job.condition.names if job.condition else ()
        infos = {name: store.columns.get(name, job.columns[name]) for name in names}
        columns = store.read(numbers, Fields(tokens=False, columns=infos)).columns
        numbers = numbers[_choose(job, columns, store.lengths(numbers), stats)]
        for some, documents in read_documents(store, numbers, marks, kept):
            lines = documents.marks["line"] if store.inputs else some + 1
            documents.marks["line"] = lines + piece.lines_before
            yield documents


def _choose(job: StoreJob, columns: dict[str, Column], lengths: Indices, stats: Stats) -> Indices:
    chosen = np.ones(len(lengths), bool)
    if job.condition:
        chosen &= job.condition.test(columns, lengths)
        stats.dropped[NOT_CHOSEN] += int((~chosen).sum())
    if job.settings.seq_len is not None:  # other programs' files may hold empty documents
        stats.dropped[EMPTY] += int((chosen & (lengths == 0)).sum())
        chosen &= lengths > 0
    stats.counts["records"] += int((~chosen).sum())
    return np.flatnonzero(chosen)


class _Splitter:
    """A document's ids pick its split. Neighbours from one line, such as turns, stay together."""

    def __init__(self, job: StoreJob) -> None:
        self._splits = job.splits
        self._split_of = SplitChooser(job.settings.splits) if job.settings.splits else None
        self._line, self._split = -1, ""

    def divide(self, documents: Samples) -> Iterator[tuple[str, Samples]]:
        if not documents.size:
            return
        if self._split_of is None:
            yield "", documents
            return
        tokens, splits = documents.sequences[0], []
        each = np.split(tokens.ids, tokens.starts[1:])
        for ids, line in zip(each, documents.marks["line"].tolist(), strict=True):
            if line != self._line:
                self._line, self._split = line, self._split_of(ids)
            splits.append(self._split)
        for split in self._splits:
            numbers = np.flatnonzero(np.array(splits) == split)
            if len(numbers):
                yield split, documents.take(numbers)
