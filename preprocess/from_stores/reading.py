"""Read a store's documents back into the form in which `prepare` passes them on."""

from collections.abc import Iterator, Sequence

import numpy as np

from h5store.format.samples import Fields, Samples
from h5store.format.tokens import START, Tokens
from h5store.hashing import Indices
from h5store.packing.rules import WRAPPED
from h5store.source import Source, documents_of

_BLOCK_TOKENS = 1 << 20
_BLOCK_DOCUMENTS_WITH_IMAGES = 64


def read_documents(
    store: Source, numbers: Indices, marks: Sequence[str], columns: Sequence[str]
) -> Iterator[tuple[Indices, Samples]]:
    """Yield the documents in blocks of a bounded size, each with its part of `numbers`.

    Marks that the store does not keep are left out.
    """
    ends = np.cumsum(store.lengths(numbers))
    kept = tuple(filter(documents_of(store, "prepare").keeps, marks))
    infos = {name: store.columns[name] for name in columns}
    fields = Fields(marks=kept, columns=infos, images=bool(store.schema.images))
    most = _BLOCK_DOCUMENTS_WITH_IMAGES if store.schema.images else len(numbers)
    first = 0
    while first < len(numbers):
        before = ends[first - 1] if first else 0
        stop = min(int(ends.searchsorted(before + _BLOCK_TOKENS)) + 1, first + most)
        documents = store.read(numbers[first:stop], fields)
        sequences = (one._replace(ids=one.ids.astype(np.uint32)) for one in documents.sequences)
        yield numbers[first:stop], documents._replace(sequences=tuple(sequences))
        first = stop


def read_concat_rows(store: Source, first: int, stop: int) -> Iterator[Samples]:
    """Yield the documents in some `concat` rows, which start and end with a whole document."""
    assert store.width and store.manifest
    [width] = store.width
    # Only text was given special tokens, which truncation then keeps.
    wrapped = int(store.manifest.summary.get("identity", {}).get("task", "text") == "text")
    step = max(1, _BLOCK_TOKENS // width)
    held: list[Tokens] = []  # from the start of a document that may go on in the next rows
    lines: list[int] = []
    for start in range(first, stop, step):
        rows = range(start, min(start + step, stop))
        [tokens] = store.read(np.array(rows), Fields()).sequences
        held.append(Tokens(tokens.ids.astype(np.uint32), tokens.flags, np.zeros(0, int)))
        for row, flag in zip(rows, tokens.flags[tokens.starts].tolist(), strict=True):
            lines += store.origins(row, row + 1).lines.tolist()[0 if flag & START else 1 :]
        if rows.stop < stop and not (tokens.flags & START).any():
            continue
        ids, flags, _ = Tokens.join(held)
        edges = np.flatnonzero(flags & START)
        if rows.stop == stop:
            edges = np.append(edges, len(ids))
        end, count = edges[-1], len(edges) - 1
        held = [Tokens(ids[end:], flags[end:], np.zeros(0, int))]
        marks = {"line": np.array(lines[:count], np.int64), WRAPPED: np.full(count, wrapped)}
        lines = lines[count:]
        yield Samples((Tokens(ids[:end], flags[:end], np.diff(edges)),), marks, [], {})
