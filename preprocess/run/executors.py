"""Where tasks run: in threads, in processes of this machine, or on someone else's executor."""

import atexit
import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cached_property, partial
from multiprocessing import resource_tracker
from typing import Any, TypeVar

from h5store.errors import Error, UsageError
from h5store.preprocess.records.record_fn import RecordFn
from h5store.urls import redact

T = TypeVar("T")

_REMOTE_TASKS = 64
# Starting processes takes about a second. Below these sizes that is more than it saves, since
# tokenizers and numpy let go of the GIL, and some jobs need little else.
_LITTLE_PYTHON_BYTES, _OTHER_BYTES = 400 << 20, 3 << 20


class Pool:
    """Threads of this process, until there is enough work for processes, or else `executor`.

    Processes need no source to start, so they can do their imports while the tokenizer loads.
    """

    def __init__(
        self, workers: int | None, record_fn: RecordFn | None, executor: Executor | None
    ) -> None:
        self._workers, self._record_fn, self._executor = workers, record_fn, executor
        self._processes: Any = None  # loky's executor
        self._threads: Executor | None = None
        self._cancelled = threading.Event()
        self._unfinished: set[Future[Any]] = set()
        self._room, self._was_used = 0, False

    @cached_property
    def _count(self) -> int:
        if self._workers:
            return self._workers
        import loky

        return int(loky.cpu_count())  # heeds affinity and a container's quota

    def expect(self, size: int, little_python: bool) -> None:
        """Start processes if that saves time on so many bytes of input."""
        if self._executor or self._processes:
            return
        enough = _OTHER_BYTES
        if little_python and not self._record_fn:
            enough = _LITTLE_PYTHON_BYTES * 2 // max(self._count, 2)
        if size <= enough or not self._can_have_processes:
            return
        import loky  # it needs no `__main__` guard, and can send a function from a notebook

        names = ("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        self._processes = loky.ProcessPoolExecutor(
            self._count,
            initializer=_set_up_worker,
            initargs=(os.getpid(), self._record_fn is not None),
            env=dict.fromkeys(names, "1"),
        )
        with _ctrl_c_held():
            self._processes.submit(int)  # starts them all

    def is_full(self, waiting: int) -> bool:
        """Whether no more tasks should wait or run. Each may carry its records in memory."""
        if self._executor is None:
            return waiting >= 3 * self._count
        if waiting >= self._room:
            self._room = max(_REMOTE_TASKS, 2 * (self._workers or 0))
            client = getattr(self._executor, "_client", None)
            if client:  # a Dask cluster may grow
                with contextlib.suppress(Exception):  # if it is gone, its tasks will say so
                    self._room = max(self._room, 2 * sum(client.nthreads().values()))
        return waiting >= self._room

    def submit(self, task: Callable[..., T], *arguments: object) -> Future[T]:
        """Return the task's future, which also holds any error in starting it.

        In a thread, the task gets one more argument: a function that says if it should stop.
        """
        future: Future[T]
        try:
            elsewhere = self._executor or self._processes
            if elsewhere:
                # As one object, so that Dask does not search the records for its own types.
                future = elsewhere.submit(partial(task, *arguments))
            else:
                self._threads = self._threads or ThreadPoolExecutor(self._count)
                future = self._threads.submit(task, *arguments, self._cancelled.is_set)
        except Exception as error:
            future = Future()
            future.set_exception(error)
        self._was_used = True
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def close(self) -> None:
        self._cancelled.set()
        processes, self._processes = self._processes, None
        if processes:  # those that never got a task may still be starting
            processes.shutdown(kill_workers=bool(self._unfinished) or not self._was_used)
        if self._executor:
            for future in list(self._unfinished):
                future.cancel()
        if self._threads:
            self._threads.shutdown(cancel_futures=True)

    @cached_property
    def _can_have_processes(self) -> bool:
        if self._count == 1 or multiprocessing.current_process().daemon:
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


@contextlib.contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError:
        raise UsageError("--scheduler needs a library: pip install 'h5store[dask]'.") from None
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        cause = redact(str(error))
        raise Error(f"Cannot reach the Dask scheduler at {redact(address)}: {cause}.") from None
    with client:
        yield client.get_executor(pure=False)
