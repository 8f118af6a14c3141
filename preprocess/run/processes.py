"""The worker processes of this machine, and when they are worth starting."""

import atexit
import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from functools import cached_property
from multiprocessing import resource_tracker
from typing import Any

from h5store.preprocess.records.record_fn import RecordFn

# Starting processes takes about a second. Below these sizes that is more than it saves, since
# tokenizers and numpy let go of the GIL, and some jobs need little else.
_LITTLE_PYTHON_BYTES, _OTHER_BYTES = 400 << 20, 3 << 20


class Processes:
    """They need no job to start, so they can do their imports while the tokenizer loads."""

    def __init__(self, workers: int | None, record_fn: RecordFn | None) -> None:
        self._workers, self._record_fn = workers, record_fn
        self._pool: Any = None

    @cached_property
    def count(self) -> int:
        if self._workers:
            return self._workers
        import loky

        return int(loky.cpu_count())  # heeds affinity and a container's quota

    @property
    def executor(self) -> Executor | None:
        """None unless they are running."""
        pool: Executor | None = self._pool
        return pool

    def start_for(self, size: int, little_python: bool) -> None:
        """Start them if that saves time on so many bytes of input."""
        enough = _OTHER_BYTES
        if little_python and not self._record_fn:
            enough = _LITTLE_PYTHON_BYTES * 2 // max(self.count, 2)
        if self._pool or size <= enough or not self._are_possible:
            return
        import loky  # it needs no `__main__` guard, and can send a function from a notebook

        names = ("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        self._pool = loky.ProcessPoolExecutor(
            self.count,
            initializer=_set_up_worker,
            initargs=(os.getpid(), self._record_fn is not None),
            env=dict.fromkeys(names, "1"),
        )
        with _ctrl_c_held():
            self._pool.submit(int)  # starts them all

    def stop(self, kill: bool) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.shutdown(kill_workers=kill)

    @cached_property
    def _are_possible(self) -> bool:
        if self.count == 1 or multiprocessing.current_process().daemon:
            return False
        import cloudpickle

        try:
            cloudpickle.dumps(self._record_fn)
        except Exception:  # it holds a lock or a connection, so it stays in this process
            return False
        return True


def collect_seldom(runs_user_code: bool) -> None:
    """For processes that are ours. Blocks of records set off Python's collector, to no end."""
    gc.set_threshold(200_000)
    if not runs_user_code:  # which may count on the last collection to close its files
        atexit.register(gc.freeze)


@contextlib.contextmanager
def _ctrl_c_held() -> Iterator[None]:
    """Processes inherit this, so Ctrl-C does not make each print a traceback while it starts."""
    resource_tracker.ensure_running()  # starting it later would let the signal through again
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _set_up_worker(parent: int, runs_user_code: bool) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    collect_seldom(runs_user_code)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
