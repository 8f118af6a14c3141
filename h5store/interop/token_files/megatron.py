"""Megatron's pair of files: NAME.bin holds the ids, and NAME.idx says where documents lie."""

import os
import struct

import numpy as np

from h5store.errors import StoreError
from h5store.hashing import Indices, digest
from h5store.interop.plain_file import PlainFile
from h5store.interop.token_files.store import REPAIR, DocumentIndex, IdFile, TokenFileStore
from h5store.tokenizer import NamedTokenizer

INDEX, IDS = ".idx", ".bin"
MAGIC, VERSION = b"MMIDIDX\0\0", 1
# The magic, the version, the type's code, and how many sequences and document indices follow
HEADER = struct.Struct("<9sQBQQ")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats


def index_paths(path: str) -> list[str]:
    """Return the index, if a path names one: as either file, or as their shared prefix."""
    candidates = path.removesuffix(INDEX) + INDEX, path.removesuffix(IDS) + INDEX
    return [index for index in candidates if os.path.isfile(os.path.expanduser(index))][:1]


def is_empty(index_path: str) -> bool:
    """Whether a pair holds nothing, as that of a task which got no documents does."""
    _, sequences, _ = _header(PlainFile(index_path))
    return not sequences and not PlainFile(index_path.removesuffix(INDEX) + IDS).size


def open_megatron(index_path: str, tokenizer: NamedTokenizer | None) -> TokenFileStore:
    index = MegatronIndex(PlainFile(index_path))
    ids = IdFile(PlainFile(index_path.removesuffix(INDEX) + IDS), index.dtype)
    ids.expect_tokens(index.tokens, index.file.shown)
    fingerprint = digest("megatron", index.file.id, ids.file.id)
    return TokenFileStore(index_path, "megatron", fingerprint, ids, index, tokenizer)


class MegatronIndex(DocumentIndex):
    """After the header: the length of each sequence, its byte in the .bin, and each document's
    first sequence with the number of sequences last."""

    def __init__(self, file: PlainFile) -> None:
        self.file, self.stamp = file, file.stamp
        self.dtype, self._sequences, indices = _header(file)
        self._pointers_at = HEADER.size + 4 * self._sequences
        self._indices_at = self._pointers_at + 8 * self._sequences
        size = self._indices_at + 8 * indices
        if self._sequences and file.size == size + self._sequences:
            raise StoreError(
                f"{file.shown} gives each sequence a mode, as multimodal data does. "
                "h5store reads only Megatron's files of text."
            )
        if file.size != size:
            raise self._damaged(f"it has {file.size:,} bytes, and its header describes {size:,}")
        if not self._sequences:
            raise StoreError(f"{file.shown} holds no tokens.")
        # A writer that never ends a document leaves only the first index.
        self._grouped = indices > 1
        self.pages = self.even_pages(indices - 1 if self._grouped else self._sequences)
        first, last = (self._first_sequences(document, 1)[0] for document in (0, self.pages.total))
        if first != 0 or last != self._sequences:
            raise self._damaged(
                f"its documents hold sequences {first:,} to {last:,} of {self._sequences:,}"
            )
        self.tokens = int(self._sequence_edges(self._sequences - 1, self._sequences)[-1])
        self.read_page(0)

    def first_token(self, page: int) -> int:
        sequence = int(self._first_sequences(int(self.pages.edges[page]), 1)[0])
        return int(self._sequence_edges(sequence, sequence)[0])

    def read_page(self, page: int) -> Indices:
        first, stop = self.pages.edges[page : page + 2].tolist()
        sequences = self._first_sequences(first, stop - first + 1)
        if (np.diff(sequences) < 0).any():
            raise self._damaged(f"documents {first + 1:,} to {stop:,} are out of order")
        edges = self._sequence_edges(int(sequences[0]), int(sequences[-1]))
        if edges[-1] > self.tokens:
            raise self._damaged(f"document {stop:,} ends after the last token")
        starts: Indices = edges[sequences - sequences[0]]
        return starts

    def _first_sequences(self, document: int, count: int) -> Indices:
        if not self._grouped:
            return np.arange(document, document + count)
        sequences = self.file.array(self._indices_at + 8 * document, count, "<i8")
        if sequences.min() < 0 or sequences.max() > self._sequences:
            raise self._damaged(f"documents from {document + 1:,} on name sequences that it lacks")
        return sequences

    def _sequence_edges(self, first: int, last: int) -> Indices:
        """Return the first token of the sequences `first` to `last`. The last may be the end."""
        # The sequences before and after are read too, so that every length and pointer that is
        # used is checked against another.
        start, stop = max(first - 1, 0), min(last + 1, self._sequences)
        lengths = self.file.array(HEADER.size + 4 * start, stop - start, "<i4")
        pointers = self.file.array(self._pointers_at + 8 * start, stop - start, "<i8")
        edges = np.append(0, np.cumsum(lengths, dtype=np.int64))
        if start:
            edges += max(0, pointers[0] // self.dtype.itemsize)
        wrong = (pointers != edges[:-1] * self.dtype.itemsize) | (lengths < 0)
        if wrong.any():
            sequence = start + int(wrong.argmax())
            raise self._damaged(f"sequence {sequence:,} does not start where the one before ends")
        return edges[first - start : last - start + 1]

    def _damaged(self, problem: str) -> StoreError:
        return StoreError(f"{self.file.shown} is damaged: {problem}. {REPAIR}")


def _header(file: PlainFile) -> tuple[np.dtype[np.integer], int, int]:
    data = file.head(HEADER.size)
    if len(data) < HEADER.size or not data.startswith(MAGIC):
        raise StoreError(f"{file.shown} does not start as Megatron's index files do.")
    _, version, code, sequences, indices = HEADER.unpack(data)
    if version != VERSION:
        raise StoreError(f"{file.shown} has version {version}, and h5store reads {VERSION}.")
    if code not in DTYPES:
        raise StoreError(f"{file.shown} has the type code {code}, which is no type of token ids.")
    return np.dtype(DTYPES[code]), sequences, indices
