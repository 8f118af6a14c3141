"""One file of token ids, with the index of its documents, as a store."""

import weakref
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from h5store import kernel
from h5store.core.runs import Array, Partition, Runs, firsts_of, is_scan
from h5store.core.samples import LINE, START, TARGET, Column, Fields, Samples, Tokens
from h5store.core.schema import TEXT, Json, Schema, id_dtype
from h5store.errors import StoreError, UsageError
from h5store.format.manifest import InputFile
from h5store.hashing import Indices, digest, digest_in_parts
from h5store.interop.plain_file import PlainFile
from h5store.kernel.arguments import OpenIds
from h5store.source import Origins, TokenSource, check_all
from h5store.tokenizer import NamedTokenizer, saved_files

REPAIR = "Copy the files again."

# A file is read as shards of about this many tokens. Shuffle windows and packing plans follow
# the shards, so saved states depend on this number.
SHARD_TOKENS = 1 << 26
_VERIFY_TOKENS = 1 << 22
PAGE_DOCUMENTS = 1024
_CACHED_PAGES = 16_384  # of all files together: 128 MB
_WHOLE_DOCUMENTS = 1 << 24  # of all files together: 128 MB

_whole_sizes: list[int] = []  # the documents of each index that is held whole


class DocumentIndex(ABC):
    """Where the documents of a token file start. It is read a page at a time, as it is needed."""

    pages: Partition  # its documents by page
    tokens: int
    stamp: object = None  # changes with it, unless it follows from the ids
    _scattered = 0  # how many documents or rows were looked up one by one
    edges: Indices | None = None  # of all documents, once the index is held whole

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_scattered": 0, "edges": None}

    @staticmethod
    def even_pages(documents: int) -> Partition:
        return Partition(np.append(np.arange(0, documents, PAGE_DOCUMENTS), documents))

    @abstractmethod
    def first_token(self, page: int) -> int: ...

    @abstractmethod
    def read_page(self, page: int) -> Indices:
        """Return the first token of each document and then the end of the last, checked."""

    def verify(self) -> None:
        for page in range(len(self.pages)):
            self.read_page(page)

    def spans(self, documents: Indices) -> Runs:
        """Return the first token and the length of each document."""
        whole = self._whole(documents)
        if whole is not None:
            starts = whole[documents]
            return Runs(starts, whole[documents + 1] - starts)
        starts, ends = np.empty((2, len(documents)), np.int64)
        if is_scan(documents):
            for page, slots, places in self.pages.split(documents):
                some = np.asarray(_page(self, page))
                starts[slots], ends[slots] = some[places], some[places + 1]
        else:  # a Python loop is then faster than sorting by page
            pages = self.pages.parts(documents)
            edges = [_page(self, page) for page in pages.tolist()]
            pairs = list(zip(edges, (documents - self.pages.edges[pages]).tolist(), strict=True))
            starts[:] = [some[place] for some, place in pairs]
            ends[:] = [some[place + 1] for some, place in pairs]
        return Runs(starts, ends - starts)

    def documents_at(self, tokens: Indices) -> Indices:
        whole = self._whole(tokens)
        if whole is not None:
            return whole.searchsorted(tokens, "right") - 1
        documents = []
        for token in tokens.tolist():
            page = self._page_at(token)
            documents.append(self.pages.edges[page] + bisect_right(_page(self, page), token) - 1)
        return np.array(documents, np.int64)

    def starts_within(self, starts: Indices, lengths: Indices) -> tuple[Indices, Indices]:
        """Return for each document that begins in some runs of tokens: its run, and its offset."""
        whole = self._whole(starts)
        if whole is not None:
            firsts = whole.searchsorted(starts)
            counts = whole.searchsorted(starts + lengths) - firsts
            tokens = whole[Runs(firsts, counts).numbers()]
        else:
            runs = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
            each = [self._starts_between(start, stop) for start, stop in runs]
            counts = np.array([len(some) for some in each], np.int64)
            tokens = np.fromiter(chain.from_iterable(each), np.int64)
        owners = np.arange(len(starts)).repeat(counts)
        return owners, tokens - starts[owners]

    def _whole(self, lookups: Indices) -> Indices | None:
        """Return all pages as one array, once they have been asked for as often as they are many.

        A few array operations then serve a batch. Until then, and for big files, pages are cheaper.
        """
        if self.edges is not None or is_scan(lookups):
            return self.edges
        self._scattered += len(lookups)
        if self._scattered < len(self.pages):
            return None
        if self.pages.total + sum(_whole_sizes) > _WHOLE_DOCUMENTS:
            self._scattered = 0
            return None
        pages = [self.read_page(page)[:-1] for page in range(len(self.pages))]
        self.edges = np.concatenate([*pages, [self.tokens]])
        _whole_sizes.append(self.pages.total)
        weakref.finalize(self, _whole_sizes.remove, self.pages.total)
        return self.edges

    def _starts_between(self, start: int, stop: int) -> list[int]:
        starts: list[int] = []
        page = self._page_at(start)
        while start < stop:
            edges = _page(self, page)
            starts += edges[bisect_left(edges, start) : bisect_left(edges, stop)]
            if edges[-1] >= stop:
                break
            page += 1
        return starts

    def _page_at(self, token: int) -> int:
        return bisect_right(range(len(self.pages)), token, key=partial(_first_token, self)) - 1


