"""Fetch data before its batch is due. What comes next follows from the cursor alone."""

import contextlib
import math
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from h5store.batching.request import BatchRequest
from h5store.errors import UsageError
from h5store.format.runs import Partition
from h5store.hashing import Indices, key
from h5store.io import background
from h5store.loading import warming
from h5store.loading.downloads import Downloader, ShardWorkers, StoredShard, cached
from h5store.loading.sources import Sources
from h5store.loading.spec import DatasetSpec
from h5store.order.cursor import EpochPlan
from h5store.order.stream import Stream
from h5store.order.timeline import LAST, StepRange
from h5store.order.windows import Window, windows_from
from h5store.urls import is_url
from h5store.views.view import View

_ROWS_IN_FLIGHT = 256
_LEAST_BATCHES, _MOST_BATCHES = 2, 16  # in flight
_BATCHES_TO_HIDE_A_REQUEST = 8  # with a cache, a row that crosses shards may still make one
_SHARDS_AHEAD = 3  # without a shuffle, where one is read at a time


def map_ahead(
    read: Callable[[BatchRequest], Any], requests: Iterator[BatchRequest], spec: DatasetSpec
) -> Generator[Any, None, None]:
    """Yield what `read` makes of each request, in threads that keep some batches ahead."""
    for first in requests:
        if any(view.store.uncached_remote for view in spec.sources.views.values()):
            depth = min(max(_ROWS_IN_FLIGHT // len(first), _LEAST_BATCHES), _MOST_BATCHES)
            threads = depth
        elif any(pipeline.rows_cross_shards for pipeline in spec.pipelines.values()):
            depth, threads = _BATCHES_TO_HIDE_A_REQUEST, 1
        else:
            depth, threads = _LEAST_BATCHES, 1
        yield from background.map_ahead(read, chain([first], requests), depth, threads)


def reads_from_network(sources: Sources) -> bool:
    return any(is_url(leaf.path) for view in sources.views.values() for leaf in view.store.leaves)


def with_next_shards(
    batches: Iterator[Any], plan: EpochPlan, sources: Sources, world_size: int
) -> Iterator[Any]:
    """Return a plan's batches. While they are used, the next shards are fetched.

    Shards with a cache are copied there. Local ones of a shuffle window go to the page cache.
    """
    if not plan.runs:
        return batches
    views = {n: v for n, v in sources.views.items() if any(leaf.cache for leaf in v.store.leaves)}
    if views:
        schedule = _Schedule(plan, views)
        schedule.warn_of_small_caches()
        if plan.stream.shuffle and not plan.stream.window:
            return batches  # every batch wants shards from all over, so none comes next
        return _fetching(batches, plan, schedule, Downloader)
    if plan.stream.window and warming.is_worthwhile(world_size) and not reads_from_network(sources):
        return _fetching(batches, plan, _Schedule(plan, sources.views), warming.Warmer)
    return batches


def _fetching(
    batches: Iterator[Any],
    plan: EpochPlan,
    schedule: "_Schedule",
    start: Callable[[], ShardWorkers[Any]],
) -> Iterator[Any]:
    with contextlib.closing(start()) as workers:
        steps, position_to_look = chain.from_iterable(plan.runs), 0
        for step in map(plan.timeline.at, steps):
            if step.stop > position_to_look:
                shards, position_to_look = schedule.at(step)
                workers.want(shards)
            yield next(batches)
        yield from batches  # there are no more, but workers learn only now that the pass is over


class _SourceShards:
    """The windows of one source, from the one in use onwards."""

    def __init__(self, view: View, stream: Stream, name: str) -> None:
        self._view, self._stream = view, stream
        self._key = key("order", stream.seed, stream.sources[name].salt) if stream.shuffle else None
        self._stores = view.store.leaves
        self._shards = Partition.of(len(store.shards) for store in self._stores)
        self._later: Iterator[Window] = iter(())
        self._windows: deque[tuple[Window, list[StoredShard]]] = deque()

    def windows(self, first: int, stop: int) -> list[tuple[Window, list[StoredShard]]]:
        """Return the windows of the draws from `first` up to `stop`, and those to fetch ahead."""
        if not len(self._shard_rows):
            return []
        while self._windows and self._windows[0][0].stop <= first:
            self._windows.popleft()
        if not self._windows:
            size = self._stream.window or 1
            self._later = windows_from(first, self._shard_rows, size, self._key)
        ahead = 1 if self._stream.shuffle else _SHARDS_AHEAD
        stop = min(max(stop, first + 1), first + 2 * self._view.size)  # more passes add no shard
        while len(self._windows) < ahead or self._windows[-ahead][0].start < stop:
            window = next(self._later)
            self._windows.append((window, list(self.stored(window.shards))))
        return list(self._windows)

    def in_use(self, draw: int) -> Iterable[StoredShard]:
        """Return the shards among which the source's samples are shuffled at a draw."""
        if self._stream.shuffle and not self._stream.window:
            return self.stored(np.arange(len(self._shard_rows)))
        return next((shards for _, shards in self.windows(draw, draw + 1)), [])

    def stored(self, shards: Indices) -> Iterator[StoredShard]:
        """Find the files of some of the view's shards. A derived store keeps its source's."""
        for number in self._stored_shards[shards].tolist():
            place, own_number = self._shards.locate(number)
            store = self._stores[place]
            if store.manifest and store.folder:
                yield StoredShard(store.folder, store.manifest.shards[own_number], store.cache)

    @cached_property
    def _shard_rows(self) -> Indices:
        try:
            return self._view.shard_rows()
        except UsageError:  # the view goes back and forth between shards
            return np.zeros(0, np.int64)

    @cached_property
    def _stored_shards(self) -> Indices:
        """The store's number for each shard that the view has samples in."""
        rows = self._view.rows(np.cumsum(self._shard_rows) - self._shard_rows)
        return self._view.store.shards.parts(rows)


class _Schedule:
    """When each shard is due, over all sources."""

    def __init__(self, plan: EpochPlan, views: dict[str, View]) -> None:
        self._stream = stream = plan.stream
        self._sources = {name: _SourceShards(view, stream, name) for name, view in views.items()}
        self._first = plan.timeline.at(plan.runs[0][0])
        # Many runs have one epoch, and would not use what is fetched for a second.
        end = LAST if self._first.epoch else plan.timeline.at(plan.runs[-1][-1]).stop
        self._last_draws = stream.draws_at(end)

    def at(self, step: StepRange) -> tuple[list[StoredShard], int]:
        """Return the shards to have, the most urgent first, and the position to ask again at."""
        start, stop = step.start, step.stop
        if self._stream.length_groups:
            start = self._stream.length_groups.window_at(start).start
            stop = self._stream.length_groups.window_at(stop - 1).stop
        firsts, stops = self._stream.draws_at(start), self._stream.draws_at(stop)
        change = min((s.position for s in self._stream.stages if s.position > start), default=LAST)
        shares, later_shares = self._shares(start), self._shares(change)
        due: list[tuple[float, list[StoredShard]]] = []
        unchanged = float(max(0, change - stop))  # for how many positions all this holds
        for name, source in self._sources.items():
            share, wait = shares.get(name), 0
            if not share:
                share, wait = later_shares.get(name), max(0, change - stop)
            if not share:
                continue
            for window, shards in source.windows(firsts[name], stops[name]):
                if window.start < self._last_draws[name] and firsts[name] < self._last_draws[name]:
                    due.append((wait + max(0, window.start - stops[name] + 1) / share, shards))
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
        needed: dict[str, int] = {}
        shards = {one.path: one for some in in_use for one in cached(some)}.values()
        for one in shards:
            needed[one.cache.folder.root] = needed.get(one.cache.folder.root, 0) + one.shard.size
        for root, cache in {one.cache.folder.root: one.cache for one in shards}.items():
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
