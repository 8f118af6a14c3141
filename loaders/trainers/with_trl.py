"""What TRL's trainers need beyond the Trainer: their constructors, batches and metrics."""

from collections.abc import Iterator
from contextlib import ExitStack
from inspect import signature
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers import Trainer

from h5store.errors import DataError, UsageError
from h5store.hashing import Indices
from h5store.loaders.evaluation import OnceLoader, all_indices, evaluation_loader
from h5store.loaders.loader import TorchLoader
from h5store.loaders.models.choosing import change_dataset
from h5store.loaders.trainers import preference
from h5store.loaders.trainers.arguments import DPO, KTO, REWARD, SFT, check_version, each_of
from h5store.loaders.trainers.columns import column_keys, pipelines_of
from h5store.loaders.trainers.evaluating import EvaluatingMixin, EvaluationPass, PreferencePass
from h5store.loaders.trainers.fitting import use_trainer_ranks
from h5store.loaders.trainers.preference import Batch, KLPartners
from h5store.loading.loader import batch_of
from h5store.loading.spec import Batched, sources_of
from h5store.order.sharding import BatchShape, SampleBlock

_REFERENCE_KEYS = {
    DPO: ("ref_chosen_logps", "ref_rejected_logps"),
    KTO: ("ref_logps", "ref_KL_logps"),
}
# These describe raw text, and SFTTrainer's constructor holds them against its data set.
_DONE_BY_THE_STORE = ("assistant_only_loss", "packing", "padding_free")


