"""Files of ids with no index, in which one id ends each document."""

import io
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.lib import format as npy

from h5store.core.runs import Mask, Partition
from h5store.errors import StoreError, UsageError
from h5store.hashing import Indices, digest
from h5store.interop.plain_file import PlainFile
from h5store.interop.token_files import datatrove, olmo
from h5store.interop.token_files.store import (
    REPAIR,
    DocumentIndex,
    IdFile,
    ListedIndex,
    TokenFileStore,
)
from h5store.tokenizer import NamedTokenizer

NO_EOS = -1  # each file is one document

# llm.c's header is 256 int32: a magic number, a version, and the count of tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_NPY_HEADER_BYTES = 16 << 10
_SCAN_TOKENS, _PROBE_TOKENS = 1 << 19, 4096
_LARGEST_VOCABULARY = 1 << 22


def open_flat(
    path: str,
    dtype: np.dtype[np.integer] | None,
    eos_id: int | None,
    tokenizer: NamedTokenizer | None,
) -> TokenFileStore:
    """Open a file of ids, with the loss mask that OLMo or datatrove wrote beside it."""
    file = PlainFile(path)
    llmc = _llmc_header(file)
    ids = llmc or _npy_header(file) or _bare_ids(file, dtype)
    if eos_id is None and tokenizer:
        eos_id = _llmc_delimiter(tokenizer) if llmc else tokenizer.info.eos_id
    loss_mask = _loss_mask(path, ids)
    index: DocumentIndex | None = None
    if eos_id == NO_EOS:
        index = ListedIndex(np.array([0, ids.tokens]))
    elif loss_mask:
        index = olmo.listed_documents(path, ids) or olmo.padded_rows(ids, loss_mask, eos_id)
    if index is None:
        if eos_id is None:
            raise UsageError(
                f"{path} does not say where its documents end. Pass the id that ends each as "
                "--eos-id."
            )
        index = EosIndex(ids, eos_id, comes_first=llmc is not None)
    details = [loss_mask.file.id] if loss_mask else []
    if llmc:
        details.append("delimiter first")
    fingerprint = digest("flat", file.id, ids.dtype.str, eos_id, index.pages.total, *details)
    return TokenFileStore(path, "flat", fingerprint, ids, index, tokenizer, loss_mask)


def _llmc_delimiter(tokenizer: NamedTokenizer) -> int | None:
    """llm.c starts a document with GPT-2's only special token, or with Llama 3's BOS."""
    bos_id: int | None = getattr(tokenizer.loaded, "bos_token_id", None)
    return tokenizer.info.eos_id if bos_id is None else bos_id


def _loss_mask(path: str, ids: IdFile) -> IdFile | None:
    mask_path = path + datatrove.LOSS_MASK if path.endswith(datatrove.IDS) else olmo.mask_of(path)
    if not mask_path or not os.path.exists(os.path.expanduser(mask_path)):
        return None
    file = PlainFile(mask_path)
    mask = _npy_header(file, kinds="biu") or IdFile(file, np.dtype("u1"))
    if mask.tokens != ids.tokens:
        raise StoreError(
            f"{file.shown} has {mask.tokens:,} values, and {ids.file.shown} has {ids.tokens:,} ids "
            f"if they are {ids.dtype.name}. Check --dtype, and that both files are whole."
        )
    return mask


def _bare_ids(file: PlainFile, dtype: np.dtype[np.integer] | None) -> IdFile:
    if dtype is None:
        raise UsageError(
            f"{file.shown} has no header or index that gives the type of its ids. Pass --dtype: "
            "nanoGPT writes uint16, and OLMo uint16 or uint32."
        )
    if file.size % dtype.itemsize:
        raise StoreError(
            f"{file.shown} has {file.size:,} bytes, so it is cut short or does not hold "
            f"{dtype.name}."
        )
    ids = IdFile(file, dtype)
    _check_width(ids)
    return ids


