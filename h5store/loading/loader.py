"""What the torch loader and the numpy loader share: the route from the cursor to batches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, tee
from typing import Any, ClassVar, Self, TypeVar

from h5store.batching.backend import Item
from h5store.errors import UsageError
from h5store.loading.assign import Limit
from h5store.loading.checks import check_limits, check_order
from h5store.loading.config import RunConfig
from h5store.loading.mixture import BaseMixture
from h5store.loading.prefetch import BATCHES_TO_HIDE_A_REQUEST, with_next_shards
from h5store.loading.reader import BatchReader
from h5store.loading.sampler import Sampler, Steering
from h5store.loading.spec import Batched, MapDataset, fingerprint_of, size_of, sources_of
from h5store.loading.stages import Run
from h5store.loading.updates import Update, by_step, checked_limit
from h5store.order.sharding import SampleBlock
from h5store.storage.folder import Location

S = TypeVar("S", bound=Sampler)

_ORDER_ARGUMENTS = (
    *("global_batch_size", "shuffle", "seed", "num_samples", "rank", "world_size"),
    *("shuffle_window", "group_by_length", "permute_batch", "balance", "machines"),
)
_READING_ARGUMENTS = ("cache_dir", "cache_size", "storage_options")


class BaseLoader(ABC):
    """What turns a sampler's blocks into batches."""

    @abstractmethod
    def _reader(self) -> BatchReader: ...

    @abstractmethod
    def _load(
        self, reader: BatchReader, blocks: Iterable[SampleBlock], ahead: int = 1
    ) -> Iterator[Item]:
        """Yield the batches of blocks, in order. Workers keep at least `ahead` of them coming.

        With 0, the batches are made in this thread.
        """

    def _moved(self, batch: Item) -> Item:
        """Return a batch on the loader's device."""
        return batch


class ResumableLoader(Steering, BaseLoader):
    """The loader pulls a plan from the cursor, loads its batches, and commits each one's step."""

    batch_sampler: Sampler
    _mixture_type: ClassVar[type[BaseMixture]]
    _held_out: Mapping[str, Any] = {}

    @classmethod
    def from_config(cls, config: Location | Mapping[str, Any], **options: Any) -> Self:
        """Return the loader of a whole run, from its YAML file or a dict of the same keys.

        All its stages are one epoch, with one state. `options` are what depends on the hardware:
        the loader's `num_workers`, `device`, `rank`, `balance` and so on, and the datasets'
        `cache_dir`, `cache_size` and `storage_options`.
        """
        described = RunConfig.read(config)
        repeated = sorted({"seed", "shuffle", "shuffle_window"} & options.keys())
        if repeated:
            raise UsageError(f"{repeated[0]} decides the order, so it belongs in the run's file.")
        reading = {name: options.pop(name) for name in _READING_ARGUMENTS if name in options}
        run = Run(described, cls._mixture_type, reading)
        dataset = run.dataset()
        with described.at("shuffle_window"):
            check_order(
                dataset.spec.sources, described.shuffle, described.shuffle_window or 0, False
            )
        loader = cls(dataset, **options)  # type: ignore[call-arg]
        loader._held_out = run.held_out
        return loader

    @property
    def held_out(self) -> dict[str, Any]:
        """The documents that a run's file holds out of training, as a dataset for each source."""
        return dict(self._held_out)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Item]:
        for plan, blocks in self.batch_sampler.plans():
            reader = self._reader().at(plan.runs[0][0])
            batches = map(self._moved, self._load(reader, blocks, self._least_ahead))
            yield from plan.committed(with_next_shards(batches, plan, self.batch_sampler))

    def __setattr__(self, name: str, value: object) -> None:
        if name in _ORDER_ARGUMENTS:
            raise UsageError(
                f"Setting {name} would have no effect. Build a new loader with it, and give that "
                "one this loader's state_dict()."
            )
        super().__setattr__(name, value)

    @property
    def _sampler(self) -> Sampler:  # type: ignore[override]
        return self.batch_sampler

    @property
    def _least_ahead(self) -> int:
        return BATCHES_TO_HIDE_A_REQUEST if self.batch_sampler.machines > 1 else 1

    def peek(self) -> Item:
        """Return the next batch without moving the cursor."""
        return batch_of(self, self.batch_sampler.next_block())

    def updates(
        self,
        *,
        micro_batch_tokens: int | None = None,
        micro_batch_size: int | None = None,
        group: Any = None,
    ) -> Iterator[Update]:
        """Go through the rest of the epoch, one global batch and so one optimizer step at a time.

        Each `Update` holds this rank's micro-batches: the fewest that keep to the limit, and as
        many on every rank, with the work balanced. `micro_batch_tokens` counts padding too. A rank
        that runs short gets filler without targets. The global batch need not divide among the
        ranks. Each update's targets are summed over `group`, or else the default process group.

            for update in loader.updates(micro_batch_tokens=16384):
                for batch in update:
                    model(**batch, num_items_in_batch=update.targets_per_rank).loss.backward()
                optimizer.step()
        """
        reader = self._reader()
        limit = checked_limit(reader.spec, micro_batch_tokens, micro_batch_size, reader.padding)
        return self._updates(limit, self._summing(group))

    def _summing(self, group: Any) -> Callable[[int], int | None]:
        """Return what adds up a count over all ranks, or gives None where nothing joins them."""
        if group is not None:
            raise UsageError("group= is a process group of torch's, and none has been started.")
        return lambda count: count if self.batch_sampler.world_size == 1 else None

    def _updates(self, limit: Limit, summed: Callable[[int], int | None]) -> Iterator[Update]:
        sampler = self.batch_sampler
        for plan, planned in sampler.plans(limit):
            blocks, again = tee(planned)
            shapes = (shape for block in again for shape in block.batches)
            first, reader = next(shapes), self._reader().at(plan.runs[0][0])
            batches = self._load(reader, blocks, max(self._least_ahead, (first.to_come or 0) + 1))
            steps = by_step(zip(batches, chain([first], shapes), strict=True), reader)
            updates = (  # summed first, so that the cursor stays if another rank has failed
                Update(targets, summed(targets), sampler.world_size, own, self._moved)
                for own, targets in steps
            )
            yield from plan.committed(with_next_shards(updates, plan, sampler))


