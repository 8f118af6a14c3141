"""Evaluation without filler, for losses that count every row whether it has targets or not."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import torch

from h5store.hashing import Indices
from h5store.loaders.evaluation import OnceLoader, OnceSampler
from h5store.loaders.trainers.evaluating import EvaluationPass
from h5store.loaders.trainers.preference import Batch


def without_filler(loader: OnceLoader) -> tuple[OnceLoader, OnceSampler]:
    """Return a copy of a loader that gives no filler, and its sampler."""
    ranks = loader.batch_sampler
    sampler = OnceSampler(
        ranks.dataset, ranks.batch_size, None, ranks.rank, ranks.world_size, fills=False
    )
    unfilled = copy.copy(loader)
    vars(unfilled).update(batch_sampler=sampler, sampler=sampler)  # DataLoader refuses assignment
    return unfilled, sampler


class PreferencePass(EvaluationPass):
    """A pass for TRL's preference trainers. Each sample counts once in every result."""

    def __init__(
        self,
        loader: OnceLoader,
        on_start: Callable[[OnceLoader], None],
        inputs_of: Callable[[Batch, OnceLoader, Indices], Batch],
    ) -> None:
        super().__init__(loader, on_start)
        self._inputs_of = inputs_of
        self._length = len(without_filler(loader)[1])
        self._samples = 0  # in the running batch, over all ranks
        self._metrics: dict[str, list[tuple[float, int]]] = defaultdict(list)

    def __len__(self) -> int:
        return self._length

    def batches(self) -> Iterator[Batch]:
        unfilled, sampler = without_filler(self.loader)
        planned = enumerate(sampler.batches(), 1)
        for batch, (count, (numbers, on_every_rank)) in zip(unfilled, planned, strict=True):
            inputs = self._inputs_of(batch, self.loader, numbers)
            self._samples = len(numbers) if on_every_rank else len(numbers) * sampler.world_size
            # Of a batch that every rank has, accelerate then gathers only the first rank's rows.
            self.end_of_dataloader = on_every_rank or count == len(self)
            self.remainder = len(inputs["input_ids"]) if on_every_rank else 0
            yield inputs

    def add_results(self, loss: torch.Tensor | None, metrics: dict[str, list[float]]) -> None:
        """Take the running batch's loss, and the metrics that TRL has noted for it."""
        if loss is not None:
            self.add_loss(loss, self._samples)
        for name, values in metrics.items():
            self._metrics[name] += [(value, self._samples) for value in values]
        metrics.clear()

    def mean_metrics(self) -> dict[str, list[float]]:
        means = {}
        for name, weighted in self._metrics.items():
            values, weights = zip(*weighted, strict=True)
            means[name] = [float(np.average(values, weights=weights))]
        return means
