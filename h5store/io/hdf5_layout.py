"""Lay out an HDF5 file without writing it.

The HDF5 library only says where each dataset goes and what stands between them. Plain writes do
the rest, so there is no file lock, and a full disk is an ordinary error instead of a crash.
"""

import io
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import h5py
import numpy as np

_PAGE = 4096
Datasets = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # the shape and type of each


class HDF5Layout(io.RawIOBase):
    """The metadata of a file of contiguous datasets, none of which is empty.

    `listings` is given the datasets' offsets, and returns more datasets of bytes to go after them.
    """

    def __init__(
        self,
        datasets: Datasets,
        attributes: Mapping[str, Any],
        listings: Callable[[Mapping[str, int]], Mapping[str, bytes]] | None = None,
        named_types: Mapping[str, np.dtype[Any]] | None = None,
    ) -> None:
        self.size = self._position = 0
        self._pages: dict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))  # by offset
        self.offsets: dict[str, int] = {}
        with h5py.File(self, "w") as file:
            file.attrs.update(attributes)
            for name, dtype in (named_types or {}).items():
                file[name] = dtype
            for name, (shape, dtype) in datasets.items():
                self._allocate(file, name, shape, dtype)
            if listings:
                for name, data in listings(self.offsets).items():
                    self._allocate(file, name, (len(data),), np.dtype("u1"))

    def _allocate(self, file: Any, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        plan = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        plan.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        dataset = file.create_dataset(
            name, shape, dtype, dcpl=plan, fill_time="never", track_times=False
        )
        self.offsets[name] = dataset.id.get_offset()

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