class TRLMixin(EvaluatingMixin):
    _trl_base: str | None
    _placeholder: object = None

    def _start_trl(self, options: dict[str, Any]) -> None:
        """Run TRL's constructor, with arguments that get it past its look at the data."""
        check_version("trl")
        from datasets import Dataset

        self._partners = WeakKeyDictionary[TorchLoader, KLPartners]()
        self._log_probs = WeakKeyDictionary[TorchLoader, preference.LogProbs]()
        self._eval_data: object = options["eval_dataset"]  # as it was given
        self._placeholder = Dataset.from_dict({"input_ids": [[0, 0]]})  # it is never read
        options = options | {"train_dataset": self._placeholder}
        evaluated = each_of(self._eval_data)
        ours = [isinstance(data, Batched | OnceLoader) for data in evaluated]
        if evaluated and all(ours):
            options["eval_dataset"] = self._placeholder
        settings: dict[str, bool] = {}
        if self._trl_base == SFT and all(ours):
            settings = dict.fromkeys(_DONE_BY_THE_STORE, False)
        elif self._trl_base == SFT and getattr(options["args"], "assistant_only_loss", False):
            self._placeholder = Dataset.from_list([{"messages": [{"role": "user", "content": ""}]}])
            options["train_dataset"] = self._placeholder
        if self._has_reference_columns():
            if options["args"] is None:
                raise UsageError("With reference log-probs in columns, give the trainer its args.")
            settings["precompute_ref_log_probs"] = True  # so that TRL loads no second model
        with ExitStack() as changes:
            for name, value in settings.items():
                if hasattr(options["args"], name):
                    changes.enter_context(patch.object(options["args"], name, value))
            super().__init__(**options)
        self.train_dataset = self.train_loader.dataset
        if self.eval_dataset is self._placeholder:
            self.eval_dataset = self._eval_data

    def _fit_to_model(self, loader: TorchLoader) -> None:
        if self._trl_base == REWARD:
            change_dataset(loader, preference.with_kept_margin)
        super()._fit_to_model(loader)

    def _has_reference_columns(self) -> bool:
        keys = _REFERENCE_KEYS.get(self._trl_base or "")
        return keys is not None and keys[0] in column_keys(self.train_loader.dataset)

    def _prepare_dataset(self, dataset: object, *args: object, **options: object) -> object:
        if dataset is self._placeholder:
            return dataset
        return super()._prepare_dataset(dataset, *args, **options)  # type: ignore[misc]

    def _precompute_ref_logps(self, dataset: object, name: str, batch_size: int) -> object:
        """TRL's constructor calls this while the reference is at hand."""
        if dataset is not self._placeholder:
            return super()._precompute_ref_logps(dataset, name, batch_size)  # type: ignore[misc]
        if name == "train":
            use_trainer_ranks(self, self.train_loader, "train_loader")
            self._precompute(self.train_loader)
        elif isinstance(self._eval_data, dict):
            loaders = map(self._precomputed_loader, self._eval_data.values())
            self._eval_data = dict(zip(self._eval_data, loaders, strict=True))
        else:
            self._eval_data = self._precomputed_loader(self._eval_data)
        return dataset

    def _precomputed_loader(self, data: object) -> OnceLoader:
        loader = self._evaluation_loader(data)
        self._precompute(loader)
        return loader

    def _reference_keys(self) -> tuple[str, ...]:
        """Return the keys that the loss reads in place of running a reference model."""
        if not getattr(self, "precompute_ref_logps", False) or not self._trl_base:
            return ()
        keys = _REFERENCE_KEYS[self._trl_base]
        return keys[:1] if self._trl_base == KTO and not self._needs_partners() else keys

    def _needs_partners(self) -> bool:
        return self._trl_base == KTO and bool(self.calculate_KL)  # type: ignore[attr-defined]

    def _precompute(self, loader: TorchLoader) -> None:
        if loader in self._log_probs or set(self._reference_keys()) <= column_keys(loader.dataset):
            return
        if self._trl_base == KTO and any(one.images for one in pipelines_of(loader.dataset)):
            raise UsageError(
                "KTOTrainer leaves the images out when it computes reference log-probs ahead. "
                "Turn precompute_ref_log_probs off."
            )
        args, ranks = self.args, loader.batch_sampler
        plan = sources_of(loader.dataset).plan
        if plan and len(plan.parts) > len({source for source, _ in plan.parts.values()}):
            raise UsageError(
                "This run reads a source at several lengths, so its samples may change with an "
                "edit of its file. Turn precompute_ref_log_probs off, or keep to one seq_len."
            )
        once: Any = evaluation_loader(
            loader.dataset,
            getattr(args, "precompute_ref_batch_size", None) or ranks.batch_size,
            rank=ranks.rank,
            world_size=ranks.world_size,
            collate_fn=loader.collate_fn,
            trim_padding=loader.trim_padding,
            num_workers=loader.num_workers,
        )

        def batches() -> Iterator[tuple[Batch, Indices]]:
            self._fit_to_model(once)
            unfilled = once.without_filler()
            for batch, (numbers, _) in zip(unfilled, unfilled.batch_sampler.batches(), strict=True):
                yield self._prepare_inputs(self._inputs_of(batch, loader, numbers)), numbers

        settings = [
            self._precompute_model_hash,  # type: ignore[attr-defined]
            self.accelerator.mixed_precision,
            getattr(args, "ld_alpha", None),
            self._partner_settings(loader) if self._needs_partners() else None,
        ]
        with self._hiding_columns(loader):
            table = preference.cached_log_probs(self, loader.dataset, settings, batches())
        self._log_probs[loader] = table

    def _partner_settings(self, loader: TorchLoader) -> tuple[int, int | None]:
        """TRL shuffles its training data before it chooses partners, and no other data."""
        seed = self.args.seed if loader is self.train_loader else None
        return self.args.per_device_train_batch_size, seed

    def _inputs_of(self, batch: Batch, loader: TorchLoader, numbers: Indices) -> Batch:
        """Return what the loss takes, but for reference log-probs that were computed ahead."""
        if loader.padding_side == "left":
            raise UsageError(f"{self._trl_base} needs padding_side='right'.")
        if self.get_cp_size() > 1:
            raise UsageError(
                f"Context parallelism would cut the replies that {self._trl_base} scores. Set "
                "cp_size=1."
            )
        if self._trl_base == DPO:
            return preference.dpo_batch(batch, loader.dataset)
        model: Any = self.model
        pad_id = model.config.get_text_config().pad_token_id
        if self._trl_base == REWARD:
            return preference.reward_batch(batch, loader.dataset, pad_id)
        inputs = preference.kto_batch(batch)
        if self._needs_partners():
            if loader not in self._partners:
                self._partners[loader] = KLPartners(loader.dataset, *self._partner_settings(loader))
            inputs |= self._partners[loader].keys_for(inputs, numbers, pad_id)
        return inputs

    def _loss_inputs(self, batch: Batch, loader: TorchLoader, numbers: Indices) -> Batch:
        inputs = self._inputs_of(batch, loader, numbers)
        for column, key in enumerate(self._reference_keys()):
            if key not in inputs:
                inputs[key] = torch.from_numpy(self._log_probs[loader][numbers, column])
            elif inputs[key].isnan().any():
                number = numbers[int(inputs[key].isnan().int().argmax())]
                raise DataError(f"Sample {number} has no value in the column {key!r}.")
            inputs[key] = inputs[key].float()
        return inputs

    def get_batch_samples(self, epoch_iterator: Any, *args: Any, **options: Any) -> Any:
        if self._trl_base == SFT:
            epoch_iterator = map(preference.sft_batch, epoch_iterator)
        elif self._trl_base:
            epoch_iterator = self._training_inputs(epoch_iterator)
        elif self._ignores_verdicts():
            epoch_iterator = map(preference.refuse_verdicts, epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *args, **options)

    def _ignores_verdicts(self) -> bool:
        """Say whether neither the user's loss nor the model could make use of a `label`."""
        has_own_loss = type(self).compute_loss is not Trainer.compute_loss or self.compute_loss_func
        assert self.model is not None
        return not has_own_loss and "label" not in signature(self.model.forward).parameters

    def _training_inputs(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """TRL gathers a value for each sample, so in a short batch, a rank may repeat one."""
        loader, sampler = self.train_loader, self.train_loader.batch_sampler
        first = all_indices(loader.dataset).start
        while True:
            block, step = sampler.next_block(), sampler.snapshot().timeline.at(loader.step)
            size, topped_up = -(-(step.stop - step.start) // sampler.world_size), None
            if len(block.indices) < size:
                indices, positions = (
                    np.resize(block.indices, size),
                    np.resize(block.positions, size),
                )
                block = SampleBlock(indices, positions, [BatchShape(size)], block.seed)
                topped_up = batch_of(loader, block)
            batch = next(batches, None)
            if batch is None:
                return
            yield self._loss_inputs(topped_up or batch, loader, block.indices - first)

    def _pass_over(self, loader: OnceLoader) -> EvaluationPass:
        if self._trl_base not in (DPO, REWARD, KTO):
            return super()._pass_over(loader)
        self._precompute(loader)
        return PreferencePass(loader, self._fit_to_model, self._loss_inputs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        loss, *outputs = super().prediction_step(model, inputs, *args, **options)
        if isinstance(self._evaluation, PreferencePass):
            self._evaluation.add_results(loss, self._metrics["eval"])  # type: ignore[attr-defined]
        return loss, *outputs

    def evaluation_loop(self, dataloader: Any, *args: Any, **options: Any) -> Any:
        output = super().evaluation_loop(dataloader, *args, **options)
        if isinstance(dataloader, PreferencePass):  # TRL logs the plain mean of each list
            self._metrics["eval"].update(dataloader.mean_metrics())  # type: ignore[attr-defined]
        return output
