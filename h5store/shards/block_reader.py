"""Read checked blocks from shards. A block is a row in format 1, and some tokens in format 2."""

import time
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from h5store import kernel
from h5store.core.runs import Partition, Pieces, Runs, firsts_of
from h5store.core.samples import Tokens
from h5store.format.blocks import Records, inflate
from h5store.hashing import Indices
from h5store.kernel.arguments import OpenShards
from h5store.shards.files import ShardFile, ShardFiles, close_evicted
from h5store.shards.table_reader import JoinedTable
from h5store.storage.files import Range, RangeReader

Wanted = TypeVar("Wanted")
Result = TypeVar("Result")


class BlockReader:
    """The kernel reads from files that are open. Whatever is compressed, remote or damaged is
    read here.

    The kernel always compares checksums. So if another thread closes a descriptor during a read,
    and its number is used again, that is a miss and never wrong data.
    """

    def __init__(
        self,
        files: ShardFiles,
        dtype: np.dtype[np.void],
        blocks: Partition,
        noun: str,
        frames: JoinedTable | None = None,
    ) -> None:
        """`blocks` are by shard, `noun` is what errors call one, and `frames` says where
        compressed ones lie."""
        self.files, self.dtype, self.blocks = files, dtype, blocks
        self._noun, self._frames, self._ranges = noun, frames, RangeReader()
        self._table = np.full((len(blocks), 3), -1, np.int64)

    def __reduce__(self) -> tuple[object, ...]:
        """Descriptors belong to one process."""
        return BlockReader, (self.files, self.dtype, self.blocks, self._noun, self._frames)

    def read(self, blocks: Indices, downloads: bool = True) -> Records:
        read = self._in_kernel(kernel.loops.read_blocks, self.blocks, blocks, blocks, downloads)
        return self._read(self.blocks.cut(Runs.of(blocks)), downloads) if read is None else read

    def try_runs(self, tokens: Partition, runs: Runs, downloads: bool) -> Tokens | None:
        """Do `read_runs` if the kernel can. There, a run ends where a block's padding begins."""
        return self._in_kernel(kernel.loops.read_runs, tokens, runs, runs.starts, downloads)

    def read_runs(self, tokens: Partition, runs: Runs, downloads: bool = True) -> Tokens:
        """Return runs of the `tokens`, which are by shard. Runs that touch share a read."""
        read = self.try_runs(tokens, runs, downloads)
        if read is not None:
            return read
        blocks, within = self._locate(tokens, runs)
        ids, flags, _ = kernel.loops.unpack(self._read(blocks, downloads), "", within)
        return Tokens(ids, flags, runs.lengths)

    def _in_kernel(
        self,
        read: Callable[[OpenShards, np.dtype[np.void], Wanted], Result | None],
        parts: Partition,
        wanted: Wanted,
        firsts: Indices,
        downloads: bool,
    ) -> Result | None:
        """Ask the kernel for runs that begin at `firsts`, and again if their files were closed."""
        for cache in self.files.caches:
            close_evicted(cache)
        if self._frames or self._ranges.cold:  # it would wait for one read after another
            return None
        flags = self._ranges.flags
        shards, began = OpenShards(self._table, parts.edges, flags), time.perf_counter()
        result = read(shards, self.dtype, wanted)
        if result is None:
            opened = downloads and self._open(parts.parts(firsts))
            return read(shards, self.dtype, wanted) if opened else None
        if not flags:
            self._ranges.note_time(began, len(firsts), len(firsts) * self.dtype.itemsize)
        return result

    def _open(self, shards: Indices) -> bool:
        """Put the files of some shards in the kernel's table. Say whether that added any."""
        closed = shards[self._table[shards, 0] < 0]
        if len(closed) and len(set(shards.tolist())) > ShardFile.pool.budget:
            return False  # the last of them would close the first
        added = False
        for shard in dict.fromkeys(closed.tolist()):
            file, entry = self.files[shard], self._table[shard]
            if not file.remote:
                descriptor = file.open()
                descriptor.entries.append(entry)
                entry.view(np.uint64)[:] = descriptor.number, file.offset, file.seed
                added = True
        return added

    def _locate(self, tokens: Partition, runs: Runs) -> tuple[Pieces, Runs]:
        """Return the blocks that hold runs of tokens, and the runs within just those blocks."""
        [width] = self.dtype["input_ids"].shape
        slots, shards, offsets, lengths = tokens.cut(runs.merged())
        firsts, skipped = np.divmod(offsets, width)
        counts = (skipped + lengths + (width - 1)) // width
        within = Runs(firsts_of(counts) * width + skipped, lengths)
        return Pieces(slots, shards, firsts, counts), within

    def _read(self, blocks: Pieces, downloads: bool) -> Records:
        file_of = self.files.__getitem__ if downloads else self.files.at_hand
        files = list(map(file_of, blocks.parts.tolist()))
        ranges, frame_sizes = self._ranges_of(files, blocks)
        data = self._ranges.read(ranges)
        if self._frames:
            data = self._inflated(data.data, frame_sizes, files, blocks)
        buffer, size = data.data, self.dtype.itemsize
        seeds = np.array([file.seed for file in files], np.uint64).repeat(blocks.lengths)
        seeds ^= Runs(blocks.offsets, blocks.lengths).numbers().view(np.uint64)
        hashes = [
            xxh3_64_intdigest(buffer[start : start + size - 8], seed)
            for start, seed in zip(range(0, len(data), size), seeds.tolist(), strict=True)
        ]
        records = data.view(self.dtype)
        if hashes != records["checksum"].tolist():
            wrong = int((np.array(hashes, np.uint64) != records["checksum"]).argmax())
            raise self._damaged(files, blocks, wrong, "the checksum is wrong")
        if downloads and not self._frames:  # a run may have gone on into a shard of its own
            self._open(blocks.parts)
        return records

    def _ranges_of(self, files: list[ShardFile], blocks: Pieces) -> tuple[list[Range], list[int]]:
        """Return the range of each run of blocks, and the size of each compressed one."""
        starts, sizes = blocks.offsets * self.dtype.itemsize, blocks.lengths * self.dtype.itemsize
        frame_sizes = sizes[:0]
        if self._frames and files:
            numbers = Runs(self.blocks.edges[blocks.parts] + blocks.offsets, blocks.lengths)
            frame_starts, frame_sizes = self._frames.take(numbers.numbers()).T
            firsts = firsts_of(blocks.lengths)
            starts, sizes = frame_starts[firsts], np.add.reduceat(frame_sizes, firsts)
        ranges: list[Range] = []
        for file, start, size in zip(files, starts.tolist(), sizes.tolist(), strict=True):
            if self._frames and (
                start < 0 or not 0 < size <= file.shard.size - file.offset - start
            ):
                raise file.damaged(": the offset table points outside the shard")
            ranges.append((file, file.offset + start, size))
        return ranges, frame_sizes.tolist()

    def _inflated(
        self, frames: memoryview, sizes: list[int], files: list[ShardFile], blocks: Pieces
    ) -> NDArray[np.uint8]:
        each = [frames[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
        size = self.dtype.itemsize
        inflated = inflate(each, size) if each else bytearray()
        if inflated is None:
            number = next(n for n, frame in enumerate(each) if inflate([frame], size) is None)
            raise self._damaged(files, blocks, number, "it is no zstd frame of one block")
        return np.frombuffer(inflated, np.uint8)

    def _damaged(
        self, files: list[ShardFile], blocks: Pieces, number: int, cause: str
    ) -> Exception:
        """Return the error for one block, counted over all the runs."""
        runs = Runs(blocks.offsets, blocks.lengths)
        return files[int(runs.owners()[number])].damaged(
            f", {self._noun} {runs.numbers()[number]}: {cause}, so the shard is damaged or belongs "
            "to another store"
        )
