"""torch's worker processes, told what to read by a loader, and what goes wrong in them."""

import multiprocessing
import os
import shutil
import signal
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader, get_worker_info

from h5store.batching.backend import Item
from h5store.batching.request import BatchRequest
from h5store.errors import Error, StoreError
from h5store.loaders.workers.ring import ReadOrder, Ring
from h5store.loading.reader import BatchReader

_SHARED_MEMORY = "/dev/shm"


class WorkerPool:
    """Workers hand over samples where those suffice to make a batch, and else whole batches."""

    def __init__(
        self, loader: DataLoader[Item], reader: BatchReader, batch_size: int, depth: int, seed: int
    ) -> None:
        """Each worker keeps `depth` batches coming, of about `batch_size` samples."""
        self._reader, self._made_for = reader, _purpose(loader, reader, batch_size, depth)
        self._prefetched = loader.num_workers * depth
        self.saw_death = False  # of any worker of this process: torch's report does not say whose
        self._ring = None
        if reader.samples_suffice:
            self._ring = Ring(reader, batch_size, self._prefetched)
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
            prefetch_factor=depth,
            persistent_workers=loader.persistent_workers,
        )

    @property
    def healthy(self) -> bool:
        """After any worker of this process has died, these may not be whole."""
        return self._workers is not None and not self.saw_death

    def serves(self, loader: DataLoader[Item], reader: BatchReader, *sizes: int) -> bool:
        return self.healthy and self._made_for == _purpose(loader, reader, *sizes)

    def batches(self, requests: Iterator[BatchRequest]) -> Iterator[Item]:
        if self._ring is None:
            for number, batch in enumerate(self._replies(requests)):
                if not number:
                    _check_shared_memory(batch, self._prefetched)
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
            _release(error)
            raise _from_worker(error) from error
        finally:
            if self._workers is None or not self._workers.persistent_workers:
                _watched.discard(self)
                _restore_if_unwatched()

    def _started(self, workers: DataLoader[Item]) -> Iterator[Item]:
        replies = iter(workers)  # torch sets its handler as it starts them
        _watched.add(self)
        current = _handler()
        if getattr(current, "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, _Handler(current))
        return replies


def _purpose(loader: DataLoader[Item], reader: BatchReader, *sizes: int) -> tuple[object, ...]:
    return reader.spec, loader.collate_fn, loader.num_workers, *sizes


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


class WorkerError(Error, RuntimeError):
    """A worker died, timed out or raised. It stands in for torch's RuntimeError too."""


_watched: WeakSet[WorkerPool] = WeakSet()  # those whose workers live


class _Handler:
    """While a pool's workers live, makes torch's report of a worker's death an h5store error.

    torch raises that from its SIGCHLD handler, so most often in the middle of a training step,
    where no `except` of ours could reach it. Its handler is put back when no pool is left.
    """

    def __init__(self, torch_handler: Any) -> None:
        self.torch_handler = torch_handler

    def __call__(self, number: int, frame: Any) -> None:
        _restore_if_unwatched()  # persistent workers end with their loader, and do not say so
        try:
            self.torch_handler(number, frame)
        except RuntimeError as error:
            if not _watched:
                raise
            for pool in _watched:
                pool.saw_death = True
            raise _from_worker(error) from None


def _handler() -> Any:
    """Return the SIGCHLD handler, or None where this thread could not set one."""
    if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        return signal.getsignal(signal.SIGCHLD)
    return None


def _restore_if_unwatched() -> None:
    current = _handler()
    if isinstance(current, _Handler) and not _watched:
        signal.signal(signal.SIGCHLD, current.torch_handler)


def _from_worker(error: Exception) -> Error:
    """torch wraps a worker's message in its traceback. That stays with the cause."""
    if isinstance(error.__cause__, WorkerError):  # it says which signal, and torch's does not
        error = error.__cause__
    text = str(error).strip()
    if isinstance(error, Error):
        return type(error)(text.rpartition(f"{type(error).__name__}: ")[2])
    return WorkerError(f"A loader worker failed: {text}")


def _release(error: BaseException | None) -> None:
    """End the workers now. They live as long as any traceback's frames hold their iterator."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def _check_shared_memory(batch: Item, batches: int) -> None:
    needed = batches * _tensor_bytes(batch)
    try:
        total = shutil.disk_usage(_SHARED_MEMORY).total
    except OSError:
        return
    if needed > total:
        warnings.warn(
            f"The workers prefetch about {needed / 1e6:,.0f} MB, and {_SHARED_MEMORY} holds "
            f"{total / 1e6:,.0f} MB, so they may die with a bus error. Lower num_workers or "
            "prefetch_factor, or enlarge it (docker run --shm-size).",
            stacklevel=2,
        )


def _tensor_bytes(value: Any) -> int:
    if isinstance(value, Mapping | list | tuple):
        return sum(map(_tensor_bytes, value.values() if isinstance(value, Mapping) else value))
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.nbytes if dense else 0
