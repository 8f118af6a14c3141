"""Datasets and loaders that give numpy batches, for JAX, MLX and others. They need no torch.

The workers are threads, since JAX does not survive a fork.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from h5store.batching.backend import NUMPY, Item
from h5store.errors import UsageError
from h5store.loading.dataset import BaseDataset
from h5store.loading.loader import ResumableLoader, sampler_for
from h5store.loading.mixture import BaseMixture
from h5store.loading.reader import BatchReader, checked_padding
from h5store.loading.sampler import Sampler
from h5store.loading.spec import Batched, MapDataset, check_backend
from h5store.loading.split import Split
from h5store.order.sharding import SampleBlock
from h5store.storage.background import map_ahead
from h5store.validation import integer

__all__ = ["Dataset", "Loader", "Mixture", "Split"]


class Dataset(BaseDataset):
    __doc__ = BaseDataset.__doc__

    backend = NUMPY


class Mixture(BaseMixture):
    __doc__ = BaseMixture.__doc__

    backend = NUMPY
    dataset_type = Dataset


class _JaxSampler(Sampler):
    def _process_group(self) -> tuple[int, int] | None:
        jax = sys.modules.get("jax")
        if jax is None or not jax.distributed.is_initialized():
            return None
        return jax.process_index(), jax.process_count()


class Loader(ResumableLoader):
    """A loader of numpy batches, for any map-style dataset, that resumes at the exact sample.

    It has the order, the state and the arguments of `RestartableDataLoader`. `rank` and
    `world_size` default to those of jax.distributed, else to the variables RANK and WORLD_SIZE.
    With `num_workers`, that many threads each make `prefetch_factor` batches ahead.
    """

    _mixture_type = Mixture

    def __init__(
        self,
        dataset: MapDataset,
        batch_size: int | None = None,
        shuffle: bool | None = False,
        *,
        global_batch_size: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        num_samples: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle_window: int | None = None,
        group_by_length: bool = False,
        permute_batch: bool = False,
        balance: bool = False,
        machines: int | None = None,
        batch_sampler: Sampler | None = None,
        trim_padding: bool = False,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        collate_fn: Callable[[list[Item]], Item] | None = None,
        num_workers: int = 0,
        prefetch_factor: int | None = None,
    ) -> None:
        check_backend(dataset, NUMPY)
        self.batch_sampler = sampler_for(
            dataset,
            _JaxSampler if batch_sampler is None else Sampler,
            batch_sampler,
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            num_samples=num_samples,
            rank=rank,
            world_size=world_size,
            shuffle_window=shuffle_window,
            group_by_length=group_by_length,
            permute_batch=permute_batch,
            balance=balance,
            machines=machines,
        )
        padding = checked_padding(dataset, trim_padding, pad_to_multiple_of, padding_side)
        self._workers = integer("num_workers", num_workers, 0)
        self._ahead = self._workers * integer("prefetch_factor", prefetch_factor or 2, 1)
        self._collate_fn = collate_fn
        self._batches = BatchReader(dataset, collate_fn, padding, NUMPY)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and "_batches" in self.__dict__:
            raise UsageError(f"Setting {name} would have no effect. Build a new loader with it.")
        super().__setattr__(name, value)

    @property
    def dataset(self) -> Any:
        return self._batches.dataset

    @property
    def batch_size(self) -> int:
        """The samples in one rank's batch."""
        return self.batch_sampler.batch_size

    def _use_dataset(self, dataset: Batched) -> None:
        self._batches = BatchReader(dataset, self._collate_fn, self._batches.padding, NUMPY)

    def _reader(self) -> BatchReader:
        return self._batches

    def _load(
        self, reader: BatchReader, blocks: Iterable[SampleBlock], ahead: int = 1
    ) -> Iterator[Item]:
        if not (ahead and self._workers):
            return reader.batches(reader.requests(blocks), ahead)
        return map_ahead(
            reader.load, reader.requests(blocks), max(ahead, self._ahead), self._workers
        )
