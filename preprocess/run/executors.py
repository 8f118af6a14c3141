"""Where tasks run: in threads, in processes of this machine, or on someone else's executor."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial

from h5store.errors import Error, UsageError
from h5store.preprocess.jobs.base import BaseJob
from h5store.preprocess.jobs.record_job import Job
from h5store.preprocess.run.processes import Processes
from h5store.preprocess.run.receipts import Receipt
from h5store.urls import redact

Result = tuple[Receipt, bool]  # and whether it is an earlier run's

_REMOTE_TASKS = 64


class Pool:
    def __init__(
        self, job: BaseJob, executor: Executor | None, processes: Processes, size: int
    ) -> None:
        self._job, self._executor, self._known_size = job, executor, size
        self._processes = processes
        self._threads = ThreadPoolExecutor(processes.count)
        self._cancelled = threading.Event()
        self._submitted, self._room = 0, 0
        self._unfinished: set[Future[Result]] = set()

    def is_full(self, waiting: int) -> bool:
        """Whether no more tasks should wait or run. Each may carry its records in memory."""
        if self._executor is None:
            return waiting >= 3 * self._processes.count
        if waiting >= self._room:
            self._room = max(_REMOTE_TASKS, 2 * (self._job.settings.workers or 0))
            client = getattr(self._executor, "_client", None)
            if client:  # a Dask cluster may grow
                with contextlib.suppress(Exception):  # if it is gone, its tasks will say so
                    self._room = max(self._room, 2 * sum(client.nthreads().values()))
        return waiting >= self._room

    def submit(self, size: int, task: Callable[..., Result], *arguments: object) -> Future[Result]:
        """Return the task's future, which also holds any error in starting it."""
        self._submitted += size
        if self._executor is None:
            size = max(self._known_size, self._submitted)
            self._processes.start_for(size, _needs_little_python(self._job))
        future: Future[Result]
        try:
            elsewhere = self._executor or self._processes.executor
            if elsewhere:
                # As one object, so that Dask does not search the records for its own types.
                future = elsewhere.submit(partial(task, *arguments))
            else:
                future = self._threads.submit(task, *arguments, self._cancelled)
        except Exception as error:
            future = Future()
            future.set_exception(error)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def close(self) -> None:
        self._cancelled.set()
        self._processes.stop(kill=bool(self._unfinished))
        if self._executor:
            for future in list(self._unfinished):
                future.cancel()
        self._threads.shutdown(cancel_futures=True)


def _needs_little_python(job: BaseJob) -> bool:
    """Copying a store is mostly numpy's work, and plain text is mostly the tokenizer's."""
    if isinstance(job, Job):
        return job.columns.is_plain_text and job.tokenizer.whole is None
    return True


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
