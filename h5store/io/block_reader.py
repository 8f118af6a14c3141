"""Read checked runs of tokens from the blocks of document shards."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from h5store import kernel
from h5store.format import blocks
from h5store.format.directory import FRAMES
from h5store.format.documents import TokenRuns
from h5store.format.manifest import Manifest
from h5store.format.runs import merge_runs, split_runs, take_runs
from h5store.format.schema import Records
from h5store.format.tokens import Tokens, ranges
from h5store.hashing import Indices
from h5store.io.gather import Gather, Inflated
from h5store.io.range_reader import Range, RangeReader
from h5store.io.shard_reader import ShardFiles
from h5store.io.table_reader import JoinedTable, RowType, TableReader


class BlockRuns(NamedTuple):
    """For each read: its shard, its first block there, and its number of blocks."""

    shards: Indices
    firsts: Indices
    counts: Indices


class BlockReader:
    def __init__(
        self, manifest: Manifest, files: ShardFiles, tables: TableReader, token_edges: Indices
    ) -> None:
        """The tokens of shard `s` are those from `token_edges[s]` to `token_edges[s + 1]`."""
        self.files, self.token_edges, self.width = files, token_edges, manifest.block_tokens
        self.dtype = blocks.block_dtype(manifest, self.width)
        self.gather = Gather(len(token_edges) - 1, self.dtype)
        self.ranges = RangeReader(self.gather.disk)
        self.frames: JoinedTable | None = None
        if manifest.compression:
            self._block_edges = np.append(0, np.cumsum(-(-np.diff(token_edges) // self.width)))
            self.frames = JoinedTable(tables, FRAMES, RowType("int64", (2,)), self._block_edges)

    def read(self, starts: Indices, lengths: Indices) -> Tokens:
        """Return runs of tokens that are in range. Runs that follow each other share a read."""
        runs, skipped, sizes = self._locate(starts, lengths)
        if not len(sizes):
            return Tokens.of([], lengths)
        if self.frames:
            data = self._read_compressed(runs)
        else:
            data = self.ranges.read(self._plain_ranges(runs))
            for shard in set(runs.shards.tolist()):
                file = self.files[shard]
                self.gather.add(shard, file.descriptor, file.offset, file.seed)
        self._check(runs, data)
        ids, flags = blocks.from_blocks(data.view(self.dtype))
        places = (runs.counts.cumsum() - runs.counts) * self.width + skipped
        ids = take_runs(ids, places, sizes).astype(np.uint32, copy=False)
        return Tokens(ids, take_runs(flags, places, sizes), lengths)

    def fill(self, runs: TokenRuns, records: Records, prefix: str, pad_id: int) -> bool:
        """Do `DocumentStore.fill` in the kernel, or return False."""
        if not self.frames:
            return self.gather.fill(self.token_edges, runs, records, prefix, pad_id)
        starts, ends = runs.starts, runs.starts + runs.lengths
        # `read` inflates a block once for runs that follow each other, and cuts runs at shards.
        if not kernel.compiled or not runs.lengths.all() or (starts[1:] == ends[:-1]).any():
            return False
        shards = self.token_edges[1:-1].searchsorted(starts, "right")
        if not len(shards) or starts.min() < 0 or (ends > self.token_edges[shards + 1]).any():
            return False
        starts = starts - self.token_edges[shards]
        firsts = starts // self.width
        counts = (starts + runs.lengths - 1) // self.width + 1 - firsts
        inflated = Inflated(
            self._read_compressed(BlockRuns(shards, firsts, counts)),
            (counts.cumsum() - counts - firsts) * self.dtype.itemsize,
            np.array([self.files[shard].seed for shard in shards.tolist()], np.uint64),
        )
        return self.gather.fill_from(
            inflated, runs._replace(starts=starts), records, prefix, pad_id
        )

    def read_ahead(self, starts: Indices, lengths: Indices) -> None:
        runs, _, _ = self._locate(starts, lengths)
        self.ranges.advise(self._frame_ranges(runs)[0] if self.frames else self._plain_ranges(runs))

    def _locate(self, starts: Indices, lengths: Indices) -> tuple[BlockRuns, Indices, Indices]:
        """Return the blocks to read, and the tokens to skip and to take in each run of them."""
        shards, starts, lengths = split_runs(*merge_runs(starts, lengths), self.token_edges)
        firsts, skipped = np.divmod(starts, self.width)
        counts = (skipped + lengths + (self.width - 1)) // self.width
        return BlockRuns(shards, firsts, counts), skipped, lengths

    def _plain_ranges(self, runs: BlockRuns) -> list[Range]:
        size, wanted = self.dtype.itemsize, []
        for shard, first, count in zip(*(values.tolist() for values in runs), strict=True):
            file = self.files[shard]
            wanted.append((file, file.offset + first * size, count * size))
        return wanted

    def _frame_ranges(self, runs: BlockRuns) -> tuple[list[Range], Indices]:
        """Return the range of each run's frames, and the size of every frame."""
        assert self.frames
        numbers = ranges(self._block_edges[runs.shards] + runs.firsts, runs.counts)
        starts, sizes = self.frames.take(numbers).T
        firsts = runs.counts.cumsum() - runs.counts
        totals = np.add.reduceat(sizes, firsts)
        listed = runs.shards.tolist(), starts[firsts].tolist(), totals.tolist()
        wanted = []
        for shard, start, size in zip(*listed, strict=True):
            file = self.files[shard]
            if start < 0 or not 0 < size <= file.shard.size - file.offset - start:
                raise file.damaged(": the offset table points outside the shard")
            wanted.append((file, file.offset + start, size))
        return wanted, sizes

    def _read_compressed(self, runs: BlockRuns) -> NDArray[np.uint8]:
        wanted, sizes = self._frame_ranges(runs)
        frames, start, inflated = self.ranges.read(wanted).data, 0, []
        for number, size in enumerate(sizes.tolist()):
            block = blocks.inflate(frames[start : start + size], self.dtype.itemsize)
            if block is None:
                raise self._damaged(runs, number, "it is no zstd frame of one block")
            inflated.append(block)
            start += size
        return np.frombuffer(bytearray().join(inflated), np.uint8)

    def _check(self, runs: BlockRuns, data: NDArray[np.uint8]) -> None:
        buffer, size, start, hashes = data.data, self.dtype.itemsize, 0, []
        for shard, first, count in zip(*(values.tolist() for values in runs), strict=True):
            seed = self.files[shard].seed
            for block in range(first, first + count):
                hashes.append(xxh3_64_intdigest(buffer[start : start + size - 8], seed ^ block))
                start += size
        checksums = data.view(self.dtype)["checksum"]
        if hashes != checksums.tolist():
            first_wrong = int((np.array(hashes, np.uint64) != checksums).argmax())
            raise self._damaged(runs, first_wrong, "the checksum is wrong")

    def _damaged(self, runs: BlockRuns, number: int, cause: str) -> Exception:
        """Return the error for one block, counted over all the runs."""
        file = self.files[int(np.repeat(runs.shards, runs.counts)[number])]
        block = ranges(runs.firsts, runs.counts)[number]
        return file.damaged(
            f", block {block}: {cause}, so the shard is damaged or belongs to another store"
        )
