"""Threads that work ahead of a loader. They end when it is done, and rest while anyone forks."""

import atexit
import concurrent.futures.thread  # its fork hook must run after ours, so it registers first
import contextlib
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_JOIN_SECONDS = 5  # for a request that hangs; its thread ends when the request does
_FORK_SECONDS = 120  # longer than a request's retries


class Stopped(BaseException):
    """Unwinds a background thread. No `except Exception` on the way takes it for a failure."""


class _ForkGate:
    """A child has only the thread that forked, so any lock that another held stays locked."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._working = self._forking = 0

    def enter(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._forking)
            self._working += 1

    def leave(self) -> None:
        with self._changed:
            self._working -= 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._forking += 1
            # If two of the threads forked in the user's code, they would wait for each other.
            if not isinstance(threading.current_thread(), _Thread):
                self._changed.wait_for(lambda: not self._working, _FORK_SECONDS)

    def open(self) -> None:
        with self._changed:
            self._forking -= 1
            self._changed.notify_all()


def rest_before_forks() -> None:
    """The latest hook runs first. So call this again after a library adds one that takes a lock."""
    os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)


_gate = _ForkGate()
rest_before_forks()

_Tasks = queue.SimpleQueue[Callable[[], None]]


class _Thread(threading.Thread):
    def __init__(self, tasks: _Tasks, stopping: threading.Event) -> None:
        super().__init__(name="h5store-prefetch", daemon=True)
        self.tasks, self.stopping = tasks, stopping

    def run(self) -> None:
        _gate.enter()
        with contextlib.suppress(Stopped):
            while True:
                with resting():
                    task = self.tasks.get()
                task()
        _gate.leave()


class Pool:
    """Like a ThreadPoolExecutor, but a call can be stopped, and holds up the exit only briefly.

    A call that waits for another thread must do so within `resting`.
    """

    def __init__(self, threads: int) -> None:
        self._tasks, self._stopping = _Tasks(), threading.Event()
        self._threads = [_Thread(self._tasks, self._stopping) for _ in range(threads)]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)  # a thread that Python freezes may hold h5py's lock

    def submit(self, function: Callable[[T], R], item: T) -> concurrent.futures.Future[R]:
        future = concurrent.futures.Future[R]()

        def task() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)

        self._tasks.put(task)
        return future

    @property
    def is_running(self) -> bool:
        """In a forked child the threads are gone, perhaps with a lock in hand."""
        return not self._stopping.is_set() and any(thread.is_alive() for thread in self._threads)

    def close(self) -> None:
        """Stop each call where it next rests, and begin no other."""
        if not self.is_running:
            return
        atexit.unregister(self.close)
        self._stopping.set()
        for _ in self._threads:
            self._tasks.put(checkpoint)  # to wake it
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():  # the collector may run in any thread
                thread.join(max(0, deadline - time.monotonic()))


@contextlib.contextmanager
def resting() -> Iterator[None]:
    """Mark a place where a background thread holds no lock, so it may stop or let a fork pass."""
    thread = threading.current_thread()
    if not isinstance(thread, _Thread):
        yield
        return
    _gate.leave()
    try:
        yield
    finally:
        _gate.enter()
    if thread.stopping.is_set():
        raise Stopped


def checkpoint() -> None:
    """Rest for no time, between the steps of a long piece of work."""
    with resting():
        pass


def sleep(seconds: float) -> None:
    """Sleep, unless this is a background thread that is told to stop."""
    thread = threading.current_thread()
    if not isinstance(thread, _Thread):
        time.sleep(seconds)
    elif thread.stopping.wait(seconds):
        raise Stopped


def map_ahead(
    function: Callable[[T], R], items: Iterable[T], depth: int, count: int
) -> Generator[R, None, None]:
    """Like `map`, with `count` threads up to `depth` calls ahead. An error comes in its turn."""
    with contextlib.closing(Pool(count)) as pool:
        calls = ((item, pool.submit(function, item)) for item in items)
        waiting = deque(islice(calls, 1))  # the first result comes soonest if it is made alone
        while waiting:
            item, call = waiting.popleft()
            result = call.result() if pool.is_running else function(item)
            waiting.extend(islice(calls, depth - len(waiting)))
            yield result
