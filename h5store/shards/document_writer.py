"""Write documents as the shards of format 2."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import pairwise

import numpy as np
import xxhash
from numpy.typing import NDArray

from h5store.core.runs import Array, firsts_of
from h5store.core.samples import LABEL, START, Column, Samples, Tokens, unify_columns
from h5store.core.schema import ATTACHED, layout_of
from h5store.errors import DataError
from h5store.format import blocks
from h5store.format.directory import (
    DIRECTORY,
    FRAMES,
    INDEX,
    PAGE_ROWS,
    Directory,
    Table,
    page_rows,
    table_name,
)
from h5store.hashing import Indices, canonical, digest
from h5store.shards.output import SHARD_BYTES, Dataset, ShardWriter, Spools

_SHARD_DOCUMENTS = 1 << 24
_ZERO_BYTES = 1 << 20


class DocumentWriter(ShardWriter):
    """Its shards do not depend on how the documents are divided into calls.

    A shard ends with the document that brings it to `shard_tokens` tokens, to `shard_samples`
    documents, or to its limit of bytes in images. Without tokens, columns count as images do.
    """

    _marks: set[str] | None = None

    def write(self, samples: Samples) -> None:
        """Add documents. Every call has the same marks, and a column that one lacks is null."""
        if not samples.size:
            return
        tokens = sum((one.lengths for one in samples.sequences), np.zeros(samples.size, np.int64))
        self._check(samples, tokens)
        most_tokens = self._shard_tokens or SHARD_BYTES // self._block["input_ids"].base.itemsize
        token_edges, byte_edges = (
            np.append(0, sizes.cumsum()) for sizes in (tokens, _other_bytes(samples))
        )
        start = 0
        while start < samples.size:
            end_of_shard = min(
                int(token_edges.searchsorted(token_edges[start] + most_tokens - self._tokens)),
                int(byte_edges.searchsorted(byte_edges[start] + SHARD_BYTES - self._other_bytes)),
                start + (self._shard_samples or _SHARD_DOCUMENTS) - self._samples,
            )
            stop = min(end_of_shard, samples.size)
            is_whole = stop - start == samples.size
            with self._writing():
                self._add(samples if is_whole else samples.take(np.arange(start, stop)))
            self._other_bytes += int(byte_edges[stop] - byte_edges[start])
            if stop == end_of_shard:
                self.flush()
            start = stop

    def discard(self) -> None:
        super().discard()
        self._other_bytes = 0
        self._tables: dict[str, _TableWriter] = {}
        self._page_tokens: list[int] = []
        self._rest = Tokens.of([], [])  # the tokens of the unfinished block
        # Each kind of content has a hash of its own, so that the calls' sizes do not matter.
        self._hashes: dict[str, xxhash.xxh3_64] = defaultdict(xxhash.xxh3_64)

    @cached_property
    def _block(self) -> np.dtype[np.void]:
        return blocks.block_dtype(self._schema, blocks.block_tokens(self._compress))

    def _check(self, documents: Samples, tokens: Indices) -> None:
        """Refuse what cannot be stored, before any of it is written."""
        if self._marks is None:
            self._marks = set(documents.marks)
        assert self._marks == set(documents.marks), "every call must bring the same marks"
        id_type = self._block["input_ids"].base
        for sequence in documents.sequences:
            if sequence.ids.max(initial=0) > np.iinfo(id_type).max:
                raise DataError(f"The token id {sequence.ids.max()} does not fit in {id_type}.")
        infos = list(self.columns)
        for name, column in documents.columns.items():
            if any(name == field.name for field in self._schema.fields):
                raise DataError(f"The column {name!r} has the name of a field. Rename it.")
            infos.append(column.info(name, per_token=bool(documents.sequences)))
            if infos[-1].kind == "token" and column.counts is not None:
                wrong = column.valid & (column.counts != tokens)
                if wrong.any():
                    raise DataError(
                        f"The column {name!r} has {column.counts[wrong][0]:,} values for a "
                        f"document of {tokens[wrong][0]:,} tokens. It needs one for each token."
                    )
        self.columns = unify_columns(infos)

    def _add(self, documents: Samples) -> None:
        if documents.sequences:
            self._add_tokens(documents.sequences)
        for name, values in documents.marks.items():
            self._append(table_name("marks", name), values.astype(np.int64))
        if layout_of(self._schema).labelled:
            self._hash("labels", documents.marks[LABEL].astype("<i4"))
        if self._schema.images:
            attached = self._attach(documents.images or [()] * documents.size)
            self._hash("images", attached)
            self._append(ATTACHED, attached)
        for name, column in documents.columns.items():
            self._add_column(name, column)
        self._samples += documents.size

    def _finish_shard(self) -> None:
        shard_id = digest({name: hasher.hexdigest() for name, hasher in self._hashes.items()})
        self._add_blocks(self._rest.ids, self._rest.flags)
        sealed = self._spools.sealed("blocks", self._block, int(shard_id, 16))
        count, datasets = self._spools.size("blocks") // self._block.itemsize, {}
        if count and self._compress:
            self._add_frames(sealed)
            datasets["blocks"] = self._spools.dataset("compressed")
        elif count:
            datasets["blocks"] = Dataset((count,), self._block, sealed)
        if self._spools.size("attachments"):
            datasets["attachments"] = self._spools.dataset("attachments")
        tables, constants = {}, {}
        for name, table in sorted(self._tables.items()):
            table.fill_to(self._samples)
            if name.startswith(("marks.", "valid.")) and table.constant is not None:
                constants[name] = table.constant
            elif table.rows:
                tables[name], datasets[name] = table, table.dataset()

        def directory(offsets: Mapping[str, int]) -> tuple[str, bytes]:
            entries = {name: table.entry(offsets[name]) for name, table in tables.items()}
            listing = Directory(tables=entries, constants=constants, page_tokens=self._page_tokens)
            return DIRECTORY, canonical(listing.model_dump(mode="json"))

        # With the type of a block, plain h5py can make sense of a compressed one.
        named_types = {"block": self._block} if count else {}
        side = DIRECTORY, "attachments"
        self._write_shard(shard_id, datasets, "blocks", side, named_types, directory)

    def _add_tokens(self, sequences: tuple[Tokens, ...]) -> None:
        lengths = np.stack([sequence.lengths for sequence in sequences], axis=1)
        tokens = Tokens.join(sequences)
        if len(sequences) > 1:  # put each document's sequences side by side
            order = np.arange(lengths.size).reshape(len(sequences), -1).T.ravel()
            tokens = tokens.take(order)
        ids = tokens.ids.astype(self._block["input_ids"].base, copy=False)
        flags: NDArray[np.uint8] = tokens.flags & np.uint8(blocks.kept_flags(self._block) - START)
        flags[tokens.starts[tokens.lengths > 0]] |= START
        self._hash("ids", ids)
        self._hash("flags", flags)
        self._hash("lengths", lengths.astype("<i8"))

        starts = self._tokens + tokens.starts[:: len(sequences)]
        self._append(INDEX, np.column_stack([starts, lengths]))
        self._page_tokens += starts[-self._samples % PAGE_ROWS :: PAGE_ROWS].tolist()
        self._tokens += len(ids)

        ids = np.concatenate([self._rest.ids.astype(ids.dtype), ids])
        flags = np.concatenate([self._rest.flags, flags])
        used = len(ids) - len(ids) % self._block["input_ids"].shape[0]
        self._add_blocks(ids[:used], flags[:used])
        self._rest = self._rest._replace(ids=ids[used:].copy(), flags=flags[used:].copy())

    def _add_blocks(self, ids: Array, flags: NDArray[np.uint8]) -> None:
        [width] = self._block["input_ids"].shape
        lengths = np.minimum(np.arange(len(ids), 0, -width), width)
        filled = blocks.to_records(self._block, len(lengths), {"": Tokens(ids, flags, lengths)})
        self._spools.append("blocks", filled.view(np.uint8).data)

    def _add_frames(self, sealed: Iterable[memoryview]) -> None:
        for chunk in sealed:
            frames = blocks.compress(chunk, self._block.itemsize)
            start = self._spools.append("compressed", b"".join(frames))
            self._append(FRAMES, _spans(start, np.array([len(f) for f in frames])), ragged=True)

    def _add_column(self, name: str, column: Column) -> None:
        if column.valid.any() and column.values.dtype == object:
            column = column.encoded()
        if not self._schema.fields:  # without tokens, only the columns tell stores apart
            for part, values in column._asdict().items():
                if values is not None:
                    self._hash(f"{part} {name} {values.dtype.name}{list(values.shape[1:])}", values)
        self._append(table_name("valid", name), column.valid)
        if not column.valid.any():
            return
        if column.counts is None:
            self._append(table_name("values", name), column.values)
        else:
            start = self._append(table_name("values", name), column.values, ragged=True)
            self._append(table_name("spans", name), _spans(start, column.counts))

    def _append(self, name: str, values: Array, ragged: bool = False) -> int:
        """Add to a table, and return the number of the first new row.

        Unless it is `ragged`, it has a row a document, and the documents that it missed get zeros.
        """
        if name not in self._tables:
            self._tables[name] = _TableWriter(self._spools, name, values.shape[1:], ragged)
        table = self._tables[name]
        table.fill_to(self._samples)
        table.append(values)
        return table.rows - len(values)

    def _hash(self, name: str, values: Array) -> None:
        self._hashes[name].update(_bytes_of(values))


def _bytes_of(values: Array) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _spans(start: int, counts: Indices) -> Indices:
    return np.column_stack([start + firsts_of(counts), counts])


def _other_bytes(documents: Samples) -> Indices:
    """Return the size of what counts towards a shard's limit of bytes, for each document."""
    sizes = np.zeros(documents.size, np.int64)
    if documents.images:
        sizes += [sum(map(len, images)) for images in documents.images]
    if not documents.sequences:
        for values, _, counts in documents.columns.values():
            value_bytes = values.itemsize * math.prod(values.shape[1:])
            sizes += value_bytes if counts is None else value_bytes * counts
    return sizes


