"""The kernel in numpy. It is the oracle of the compiled one, and says what each function does.

A function that returns None has left the work to its caller, who opens files and
reports damage. Here the reads always do.
"""

from bisect import bisect_left, insort
from functools import lru_cache

import numpy as np

from h5store.core.runs import Runs, pad_runs
from h5store.core.samples import FLAG_OF, START, TARGET, Tokens
from h5store.core.schema import IGNORE
from h5store.format.blocks import Records
from h5store.hashing import Indices
from h5store.kernel.arguments import OpenIds, OpenShards, RowForm, Rows

# That read local files ahead of a loader. Each of these many short calls would hand the GIL to
# another thread, which costs more than the threads gain.
READING_THREADS = 0


def read_blocks(shards: OpenShards, dtype: np.dtype[np.void], blocks: Indices) -> Records | None:
    """Return checked blocks by their numbers."""
    return None


def read_runs(shards: OpenShards, dtype: np.dtype[np.void], runs: Runs) -> Tokens | None:
    """Return checked runs of tokens. A run ends where a block's padding begins."""
    return None


def read_ids(file: OpenIds, runs: Runs) -> Tokens | None:
    """Return runs of a file's ids, as targets."""
    return None


def unpack(blocks: Records, prefix: str, runs: Runs) -> Tokens:
    """Return runs of the tokens that blocks hold, end to end, in the fields with a prefix."""
    ids = blocks[f"{prefix}input_ids"]
    flags = None
    for name, flag in FLAG_OF.items():
        if prefix + name in (blocks.dtype.names or ()):
            bits = np.unpackbits(blocks[prefix + name], -1, ids.shape[1])
            bits = bits if flag == 1 else np.multiply(bits, np.uint8(flag), out=bits)
            flags = bits if flags is None else np.bitwise_or(flags, bits, out=flags)
    if flags is None:
        flags = np.zeros(ids.shape, np.uint8)
    # A copy of a field is several times faster than its `ravel`.
    tokens = Tokens(ids.copy().ravel(), flags.ravel(), np.full(len(ids), ids.shape[1]))
    is_whole = runs.lengths.sum() == ids.size and np.array_equal(runs.starts, tokens.starts)
    return tokens if is_whole else tokens.runs(*runs)


def build_batch(tokens: Tokens, form: RowForm) -> Rows:
    """Return the arrays of a batch that has a row for each sequence, or one for all."""
    ids, flags, lengths = tokens
    starts = tokens.starts[lengths > 0]
    deciding = TARGET | START if form.isolated else TARGET  # no document predicts the next one
    context = (flags & deciding) != TARGET
    if form.isolated or form.shifted:
        context[starts] = True
    labels = (np.roll(ids, -1) if form.shifted else ids).astype(np.int64)
    labels[np.roll(context, -1) if form.shifted else context] = IGNORE
    if lengths.max(initial=0) > form.width:
        kept = Runs(tokens.starts, np.minimum(lengths, form.width))
        (ids, labels, flags), lengths = kept.take_each(ids, labels, flags), kept.lengths

    def laid_out(values: Indices, padding: int) -> Indices:
        if not form.padded:
            return values[None]
        if len(values) == len(lengths) * form.width:
            return values.reshape(len(lengths), form.width)
        return pad_runs(values, lengths, form.width, padding, form.left)

    rows = Rows(laid_out(ids.astype(np.int64), form.pad_id), laid_out(labels, IGNORE), None, None)
    if form.shifted:
        rows = rows._replace(mask=(rows.labels != IGNORE).astype(np.int64))
    elif not form.isolated:
        rows = rows._replace(mask=laid_out(np.ones(len(ids), np.int64), 0))
    if form.isolated:
        return _isolated(rows, Tokens(ids, flags, lengths), form)
    if form.padded and form.shifted:
        return rows._replace(positions=np.tile(np.arange(form.width), (len(lengths), 1)))
    if form.left or form.shifted:
        return rows._replace(positions=laid_out(Runs(0 * lengths, lengths).numbers(), 0))
    return rows


def _isolated(rows: Rows, tokens: Tokens, form: RowForm) -> Rows:
    """Count positions from 0 in each document, and in each row's padding."""
    lengths, starts, size = tokens.lengths, tokens.starts, rows.ids.size
    firsts = starts  # where each sequence begins in the flattened batch
    seams = [firsts]
    if form.padded:
        row_starts = np.arange(len(lengths)) * form.width
        firsts = row_starts + (form.width - lengths) * form.left
        seams = [row_starts, firsts, firsts + lengths]
    begins = np.flatnonzero((tokens.flags & START) != 0)
    begins += (firsts - starts)[starts.searchsorted(begins, "right") - 1]
    edges = np.sort(np.concatenate([*seams, begins, [size]]))
    edges = edges[np.append(True, edges[1:] != edges[:-1])]
    sizes = np.diff(edges)
    longest, documents = int(sizes.max(initial=0)), None
    if not form.padded:
        documents = np.arange(len(sizes), dtype=np.int32).repeat(sizes)[None]
    positions = edges[:-1].repeat(sizes)
    np.subtract(_places(size), positions, out=positions)
    return rows._replace(
        positions=positions.reshape(rows.ids.shape),
        edges=edges.astype(np.int32),
        longest=longest,
        documents=documents,
    )


@lru_cache(maxsize=1)
def _places(size: int) -> Indices:
    """Batches of rows all have one size, and counting is slower than subtracting."""
    return np.arange(size)


def best_fit(lengths: Indices, longest_first: Indices, width: int) -> tuple[Indices, Indices]:
    """Put each document in turn in the fullest row with room for it.

    Of equally full rows, the last to get so is taken. Return the documents in the order of their
    rows, and how many each row has. Rows, and the documents in each, go by input order.
    """
    rooms: list[int] = []  # distinct and ascending
    rows_with: dict[int, list[int]] = {}
    assigned, opened = [], 0
    for length in lengths[longest_first].tolist():
        place = bisect_left(rooms, length)
        if place == len(rooms):
            row, room = opened, width
            opened += 1
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place], rows_with[room]
        assigned.append(row)
        room -= length
        if room in rows_with:
            rows_with[room].append(row)
        elif room:
            insort(rooms, room)
            rows_with[room] = [row]
    row_of = np.empty(len(lengths), np.int64)
    row_of[longest_first] = assigned
    _, first_document, counts = np.unique(row_of, return_index=True, return_counts=True)
    return np.argsort(first_document[row_of], kind="stable"), counts[np.argsort(first_document)]