def _check_width(ids: IdFile) -> None:
    """Read too narrow, every second id is a high half and nearly 0. Too wide, ids are huge."""
    first = ids.span(0, _PROBE_TOKENS)
    if len(first) >= 8 and first[1::2].max() < 8 < first[::2].max():
        raise UsageError(
            f"Every second id at the start of {ids.file.shown} is nearly 0, so its ids are wider "
            f"than {ids.dtype.name}. Pass --dtype uint{16 * min(ids.dtype.itemsize, 4)}."
        )
    if first.max(initial=0) >= _LARGEST_VOCABULARY:
        raise UsageError(
            f"Read as {ids.dtype.name}, {ids.file.shown} has the id {first.max():,}, beyond any "
            f"vocabulary, so its ids are narrower. Pass --dtype uint{4 * ids.dtype.itemsize}."
        )


def _npy_header(file: PlainFile, kinds: str = "iu") -> IdFile | None:
    header = io.BytesIO(file.head(_NPY_HEADER_BYTES))
    if not header.getvalue().startswith(npy.MAGIC_PREFIX):
        return None
    try:
        major, _ = npy.read_magic(header)
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, _, dtype = read(header)
    except Exception as error:  # numpy's parser raises several kinds
        raise StoreError(f"The header of {file.shown} is damaged: {error}. {REPAIR}") from None
    if len(shape) != 1 or dtype.kind not in kinds:
        raise StoreError(
            f"{file.shown} holds {dtype.name} in the shape {shape}. Only one flat run of token ids "
            "can be imported."
        )
    return IdFile(file, dtype, header.tell()).expect_tokens(shape[0], "its header")


def _llmc_header(file: PlainFile) -> IdFile | None:
    if file.size < 12:
        return None
    magic, version, tokens = struct.unpack("<3I", file.head(12))
    if all(magic != known for known, _ in _LLMC_DTYPES):
        return None
    if (magic, version) not in _LLMC_DTYPES:
        raise StoreError(f"{file.shown} has an llm.c header of the unknown version {version}.")
    ids = IdFile(file, np.dtype(_LLMC_DTYPES[magic, version]), _LLMC_HEADER_BYTES)
    return ids.expect_tokens(tokens, "its header")


class EosIndex(DocumentIndex):
    """A page holds the documents that end in one block of the file.

    Opening reads the file once and keeps two numbers a block, so the index is small to send to
    workers. Each finds the ends again in the blocks that it reads.
    """

    def __init__(self, ids: IdFile, eos_id: int, comes_first: bool) -> None:
        """With `comes_first`, the id starts a document, and so the one before it ends there."""
        if eos_id > np.iinfo(ids.dtype).max:
            raise UsageError(
                f"{ids.file.shown} holds {ids.dtype.name}, which cannot hold the EOS id {eos_id}."
            )
        self._ids, self.eos_id, self.tokens = ids, eos_id, ids.tokens
        self._shift = int(comes_first)
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            blocks = list(threads.map(self._count, range(0, self.tokens, _SCAN_TOKENS)))
        counts = [count for count, _ in blocks if count]
        ends = [0, *(end for count, end in blocks if count)]
        self.has_eos = bool(counts) or eos_id in ids.span(0, 1)
        self.ends_with_eos = ends[-1] == self.tokens
        if not self.ends_with_eos:  # the rest is a document too
            counts.append(1)
            ends.append(self.tokens)
        self.pages, self._first_tokens = Partition.of(counts), np.array(ends)

    def first_token(self, page: int) -> int:
        return int(self._first_tokens[page])

    def read_page(self, page: int) -> Indices:
        start, stop = self.first_token(page), self.first_token(page + 1)
        if page == len(self.pages) - 1 and not self.ends_with_eos:
            return np.array([start, stop])
        block = (stop - 1) // _SCAN_TOKENS * _SCAN_TOKENS
        ends = block + 1 + np.flatnonzero(self._is_last(block))
        count = self.pages.edges[page + 1] - self.pages.edges[page]
        if len(ends) != count or ends[-1] != stop:
            raise StoreError(f"{self._ids.file.shown} has changed since it was opened.")
        return np.append(start, ends)

    def _count(self, block: int) -> tuple[int, int]:
        """Return how many documents end in a block, and where the last of them ends."""
        places = np.flatnonzero(self._is_last(block))
        return len(places), block + 1 + int(places.max(initial=0))

    def _is_last(self, block: int) -> Mask:
        """Say for each token of a block whether a document ends with it."""
        is_last: Mask = self._ids.span(block + self._shift, _SCAN_TOKENS) == self.eos_id
        return is_last
