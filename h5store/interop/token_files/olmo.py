"""OLMo's fine-tuning data: raw ids, with a loss mask of one byte a token beside them."""

import csv
import gzip
import os
import re
import zlib

import numpy as np

from h5store.errors import StoreError
from h5store.interop.token_files.store import REPAIR, IdFile, ListedIndex

_IDS = re.compile(r"(input|token)_ids(?=[^/]*\.npy$)")
_MASK = re.compile(r"(labels?|loss)_mask(?=[^/]*\.npy$)")
_TABLE = ".csv.gz"
_PROBE_TOKENS = 1 << 22


def mask_of(path: str) -> str | None:
    """Return the mask beside a file of ids, as label_mask.npy lies beside input_ids.npy."""
    if not _IDS.search(path):
        return None
    return _existing([_IDS.sub(word, path) for word in ("label_mask", "labels_mask", "loss_mask")])


def ids_of(path: str) -> str:
    """Return the file of ids to which a mask or a table belongs. Any other path is returned."""
    if path.endswith(_TABLE):
        return _existing([path.removesuffix(_TABLE) + ".npy"]) or path
    if not _MASK.search(path):
        return path
    ids = _existing([_MASK.sub(word, path) for word in ("input_ids", "token_ids")])
    if ids is None:
        raise StoreError(f"{path} is a loss mask, and its ids are not beside it. Copy them too.")
    return ids


def listed_documents(path: str, ids: IdFile) -> ListedIndex | None:
    """Read the table of starts and ends, if there is one. A chat has an EOS after each reply."""
    table = _existing([path.removesuffix(".npy") + _TABLE])
    if table is None:
        return None
    try:
        with gzip.open(os.path.expanduser(table), "rt") as file:
            spans = np.array([row[:2] for row in csv.reader(file)], np.int64).reshape(-1, 2)
    except (OSError, EOFError, ValueError, OverflowError, csv.Error, zlib.error) as error:
        raise StoreError(f"{table} is damaged: {error}. {REPAIR}") from None
    edges = np.append(spans[:, 0], ids.tokens)
    if edges[0] or (edges[1:] != spans[:, 1]).any() or (np.diff(edges) < 0).any():
        raise StoreError(f"{table} does not cover the {ids.tokens:,} tokens of {path}. {REPAIR}")
    return ListedIndex(edges)


def padded_rows(ids: IdFile, loss_mask: IdFile, eos_id: int | None) -> ListedIndex | None:
    """Make each row a document, where examples were cut or padded to one length.

    Padding is a masked id that repeats after an EOS. It ends where a row does, so the rows' length
    divides all such places. Cut at the EOS, an example would start with another's padding.
    """
    head, masked = ids.span(0, _PROBE_TOKENS), loss_mask.span(0, _PROBE_TOKENS) == 0
    repeats = masked[1:] & masked[:-1] & (head[1:] == head[:-1])
    firsts = np.flatnonzero((head[:-2] == eos_id) & ~masked[:-2] & repeats[1:]) + 1
    changes = np.flatnonzero(np.diff(head)) + 1
    if len(head) == ids.tokens:
        changes = np.append(changes, ids.tokens)
    firsts = firsts[firsts < changes.max(initial=0)]  # padding may go on after what was read
    if not len(firsts):
        return None
    ends = changes[changes.searchsorted(firsts, "right")]
    width = int(np.gcd.reduce(np.append(ends, ids.tokens)))
    if (ends - firsts >= width).any():  # no row is all padding, so these are not rows
        return None
    return ListedIndex(np.arange(0, ids.tokens + 1, width))


def _existing(paths: list[str]) -> str | None:
    return next((path for path in paths if os.path.isfile(os.path.expanduser(path))), None)
