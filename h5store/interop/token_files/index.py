"""Where the documents of a token file start. It is read a page at a time, as it is needed."""

import weakref
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np

from h5store.format.runs import Runs, groups
from h5store.hashing import Indices

PAGE_DOCUMENTS = 1024
_CACHED_PAGES = 16_384  # of all files together: 128 MB
_WHOLE_DOCUMENTS = 1 << 24  # of all files together: 128 MB
_FEW = 256  # up to this many, a Python loop is faster than sorting by page

_whole_sizes: list[int] = []  # the documents of each index that is held whole


class DocumentIndex(ABC):
    """Pages of `PAGE_DOCUMENTS` documents each, unless a subclass cuts them otherwise."""

    documents: int
    tokens: int
    _scattered = 0  # how many documents or rows were looked up one by one
    edges: Indices | None = None  # of all documents, once the index is held whole

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_scattered": 0, "edges": None}

    @property
    def pages(self) -> int:
        return -(-self.documents // PAGE_DOCUMENTS)

    def first_document(self, page: int) -> int:
        return min(page * PAGE_DOCUMENTS, self.documents)

    def locate(self, documents: Indices) -> tuple[Indices, Indices]:
        """Return the page of each document, and its place there."""
        return np.divmod(documents, PAGE_DOCUMENTS)

    @abstractmethod
    def first_token(self, page: int) -> int: ...

    @abstractmethod
    def read_page(self, page: int) -> Indices:
        """Return the first token of each document and then the end of the last, checked."""

    def spans(self, documents: Indices) -> tuple[Indices, Indices]:
        """Return the first token and the length of each document."""
        whole = self._whole(len(documents))
        if whole is not None:
            starts = whole[documents]
            return starts, whole[documents + 1] - starts
        pages, places = self.locate(documents)
        starts, ends = np.empty((2, len(documents)), np.int64)
        if len(documents) <= _FEW:
            edges = [_page(self, page) for page in pages.tolist()]
            pairs = list(zip(edges, places.tolist(), strict=True))
            starts[:] = [some[place] for some, place in pairs]
            ends[:] = [some[place + 1] for some, place in pairs]
        else:
            for page, slots in groups(pages):
                some = np.asarray(_page(self, page))
                starts[slots], ends[slots] = some[places[slots]], some[places[slots] + 1]
        return starts, ends - starts

    def documents_at(self, tokens: Indices) -> Indices:
        whole = self._whole(len(tokens))
        if whole is not None:
            return whole.searchsorted(tokens, "right") - 1
        documents = []
        for token in tokens.tolist():
            page = self._page_at(token)
            documents.append(self.first_document(page) + bisect_right(_page(self, page), token) - 1)
        return np.array(documents, np.int64)

    def starts_within(self, starts: Indices, lengths: Indices) -> tuple[Indices, Indices]:
        """Return for each document that begins in some runs of tokens: its run, and its offset."""
        whole = self._whole(len(starts))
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

    def _whole(self, lookups: int) -> Indices | None:
        """Return all pages as one array, once they have been asked for as often as they are many.

        A few array operations then serve a batch. Until then, and for big files, pages are cheaper.
        """
        if self.edges is not None or lookups > _FEW:
            return self.edges
        self._scattered += lookups
        if self._scattered < self.pages:
            return None
        if self.documents + sum(_whole_sizes) > _WHOLE_DOCUMENTS:
            self._scattered = 0
            return None
        pages = [self.read_page(page)[:-1] for page in range(self.pages)]
        self.edges = np.concatenate([*pages, [self.tokens]])
        _whole_sizes.append(self.documents)
        weakref.finalize(self, _whole_sizes.remove, self.documents)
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
        pages = range(self.pages)
        return bisect_right(pages, token, key=lambda page: _first_token(self, page)) - 1


class ListedIndex(DocumentIndex):
    """The first token of each document and then the end of the last, held in memory."""

    def __init__(self, edges: Indices) -> None:
        self._edges, self.documents, self.tokens = edges, len(edges) - 1, int(edges[-1])

    def first_token(self, page: int) -> int:
        return int(self._edges[self.first_document(page)])

    def read_page(self, page: int) -> Indices:
        return self._edges[self.first_document(page) : self.first_document(page + 1) + 1]


@lru_cache(maxsize=_CACHED_PAGES)
def _page(index: DocumentIndex, page: int) -> Sequence[int]:
    return index.read_page(page).data  # one item of a memoryview is read faster than of an array


@lru_cache(maxsize=16 * _CACHED_PAGES)
def _first_token(index: DocumentIndex, page: int) -> int:
    return index.first_token(page)
