"""One file of token ids, with the index of its documents, as a store."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from h5store import kernel
from h5store.errors import StoreError, UsageError
from h5store.format.columns import Column
from h5store.format.layouts import TEXT
from h5store.format.manifest import InputFile
from h5store.format.runs import Array, Partition, Runs, firsts_of
from h5store.format.samples import LINE, Fields, Samples
from h5store.format.schema import Json, Schema, id_dtype
from h5store.format.tokens import START, TARGET, Tokens
from h5store.hashing import Indices
from h5store.interop.plain_file import PlainFile
from h5store.interop.token_files.index import DocumentIndex
from h5store.kernel.arguments import OpenIds
from h5store.source import Origins, TokenSource, check_all
from h5store.stores.tokenizer import NamedTokenizer, saved_files

REPAIR = "Copy the files again."

# A file is read as shards of about this many tokens. Shuffle windows and packing plans follow
# the shards, so saved states depend on this number.
SHARD_TOKENS = 1 << 26
_VERIFY_TOKENS = 1 << 22


class IdFile(NamedTuple):
    """Ids of one type, from `offset` to the end of a file."""

    file: PlainFile
    dtype: np.dtype[np.integer]
    offset: int = 0

    @property
    def tokens(self) -> int:
        return (self.file.size - self.offset) // self.dtype.itemsize

    def read(self, starts: Indices, lengths: Indices) -> Array:
        size = self.dtype.itemsize
        offsets, sizes = starts * size + self.offset, lengths * size
        return self.file.ranges(offsets.tolist(), sizes.tolist(), self.dtype)


class TokenFileStore(TokenSource):
    """Every token is a target, unless a `loss_mask` gives a byte for each.

    The file is its own origin, with a line for each document.
    """

    layout, width = TEXT, None

    def __init__(
        self,
        path: str,
        format_name: str,
        fingerprint: str,
        ids: IdFile,
        index: DocumentIndex,
        tokenizer: NamedTokenizer | None,
        loss_mask: IdFile | None = None,
    ) -> None:
        if not index.tokens:
            raise StoreError(f"{ids.file.shown} holds no tokens.")
        self.path, self.format_name, self.fingerprint = path, format_name, fingerprint
        self.ids, self.index, self.tokenizer, self.loss_mask = ids, index, tokenizer, loss_mask
        type_limit = min(np.iinfo(ids.dtype).max + 1, 1 << 32)
        self._id_limit = tokenizer.info.vocab_size if tokenizer else type_limit
        self._id_type = np.dtype(id_dtype(self._id_limit))
        self.schema = Schema(
            layout=TEXT.name,
            fields=TEXT.fields(self._id_type.name, (1,)),
            tokenizer=tokenizer.info if tokenizer else None,
            unit="documents",
        )
        self.shards, self.token_shards = _shards(index)
        self.tokens = index.tokens

    @property
    def inputs(self) -> tuple[InputFile, ...]:
        size = self.tokens * self._id_type.itemsize
        return (InputFile(path=self.path, size=size, lines=len(self), hash=self.fingerprint),)

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            raise UsageError(f"{self.path} names no tokenizer. Open it with tokenizer=.")
        return self.tokenizer.decode(ids)

    def tokenizer_files(self) -> dict[str, bytes]:
        return saved_files(self.tokenizer.load(), None) if self.tokenizer else {}

    def info(self) -> Json:
        return super().info() | {
            "format": self.format_name,
            "checksums": False,
            "bytes": self.ids.file.size,
        }

    def verify(self) -> None:
        """Read the whole index and every id. An id that changed into another cannot be seen."""
        check_all([self._verify_index, self._verify_ids], REPAIR)

    def origins(self, first: int, stop: int) -> Origins:
        return Origins(np.arange(first, stop), np.arange(first, stop) + 1)

    def keeps(self, mark: str) -> bool:
        return mark == LINE

    def read(self, indices: Indices, fields: Fields) -> Samples:
        sequences = (self.read_runs(Runs(*self.index.spans(indices))),) if fields.tokens else ()
        marks = {name: (indices + 1) * self.keeps(name) for name in fields.marks}
        columns = {name: Column.nulls(info, len(indices)) for name, info in fields.columns.items()}
        return Samples(sequences, marks, [], columns)

    def spans(self, indices: Indices) -> Runs:
        starts, lengths = self.index.spans(indices)
        return Runs(starts[:, None], lengths[:, None])

    def samples_at(self, tokens: Indices) -> Indices:
        return self.index.documents_at(tokens)

    def read_runs(self, runs: Runs, downloads: bool = True) -> Tokens:
        tokens, edges, (file, dtype, offset) = None, self.index.edges, self.ids
        if edges is not None and not self.loss_mask:
            descriptor = file.open()
            source = OpenIds(descriptor.number, offset, dtype, self._id_limit, edges)
            tokens = kernel.loops.read_ids(source, runs)
            file.expect_unchanged(descriptor)
        ids, flags, _ = self._read_runs(runs.merged()) if tokens is None else tokens
        return Tokens(ids.astype(self._id_type, copy=False), flags, runs.lengths)

    def _read_runs(self, runs: Runs) -> Tokens:
        ids = self._checked_ids(*runs)
        flags = np.full(len(ids), TARGET, np.uint8)
        if self.loss_mask:
            flags *= self.loss_mask.read(*runs) != 0
        owners, offsets = self.index.starts_within(*runs)
        flags[firsts_of(runs.lengths)[owners] + offsets] |= START
        return Tokens(ids, flags, runs.lengths)

    def _are_ids(self, ids: Array) -> bool:
        if ids.dtype.kind == "i" and ids.min(initial=0) < 0:
            return False
        return int(ids.max(initial=0)) < self._id_limit

    def _checked_ids(self, starts: Indices, lengths: Indices) -> Array:
        ids = self.ids.read(starts, lengths)
        if self._are_ids(ids):
            return ids
        place = int(ids.argmin() if ids.min() < 0 else ids.argmax())
        run = np.searchsorted(np.cumsum(lengths), place, "right")
        token = int(starts[run] + place - lengths[:run].sum())
        [document] = self.index.documents_at(np.array([token]))
        byte = self.ids.offset + token * ids.itemsize
        problem = "is no token id"
        if self.tokenizer:
            problem = f"is not among the {self._id_limit:,} ids of {self.tokenizer.name}"
        raise StoreError(
            f"{self.ids.file.shown}, document {document + 1}: {ids[place]} {problem} (at byte "
            f"{byte:,}). Check the tokenizer, and that the file is whole and holds "
            f"{self.ids.dtype.name}."
        )

    def _verify_index(self) -> None:
        for page in range(self.index.pages):
            self.index.read_page(page)

    def _verify_ids(self) -> None:
        for start in range(0, self.index.tokens, _VERIFY_TOKENS):
            length = min(_VERIFY_TOKENS, self.index.tokens - start)
            self._checked_ids(np.array([start]), np.array([length]))


def _shards(index: DocumentIndex) -> tuple[Partition, Partition]:
    """Return the documents and the tokens of each shard. All have equally many pages."""
    count = min(index.pages, -(-index.tokens // SHARD_TOKENS))
    pages = [index.pages * number // count for number in range(count)]
    documents = Partition(np.array([*map(index.first_document, pages), index.documents]))
    tokens = Partition(np.array([*map(index.first_token, pages), index.tokens]))
    if tokens.sizes.min() < 0:
        for page in range(index.pages):  # one of them says what is wrong
            index.read_page(page)
    return documents, tokens
