"""Which part of each global batch is this process's."""

import os
import sys
from typing import Any

import torch.distributed
from torch.utils.data import DistributedSampler

from h5store.errors import UsageError
from h5store.validation import integer


class RankSampler(DistributedSampler[Any]):
    """A batch sampler that serves one data-parallel rank.

    It shares no code with its base class. Lightning shards any sampler that is not one.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None,
        global_batch_size: int | None,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        if batch_size is not None and global_batch_size is not None:
            raise UsageError("Give batch_size (per rank) or global_batch_size, not both.")
        self.dataset = dataset
        self._local = 1 if batch_size is None else integer("batch_size", batch_size, 1)
        self._global = _optional("global_batch_size", global_batch_size, 1)
        self._rank = _optional("rank", rank, 0)
        self._world_size = _optional("world_size", world_size, 1)
        self._group: tuple[int, int] | None = None
        if self._rank is not None and self._rank >= self.world_size:
            raise UsageError(
                f"rank is {rank}, and world_size is {self.world_size}. Ranks count from 0; "
                "give the data-parallel rank and world_size together."
            )
        self.batch_size  # noqa: B018  (refuses an uneven split now, not at the first batch)

    @property
    def sampler(self) -> "RankSampler":
        """Itself. Lightning calls `batch_sampler.sampler.set_epoch`."""
        return self

    @property
    def world_size(self) -> int:
        return self._world_size or self._launched()[1]

    @property
    def rank(self) -> int:  # type: ignore[override]
        if self._rank is not None or self.world_size == 1:
            return self._rank or 0
        rank, world_size = self._launched()
        if rank is None or world_size != self.world_size or not 0 <= rank < world_size:
            raise UsageError(
                f"world_size is {self.world_size}, and this process's rank among those is not "
                "known. Pass rank=, or start torch.distributed first."
            )
        return rank

    @property
    def batch_size(self) -> int:
        """The samples in one rank's batch."""
        if self._global and self._global % self.world_size:
            raise UsageError(
                f"global_batch_size is {self._global}, which {self.world_size} ranks do not "
                f"divide. Choose a multiple of {self.world_size}."
            )
        return self._global // self.world_size if self._global else self._local

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size

    def _launched(self) -> tuple[int | None, int]:
        """Look again each time until a process group exists: trainers start theirs late."""
        if (
            not self._group
            and torch.distributed.is_available()
            and torch.distributed.is_initialized()
        ):
            self._group = torch.distributed.get_rank(), torch.distributed.get_world_size()
        return self._group or (_variable("RANK"), _variable("WORLD_SIZE") or 1)

    def _refuse_wrappers(self, skipping_is_safe: bool) -> None:
        """Accelerate wraps a sampler without a word to it, so only the call stack can tell."""
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            if frame.f_globals.get("__name__") != "accelerate.data_loader":
                continue
            if not frame.f_code.co_qualname.startswith("SkipBatchSampler"):
                raise UsageError(
                    "accelerator.prepare() would shard this loader a second time and read ahead "
                    "of its state. Leave the loader out of prepare(), give it "
                    "device=accelerator.device, and call "
                    "accelerator.register_for_checkpointing(loader)."
                )
            if not skipping_is_safe:
                raise UsageError(
                    "This loader has already resumed, so skip_first_batches() would skip a second "
                    "time. Leave that call out; with transformers, use RestartableTrainer."
                )


def _optional(name: str, value: int | None, least: int) -> int | None:
    return None if value is None else integer(name, value, least)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text and int(text) >= 0 else None
    except ValueError:
        raise UsageError(f"The variable {name} is {text!r}, not a whole number.") from None
