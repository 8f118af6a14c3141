"""Which part of each global batch is this process's."""

import os

from h5store.errors import UsageError
from h5store.validation import integer


class Ranks:
    """A batch size and a data-parallel rank. What was not given is looked up when it is needed."""

    def __init__(
        self,
        batch_size: int | None,
        global_batch_size: int | None,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        if batch_size is not None and global_batch_size is not None:
            raise UsageError("Give batch_size (per rank) or global_batch_size, not both.")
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

    @property
    def world_size(self) -> int:
        return self._world_size or self._launched()[1]

    @property
    def rank(self) -> int:
        if self._rank is not None or self.world_size == 1:
            return self._rank or 0
        rank, world_size = self._launched()
        if rank is None or world_size != self.world_size or not 0 <= rank < world_size:
            raise UsageError(
                f"world_size is {self.world_size}, and this process's rank among those is not "
                "known. Pass rank=, or start the process group first."
            )
        return rank

    @property
    def batch_size(self) -> int:
        """The samples in one rank's batch."""
        return self.per_rank(self.global_batch_size)

    def per_rank(self, size: int) -> int:
        """Return one rank's samples of a global batch, which all must have equally many of."""
        if size % self.world_size:
            raise UsageError(
                f"global_batch_size is {size}, which {self.world_size} ranks do not "
                f"divide. Choose a multiple of {self.world_size}, or train on loader.updates(), "
                "which takes any. If several processes share a batch, as in tensor parallelism, "
                "give the data-parallel rank and world_size."
            )
        return size // self.world_size

    @property
    def global_batch_size(self) -> int:
        return self._global or self._local * self.world_size

    def use_data_parallel(self, rank: int, world_size: int) -> None:
        """Take a framework's data-parallel rank for the process group's. Given values still win."""
        self._group = rank, world_size

    def _process_group(self) -> tuple[int, int] | None:
        """Return this process's rank and the world size, once its framework has started them."""
        return None

    def _launched(self) -> tuple[int | None, int]:
        """Look again each time until a process group exists: trainers start theirs late."""
        self._group = self._group or self._process_group()
        return self._group or (_variable("RANK"), _variable("WORLD_SIZE") or 1)


def _optional(name: str, value: int | None, least: int) -> int | None:
    return None if value is None else integer(name, value, least)


def _variable(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    try:
        return int(text) if text and int(text) >= 0 else None
    except ValueError:
        raise UsageError(f"The variable {name} is {text!r}, not a whole number.") from None