def sampler_for(dataset: MapDataset, kind: type[S], given: Any, **order: Any) -> S:
    """Return a loader's sampler: the `given` one, checked, or a new one with that order."""
    if given is None:
        return kind(dataset, **order)
    if not isinstance(given, kind):
        raise UsageError(f"batch_sampler must be a {kind.__name__}, not a {type(given).__name__}.")
    named = [name for name, value in order.items() if value]
    if named:
        raise UsageError(f"With a batch_sampler, give {' and '.join(named)} to the sampler.")
    if not _made_for(given, dataset):
        raise UsageError("The batch_sampler was made for another dataset.")
    return given


def _made_for(sampler: Sampler, dataset: MapDataset) -> bool:
    """A sampler may come from a stand-in such as `range(n)`, or from what the dataset wraps."""
    fingerprints = {fingerprint_of(sampler.dataset), fingerprint_of(dataset)} - {""}
    if size_of(dataset) != size_of(sampler.dataset) or len(fingerprints) > 1:
        return False
    if not isinstance(dataset, Batched):
        return True
    return sources_of(dataset).firsts == sampler.sources.firsts


def batch_of(loader: ResumableLoader, block: SampleBlock) -> Item:
    """Make a batch as the loader would at its next step, in this thread."""
    reader = loader._reader().at(loader.step)
    return loader._moved(next(loader._load(reader, [block], ahead=0)))


def batches_left(loader: ResumableLoader, epoch: int, first: int | None = None) -> int:
    """Count the batches of an epoch, or of its `first` steps, that are still to be handed out."""
    snapshot = loader.batch_sampler.snapshot()
    if epoch and loader.batch_sampler.sources.plan:
        return 0
    start, stop = snapshot.timeline.first_step(epoch), snapshot.timeline.first_step(epoch + 1)
    stop = stop if first is None else min(stop, start + first)
    return sum(map(len, snapshot.timeline.runs(max(start, snapshot.step), stop)))


def updates_left(loader: ResumableLoader, epochs: float, accumulation: int) -> int:
    """Count the optimizer steps until `epochs` are done. An epoch's end closes a short window."""
    epochs = min(epochs, 1) if loader.batch_sampler.sources.plan else epochs
    whole, per_epoch = int(epochs), math.ceil(len(loader) / accumulation)
    part = (math.ceil(epochs * per_epoch) - whole * per_epoch) * accumulation
    counts = [batches_left(loader, epoch) for epoch in range(loader.epoch, whole)]
    return sum(math.ceil(n / accumulation) for n in [*counts, batches_left(loader, whole, part)])


def epochs_done(loader: ResumableLoader) -> float:
    timeline, epoch = loader.batch_sampler.snapshot().timeline, loader.epoch
    start, stop = timeline.first_step(epoch), timeline.first_step(epoch + 1)
    return epoch + (loader.step - start) / (stop - start)


def check_updates(loader: ResumableLoader, updates: int, accumulation: int) -> None:
    """Raise if a run's file or `max_epochs` would not last for so many more optimizer steps."""
    sampler = loader.batch_sampler
    left = updates_left(loader, 1, accumulation)
    if sampler.sources.plan and updates > left:
        raise UsageError(
            f"The run's file has {left:,} optimizer steps left, and max_steps asks for "
            f"{updates:,}. Leave max_steps out, or lengthen a stage."
        )
    if updates > 0 and sampler.sources.limits:
        stream, timeline, step = sampler.snapshot()
        last = timeline.window(updates - 1, accumulation, step)[-1][-1]
        check_limits(sampler.sources, stream, timeline.at(last).stop)
