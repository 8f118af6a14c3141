"""Shared memory through which workers hand over samples.

Samples are an eighth of their tensors' size. A pipe, or new shared memory for every batch as torch
makes it, costs several times more than reading them does.
"""

import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import torch

from h5store.batching.backend import Item
from h5store.batching.request import BatchRequest, to_read
from h5store.errors import Error
from h5store.hashing import Indices
from h5store.loading.reader import BatchReader

_SLOT_BYTES, _SLOT_BATCHES = 4 << 20, 32  # a message costs more than a batch's reads
_LARGEST_SLOT, _ALIGNMENT = 64 << 20, 64  # what does not fit in a slot goes through the pipe


@dataclass(frozen=True)
class ReadOrder:
    """Asks a worker for the samples of several batches, in a slot of the ring."""

    batches: list[Indices]  # the rows of each
    downloads: list[bool]
    slot: int


@dataclass(frozen=True)
class _Reply:
    slot: int
    pickled: bytes  # the samples of all its batches, without the arrays that lie in the slot
    arrays: list[slice]


class Ring:
    """A slot for each order that a DataLoader can have out, and for the one being read."""

    def __init__(self, reader: BatchReader, batch_size: int, prefetched: int) -> None:
        assert reader.spec and reader.spec.joined
        self._reader, self._pipeline = reader, reader.spec.joined
        size = min(self._pipeline.sample_bytes * batch_size + 4 * _ALIGNMENT, _LARGEST_SLOT)
        size += -size % _ALIGNMENT
        self._batches = max(1, min(_SLOT_BATCHES, _SLOT_BYTES * 4 // max(prefetched, 4) // size))
        shape = prefetched + 1, self._batches * size
        try:
            self._slots = torch.empty(shape, dtype=torch.uint8, device="cpu").share_memory_()
        except RuntimeError as error:
            raise Error(
                f"The workers need {shape[0] * shape[1] / 1e6:,.0f} MB of shared memory: {error}. "
                "Lower num_workers or prefetch_factor, or enlarge it (docker run --shm-size)."
            ) from None

    def orders(
        self, requests: Iterator[BatchRequest], waiting: deque[list[BatchRequest]]
    ) -> Iterator[ReadOrder]:
        """Ask for several batches at a time, and note them in `waiting`."""
        for number in count():
            batches = list(islice(requests, self._batches))
            if not batches:
                return
            waiting.append(batches)
            yield ReadOrder(*to_read(batches), number % len(self._slots))

    def fill(self, order: ReadOrder) -> _Reply:
        """In a worker: read the samples, and put their arrays in the slot."""
        memory, arrays = self._slots.numpy()[order.slot].data, [slice(0, 0)]

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            data, start = buffer.raw(), arrays[-1].stop + -arrays[-1].stop % _ALIGNMENT
            if start + len(data) > len(memory):
                return True
            arrays.append(slice(start, start + len(data)))
            memory[arrays[-1]] = data
            return False

        samples = self._pipeline.read_batches(order.batches, order.downloads)
        pickled = pickle.dumps(samples, protocol=5, buffer_callback=stays_in_pickle)
        return _Reply(order.slot, pickled, arrays[1:])

    def batches(self, reply: _Reply, requests: list[BatchRequest]) -> Iterator[Item]:
        memory = self._slots.numpy()[reply.slot]
        buffers = [memory[place] for place in reply.arrays]
        if self._pipeline.columns:  # which a batch may hold as they are, when the slot is refilled
            buffers = list(map(np.copy, buffers))
        samples = pickle.loads(reply.pickled, buffers=buffers)
        yield from map(self._reader.load, requests, samples.split(list(map(len, requests))))
