"""What the writers of rows and of documents share: spools, names, and the writing of a file.

The HDF5 library only says where each dataset goes and what stands between them. Plain writes do
the rest, so there is no file lock, and a full disk is an ordinary error instead of a crash.
"""

import contextlib
import io
import json
import tempfile
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
import xxhash
from numpy.typing import NDArray

from h5store.core.samples import Samples
from h5store.core.schema import ColumnInfo, Schema
from h5store.errors import StoreError
from h5store.format.blocks import join_images
from h5store.format.manifest import VERSIONS, Shard, Span
from h5store.storage.folder import Folder

SHARD_BYTES = 512 << 20  # of records, or of images

_PAGE, _CHUNK_BYTES, _SPOOL_BYTES = 4096, 1 << 20, 16 << 20

Bytes = bytes | memoryview


class Dataset(NamedTuple):
    """A contiguous dataset that is not empty, and its bytes."""

    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    chunks: Iterable[Bytes]


class _Skeleton(io.RawIOBase):
    """An HDF5 file in memory, of which only the metadata is ever written."""

    def __init__(self) -> None:
        self.size = self._position = 0
        self._pages: dict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))  # by offset

    def between(self, start: int, stop: int) -> bytes:
        first = start - start % _PAGE
        pages = b"".join(self._pages[offset] for offset in range(first, stop, _PAGE))
        return pages[start - first : stop - first]

    # The file that h5py sees.

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def write(self, data: Any) -> int:
        start, stop = self._position, self.seek(len(data), 1)
        for offset in range(start - start % _PAGE, stop, _PAGE):
            low, high = max(start, offset), min(stop, offset + _PAGE)
            self._pages[offset][low - offset : high - offset] = data[low - start : high - start]
        self.size = max(self.size, stop)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        memoryview(buffer)[:] = self.between(self._position, self.seek(len(buffer), 1))
        return len(buffer)

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size


