"""The dataset, the mixture and the split, with torch as their array library."""

from collections.abc import Collection, Sequence
from typing import Any, Self

from torch.nn import Module
from torch.utils.data import ConcatDataset, Dataset

from h5store.batching.request import BatchRequest
from h5store.loaders.backend import TORCH
from h5store.loaders.guards import refuse_lossy_collator, refuse_stock_collator
from h5store.loaders.models import choosing
from h5store.loading import split
from h5store.loading.dataset import BaseDataset
from h5store.loading.mixture import BaseMixture
from h5store.loading.sources import Batched


class _TorchBatched(Batched, Dataset[Any]):
    _backend = TORCH

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if not isinstance(indices, BatchRequest):
            if self._pipeline.isolated:
                refuse_lossy_collator()
            if self._last_step:
                refuse_stock_collator()
        return super().__getitems__(indices)

    def for_model(self, model: Module, *, checked: Collection[str] = ()) -> Self:
        """Return these samples, in the batches that `model` needs, or raise a UsageError.

        It checks the vocabulary, the image slots, and that packed documents stay apart under the
        model's attention. Give the model as it will be called: compiled, wrapped or sharded.
        Order and fingerprint stay, and the result does not hold the model.

        What it cannot confirm, it refuses, unless `checked` says that you have seen to it:
        "isolation", "vocabulary", "images" or "labels". The trainers' adapters heed that too.
        """
        return choosing.for_model(self, model, checked)


class _TorchPart(split.SplitPart, Dataset[Any]):
    pass


class Split(split.Split):
    __doc__ = split.Split.__doc__

    _part_type = _TorchPart


class HDF5Dataset(BaseDataset, _TorchBatched):
    __doc__ = BaseDataset.__doc__

    _split_type = Split

    def __add__(self, other: Any) -> Any:
        """Return two datasets or views, end to end, as one."""
        if isinstance(other, BaseDataset):
            return super().__add__(other)
        return ConcatDataset([self, other])


class Mixture(BaseMixture, _TorchBatched):
    __doc__ = BaseMixture.__doc__

    _dataset_type = HDF5Dataset
