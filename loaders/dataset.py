"""The dataset, the mixture and the split, with torch as their array library."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Self

from torch.nn import Module
from torch.utils.data import ConcatDataset, Dataset
from torch.utils.data._utils.collate import default_collate_fn_map

from h5store.batching.request import BatchRequest
from h5store.errors import UsageError
from h5store.loaders.backend import TORCH
from h5store.loaders.guards import stock_fetcher
from h5store.loaders.models import choosing
from h5store.loaders.workers.pool import WorkerTask
from h5store.loading import split
from h5store.loading.dataset import BaseDataset
from h5store.loading.mixture import BaseMixture
from h5store.loading.reader import collated
from h5store.loading.spec import Batched, DatasetSpec


class _Sample(dict[str, Any]):
    """A sample that torch's default collator hands to its dataset's own `collate`."""

    collate: Callable[[list[Any]], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


default_collate_fn_map[_Sample] = lambda samples, **_: samples[0].collate(list(map(dict, samples)))


class _TorchBatched(Batched, Dataset[Any]):
    backend = TORCH

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        spec, samples = self.spec, super().__getitems__(indices)
        fetcher = stock_fetcher() if spec.isolated or spec.last_step or spec.mixture else None
        if fetcher and isinstance(fetcher.dataset, WorkerTask):
            fetcher = None
        if fetcher and spec.mixture and not isinstance(indices, BatchRequest):
            _refuse_partial_epochs(spec)
        if not (spec.isolated or spec.last_step):
            return samples
        if (
            fetcher
            and fetcher.auto_collation
            and getattr(fetcher.collate_fn, "func", None) is not collated
        ):
            fetcher.collate_fn = partial(collated, spec, fetcher.collate_fn)
        for slot, sample in enumerate(samples):
            if type(sample) is dict:
                samples[slot] = _Sample(sample)
                samples[slot].collate = self.collate
        return samples

    def for_model(self, model: Module, *, checked: Collection[str] = ()) -> Self:
        """Return these samples, in the batches that `model` needs, or raise a UsageError.

        It checks the vocabulary, the image slots, and that packed documents stay apart under the
        model's attention. Give the model as it will be called: compiled, wrapped or sharded.
        Order and fingerprint stay, and the result does not hold the model.

        What it cannot confirm, it refuses, unless `checked` says that you have seen to it:
        "isolation", "vocabulary", "images" or "labels". The trainers' adapters heed that too.
        """
        return choosing.for_model(self, model, checked)


def _refuse_partial_epochs(spec: DatasetSpec) -> None:
    """A stock loader asks for the same positions in each epoch, and the stream never goes on."""
    assert spec.unshuffled
    sizes, draws = spec.sources.sizes, spec.unshuffled.draws_at(spec.sources.epoch_size)
    missed = [name for name in spec.sources.active if draws[name] < sizes[name]]
    if missed:
        raise UsageError(
            f"In a stock DataLoader, every epoch of this Mixture would hold the same "
            f"{draws[missed[0]]:,} of the {sizes[missed[0]]:,} samples of {missed[0]!r}. Use "
            "RestartableDataLoader or RestartableTrainer, or evaluation_loader to see each once."
        )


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