class Spools:
    """Temporary files, by name. A contiguous dataset needs its size first, so data waits here."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._files: dict[str, IO[bytes]] = {}
        weakref.finalize(self, _close, self._files)

    def append(self, name: str, data: Bytes) -> int:
        """Add bytes, and return where they start."""
        if name not in self._files:
            scratch = self._folder.scratch()
            self._files[name] = tempfile.SpooledTemporaryFile(_SPOOL_BYTES, dir=scratch)  # noqa: SIM115
        offset = self.size(name)
        self._files[name].write(data)
        return offset

    def size(self, name: str) -> int:
        return self._files[name].seek(0, 2) if name in self._files else 0

    def replay(
        self, name: str, unit: int = 1, start: int = 0, stop: int | None = None
    ) -> Iterator[bytes]:
        """Yield a spool, or a part of it, in chunks of whole units."""
        if stop is None:
            stop = self.size(name)
        step = max(1, _CHUNK_BYTES // unit) * unit
        for offset in range(start, stop, step):
            self._files[name].seek(offset)
            yield self._files[name].read(min(step, stop - offset))

    def sealed(self, name: str, dtype: np.dtype[np.void], seed: int) -> Iterator[memoryview]:
        """Yield a spool of records in chunks, with their checksums filled in."""
        size, first = dtype.itemsize, 0
        for chunk in self.replay(name, size):
            records = memoryview(bytearray(chunk))
            np.frombuffer(records, dtype)["checksum"] = [
                xxhash.xxh3_64_intdigest(records[start : start + size - 8], seed ^ number)
                for number, start in enumerate(range(0, len(chunk), size), first)
            ]
            first += len(chunk) // size
            yield records

    def dataset(self, name: str) -> Dataset:
        """Return a spool as a dataset of bytes."""
        return Dataset((self.size(name),), np.dtype("u1"), self.replay(name))

    def clear(self) -> None:
        _close(self._files)


class ShardWriter(ABC):
    """Writes one task's shards. The same content gives the same bytes and the same names.

    `compact` is for rows, and `compress` and `shard_tokens` are for documents.
    """

    def __init__(
        self,
        folder: Folder,
        schema: Schema,
        task: int = 0,
        *,
        compact: bool = True,
        compress: bool = False,
        shard_samples: int | None = None,
        shard_tokens: int | None = None,
    ) -> None:
        self.shards: list[Shard] = []
        self.columns: tuple[ColumnInfo, ...] = ()  # of all the documents that were written
        self._folder, self._schema, self._task = folder, schema, task
        self._compact, self._compress = compact, compress
        self._shard_samples, self._shard_tokens = shard_samples, shard_tokens
        self._spools, self._failure = Spools(folder), ""
        self.discard()

    @abstractmethod
    def write(self, samples: Samples) -> None: ...

    def flush(self) -> None:
        """End the current shard."""
        with self._writing():
            if self._samples:
                self._finish_shard()
        self.discard()

    def discard(self) -> None:
        """Forget the samples that are in no shard yet."""
        self._spools.clear()
        self._samples = self._tokens = 0

    @abstractmethod
    def _finish_shard(self) -> None: ...

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """A failed write may leave half a sample behind, so nothing is written after one."""
        if self._failure:
            raise StoreError(self._failure)
        try:
            with self._folder.failing("write", self._name("*")):
                yield
        except StoreError as error:
            self._failure = str(error)
            raise

    def _attach(self, images: Sequence[Sequence[bytes]]) -> NDArray[np.uint64]:
        """Spool each sample's images, and return their offset, size and hash as [samples, 3]."""
        attached = np.zeros((len(images), 3), "<u8")
        for number, items in enumerate(images):
            data = join_images(items)
            offset = self._spools.append("attachments", data)
            attached[number] = offset, len(data), xxhash.xxh3_64_intdigest(data)
        return attached

    def _write_shard(
        self,
        shard_id: str,
        datasets: dict[str, Dataset],
        records: str,
        side: Collection[str],
        named_types: Mapping[str, np.dtype[np.void]] = {},
        listing: Callable[[Mapping[str, int]], tuple[str, bytes]] | None = None,
    ) -> None:
        """Write a file, and list it with the offset of `records` and the spans of `side`.

        `listing` is given the datasets' offsets, and returns one more dataset to go after them.
        """
        skeleton = _Skeleton()
        with h5py.File(skeleton, "w") as layout:
            layout.attrs.update(self._attributes(shard_id))
            layout.update(named_types)
            offsets = {name: _allocate(layout, name, dataset) for name, dataset in datasets.items()}
            if listing:
                name, text = listing(offsets)
                datasets[name] = Dataset((len(text),), np.dtype("u1"), [text])
                offsets[name] = _allocate(layout, name, datasets[name])
        whole, spans = xxhash.xxh3_64(), {}
        with self._folder.draft(self._name("*")) as file:

            def emit(data: Bytes) -> None:
                whole.update(data)
                file.write(data)

            for name, offset in sorted(offsets.items(), key=lambda item: item[1]):
                emit(skeleton.between(file.tell(), offset))
                hasher = xxhash.xxh3_64()
                for chunk in datasets[name].chunks:
                    emit(chunk)
                    if name in side:
                        hasher.update(chunk)
                if name in side:
                    size = file.tell() - offset
                    spans[name] = Span(offset=offset, size=size, hash=hasher.hexdigest())
            emit(skeleton.between(file.tell(), skeleton.size))
            shard = Shard(
                name=self._name(whole.hexdigest()),
                id=shard_id,
                rows=self._samples,
                tokens=self._tokens,
                size=file.tell(),
                offset=offsets.get(records, 0),
                hash=whole.hexdigest(),
                side=spans,
            )
            self._folder.publish(file, shard.name)
        self.shards.append(shard)

    def _attributes(self, shard_id: str) -> dict[str, str | int]:
        """Return what a shard says about itself, for readers that use the HDF5 library."""
        return {
            "format": "h5store",
            "version": VERSIONS[self._schema.unit],
            "layout": self._schema.layout,
            "fields": json.dumps([field.model_dump() for field in self._schema.fields]),
            "id": shard_id,
        }

    def _name(self, hashed: str) -> str:
        return f"shard-{self._task:06d}-{len(self.shards):05d}-{hashed}.h5"


def _allocate(layout: h5py.File, name: str, dataset: Dataset) -> int:
    """Make room for a dataset, and return its offset."""
    plan = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plan.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    made = layout.create_dataset(
        name, dataset.shape, dataset.dtype, dcpl=plan, fill_time="never", track_times=False
    )
    return int(made.id.get_offset())


def _close(files: dict[str, IO[bytes]]) -> None:
    while files:
        with contextlib.suppress(OSError):  # closing flushes, and the disk may be full
            files.popitem()[1].close()
