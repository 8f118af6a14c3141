"""The few things that batching asks of an array library. `loaders/` has the torch backend."""

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from h5store.core.runs import Array
from h5store.errors import UsageError

Tensor = Any  # an array of the backend's library
Item = Any  # a sample or a batch that the user's code may have made, and so of any type
Batch = dict[str, Any]  # a sample or a batch of h5store's own


class Backend(Protocol):
    name: str  # as transformers' `return_tensors` has it

    def array(self, values: Array, /) -> Tensor:
        """Return a numpy array as one of this library's, sharing its memory."""

    def numpy(self, array: Tensor) -> Array: ...

    def is_array(self, value: object) -> bool: ...

    def full(self, like: Tensor, shape: Sequence[int], value: int) -> Tensor:
        """Return a new array of one value, with the type of `like`."""

    def concatenate(self, arrays: Sequence[Tensor]) -> Tensor: ...

    def collate(self, samples: list[Item]) -> Item:
        """Stack samples of any structure along a new first axis, as torch's loader does."""

    def cast(self, array: Tensor, dtype: str) -> Tensor: ...

    def resize(self, image: Tensor, size: tuple[int, int], mode: str, antialias: bool) -> Tensor:
        """Resample an array of [channels, height, width] to another height and width."""


class NumpyBackend:
    name = "np"

    def __reduce__(self) -> str:
        return "NUMPY"

    def array(self, values: Array) -> Array:
        return values

    def numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def is_array(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def full(self, like: Array, shape: Sequence[int], value: int) -> Array:
        return np.full(shape, value, like.dtype)

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate(arrays)

    def collate(self, samples: list[Item]) -> Item:
        first = samples[0]
        if isinstance(first, Mapping):
            return {name: self.collate([sample[name] for sample in samples]) for name in first}
        if isinstance(first, tuple | list):
            parts = [self.collate(list(same)) for same in zip(*samples, strict=True)]
            return type(first)(*parts) if hasattr(first, "_fields") else parts
        if isinstance(first, str | bytes):
            return samples
        try:
            return np.stack(samples)
        except ValueError as error:
            raise UsageError(f"These samples make no batch: {error}. Give a collate_fn.") from None

    def cast(self, array: Array, dtype: str) -> Array:
        try:
            return array.astype(dtype)
        except TypeError:
            raise UsageError(f"numpy has no {dtype}. Import ml_dtypes (or JAX) first.") from None

    def resize(self, image: Array, size: tuple[int, int], mode: str, antialias: bool) -> Array:
        from PIL import Image

        if not antialias and not mode.startswith("nearest"):
            raise UsageError("Without torch, a resize always has antialias. Leave that key out.")
        method = Image.Resampling[mode.split("-")[0].upper()]
        channels = [Image.fromarray(channel) for channel in image.astype(np.float32)]
        resized = [np.asarray(channel.resize(size[::-1], method)) for channel in channels]
        return np.stack(resized).astype(image.dtype)


NUMPY: Backend = NumpyBackend()


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, numpy's and torch's generators, and give the caller its states back."""
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        torch = sys.modules.get("torch")  # a function that uses it has imported it
        if torch:
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield
