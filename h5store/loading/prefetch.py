"""Fetch data before its batch is due. What comes next follows from the cursor alone."""

import contextlib
import math
import os
import warnings
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np

from h5store import kernel
from h5store.batching.request import BatchRequest, to_read
from h5store.core.runs import Partition, firsts_of
from h5store.errors import Error, UsageError
from h5store.hashing import Indices
from h5store.loading.assign import shard_owners
from h5store.loading.sampler import Sampler
from h5store.loading.spec import DatasetSpec, Read, Sources
from h5store.order.cursor import EpochPlan
from h5store.order.stream import Stream
from h5store.order.timeline import LAST, StepRange
from h5store.shards.files import ShardFile
from h5store.storage import background, system
from h5store.urls import is_url
from h5store.views.view import View

T = TypeVar("T")
Machine = tuple[int, int]  # this one's number, and how many there are

_GROUP_BYTES, _GROUP_BATCHES = 4 << 20, 64  # of the samples that are read together
_CACHED_BYTES = 1 << 20  # so few stay in the processor's cache, if one thread reads and uses them
_GROWTH = 4  # from one group to the next
_ROWS_IN_FLIGHT = 256
_LEAST_GROUPS, _MOST_GROUPS = 2, 16  # in flight
# With a cache, a row that crosses shards or a sample of another machine still makes a request.
BATCHES_TO_HIDE_A_REQUEST = 8
_SHARDS_AHEAD = 3  # without a shuffle, where one is read at a time

_DOWNLOADS = 4  # at a time, so that one's latency hides behind the others' transfers
_POLL_SECONDS = 0.1  # between looks at a shard that another process holds up
_MOST_PINS = 1024
_ADVICE_BYTES = 128 << 10  # Linux cuts longer advice to the disk's read-ahead size
_LEAST_WARMED_BYTES = 1 << 20  # a smaller shard is not worth opening twice
_SHARE_OF_MEMORY = 0.25  # for shards that are brought into the page cache

# Once glibc has freed a large block, it keeps smaller ones for reuse. Else it hands each back to
# the system, and page faults cost as much as making a batch.
np.empty(4 * _GROUP_BYTES, np.uint8)


def read_ahead(
    spec: DatasetSpec, requests: Iterator[BatchRequest], ahead: int
) -> Generator[tuple[list[BatchRequest], Sequence[Read | None]], None, None]:
    """Yield groups of requests with their samples, which threads read while others are used.

    Groups grow from one batch, so a pass that is left early wastes little, and by the size of
    what was read last. One that fails has no samples, so the error comes with its own batch.
    """
    first, size = next(requests, None), 1
    if first is None:
        return
    most, depth, threads = _pace(spec, len(first), ahead)
    most_bytes = _GROUP_BYTES if threads else _CACHED_BYTES

    def read(group: list[BatchRequest]) -> tuple[list[BatchRequest], Sequence[Read | None]]:
        nonlocal size
        if most == 1 or not spec.joined:
            return group, list(map(spec.read, group))
        with contextlib.suppress(Error):
            samples = spec.joined.read_batches(*to_read(group))
            fitting = len(group) * most_bytes // max(samples.nbytes, 1)
            size = max(1, min(fitting, _GROWTH * len(group), most))
            return group, samples.split(list(map(len, group)))
        return group, [None] * len(group)

    groups = chain([[first]], iter(lambda: list(islice(requests, size)), []))
    yield from background.map_ahead(read, groups, depth, threads) if threads else map(read, groups)


class _Pace(NamedTuple):
    batches: int  # the most in a group
    groups: int  # in flight
    threads: int  # that read them. With none, the caller's thread does.


def _pace(spec: DatasetSpec, batch_size: int, ahead: int) -> _Pace:
    """`ahead` is the least number of batches in flight."""
    stores = [leaf for view in spec.sources.views.values() for leaf in view.store.leaves]
    if any(store.uncached_remote for store in stores):
        threads = min(max(_ROWS_IN_FLIGHT // batch_size, _LEAST_GROUPS), _MOST_GROUPS)
        return _Pace(1, max(ahead, threads), threads)
    # Reads far ahead, or out of order, would push the shards in use out of a cache.
    if any(store.cache for store in stores) or not spec.joined or spec.joined.images:
        crosses = any(pipeline.rows_cross_shards for pipeline in spec.pipelines.values())
        return _Pace(1, max(ahead, BATCHES_TO_HIDE_A_REQUEST if crosses else _LEAST_GROUPS), 1)
    groups = max(ahead // _GROUP_BATCHES, _LEAST_GROUPS)
    return _Pace(_GROUP_BATCHES, groups, kernel.loops.READING_THREADS)


def reads_from_network(sources: Sources) -> bool:
    return any(is_url(leaf.path) for view in sources.views.values() for leaf in view.store.leaves)


def with_next_shards(batches: Iterator[T], plan: EpochPlan, sampler: Sampler) -> Iterator[T]:
    """Return a plan's batches. While they are used, the next shards are fetched.

    Shards with a cache are copied there. Local ones of a shuffle window go to the page cache.
    """
    if not plan.runs:
        return batches
    sources, machines, ranks = sampler.sources, sampler.machines, sampler.world_size
    machine = sampler.rank * machines // ranks, machines
    views = {n: v for n, v in sources.views.items() if any(leaf.cache for leaf in v.store.leaves)}
    if views:
        schedule = _Schedule(plan, views, machine)
        schedule.warn_of_small_caches()
        if plan.stream.shuffle and not plan.stream.window:
            return batches  # every batch wants shards from all over, so none comes next
        return _fetching(batches, plan, schedule, _DOWNLOADS)
    # With ranks on other machines, each would fetch a whole window and use only its share.
    uses_all = ranks == 1 or machines > 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(ranks)
    can_advise = hasattr(os, "posix_fadvise") and not reads_from_network(sources)
    if plan.stream.window and uses_all and can_advise:
        return _fetching(batches, plan, _Schedule(plan, sources.views, machine), threads=1)
    return batches


def _fetching(
    batches: Iterator[T], plan: EpochPlan, schedule: "_Schedule", threads: int
) -> Iterator[T]:
    with contextlib.closing(_Fetcher(threads)) as fetcher:
        steps, position_to_look = chain.from_iterable(plan.runs), 0
        for step in map(plan.timeline.at, steps):
            if step.stop > position_to_look:
                shards, position_to_look = schedule.at(step)
                fetcher.want(shards)
            yield next(batches)
        yield from batches  # there are no more, but workers learn only now that the pass is over


class _Fetcher:
    """Downloads shards and pins them in their cache, or brings local ones into the page cache.

    A fetch that fails is dropped. The read that needs the shard then tries for itself, and so
    the error comes with the batch that it belongs to.
    """

    def __init__(self, threads: int) -> None:
        self._pool = background.Pool(threads)
        self._wanted: dict[str, ShardFile] = {}  # by local path
        self._fetches: dict[str, Future[int | None]] = {}  # each gives its pin, if it has one

    def want(self, files: Iterable[ShardFile]) -> None:
        """Fetch as many as there is room for, in their order, and let go of all others."""
        self._wanted = _within_room(files)
        for path, fetch in list(self._fetches.items()):
            if fetch.cancel() or path not in self._wanted:
                self._fetches.pop(path).add_done_callback(_unpin)
        for path, file in self._wanted.items():
            if path not in self._fetches:
                self._fetches[path] = self._pool.submit(self._pin if file.cache else _warm, file)

    def close(self) -> None:
        if self._pool.is_running:  # a forked child shares the pins, and must not undo them
            self.want([])
            self._pool.close()

    def _pin(self, file: ShardFile) -> int | None:
        while file.cache and file.local_path in self._wanted:
            pin = file.cache.pin(file.folder, file.shard, keep=lambda path: path in self._wanted)
            if pin is not None:
                return pin
            with background.resting():
                background.sleep(_POLL_SECONDS)
        return None


def _within_room(files: Iterable[ShardFile]) -> dict[str, ShardFile]:
    memory = _SHARE_OF_MEMORY * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    most_pins = system.open_file_budget(_MOST_PINS)
    wanted: dict[str, ShardFile] = {}
    used = Counter[str]()  # by cache
    for path, file in {file.local_path: file for file in files}.items():
        if file.cache:
            used[file.cache.folder.root] += file.shard.size
            fits = used[file.cache.folder.root] <= file.cache.size and len(wanted) < most_pins
        else:
            used[""] += len(_token_bytes(file))
            fits = used[""] <= memory and len(_token_bytes(file)) >= _LEAST_WARMED_BYTES
        if fits:
            wanted[path] = file
    return wanted


def _unpin(fetch: Future[int | None]) -> None:
    pin = None if fetch.cancelled() or fetch.exception() else fetch.result()
    if pin is not None:
        system.unlock(pin)  # closing is not enough, as forked workers hold copies of it
        os.close(pin)


def _warm(file: ShardFile) -> None:
    with open(file.folder.open(file.name), "rb") as opened:
        for offset in _token_bytes(file)[::_ADVICE_BYTES]:
            system.read_ahead(opened.fileno(), offset, _ADVICE_BYTES)
            background.checkpoint()


def _token_bytes(file: ShardFile) -> range:
    """The plain labels that may follow a row store's records are never read."""
    later = (span.offset for span in file.shard.side.values() if span.offset > file.offset)
    return range(file.offset, min(later, default=file.shard.size))


class _Window(NamedTuple):
    """The draws from `start` up to `stop` read these shards and no others."""

    start: int
    stop: int
    files: list[ShardFile]


class _SourceShards:
    """The windows of one source, from the one in use onwards."""

    def __init__(self, view: View, stream: Stream, name: str, machine: Machine) -> None:
        self._size, self._stream, self._name, self._machine = view.size, stream, name, machine
        self._stores = view.store.leaves
        self._shards = Partition.of(len(store.shards) for store in self._stores)
        self._has_cache = any(store.cache for store in self._stores)
        self._later: Iterator[_Window] = iter(())
        self._windows: deque[_Window] = deque()
        try:
            self._shard_rows = view.shard_rows()
        except UsageError:  # the view goes back and forth between shards
            self._shard_rows = np.zeros(0, np.int64)
        # The store's number for each shard that the view has samples in
        self._numbers = view.store.shards.parts(view.rows(firsts_of(self._shard_rows)))

    def windows(self, first: int, stop: int) -> list[_Window]:
        """Return the windows of the draws from `first` up to `stop`, and those to fetch ahead."""
        if not len(self._shard_rows):
            return []
        while self._windows and self._windows[0].stop <= first:
            self._windows.popleft()
        if not self._windows:
            self._later = self._windows_from(first)
        ahead = 1 if self._stream.shuffle else _SHARDS_AHEAD
        stop = min(max(stop, first + 1), first + 2 * self._size)  # more passes add no shard
        while len(self._windows) < ahead or self._windows[-ahead].start < stop:
            self._windows.append(next(self._later))
        return list(self._windows)

    def in_use(self, draw: int) -> Iterable[ShardFile]:
        """Return the shards among which the source's samples are shuffled at a draw."""
        if self._stream.shuffle and not self._stream.window:
            return self._files(np.arange(len(self._shard_rows)))
        return next((window.files for window in self.windows(draw, draw + 1)), [])

    def _windows_from(self, draw: int) -> Iterator[_Window]:
        machine, machines = self._machine
        for window in self._stream.windows(self._name, self._shard_rows, draw):
            own = window.shards[shard_owners(window, self._shard_rows, machines) == machine]
            yield _Window(window.start, window.stop, list(self._files(own)))

    def _files(self, shards: Indices) -> Iterator[ShardFile]:
        """Find the files of some of the view's shards. With a cache, only downloads count."""
        for place, number in map(self._shards.locate, self._numbers[shards].tolist()):
            store = self._stores[place]
            if store.manifest and store.folder and (store.cache or not self._has_cache):
                yield ShardFile(store.folder, store.manifest.shards[number], store.cache)


class _Schedule:
    """When each shard is due, over all sources."""

    def __init__(self, plan: EpochPlan, views: dict[str, View], machine: Machine) -> None:
        self._stream = stream = plan.stream
        self._sources = {n: _SourceShards(v, stream, n, machine) for n, v in views.items()}
        self._first = plan.timeline.at(plan.runs[0][0])
        # Many runs have one epoch, and would not use what is fetched for a second.
        end = LAST if self._first.epoch else plan.timeline.at(plan.timeline.first_step(1) - 1).stop
        self._last_draws = stream.draws_at(end)

    def at(self, step: StepRange) -> tuple[list[ShardFile], int]:
        """Return the shards to have, the most urgent first, and the position to ask again at."""
        start, stop = step.start, step.stop
        if self._stream.length_groups:
            start = self._stream.length_groups.window_at(start).start
            stop = self._stream.length_groups.window_at(stop - 1).stop
        firsts, stops = self._stream.draws_at(start), self._stream.draws_at(stop)
        change = min((s.position for s in self._stream.stages if s.position > start), default=LAST)
        shares, later_shares = self._shares(start), self._shares(change)
        due: list[tuple[float, list[ShardFile]]] = []
        unchanged = float(max(0, change - stop))  # for how many positions all this holds
        for name, source in self._sources.items():
            share, wait = shares.get(name), 0
            if not share:
                share, wait = later_shares.get(name), max(0, change - stop)
            if not share:
                continue
            for window in source.windows(firsts[name], stops[name]):
                if window.start < self._last_draws[name] and firsts[name] < self._last_draws[name]:
                    due.append(
                        (wait + max(0, window.start - stops[name] + 1) / share, window.files)
                    )
                # Half of the expected time, since a mixture's draws are not quite even.
                for draws in (window.stop - firsts[name], window.start - stops[name]):
                    if draws >= 0:
                        unchanged = min(unchanged, wait + draws / share / 2)
        due.sort(key=lambda pair: pair[0])
        if self._stream.length_groups:  # nothing moves until the next window of groups
            unchanged = stop - step.stop
        return [shard for _, shards in due for shard in shards], step.stop + math.floor(unchanged)

    def warn_of_small_caches(self) -> None:
        draws, shares = self._stream.draws_at(self._first.start), self._shares(self._first.start)
        in_use = (s.in_use(draws[name]) for name, s in self._sources.items() if shares.get(name))
        needed, caches = Counter[str](), {}
        for file in {file.local_path: file for file in chain(*in_use)}.values():
            if file.cache:
                needed[file.cache.folder.root] += file.shard.size
                caches[file.cache.folder.root] = file.cache
        for root, cache in caches.items():
            if needed[root] <= cache.size:
                continue
            advice = f"Raise cache_size to {2 * needed[root]:,}"
            if self._stream.window:
                advice += ", or lower shuffle_window"
            elif self._stream.shuffle:
                advice = f"Pass shuffle_window, or raise cache_size to {needed[root]:,}"
            warnings.warn(
                f"The shards that are read at the same time take {needed[root]:,} bytes, and the "
                f"cache in {cache.folder.shown} holds {cache.size:,}, so they will be downloaded "
                f"again and again. {advice}.",
                stacklevel=4,
            )

    def _shares(self, position: int) -> dict[str, float]:
        weights = self._stream.stage_at(position).weights
        total = sum(weights.values())
        return {name: weight / total for name, weight in weights.items()}
