"""What the torch loader and the numpy loader share: the route from the cursor to batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from h5store.batching.backend import Item
from h5store.core.schema import Json
from h5store.errors import UsageError
from h5store.loading.prefetch import with_next_shards
from h5store.loading.sampler import Sampler, committed, next_block, plans_of
from h5store.loading.sources import MapDataset, fingerprint_of, size_of
from h5store.loading.spec import Batched, sources_of
from h5store.order.sharding import SampleBlock

S = TypeVar("S", bound=Sampler)

_ORDER_ARGUMENTS = (
    *("global_batch_size", "shuffle", "seed", "num_samples", "rank", "world_size"),
    *("shuffle_window", "group_by_length", "permute_batch"),
)


class BaseLoader(ABC):
    """What turns a sampler's blocks into batches."""

    @abstractmethod
    def _load(self, blocks: Iterable[SampleBlock], here: bool = False) -> Iterator[Item]:
        """Yield the batches of blocks, in order. Unless `here`, workers may read ahead."""


class ResumableLoader(BaseLoader):
    """The loader pulls a plan from the cursor, loads its batches, and commits each one's step."""

    batch_sampler: Sampler

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Item]:
        sources = sources_of(self.batch_sampler.dataset)
        for plan, blocks in plans_of(self.batch_sampler):
            batches = with_next_shards(
                self._load(blocks), plan, sources, self.batch_sampler.world_size
            )
            yield from committed(plan, batches)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _ORDER_ARGUMENTS:
            raise UsageError(
                f"Setting {name} would have no effect. Build a new loader with it, and give that "
                "one this loader's state_dict()."
            )
        super().__setattr__(name, value)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, from 0."""
        return self.batch_sampler.epoch

    @property
    def step(self) -> int:
        """The number of the next global batch, from 0 and over all epochs."""
        return self.batch_sampler.step

    def peek(self) -> Item:
        """Return the next batch without moving the cursor."""
        return next(self._load([next_block(self.batch_sampler)], here=True))

    def state_dict(self) -> Json:
        """Return the cursor as a flat dict of ints and strings, the same on every rank."""
        return self.batch_sampler.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, object], strict: bool = True) -> None:
        """Go on from a saved state, under any world size, batch size and worker count."""
        self.batch_sampler.load_state_dict(state_dict, strict)

    def set_epoch(self, epoch: int) -> None:
        """Never needed. See `ResumableSampler.set_epoch`."""
        self.batch_sampler.set_epoch(epoch)

    def seek(self, step: int) -> None:
        """Make `step` the next one, without reading what lies between."""
        self.batch_sampler.seek(step)

    def skip(self, start: int, stop: int | None = None) -> None:
        """Leave out one step, or those from `start` up to `stop`, also after a restart."""
        self.batch_sampler.skip(start, stop)

    def trace(
        self, step: int, *, accumulation: int | None = None, world_size: int | None = None
    ) -> list[Json]:
        """Describe each sample of a step, on all ranks. See `ResumableSampler.trace`."""
        return self.batch_sampler.trace(step, accumulation=accumulation, world_size=world_size)

    def progress(self, step: int | None = None) -> dict[str, dict[str, float]]:
        """Return what each source has given. See `ResumableSampler.progress`."""
        return self.batch_sampler.progress(step)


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
    return sources_of(dataset).firsts == sources_of(sampler.dataset).firsts
