"""datatrove's files: NAME.ds holds the ids, and NAME.ds.index the end of each document."""

import os

import numpy as np

from h5store.errors import StoreError
from h5store.hashing import Indices, digest
from h5store.interop.plain_file import PlainFile
from h5store.interop.token_files.store import REPAIR, DocumentIndex, IdFile, TokenFileStore
from h5store.storage.folder import Folder
from h5store.tokenizer import NamedTokenizer

IDS, INDEX, LOSS_MASK, METADATA = ".ds", ".index", ".loss", ".metadata"


def has_index(path: str) -> bool:
    return path.endswith(IDS) and os.path.isfile(os.path.expanduser(path + INDEX))


def open_datatrove(path: str, tokenizer: NamedTokenizer | None) -> TokenFileStore:
    file, index = PlainFile(path), DatatroveIndex(PlainFile(path + INDEX))
    id_bytes = stated_id_bytes(path) or (4 if file.size > 2 * index.tokens else 2)
    ids = IdFile(file, np.dtype(f"<u{id_bytes}")).expect_tokens(index.tokens, index.file.shown)
    files, loss_mask = [file, index.file], None
    if os.path.exists(os.path.expanduser(path + LOSS_MASK)):
        loss_mask = IdFile(PlainFile(path + LOSS_MASK), np.dtype("u1"))
        loss_mask.expect_tokens(index.tokens, index.file.shown)
        files.append(loss_mask.file)
    fingerprint = digest("datatrove", [one.id for one in files])
    return TokenFileStore(path, "datatrove", fingerprint, ids, index, tokenizer, loss_mask)


def stated_id_bytes(path: str) -> int | None:
    """Return the size of an id by the metadata, which starts with a line such as `gpt2|2`."""
    parent, name = os.path.split(path)
    first_line = (Folder(parent or os.curdir).read(name + METADATA) or b"").partition(b"\n")[0]
    return {b"|2": 2, b"|4": 4}.get(first_line[-2:])


class DatatroveIndex(DocumentIndex):
    def __init__(self, file: PlainFile) -> None:
        self.file, self.stamp, self.pages = file, file.stamp, self.even_pages(file.size // 8)
        if file.size % 8:
            raise StoreError(f"{file.shown} is cut short. {REPAIR}")
        self.tokens = self._end_of(self.pages.total)
        if self.tokens <= 0:
            raise StoreError(f"{file.shown} describes no tokens.")

    def first_token(self, page: int) -> int:
        return self._end_of(int(self.pages.edges[page]))

    def read_page(self, page: int) -> Indices:
        first, stop = self.pages.edges[page : page + 2].tolist()
        edges = np.append(self._end_of(first), self.file.array(8 * first, stop - first, "<i8"))
        if edges[0] < 0 or edges[-1] > self.tokens or (np.diff(edges) < 0).any():
            raise StoreError(
                f"{self.file.shown} is damaged: documents {first + 1:,} to {stop:,} are out of "
                f"order. {REPAIR}"
            )
        return edges

    def _end_of(self, documents: int) -> int:
        """Return where the first so many documents end."""
        return int(self.file.array(8 * (documents - 1), 1, "<i8")[0]) if documents else 0
