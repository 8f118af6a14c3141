"""The DataLoaders that make h5store's batches, in this process or in torch's workers."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import distributed
from torch.utils.data import DataLoader, default_collate

from h5store.batching.backend import Item
from h5store.errors import UsageError
from h5store.hashing import key
from h5store.loaders import device as devices
from h5store.loaders.backend import TORCH
from h5store.loaders.dataset import Mixture, refuse_partial_epochs
from h5store.loaders.device import Device
from h5store.loaders.models.choosing import change_dataset, through_wrappers
from h5store.loaders.sampler import RankSampler, ResumableSampler
from h5store.loaders.workers.pool import WorkerPool
from h5store.loading.loader import BaseLoader, ResumableLoader, sampler_for
from h5store.loading.reader import BatchReader, checked_padding
from h5store.loading.spec import Batched, MapDataset, check_backend
from h5store.order.sharding import SampleBlock


class TorchLoader(BaseLoader, DataLoader[Any]):
    """What all of h5store's loaders share. The public attributes describe an equal stock loader.

    With workers, a private DataLoader does the work, so that only batches handed out count.
    """

    dataset: Any  # a MapDataset, which need not be one of torch's
    batch_sampler: RankSampler

    def __init__(
        self,
        dataset: Any,
        batch_sampler: RankSampler,
        *,
        collate_fn: Any = None,
        device: devices.Device | None = None,
        trim_padding: bool = False,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        **options: Any,
    ) -> None:
        if "sampler" in options:
            raise UsageError("Pass batch_sampler=ResumableSampler(...), not sampler=.")
        if not options.get("in_order", True):
            raise UsageError("in_order=False cannot be resumed exactly. Leave it out.")
        check_backend(dataset, TORCH)
        if collate_fn is None:
            collate_fn = dataset.collate if isinstance(dataset, Batched) else default_collate
        try:
            super().__init__(dataset, batch_sampler=batch_sampler, collate_fn=collate_fn, **options)
        except (TypeError, ValueError) as error:
            raise UsageError(str(error).removeprefix("DataLoader.__init__() ")) from None
        self.__dict__["sampler"] = batch_sampler  # DataLoader refuses a plain assignment
        self.device = None if device is None else devices.parsed(device)
        self.trim_padding = trim_padding
        self.pad_to_multiple_of, self.padding_side = pad_to_multiple_of, padding_side
        self._kept_pool: WorkerPool | None = None
        self._reader()  # refuses bad arguments now, not at the first batch

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_kept_pool": None}

    @property
    def batch_size(self) -> int:
        """The samples in one rank's batch."""
        return self.batch_sampler.batch_size

    @batch_size.setter
    def batch_size(self, _: int | None) -> None:
        """DataLoader sets it to None once, and refuses later changes by itself."""

    def _reader(self) -> BatchReader:
        """Make one for each pass, since trainers and users set attributes such as `collate_fn`."""
        options = self.trim_padding, self.pad_to_multiple_of, self.padding_side
        padding = checked_padding(self.dataset, *options)
        return BatchReader(self.dataset, self.collate_fn, padding, TORCH)

    def _load(
        self, reader: BatchReader, blocks: Iterable[SampleBlock], ahead: int = 1
    ) -> Iterator[Item]:
        here = not (ahead and self.num_workers)
        if here:
            batches: Iterator[Item] = reader.batches(reader.requests(blocks), ahead)
        else:
            batches = self._in_workers(reader, blocks, ahead)
        if self.pin_memory and (here or reader.samples_suffice):  # else torch has pinned them
            if devices.can_pin():
                batches = map(devices.pinned, batches)
            else:
                warnings.warn(
                    "pin_memory is set, but there is no accelerator that takes it.", stacklevel=2
                )
        return batches

    def _moved(self, batch: Item) -> Item:
        return batch if self.device is None else devices.to_device(batch, self.device)

    def _in_workers(
        self, reader: BatchReader, blocks: Iterable[SampleBlock], ahead: int
    ) -> Iterator[Item]:
        # A pass owns its workers, or two passes at once would take each other's replies.
        pool, self._kept_pool = self._kept_pool, None
        sampler = self.batch_sampler
        depth = max(self.prefetch_factor or 1, -(-ahead // self.num_workers))
        sizes = -(-sampler.global_batch_size // sampler.world_size), depth
        if pool is None or not pool.serves(self, reader, *sizes):
            # Workers' random states differ by rank and by start, and leave torch's global one be.
            start = getattr(sampler, "seed", 0), sampler.rank, getattr(sampler, "step", 0)
            pool = WorkerPool(self, reader, *sizes, seed=int(key("workers", *start)) >> 1)
        try:
            yield from pool.batches(reader.requests(blocks))
        finally:
            if self.persistent_workers and pool.healthy:
                self._kept_pool = pool


class RestartableDataLoader(ResumableLoader, TorchLoader):  # type: ignore[misc]
    """A DataLoader, for any map-style dataset, that resumes at the exact sample.

    Give the arguments of `ResumableSampler`, or one as `batch_sampler`. Documents are padded to
    the longest in the batch, up to `pad_to_multiple_of`, on the right, or prompts on the left,
    unless `padding_side` says otherwise. `trim_padding` cuts a batch of rows to its longest.
    `device` moves each batch there. Other keywords are DataLoader's.

    The cursor moves when a batch is handed out, not when a worker reads it. A new `iter()` goes
    on from the cursor, to the end of that epoch.
    """

    batch_sampler: ResumableSampler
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
        batch_sampler: ResumableSampler | None = None,
        trim_padding: bool = False,
        pad_to_multiple_of: int | None = None,
        padding_side: str | None = None,
        device: Device | None = None,
        **options: Any,
    ) -> None:
        if batch_sampler is None and not isinstance(dataset, Batched):
            through_wrappers(dataset, refuse_partial_epochs)
        sampler = sampler_for(
            dataset,
            ResumableSampler,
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
        super().__init__(
            dataset,
            sampler,
            trim_padding=trim_padding,
            pad_to_multiple_of=pad_to_multiple_of,
            padding_side=padding_side,
            device=device,
            **options,
        )

    def _use_dataset(self, dataset: Batched) -> None:
        change_dataset(self, lambda _: dataset)

    def _summing(self, group: Any) -> Callable[[int], int | None]:
        if not (distributed.is_available() and distributed.is_initialized()):
            return super()._summing(group)
        size, ranks = distributed.get_world_size(group), self.batch_sampler.world_size
        if size != ranks:
            raise UsageError(
                f"The loader has world_size {ranks}, and the process group has {size} ranks, so "
                "targets would be miscounted. Pass the data-parallel group as updates(group=...)."
            )
        on_cpu = "cpu" in distributed.get_backend_config(group)

        def summed(count: int) -> int:
            device = "cpu" if on_cpu else torch.accelerator.current_accelerator()
            total = torch.tensor(count, device=device)
            distributed.all_reduce(total, group=group)
            return int(total)

        return summed
