"""What goes wrong in torch's workers, said as h5store errors and warnings."""

import shutil
import signal
import threading
import traceback
import warnings
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import torch

from h5store.batching.backend import Item
from h5store.errors import Error

_SHARED_MEMORY = "/dev/shm"


class WorkerError(Error, RuntimeError):
    """A worker died, timed out or raised. It stands in for torch's RuntimeError too."""


class DeathWatch:
    """While its workers live, makes torch's report of a worker's death an h5store error.

    torch raises that from its SIGCHLD handler, so most often in the middle of a training step,
    where no `except` of ours could reach it. Its handler is put back when no watch is left.
    """

    saw_death = False  # of any worker of this process: torch's report does not say whose

    def start(self) -> None:
        """Call this once the workers run, since torch sets its handler as it starts them."""
        _watches.add(self)
        current = _handler()
        if getattr(current, "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, _Handler(current))

    def stop(self) -> None:
        _watches.discard(self)
        _restore_if_unwatched()


_watches: WeakSet[DeathWatch] = WeakSet()


class _Handler:
    def __init__(self, torch_handler: Any) -> None:
        self.torch_handler = torch_handler

    def __call__(self, number: int, frame: Any) -> None:
        _restore_if_unwatched()  # persistent workers end with their loader, and call no stop()
        try:
            self.torch_handler(number, frame)
        except RuntimeError as error:
            if not _watches:
                raise
            for watch in _watches:
                watch.saw_death = True
            raise from_worker(error) from None


def _handler() -> Any:
    """Return the SIGCHLD handler, or None where this thread could not set one."""
    if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        return signal.getsignal(signal.SIGCHLD)
    return None


def _restore_if_unwatched() -> None:
    current = _handler()
    if isinstance(current, _Handler) and not _watches:
        signal.signal(signal.SIGCHLD, current.torch_handler)


def from_worker(error: Exception) -> Error:
    """torch wraps a worker's message in its traceback. That stays with the cause."""
    if isinstance(error.__cause__, WorkerError):  # it says which signal, and torch's does not
        error = error.__cause__
    text = str(error).strip()
    if isinstance(error, Error):
        return type(error)(text.rpartition(f"{type(error).__name__}: ")[2])
    return WorkerError(f"A loader worker failed: {text}")


def release(error: BaseException | None) -> None:
    """End the workers now. They live as long as any traceback's frames hold their iterator."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


def check_shared_memory(batch: Item, batches: int) -> None:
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
