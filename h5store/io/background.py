"""Threads that work ahead of a loader. They end when it is done, and rest while anyone forks."""

import concurrent.futures.thread  # its fork hook must run after ours, so it registers first
import contextlib
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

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
        own = int(isinstance(threading.current_thread(), _Thread))
        with self._changed:
            self._forking += 1
            self._changed.wait_for(lambda: self._working <= own, _FORK_SECONDS)

    def open(self) -> None:
        with self._changed:
            self._forking -= 1
            self._changed.notify_all()


_gate = _ForkGate()
os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)


class _Thread(threading.Thread):
    def __init__(self, work: Callable[[], None], stopping: threading.Event) -> None:
        super().__init__(name="h5store-prefetch", daemon=True)
        self.work, self.stopping = work, stopping

    def run(self) -> None:
        _gate.enter()
        try:
            with contextlib.suppress(Stopped):
                self.work()
        finally:
            _gate.leave()


class Threads:
    """Runs `work` in each of `count` threads. It must wait only within `resting`."""

    def __init__(self, count: int, work: Callable[[], None]) -> None:
        self._stopping = threading.Event()
        self._threads = [_Thread(work, self._stopping) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def stop(self, wake: Callable[[], object]) -> None:
        """End the threads. `wake` must end whatever they wait for."""
        self._stopping.set()
        if sys.is_finalizing() or not any(thread.is_alive() for thread in self._threads):
            return  # at exit and in a forked child they are gone, perhaps with a lock in hand
        wake()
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
    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
    results: deque[concurrent.futures.Future[R]] = deque()
    items = iter(items)

    def work() -> None:
        while True:
            with resting():
                task = tasks.get()
            item, result = task
            try:
                result.set_result(function(item))
            except Exception as error:
                result.set_exception(error)

    def fill(wanted: int) -> None:
        for item in islice(items, wanted - len(results)):
            results.append(concurrent.futures.Future())
            tasks.put((item, results[-1]))

    def wake() -> None:
        for _ in range(count):
            tasks.put(None)

    threads = Threads(count, work)
    try:
        fill(1)  # the first result comes soonest if it has the link to itself
        while results:
            result = results.popleft().result()
            fill(depth)
            yield result
    finally:
        threads.stop(wake)
