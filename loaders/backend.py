"""torch as the array library of batches."""

from collections.abc import Sequence

import torch
from torch.utils.data import default_collate

from h5store.batching.backend import Backend, Item
from h5store.core.runs import Array
from h5store.errors import UsageError


class TorchBackend:
    name = "pt"
    array = staticmethod(torch.from_numpy)

    def __reduce__(self) -> str:
        return "TORCH"

    def numpy(self, array: torch.Tensor) -> Array:
        values: Array = array.numpy(force=True)
        return values

    def is_array(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def full(self, like: torch.Tensor, shape: Sequence[int], value: int) -> torch.Tensor:
        return like.new_full(shape, value)

    def concatenate(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(arrays))

    def collate(self, samples: list[Item]) -> Item:
        try:
            return default_collate(samples)
        except RuntimeError as error:
            raise UsageError(f"These samples make no batch: {error}. Give a collate_fn.") from None

    def cast(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        return array.to(getattr(torch, dtype))

    def resize(
        self, image: torch.Tensor, size: tuple[int, int], mode: str, antialias: bool
    ) -> torch.Tensor:
        smooth = antialias and mode in ("bilinear", "bicubic")
        resized = torch.nn.functional.interpolate(
            image[None].float(), size, mode=mode, antialias=smooth
        )
        return resized[0].to(image)


TORCH: Backend = TorchBackend()
