"""Shuffle one task's documents in bounded memory, by way of a temporary store."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator

import numpy as np

from h5store.format.layouts import layout_of
from h5store.format.manifest import Manifest
from h5store.format.samples import Samples
from h5store.format.schema import Schema
from h5store.io.folder import Folder
from h5store.order.shuffle import shuffled
from h5store.preprocess.from_stores.reading import read_documents
from h5store.shards.document_writer import DocumentWriter
from h5store.shards.documents import DocumentStore

_AT_ONCE = 1 << 16  # documents whose places are worked out together


class Shuffler:
    """`cleanup` deletes its temporary store."""

    def __init__(
        self, schema: Schema, order: np.uint64, folder: Folder, cleanup: contextlib.ExitStack
    ) -> None:
        widths = [1] * len(layout_of(schema).sequences)
        self._schema = schema.with_widths(widths).model_copy(update={"unit": "documents"})
        self._order = order
        with folder.failing("write", "shuffled documents"):
            self._folder = Folder(tempfile.mkdtemp(prefix="shuffle-", dir=folder.scratch()))
        cleanup.callback(shutil.rmtree, self._folder.root, ignore_errors=True)
        self._writer = DocumentWriter(self._folder, self._schema)
        self._marks: list[str] = []

    def add(self, documents: Samples) -> None:
        self._marks = list(documents.marks)
        self._writer.write(documents)

    def finish(self) -> Iterator[Samples]:
        """Yield all the documents in their new order."""
        self._writer.flush()
        if not self._writer.shards:
            return
        manifest = Manifest.of(self._schema, self._writer.shards, columns=self._writer.columns)
        store = DocumentStore(self._folder, manifest)
        for start in range(0, len(store), _AT_ONCE):
            positions = np.arange(start, min(start + _AT_ONCE, len(store)))
            numbers = shuffled(positions, len(store), self._order)
            for _, documents in read_documents(store, numbers, self._marks, list(store.columns)):
                yield documents
