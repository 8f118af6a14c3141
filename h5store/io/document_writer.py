"""Write documents as the shards of format 2."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from h5store.errors import DataError
from h5store.format import attachments, blocks
from h5store.format.columns import Column, unify_columns
from h5store.format.directory import DIRECTORY, FRAMES, INDEX, PAGE_ROWS, Directory, table_name
from h5store.format.layouts import layout_of
from h5store.format.samples import Samples
from h5store.format.schema import ATTACHED, ColumnInfo, Schema
from h5store.format.tokens import START, Tokens
from h5store.hashing import Indices, canonical, digest
from h5store.io.folder import Folder
from h5store.io.hdf5_layout import Datasets, HDF5Layout
from h5store.io.shard_output import ShardOutput, file_attributes
from h5store.io.shard_writer import SHARD_BYTES
from h5store.io.table_writer import TableWriter

_SHARD_DOCUMENTS = 1 << 24


class DocumentWriter:
    """Writes one task's shards, which do not depend on how the documents are divided into calls.

    A shard ends with the document that brings it to `shard_tokens` tokens, to `shard_documents`
    documents, or to its limit of bytes in images. Without tokens, columns count as images do.
    """

    def __init__(
        self,
        folder: Folder,
        schema: Schema,
        compress: bool = False,
        task: int = 0,
        shard_tokens: int | None = None,
        shard_documents: int | None = None,
    ) -> None:
        self.columns: tuple[ColumnInfo, ...] = ()  # of all that was written
        self._output = ShardOutput(folder, task)
        self.shards = self._output.shards
        self._schema, self._compress = schema, compress
        self._block = blocks.block_dtype(schema, blocks.block_tokens(compress))
        self._shard_tokens = shard_tokens or SHARD_BYTES // self._block["input_ids"].base.itemsize
        self._shard_documents = shard_documents or _SHARD_DOCUMENTS
        self._marks: set[str] | None = None
        self.discard()

    def write(self, documents: Samples) -> None:
        """Add documents. Every call has the same marks, and a column that one lacks is null."""
        if not documents.size:
            return
        tokens = sum((t.lengths for t in documents.sequences), np.zeros(documents.size, np.int64))
        self._check(documents, tokens)
        token_ends, byte_ends = np.cumsum(tokens), np.cumsum(_other_bytes(documents))
        start = tokens_before = bytes_before = 0
        while start < documents.size:
            draft = self._draft
            last = min(
                int(token_ends.searchsorted(tokens_before + self._shard_tokens - draft.tokens)),
                int(byte_ends.searchsorted(bytes_before + SHARD_BYTES - draft.other_bytes)),
                start + self._shard_documents - draft.documents - 1,
            )
            stop = min(last + 1, documents.size)
            whole = stop - start == documents.size
            with self._output.writing():
                draft.add(documents if whole else documents.take(np.arange(start, stop)))
            draft.other_bytes += int(byte_ends[stop - 1]) - bytes_before
            if last < documents.size:
                self.flush()
            start = stop
            tokens_before, bytes_before = int(token_ends[stop - 1]), int(byte_ends[stop - 1])

    def flush(self) -> None:
        """End the current shard."""
        with self._output.writing():
            if self._draft.documents:
                self._draft.finish(self._compress)
        self.discard()

    def discard(self) -> None:
        """Forget the documents that are in no shard yet."""
        self._output.spools.clear()
        self._draft = _Draft(self._output, self._schema, self._block)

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
            if infos[-1].kind == "token":
                assert column.counts is not None
                for wrong in np.flatnonzero(column.valid & (column.counts != tokens))[:1]:
                    raise DataError(
                        f"The column {name!r} has {column.counts[wrong]:,} values for a document "
                        f"of {tokens[wrong]:,} tokens. It needs one for each token."
                    )
        self.columns = unify_columns(infos)


class _Draft:
    """The shard that is being filled."""

    def __init__(self, output: ShardOutput, schema: Schema, block: np.dtype[np.void]) -> None:
        self.documents = self.tokens = self.other_bytes = 0
        self._output, self._spools, self._schema, self._block = output, output.spools, schema, block
        self._tables: dict[str, TableWriter] = {}
        self._ragged: set[str] = set()  # the tables that do not have a row for each document
        self._page_tokens: list[int] = []
        self._rest = Tokens.of([], [])  # the tokens of the unfinished block
        # Each kind of content has a hash of its own, so that the calls' sizes do not matter.
        self._hashes: dict[str, Any] = defaultdict(xxhash.xxh3_64)

    def add(self, documents: Samples) -> None:
        if documents.sequences:
            self._add_tokens(documents.sequences)
        for name, values in documents.marks.items():
            self._append(table_name("marks", name), values.astype(np.int64))
        if layout_of(self._schema).labelled:
            self._hash("labels", documents.marks["label"].astype("<i4"))
        if self._schema.images:
            self._add_images(documents.images or [()] * documents.size)
        for name, column in documents.columns.items():
            self._add_column(name, column)
        self.documents += documents.size

    def finish(self, compress: bool) -> None:
        shard_id = digest({name: hasher.hexdigest() for name, hasher in self._hashes.items()})
        self._add_blocks(self._rest.ids, self._rest.flags)
        sealed = self._spools.sealed("blocks", self._block, int(shard_id, 16))
        content: dict[str, Iterable[Any]] = {"blocks": sealed}
        count = self._spools.size("blocks") // self._block.itemsize
        datasets: Datasets = {"blocks": ((count,), self._block)} if count else {}
        if compress and count:
            self._add_frames(sealed)
            content["blocks"] = self._spools.replay("compressed")
            datasets["blocks"] = (self._spools.size("compressed"),), np.dtype("u1")
        if self._spools.size("attachments"):
            content["attachments"] = self._spools.replay("attachments")
            datasets["attachments"] = (self._spools.size("attachments"),), np.dtype("u1")
        tables, constants = self._finished_tables()
        for name, table in tables.items():
            content[name], datasets[name] = table.content(), (table.shape, table.dtype)

        def directory(offsets: Mapping[str, int]) -> dict[str, bytes]:
            entries = {name: table.entry(offsets[name]) for name, table in tables.items()}
            listing = Directory(tables=entries, constants=constants, page_tokens=self._page_tokens)
            text = canonical(listing.model_dump(mode="json"))
            content[DIRECTORY] = [text]
            return {DIRECTORY: text}

        # With the type of a block, plain h5py can make sense of a compressed one.
        named_types = {"block": self._block} if count else {}
        attributes = file_attributes(self._schema, shard_id)
        skeleton = HDF5Layout(datasets, attributes, directory, named_types)
        counts = {"id": shard_id, "rows": self.documents, "tokens": self.tokens}
        side = DIRECTORY, "attachments"
        self._output.write_shard(skeleton, content.__getitem__, "blocks", side, **counts)

    def _finished_tables(self) -> tuple[dict[str, TableWriter], dict[str, int]]:
        """Return the tables to be written, and the value of each that is left out as constant."""
        tables, constants = {}, {}
        for name, table in sorted(self._tables.items()):
            if name not in self._ragged:
                table.fill_to(self.documents)
            if name.startswith(("marks.", "valid.")) and table.constant is not None:
                constants[name] = table.constant
            elif table.rows:
                tables[name] = table
        return tables, constants

    def _add_tokens(self, sequences: tuple[Tokens, ...]) -> None:
        lengths = np.stack([sequence.lengths for sequence in sequences], axis=1)
        tokens = Tokens.join(sequences)
        if len(sequences) > 1:  # put each document's sequences side by side
            order = np.arange(lengths.size).reshape(len(sequences), -1).T.ravel()
            runs = tokens.starts[order], lengths.ravel()
            tokens = tokens.runs(*runs)
        ids = tokens.ids.astype(self._block["input_ids"].base)
        flags: NDArray[np.uint8] = tokens.flags & np.uint8(blocks.kept_flags(self._block) - START)
        flags[tokens.starts[tokens.lengths > 0]] |= START
        self._hash("ids", ids)
        self._hash("flags", flags)
        self._hash("lengths", lengths.astype("<i8"))

        starts = self.tokens + tokens.starts[:: len(sequences)]
        self._append(INDEX, np.column_stack([starts, lengths]))
        self._page_tokens += starts[-self.documents % PAGE_ROWS :: PAGE_ROWS].tolist()
        self.tokens += len(ids)

        ids = np.concatenate([self._rest.ids.astype(ids.dtype), ids])
        flags = np.concatenate([self._rest.flags, flags])
        used = len(ids) - len(ids) % self._block["input_ids"].shape[0]
        self._add_blocks(ids[:used], flags[:used])
        self._rest = self._rest._replace(ids=ids[used:].copy(), flags=flags[used:].copy())

    def _add_blocks(self, ids: NDArray[Any], flags: NDArray[np.uint8]) -> None:
        self._spools.append("blocks", blocks.to_blocks(self._block, ids, flags).view(np.uint8))

    def _add_frames(self, sealed: Iterable[memoryview]) -> None:
        for chunk in sealed:
            frames = blocks.compress(chunk, self._block.itemsize)
            start = self._spools.append("compressed", b"".join(frames))
            self._append_ragged(FRAMES, _spans(start, np.array([len(f) for f in frames])))

    def _add_images(self, images: list[tuple[bytes, ...]]) -> None:
        attached = np.zeros((len(images), 3), "<u8")
        for number, items in enumerate(images):
            data = attachments.join(items)
            offset = self._spools.append("attachments", data)
            attached[number] = offset, len(data), xxhash.xxh3_64_intdigest(data)
        self._hash("images", attached)
        self._append(ATTACHED, attached)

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
            start = self._append_ragged(table_name("values", name), column.values)
            self._append(table_name("spans", name), _spans(start, column.counts))

    def _append(self, name: str, values: NDArray[Any]) -> None:
        """Add to a table with a row a document. The documents that it missed get zeros."""
        table = self._table(name)
        table.fill_to(self.documents)
        table.append(values)

    def _append_ragged(self, name: str, values: NDArray[Any]) -> int:
        """Add to any other table, and return the number of the first new row."""
        self._ragged.add(name)
        table = self._table(name)
        table.append(values)
        return table.rows - len(values)

    def _table(self, name: str) -> TableWriter:
        if name not in self._tables:
            narrow = name == FRAMES or name not in self._ragged
            self._tables[name] = TableWriter(self._spools, name, narrow)
        return self._tables[name]

    def _hash(self, name: str, values: NDArray[Any]) -> None:
        self._hashes[name].update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def _spans(start: int, counts: Indices) -> Indices:
    return np.column_stack([start + np.cumsum(counts) - counts, counts])


def _other_bytes(documents: Samples) -> Indices:
    """Return the size of what counts towards a shard's limit of bytes, for each document."""
    sizes = np.zeros(documents.size, np.int64)
    if documents.images:
        sizes += [sum(map(len, images)) for images in documents.images]
    if not documents.sequences:
        for values, _, counts in documents.columns.values():
            sizes += (
                values.itemsize * math.prod(values.shape[1:]) * (1 if counts is None else counts)
            )
    return sizes
