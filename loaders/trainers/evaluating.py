"""The Trainer's evaluation, such that neither filler nor the batch size changes its results."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import recursively_apply
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import EvalLoopOutput

from h5store.core.schema import IGNORE
from h5store.hashing import Indices
from h5store.loaders.evaluation import OnceLoader, evaluation_loader
from h5store.loaders.trainers.fitting import FittingMixin, processes_per_batch, use_trainer_ranks
from h5store.loaders.trainers.preference import Batch
from h5store.loading.spec import Batched


class EvaluationPass(DataLoaderStateMixin):  # type: ignore[misc]
    """One pass over a loader. It tells accelerate where the filler starts, and sums the loss."""

    _drop_last = False

    def __init__(self, loader: OnceLoader, on_start: Callable[[OnceLoader], None]) -> None:
        self.loader, self.dataset = loader, loader.dataset
        self.total_batch_size = loader.batch_sampler.global_batch_size
        self.gradient_state = GradientState()
        self.weighted_losses: list[torch.Tensor] = []  # loss times weight, and weight, by batch
        self._on_start = on_start

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[object]:
        self._on_start(self.loader)  # by now, the Trainer has wrapped the model
        self.begin()
        try:
            yield from self.batches()
        finally:
            self.end()

    def batches(self) -> Iterator[object]:
        for number, batch in enumerate(self.loader, 1):
            self.end_of_dataloader = number == len(self)
            yield batch

    def add_loss(self, loss: torch.Tensor, weight: int) -> None:
        mean = loss.detach().float()
        self.weighted_losses.append(torch.stack([mean * weight, mean.new_tensor(weight)]))


class PreferencePass(EvaluationPass):
    """A pass for TRL's preference trainers. It has no filler, so each sample counts once."""

    def __init__(
        self,
        loader: OnceLoader,
        on_start: Callable[[OnceLoader], None],
        inputs_of: Callable[[Batch, OnceLoader, Indices], Batch],
    ) -> None:
        super().__init__(loader, on_start)
        self._inputs_of = inputs_of
        self._length = len(loader.without_filler())
        self._samples = 0  # in the running batch, over all ranks
        self._metrics: dict[str, list[tuple[float, int]]] = defaultdict(list)

    def __len__(self) -> int:
        return self._length

    def batches(self) -> Iterator[Batch]:
        unfilled = self.loader.without_filler()
        sampler = unfilled.batch_sampler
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


class EvaluatingMixin(FittingMixin):
    _evaluation: EvaluationPass | None = None  # the running one

    def evaluate(self, eval_dataset: Any = None, *args: Any, **options: Any) -> Any:
        given = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        if not all(isinstance(data, Batched | OnceLoader) for data in given):
            return super().evaluate(eval_dataset, *args, **options)
        # TRL tokenizes what it is given here, and leaves the trainer's own data alone.
        with patch.object(self, "eval_dataset", eval_dataset):
            return super().evaluate(None, *args, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str):
            data = self.eval_dataset[data]  # type: ignore[index]
        if isinstance(data, Batched | OnceLoader):
            return self._pass_over(self._evaluation_loader(data))
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Batched | OnceLoader):
            return self._pass_over(self._evaluation_loader(test_dataset))
        return super().get_test_dataloader(test_dataset)

    def _evaluation_loader(self, data: object) -> OnceLoader:
        if isinstance(data, Batched):
            data = evaluation_loader(data, self.args.eval_batch_size)
        assert isinstance(data, OnceLoader)
        use_trainer_ranks(self, data, "eval_loader")
        return data

    def _pass_over(self, loader: OnceLoader) -> EvaluationPass:
        return EvaluationPass(loader, self._fit_to_model)

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> EvalLoopOutput:
        """The Trainer reports a mean of batch means. This reports the mean over all targets."""
        if not isinstance(dataloader, EvaluationPass):
            return super().evaluation_loop(dataloader, *args, **options)
        with self._hiding_columns(dataloader.loader):
            if self.get_cp_size() > 1:  # only the Trainer knows which tokens each rank has
                return super().evaluation_loop(dataloader, *args, **options)
            if processes_per_batch(self) > 1:  # the Trainer puts its own function back at the end
                self.gather_function = partial(self._gather_once, dataloader)
            # Each rank gives its own batch's mean.
            own_means = patch.object(self.args, "average_tokens_across_devices", False)
            with own_means, patch.object(self, "_evaluation", dataloader):
                output = super().evaluation_loop(dataloader, *args, **options)
        if dataloader.weighted_losses and output.metrics is not None:
            of_all_ranks = self.accelerator.gather(torch.stack(dataloader.weighted_losses))
            total, weight = of_all_ranks.cpu().double().sum(0)
            prefix = options.get("metric_key_prefix", "eval")
            output.metrics[f"{prefix}_loss"] = float(total / weight)
        return output

    def _gather_once(self, evaluation: EvaluationPass, values: object) -> object:
        """Gather for `compute_metrics` from one of the processes that share each batch."""

        def distinct(gathered: torch.Tensor) -> torch.Tensor:
            by_process = gathered.chunk(self.args.world_size)
            rows = torch.cat(by_process[:: processes_per_batch(self)])
            has_filler = evaluation.end_of_dataloader and evaluation.remainder > 0
            return rows[: evaluation.remainder] if has_filler else rows

        return recursively_apply(distinct, self.accelerator.gather(values))

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        if self._evaluation is None or not {"labels", "shift_labels"} & inputs.keys():
            return super().prediction_step(model, inputs, *args, **options)
        targets = self._count_targets(inputs)
        loss, *outputs = super().prediction_step(model, inputs, *args, **options)
        if loss is not None:
            if not targets:
                loss = torch.zeros_like(loss)  # filler alone gives NaN
            self._evaluation.add_loss(loss, targets)
        return loss, *outputs

    def _get_num_items_in_batch(self, batch_samples: Any, device: torch.device) -> Any:
        if batch_samples and "shift_labels" in batch_samples[0]:  # it counts none without `labels`
            batch_samples = [{"labels": one["shift_labels"], **one} for one in batch_samples]
        count = super()._get_num_items_in_batch(batch_samples, device)
        if self._evaluation is None or count is None or self.args.n_gpu > 1:
            return count
        return torch.tensor(self._count_targets(batch_samples[0]), device=device)

    def _count_targets(self, batch: Mapping[str, torch.Tensor]) -> int:
        if "shift_labels" in batch:
            return int((batch["shift_labels"] != IGNORE).sum())
        names = {type(module).__name__ for module in self.model.modules()}  # type: ignore[union-attr]
        labels = batch["labels"]
        if self._loss_shifts_labels or names & set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()):
            labels = labels[..., 1:]
        return int((labels != IGNORE).sum())