class _TableWriter:
    """Collects one table, whose type is settled only when the shard ends."""

    def __init__(self, spools: Spools, name: str, row_shape: tuple[int, ...], ragged: bool) -> None:
        self.rows = 0
        self._spools, self._name, self._row_shape, self._ragged = spools, name, row_shape, ragged
        self._types: dict[int, np.dtype[np.generic]] = {}  # by where each begins in the spool
        self._least, self._most = math.inf, -math.inf  # of its whole numbers

    def append(self, values: Array) -> None:
        if not len(values):
            return
        if values.dtype.kind != "f":
            self._least = min(self._least, int(values.min()))
            self._most = max(self._most, int(values.max()))
        offset = self._spools.append(self._name, _bytes_of(values))
        if not self.rows or values.dtype != next(reversed(self._types.values())):
            self._types[offset] = values.dtype
        self.rows += len(values)

    def fill_to(self, rows: int) -> None:
        """Add rows of zeros until the table has that many, unless it is ragged."""
        while self.rows < rows and not self._ragged:
            count = min(rows - self.rows, _ZERO_BYTES // math.prod(self._row_shape) or 1)
            self.append(np.zeros((count, *self._row_shape), bool))  # which widens no type

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The type that holds every value. For whole numbers, it is the narrowest."""
        common = np.result_type(*set(self._types.values()))
        if common.kind in "iu" and self._least >= 0:
            common = np.min_scalar_type(int(self._most))
        elif common.kind == "i":
            common = np.min_scalar_type(min(int(self._least), -int(self._most) - 1))
        return common.newbyteorder("<")

    @property
    def constant(self) -> int | None:
        """The one value of a table of whole numbers, if it has only one."""
        return int(self._least) if self._least == self._most else None

    def dataset(self) -> Dataset:
        return Dataset((self.rows, *self._row_shape), self.dtype, self._content())

    def _content(self) -> Iterator[memoryview]:
        dtype, parts = self.dtype, pairwise([*self._types, self._spools.size(self._name)])
        for (start, stop), spooled in zip(parts, self._types.values(), strict=True):
            for chunk in self._spools.replay(self._name, spooled.itemsize, start, stop):
                yield np.frombuffer(chunk, spooled).astype(dtype).view(np.uint8).data

    def entry(self, offset: int) -> Table:
        """Return what the shard's directory says of the table."""
        dtype = self.dtype
        row_bytes = math.prod(self._row_shape) * dtype.itemsize
        in_a_page = page_rows(self.rows, row_bytes, self._name == FRAMES or not self._ragged)
        return Table(
            offset=offset,
            dtype=dtype.name,
            shape=(self.rows, *self._row_shape),
            page_rows=in_a_page,
            checksums="".join(map(xxhash.xxh3_64_hexdigest, self._pages(in_a_page * row_bytes))),
        )

    def _pages(self, size: int) -> Iterator[bytes]:
        rest = b""
        for chunk in self._content():
            data = rest + chunk
            whole = len(data) - len(data) % size
            yield from (data[start : start + size] for start in range(0, whole, size))
            rest = data[whole:]
        if rest:
            yield rest
