"""Batch samplers as torch and its trainers expect them."""

from collections.abc import Iterator
from typing import Any

import torch.distributed
from torch.utils.data import DistributedSampler

from h5store.loaders.guards import refuse_accelerate, refuse_bare_lightning, refuse_stock_workers
from h5store.loading.sampler import Sampler
from h5store.order.ranks import Ranks


class RankSampler(Ranks, DistributedSampler[Any]):  # type: ignore[override]
    """A batch sampler that serves one data-parallel rank of torch.distributed.

    It shares no code with DistributedSampler. Lightning shards any sampler that is not one.
    """

    @property
    def sampler(self) -> "RankSampler":
        """Itself. Lightning calls `batch_sampler.sampler.set_epoch`."""
        refuse_bare_lightning(self, trains=isinstance(self, Sampler))
        return self

    def _process_group(self) -> tuple[int, int] | None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return None


class ResumableSampler(Sampler, RankSampler):  # type: ignore[override]
    __doc__ = f"""{Sampler.__doc__}
    The cursor moves as batches are yielded. A stock DataLoader with workers asks ahead, so it is
    refused: use RestartableDataLoader there.
    """

    def __iter__(self) -> Iterator[list[int]]:
        _, timeline, step = self.snapshot()
        refuse_accelerate(skipping_is_safe=step == timeline.first_step(self.epoch))
        refuse_stock_workers()
        yield from super().__iter__()
