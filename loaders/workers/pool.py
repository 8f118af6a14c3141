"""torch's worker processes, told what to read by a loader."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from h5store.batching.backend import Item
from h5store.batching.request import BatchRequest
from h5store.errors import StoreError
from h5store.loaders.workers import failures
from h5store.loaders.workers.ring import ReadOrder, Ring
from h5store.loading.reader import BatchReader


class WorkerPool:
    """Workers hand over samples where those suffice to make a batch, and else whole batches."""

    def __init__(self, loader: DataLoader[Item], reader: BatchReader, seed: int) -> None:
        self._reader, self._made_for = reader, _purpose(loader, reader)
        self._prefetched = loader.num_workers * (loader.prefetch_factor or 1)
        self._watch = failures.DeathWatch()
        self._ring = None
        if reader.samples_suffice:
            self._ring = Ring(reader, loader.batch_size or 1, self._prefetched)
        self._feed = _Feed()
        self._workers: DataLoader[Item] | None = DataLoader(
            WorkerTask(reader, self._ring),  # type: ignore[arg-type]
            batch_sampler=self._feed,
            collate_fn=_as_it_is,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory and self._ring is None,
            timeout=loader.timeout,
            worker_init_fn=partial(_start_worker, loader.worker_init_fn),
            multiprocessing_context=loader.multiprocessing_context,
            generator=loader.generator or torch.Generator().manual_seed(seed),
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.persistent_workers,
        )

    @property
    def healthy(self) -> bool:
        """After any worker of this process has died, these may not be whole."""
        return self._workers is not None and not self._watch.saw_death

    def serves(self, loader: DataLoader[Item], reader: BatchReader) -> bool:
        return self.healthy and self._made_for == _purpose(loader, reader)

    def batches(self, requests: Iterator[BatchRequest]) -> Iterator[Item]:
        if self._ring is None:
            for number, batch in enumerate(self._replies(requests)):
                if not number:
                    failures.check_shared_memory(batch, self._prefetched)
                yield batch
            return
        waiting: deque[list[BatchRequest]] = deque()
        try:
            for reply in self._replies(self._ring.orders(requests, waiting)):
                yield from self._ring.batches(reply, waiting.popleft())
        except StoreError:
            # An order holds several batches. Stop at the damaged one, as without workers.
            yield from map(self._reader.load, waiting[0] if waiting else ())
            raise

    def _replies(self, messages: Iterator[Item]) -> Iterator[Item]:
        self._feed.messages = messages
        assert self._workers is not None
        try:
            yield from self._started(self._workers)
        except Exception as error:
            self._workers = None
            failures.release(error)
            raise failures.from_worker(error) from error
        finally:
            if self._workers is None or not self._workers.persistent_workers:
                self._watch.stop()

    def _started(self, workers: DataLoader[Item]) -> Iterator[Item]:
        replies = iter(workers)
        self._watch.start()
        return replies


def _purpose(loader: DataLoader[Item], reader: BatchReader) -> tuple[Any, ...]:
    sizes = loader.batch_size, loader.num_workers, loader.prefetch_factor
    return reader.spec, loader.collate_fn, *sizes


class _Feed:
    """A batch sampler that is told what to yield before each pass."""

    messages: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Item]:
        return iter(self.messages)


class WorkerTask:
    """What a worker does with a message. It stands where torch expects the dataset."""

    def __init__(self, reader: BatchReader, ring: Ring | None) -> None:
        self.reader, self._ring = reader, ring

    def __getitems__(self, message: BatchRequest | ReadOrder) -> Item:
        if isinstance(message, BatchRequest):
            return self.reader.load(message)
        assert self._ring is not None
        return self._ring.fill(message)


def _as_it_is(reply: Item) -> Item:
    return reply


def _start_worker(users_function: Callable[[int], None] | None, number: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.reader.dataset)  # the one that users expect
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if users_function:
        users_function(number)


def _end_with_parent() -> None:
    """torch watches the direct parent, and a fork server outlives a trainer that was killed."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
