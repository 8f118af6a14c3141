"""The dataset, the mixture and the split, with torch as their array library."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, Self

from torch.nn import Module
from torch.utils.data import ConcatDataset, Dataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from h5store.batching.backend import Item
from h5store.batching.request import DEFAULT_PADDING, BatchRequest
from h5store.errors import UsageError
from h5store.loaders.backend import TORCH
from h5store.loaders.guards import stock_fetcher
from h5store.loaders.models import choosing
from h5store.loaders.workers.pool import WorkerTask
from h5store.loading import split
from h5store.loading.dataset import BaseDataset
from h5store.loading.mixture import BaseMixture
from h5store.loading.reader import collated
from h5store.loading.spec import Batched, Sample


def _collate_samples(samples: Sequence[Sample], **options: Any) -> Item:
    """Let torch's default collator hand samples to their own dataset."""
    spec, dicts = samples[0].spec, list(map(dict, samples))
    return spec.collate(dicts, DEFAULT_PADDING) if spec else default_collate(dicts)


default_collate_fn_map[Sample] = _collate_samples


class _TorchBatched(Batched, Dataset[Any]):
    backend = TORCH

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """In a stock DataLoader, see to it that whatever collates leaves a right batch."""
        spec = self.spec
        needs_care = bool(spec.isolated or spec.last_step)
        fetcher = stock_fetcher() if needs_care or spec.mixture else None
        if fetcher and not isinstance(fetcher.dataset, WorkerTask):
            if spec.mixture and not isinstance(indices, BatchRequest):
                refuse_partial_epochs(self)
            is_wrapped = getattr(fetcher.collate_fn, "func", None) is collated
            if needs_care and fetcher.auto_collation and not is_wrapped:
                fetcher.collate_fn = partial(collated, spec, fetcher.collate_fn)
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


def refuse_partial_epochs(dataset: Batched) -> Batched:
    """A sampler that does not see a Mixture asks for the same positions in each epoch."""
    spec = dataset.spec
    if not spec.unshuffled:
        return dataset
    sizes, draws = spec.sources.sizes, spec.unshuffled.draws_at(spec.sources.epoch_size)
    missed = [name for name in spec.sources.active if draws[name] < sizes[name]]
    if missed:
        raise UsageError(
            "In a stock DataLoader or inside another dataset, every epoch of this Mixture would "
            f"hold the same {draws[missed[0]]:,} of the {sizes[missed[0]]:,} samples of "
            f"{missed[0]!r}. Give the Mixture itself to RestartableDataLoader, or to "
            "evaluation_loader to see each once."
        )
    return dataset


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

    dataset_type = HDF5Dataset
