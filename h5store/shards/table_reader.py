"""Read checked rows from the tables of document shards, by range and never through the cache."""

import math
import mmap
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pydantic
from numpy.typing import DTypeLike
from xxhash import xxh3_64_hexdigest

from h5store.core.runs import Array, Partition, Runs, firsts_of, is_scan
from h5store.format.directory import DIRECTORY, PAGE_ROWS, Directory, Table, describe_table
from h5store.hashing import Indices
from h5store.shards.files import ShardFile, ShardFiles
from h5store.storage.files import RangeReader
from h5store.validation import explain

_DIRECTORY_BYTES = 64 << 20  # of the directories that are kept
_CACHE_BYTES = 16 << 20  # of the pages that are kept, for each table
_CACHED_ROW_BYTES = 32
_EXTENTS_AT_ONCE = 512
_GAP_BYTES = 1024  # runs that are closer than this are read as one
_ROW_BITS = 41  # so that one number can hold a shard and a row


class Extent(NamedTuple):
    """Consecutive rows of a table in one shard."""

    shard: int
    start: int
    stop: int


class RowType(NamedTuple):
    """What a table's rows are read as. A shard may hold them in a narrower type."""

    dtype: DTypeLike
    shape: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    def holds(self, table: Table) -> bool:
        return table.shape[1:] == self.shape and np.can_cast(table.stored, self.dtype, "same_kind")


class TableReader:
    """It downloads no shard, since a look at every length would then download them all."""

    def __init__(self, files: ShardFiles) -> None:
        self.files = files
        self._ranges = RangeReader()
        self._directories: dict[int, Directory] = {}
        self._directory_bytes = 0

    def __reduce__(self) -> tuple[object, ...]:
        return TableReader, (self.files,)

    def directories(self, shards: Iterable[int]) -> dict[int, Directory]:
        """Return the directories of shards. Those that are not at hand are fetched together."""
        known = {shard: self._directories.get(shard) for shard in shards}
        missing = [shard for shard, directory in known.items() if directory is None]
        if missing:
            if self._directory_bytes > _DIRECTORY_BYTES:
                self._directories, self._directory_bytes = {}, 0
            files = [self.files.at_hand(shard) for shard in missing]
            spans = [file.shard.side[DIRECTORY] for file in files]
            wanted = [(file, s.offset, s.size) for file, s in zip(files, spans, strict=True)]
            data, start = self._ranges.read(wanted), 0
            for shard, file, span in zip(missing, files, spans, strict=True):
                text = data[start : start + span.size].tobytes()
                known[shard] = self._directories[shard] = _parse_directory(file, text)
                start += span.size
            self._directory_bytes += start
        return {shard: directory for shard, directory in known.items() if directory is not None}

    def read_runs(self, name: str, row_type: RowType, shards: Indices, runs: Runs) -> Array:
        """Return runs of rows, end to end. Runs that are near each other share a read."""
        keys, lengths = Runs(shards << _ROW_BITS | runs.starts, runs.lengths).merged()
        if not len(keys):
            return np.zeros((0, *row_type.shape), row_type.dtype)
        order = np.argsort(keys, kind="stable")
        firsts, ends = keys[order], np.maximum.accumulate((keys + lengths)[order])
        apart = firsts[1:] > ends[:-1] + _GAP_BYTES // row_type.size
        firsts, ends = firsts[np.append(True, apart)], ends[np.append(apart, True)]
        sizes, rows = ends - firsts, firsts % (1 << _ROW_BITS)
        listed = (firsts >> _ROW_BITS).tolist(), rows.tolist(), (rows + sizes).tolist()
        values = self.read_extents(name, row_type, list(map(Extent, *listed)))
        shifts = firsts_of(sizes) - firsts
        return Runs(keys + shifts[firsts.searchsorted(keys, "right") - 1], lengths).take(values)

    def read_extents(self, name: str, row_type: RowType, extents: Sequence[Extent]) -> Array:
        """Return the rows of extents, end to end."""
        parts = [
            rows
            for first in range(0, len(extents), _EXTENTS_AT_ONCE)
            for rows in self._read(name, row_type, extents[first : first + _EXTENTS_AT_ONCE])
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _read(self, name: str, row_type: RowType, extents: Sequence[Extent]) -> Iterator[Array]:
        directories = self.directories({extent.shard for extent in extents})
        tables, wanted = [], []
        for extent in extents:
            file = self.files.at_hand(extent.shard)
            table = directories[extent.shard].tables.get(name)
            tables.append(table)
            if table is None:
                continue
            if not row_type.holds(table):
                raise file.damaged(f": {describe_table(name)} is not of the manifest's type")
            if extent.stop > table.shape[0]:
                raise file.damaged(f": {describe_table(name)} lacks rows that it should have")
            first = extent.start - extent.start % table.page_rows
            stop = min(extent.stop + -extent.stop % table.page_rows, table.shape[0])
            offset = table.offset + first * table.row_bytes
            wanted.append((file, offset, (stop - first) * table.row_bytes))
        data, start, ranges = self._ranges.read(wanted), 0, iter(wanted)
        for extent, table in zip(extents, tables, strict=True):
            if table is None:
                yield self._left_out(name, row_type, extent, directories[extent.shard])
                continue
            file, _, size = next(ranges)
            pages = data[start : start + size]
            start += size
            page, skipped = divmod(extent.start, table.page_rows)
            _check_pages(file, name, table, page, pages.data)
            rows = pages.view(table.stored).reshape(-1, *row_type.shape)
            yield rows[skipped : skipped + extent.stop - extent.start].astype(row_type.dtype)

    def _left_out(
        self, name: str, row_type: RowType, extent: Extent, directory: Directory
    ) -> Array:
        """Return rows of a table that is constant, or of a column that is null, in this shard."""
        file = self.files.at_hand(extent.shard)
        part, _, column = name.partition(".")
        valid = f"valid.{column}"
        is_null = valid not in directory.tables and not directory.constants.get(valid)
        value = directory.constants.get(name)
        if value is None and part in ("valid", "values", "spans") and is_null:
            value = 0
        if value is None or extent.stop > file.shard.rows:
            raise file.damaged(f": {describe_table(name)} is missing")
        return np.full((extent.stop - extent.start, *row_type.shape), value, row_type.dtype)


class JoinedTable:
    """One table of all shards, end to end, with a bounded cache of its pages.

    The cache is direct-mapped, so that the rows of a batch are found in a few array operations.
    """

    def __init__(
        self, reader: TableReader, name: str, row_type: RowType, shards: Partition
    ) -> None:
        self._reader, self._name, self._row_type, self._shards = reader, name, row_type, shards
        self._edges = shards.edges
        self._first_pages = np.append(0, np.cumsum(-(-shards.sizes // PAGE_ROWS)))
        slots = 0
        if row_type.size <= _CACHED_ROW_BYTES:
            slots = min(_CACHE_BYTES // (PAGE_ROWS * row_type.size), int(self._first_pages[-1]))
        self._held = np.full(slots, -1)  # the page in each slot
        # numpy's own memory comes in huge pages, so a few slots would take all of it.
        memory = mmap.mmap(-1, slots * PAGE_ROWS * row_type.size or 1, mmap.MAP_PRIVATE)
        self._pages: Array = np.ndarray((slots, PAGE_ROWS, *row_type.shape), row_type.dtype, memory)
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        return JoinedTable, (self._reader, self._name, self._row_type, self._shards)

    def take(self, rows: Indices) -> Array:
        """Return rows, which must be in range. A scan would only push the useful pages out."""
        # Nobody waits long for the lock: a fork may have copied it while another thread held it.
        if len(self._held) and not is_scan(rows) and self._lock.acquire(timeout=0.002):
            try:
                return self._take_cached(rows)
            finally:
                self._lock.release()
        _, shards, offsets, lengths = self._shards.cut(Runs.of(rows))
        return self._reader.read_runs(self._name, self._row_type, shards, Runs(offsets, lengths))

    def _take_cached(self, rows: Indices) -> Array:
        shards = self._shards.parts(rows)
        pages, within = np.divmod(rows - self._edges[shards], PAGE_ROWS)
        pages += self._first_pages[shards]
        slots = pages % len(self._held)
        values: Array = self._pages[slots, within]
        missed = np.flatnonzero(self._held[slots] != pages)
        missed = missed[pages[missed].argsort()]
        for first in range(0, len(missed), _EXTENTS_AT_ONCE):
            own = missed[first : first + _EXTENTS_AT_ONCE]
            wanted, which = np.unique(pages[own], return_inverse=True)
            loaded, firsts = self._load(wanted)
            values[own] = loaded[firsts[which] + within[own]]
        return values

    def _load(self, pages: Indices) -> tuple[Array, Indices]:
        """Put pages in the cache. Return their rows, end to end, and where each page starts."""
        shards = self._first_pages.searchsorted(pages, "right") - 1
        starts = (pages - self._first_pages[shards]) * PAGE_ROWS
        sizes = np.minimum(PAGE_ROWS, self._edges[shards + 1] - self._edges[shards] - starts)
        extents = list(map(Extent, shards.tolist(), starts.tolist(), (starts + sizes).tolist()))
        rows = self._reader.read_extents(self._name, self._row_type, extents)
        firsts = firsts_of(sizes)
        for page, first, size in zip(pages.tolist(), firsts.tolist(), sizes.tolist(), strict=True):
            slot = page % len(self._held)
            self._held[slot] = -1  # in case of an interrupt
            self._pages[slot, :size] = rows[first : first + size]
            self._held[slot] = page
        return rows, firsts


def _parse_directory(file: ShardFile, text: bytes) -> Directory:
    if xxh3_64_hexdigest(text) != file.shard.side[DIRECTORY].hash:
        raise file.damaged(": the checksum of its directory is wrong")
    try:
        directory = Directory.model_validate_json(text)
    except pydantic.ValidationError as error:
        raise file.damaged(f": its directory is damaged ({explain(error)})") from None
    problem = next(directory.contradictions(file.shard.size), None)
    if problem:
        raise file.damaged(f": its directory is damaged ({problem})")
    return directory


def _check_pages(file: ShardFile, name: str, table: Table, first: int, data: memoryview) -> None:
    size = table.page_rows * table.row_bytes
    for page, start in enumerate(range(0, len(data), size), first):
        if not table.checksums.startswith(xxh3_64_hexdigest(data[start : start + size]), 16 * page):
            raise file.damaged(f", page {page} of {describe_table(name)}: the checksum is wrong")