class ListedIndex(DocumentIndex):
    """The first token of each document and then the end of the last, held in memory."""

    def __init__(self, edges: Indices) -> None:
        self._edges, self.tokens = edges, int(edges[-1])
        self.pages = self.even_pages(len(edges) - 1)
        self.stamp = digest_in_parts([edges.tobytes()])

    def first_token(self, page: int) -> int:
        return int(self._edges[self.pages.edges[page]])

    def read_page(self, page: int) -> Indices:
        return self._edges[self.pages.edges[page] : self.pages.edges[page + 1] + 1]


@lru_cache(maxsize=_CACHED_PAGES)
def _page(index: DocumentIndex, page: int) -> Sequence[int]:
    return index.read_page(page).data  # one item of a memoryview is read faster than of an array


@lru_cache(maxsize=16 * _CACHED_PAGES)
def _first_token(index: DocumentIndex, page: int) -> int:
    return index.first_token(page)


class IdFile(NamedTuple):
    """Ids of one type, from `offset` to the end of a file."""

    file: PlainFile
    dtype: np.dtype[np.integer]
    offset: int = 0

    @property
    def tokens(self) -> int:
        return (self.file.size - self.offset) // self.dtype.itemsize

    def read(self, runs: Runs) -> Array:
        size = self.dtype.itemsize
        offsets, sizes = runs.starts * size + self.offset, runs.lengths * size
        return self.file.ranges(offsets.tolist(), sizes.tolist(), self.dtype)

    def span(self, start: int, most: int) -> Array:
        """Return up to `most` ids from `start` on."""
        return self.read(Runs(np.array([start]), np.array([min(most, self.tokens - start)])))

    def expect_tokens(self, tokens: int, counted_by: str) -> "IdFile":
        """Return this, if the file ends with so many ids."""
        expected = self.offset + tokens * self.dtype.itemsize
        if self.file.size != expected:
            raise StoreError(
                f"{self.file.shown} has {self.file.size:,} bytes, and {counted_by} describes "
                f"{expected:,}, for {tokens:,} tokens. It is cut short, or they do not belong "
                f"together. {REPAIR}"
            )
        return self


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

    def shard_hashes(self) -> list[str]:
        """The fingerprint is of only some of the bytes, so the files' times of change count too."""
        stamps = [ids.file.stamp for ids in (self.ids, self.loss_mask) if ids]
        name = digest(self.fingerprint, self.index.stamp, stamps)
        return [f"{name}-{first}" for first in self.shards.edges[:-1].tolist()]

    def decode(self, ids: Sequence[int]) -> str:
        if self.tokenizer is None:
            raise UsageError(f"{self.path} names no tokenizer. Open it with tokenizer=.")
        return self.tokenizer.decode(ids)

    def tokenizer_files(self) -> dict[str, bytes]:
        return saved_files(self.tokenizer.loaded, None) if self.tokenizer else {}

    def info(self) -> Json:
        return super().info() | {
            "format": self.format_name,
            "checksums": False,
            "bytes": self.ids.file.size,
        }

    def verify(self) -> None:
        """Read the whole index and every id. An id that changed into another cannot be seen."""
        check_all([self.index.verify, self._verify_ids], REPAIR)

    def origins(self, first: int, stop: int) -> Origins:
        return Origins(np.arange(first, stop), np.arange(first, stop) + 1)

    def keeps(self, mark: str) -> bool:
        return mark == LINE

    def read(self, indices: Indices, fields: Fields) -> Samples:
        sequences = (self.read_runs(self.index.spans(indices)),) if fields.tokens else ()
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
        merged = runs.merged()
        if edges is not None and not self.loss_mask:
            descriptor = file.open()
            source = OpenIds(descriptor.number, offset, dtype, self._id_limit, edges)
            tokens = kernel.loops.read_ids(source, merged)
            file.expect_unchanged(descriptor)
        ids, flags, _ = self._read_runs(merged) if tokens is None else tokens
        return Tokens(ids.astype(self._id_type, copy=False), flags, runs.lengths)

    def _read_runs(self, runs: Runs) -> Tokens:
        ids = self._checked_ids(runs)
        flags = np.full(len(ids), TARGET, np.uint8)
        if self.loss_mask:
            flags *= self.loss_mask.read(runs) != 0
        owners, offsets = self.index.starts_within(*runs)
        flags[firsts_of(runs.lengths)[owners] + offsets] |= START
        return Tokens(ids, flags, runs.lengths)

    def _checked_ids(self, runs: Runs) -> Array:
        ids = self.ids.read(runs)
        has_negative = ids.dtype.kind == "i" and ids.min(initial=0) < 0
        if not has_negative and int(ids.max(initial=0)) < self._id_limit:
            return ids
        place = int(ids.argmin() if has_negative else ids.argmax())
        token = int(runs.numbers()[place])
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

    def _verify_ids(self) -> None:
        for start in range(0, self.index.tokens, _VERIFY_TOKENS):
            length = min(_VERIFY_TOKENS, self.index.tokens - start)
            self._checked_ids(Runs(np.array([start]), np.array([length])))


def _shards(index: DocumentIndex) -> tuple[Partition, Partition]:
    """Return the documents and the tokens of each shard. All have equally many pages."""
    count = min(len(index.pages), -(-index.tokens // SHARD_TOKENS))
    pages = [len(index.pages) * number // count for number in range(count)]
    documents = Partition(np.append(index.pages.edges[pages], index.pages.total))
    tokens = Partition(np.array([*map(index.first_token, pages), index.tokens]))
    if tokens.sizes.min() < 0:
        index.verify()  # which says what is wrong
    return documents, tokens
