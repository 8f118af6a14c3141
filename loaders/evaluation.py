"""Loaders with no cursor, which give every sample once on each pass."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from h5store.batching.batcher import make_filler
from h5store.batching.request import requests_of
from h5store.errors import UsageError
from h5store.hashing import Indices
from h5store.loaders.dataset import Mixture
from h5store.loaders.device import Device
from h5store.loaders.guards import refuse_accelerate
from h5store.loaders.loader import TorchLoader
from h5store.loaders.sampler import RankSampler
from h5store.loading.spec import Batched, samples_at, sources_of
from h5store.order.sharding import SampleBlock, even_batches

_BLOCK = 1 << 15
_PLAIN = (int, bool, float, list)


def evaluation_loader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    global_batch_size: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    trim_padding: bool = False,
    device: Device | None = None,
    **options: Any,
) -> DataLoader[Any]:
    """Return a loader that gives every sample exactly once over all ranks, in order.

    All ranks get the same number of batches, of the same sizes. The last is topped up with filler
    rows, whose labels are -100 and whose `index` is -1. A batch of filler alone has a NaN mean
    loss, so add up losses and targets, then divide. Other keywords are DataLoader's,
    `pad_to_multiple_of` and `padding_side`.
    """
    sources = sources_of(dataset)
    if isinstance(dataset, Mixture) and (sources.plan or sources.active != dataset.names):
        dataset = Mixture(dataset.sources)  # in which every source decides on the batches
    if not isinstance(dataset, Batched) or not sources_of(dataset).all_ours:
        if isinstance(dataset, Batched) and options.get("collate_fn") is None:
            options["collate_fn"] = dataset.collate
        dataset = _Fillable(dataset)
    sampler = OnceSampler(dataset, batch_size, global_batch_size, rank, world_size)
    if not len(sampler):
        raise UsageError("The dataset is empty, so there is nothing to evaluate.")
    return OnceLoader(dataset, sampler, trim_padding=trim_padding, device=device, **options)


def all_indices(dataset: object) -> range:
    """Return the index that samplers use for each sample. A mixture's do not start at 0."""
    sources = sources_of(dataset)
    first = min(sources.firsts.values())
    return range(first, first + sum(sources.sizes.values()))


class OnceSampler(RankSampler):
    """Gives each sample once over all ranks, in stored order or in `order`.

    Ranks need batches of one size. With `fills`, the last is topped up with filler. Without, the
    last samples, too few to divide, go to every rank.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None,
        global_batch_size: int | None,
        rank: int | None,
        world_size: int | None,
        order: Indices | None = None,
        fills: bool = True,
    ) -> None:
        super().__init__(batch_size, global_batch_size, rank, world_size)
        self.dataset, self._order, self._fills = dataset, order, fills
        indices = all_indices(dataset)
        self._total, self._first = len(indices), indices.start

    def __len__(self) -> int:
        return self._total // (self.batch_size * self.world_size) + len(self._last_blocks())

    def __iter__(self) -> Iterator[list[int]]:
        refuse_accelerate(skipping_is_safe=True)
        for block in self.blocks():
            yield from requests_of(block)

    def blocks(self) -> Iterator[SampleBlock]:
        size, stride = self.batch_size, self.global_batch_size
        whole, steps = self._total // stride, max(1, _BLOCK // size)
        for step in range(0, whole, steps):
            starts = np.arange(step, min(step + steps, whole)) * stride + self.rank * size
            yield self._block((starts[:, None] + np.arange(size)).ravel(), size)
        yield from self._last_blocks()

    def batches(self) -> Iterator[tuple[Indices, bool]]:
        """Yield the numbers of each batch's samples, and whether every rank has that batch."""
        divisible = self._total - self._total % self.world_size
        for block in self.blocks():
            for numbers in block.positions.reshape(len(block.batches), -1):
                yield numbers, not self._fills and bool(numbers[0] >= divisible)

    def _last_blocks(self) -> list[SampleBlock]:
        """Return the batches of the samples that make no whole step."""
        total, ranks = self._total, self.world_size
        left = total % self.global_batch_size
        size = -(-left // ranks) if self._fills else left // ranks
        batches = [total - left + self.rank * size + np.arange(size)] if size else []
        for start in range(total - left + size * ranks, total, self.batch_size):
            batches.append(np.arange(start, min(start + self.batch_size, total)))
        return [self._block(positions, len(positions)) for positions in batches]

    def _block(self, positions: Indices, size: int) -> SampleBlock:
        numbers = positions.clip(max=self._total - 1)  # the filler ends up last over all ranks
        numbers = numbers if self._order is None else self._order[numbers]
        filler = int((positions >= self._total).sum())
        batches = even_batches(len(positions), size, filler)
        return SampleBlock(numbers + self._first, positions, batches)


class OnceLoader(TorchLoader):
    batch_sampler: OnceSampler

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        yield from map(self._moved, self._load(self._reader(), self.batch_sampler.blocks()))

    def without_filler(self) -> Self:
        """Return a copy for losses that count every row, whether it has targets or not."""
        unfilled, old = copy.copy(self), self.batch_sampler
        sampler = OnceSampler(
            old.dataset, old.batch_size, None, old.rank, old.world_size, fills=False
        )
        vars(unfilled).update(batch_sampler=sampler, sampler=sampler)  # it refuses assignment
        return unfilled


class _Fillable(Dataset[object]):
    """Another library's dataset, able to give filler."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self._indices = dataset, all_indices(dataset)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> object:
        return self.dataset[self._indices[index]]

    def __getitems__(self, indices: list[int]) -> list[object]:
        samples = samples_at(self.dataset, [self._indices[index] for index in indices])
        for slot in range(len(indices) - getattr(indices, "filler", 0), len(indices)):
            samples[slot] = _filler(samples[slot])
        return samples


def _filler(sample: object) -> object:
    if isinstance(sample, Mapping):
        copies = {name: _copied(value) for name, value in sample.items()}
        # Labels that are text or bytes cannot hold -100.
        with contextlib.suppress(TypeError, OverflowError, RuntimeError):
            if make_filler(copies, ...):
                plain = (name for name, value in sample.items() if type(value) in _PLAIN)
                return copies | {name: copies[name].tolist() for name in plain}
    raise UsageError(
        "The ranks cannot share this dataset evenly, and its samples have no key to mark filler "
        "by. Give them `labels` or `index`, as signed numbers."
    )


def _copied(value: object) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, list):
        return np.array(value, object)
    return np.array(value) if isinstance(value, int | float | np.ndarray | np.number) else value
