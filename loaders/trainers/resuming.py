"""The Trainer's loop and checkpoints, by the loader's cursor.

The Trainer works out its place in the data from its own step count, which a skip or another batch
size puts wrong. Here the cursor decides, and the Trainer is told.
"""

import json
import math
import sys
import warnings
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch.nn.modules.module import Module, _IncompatibleKeys
from transformers import PreTrainedModel, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, TrainOutput, get_last_checkpoint

from h5store.errors import StateError, UsageError
from h5store.inspection import tracing
from h5store.loaders.loader import RestartableDataLoader
from h5store.loaders.trainers.arguments import check_sampling
from h5store.loaders.trainers.fitting import FittingMixin, use_trainer_ranks
from h5store.loading.loader import batches_left, check_updates, epochs_done, updates_left
from h5store.storage.folder import replace_file


class ResumingMixin(FittingMixin):
    _last_run: range | None = None  # the loader's steps in the last call of train()
    _updates_done = 0
    _planned_epochs = 0
    _before_update: tuple[int, dict[str, Any]] | None = None  # an update, and the state before it
    _until_the_end: ExitStack  # of the running call of train()

    def train(
        self, resume_from_checkpoint: object = None, *args: Any, **options: Any
    ) -> TrainOutput:
        loader = self.train_loader
        if self.args.auto_find_batch_size:
            raise UsageError("auto_find_batch_size cannot change train_loader's. Turn it off.")
        use_trainer_ranks(self, loader, "train_loader")
        check_sampling(self.args, loader)
        checkpoint = self._checkpoint(resume_from_checkpoint)
        self._updates_done, self._before_update = 0, None
        if checkpoint:
            self._restore(Path(checkpoint))
        else:
            self._start_afresh()
        check_updates(loader, self._updates_left(), self.args.gradient_accumulation_steps)
        first = 0 if checkpoint else loader.step
        try:
            with ExitStack() as self._until_the_end:
                return super().train(checkpoint, *args, **options)
        finally:
            self._last_run = range(first, loader.step)

    def _checkpoint(self, given: object) -> str | None:
        if given is not True:
            return str(given) if given else None
        last: str | None = get_last_checkpoint(self.args.output_dir)
        if not last:
            raise StateError(f"There is no checkpoint in {self.args.output_dir} to resume from.")
        return last

    def _start_afresh(self) -> None:
        loader = self.train_loader
        if self._last_run is not None and self._last_run.stop == loader.step:
            loader.seek(self._last_run.start)  # as with the Trainer, a second call starts again
        if not self._updates_left():
            raise UsageError(
                f"train_loader is already in epoch {loader.epoch}, and num_train_epochs is "
                f"{self.args.num_train_epochs}. Raise that, or call train_loader.seek(0)."
            )

    def _restore(self, folder: Path) -> None:
        try:
            self.train_loader.load_state_dict(tracing.read_state(folder))
        except StateError as error:
            if not self.args.ignore_data_skip:
                advice = "With ignore_data_skip=True, training goes on from where the loader stands"
                raise StateError(f"Cannot resume from {folder}. {error} {advice}.") from None
            warnings.warn(
                f"{error} Going on from the loader's step {self.train_loader.step}.", stacklevel=3
            )
        saved = TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME))
        self._updates_done = saved.global_step

    def _updates_left(self) -> int:
        if self.args.max_steps > 0:
            return self.args.max_steps - self._updates_done
        accumulation = self.args.gradient_accumulation_steps
        return updates_left(self.train_loader, self.args.num_train_epochs, accumulation)

    def get_train_dataloader(self) -> RestartableDataLoader:
        return self.train_loader

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        samples = self.train_loader.batch_sampler.global_batch_size
        return int(samples * args.gradient_accumulation_steps)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """Of the Trainer's values, replace the first, the epochs, and the last, the updates."""
        self._planned_epochs, *others, _ = super().set_initial_training_values(args, dataloader)
        updates_left = self._updates_left()
        if updates_left <= 0:
            epoch_limit = 0
        elif args.max_steps > 0:
            epoch_limit = sys.maxsize  # skips shorten epochs, so only max_steps may end the run
        else:
            epoch_limit = self._planned_epochs
        return epoch_limit, *others, self._updates_done + updates_left

    def _init_training_state(self, *args: Any, **options: Any) -> tuple[int, int]:
        super()._init_training_state(*args, **options)
        self.state.num_train_epochs = self._planned_epochs
        return self.train_loader.epoch, 0  # the Trainer has no batches of its own to skip

    def _prepare_for_training(self, *args: object, **options: object) -> object:
        prepared = super()._prepare_for_training(*args, **options)  # type: ignore[no-untyped-call]
        self._fitted.clear()  # the model may have changed since the last run
        self._fit_to_model(self.train_loader)
        self._until_the_end.enter_context(self._hiding_columns(self.train_loader))
        return prepared

    def _run_epoch(self, **options: Any) -> None:  # type: ignore[override]
        batches = batches_left(self.train_loader, options["epoch"])
        if not batches:
            return
        updates = math.ceil(batches / self.args.gradient_accumulation_steps)
        options |= {"steps_in_epoch": batches, "num_update_steps_per_epoch": updates}
        super()._run_epoch(**options)  # type: ignore[no-untyped-call]
        stopped = self.control.should_training_stop or self.control.should_epoch_stop
        if not self.accelerator.sync_gradients and not stopped:  # as in transformers 5.21
            raise UsageError(
                "A skip has ended this epoch within an update, whose gradients this transformers "
                "would add to the next. Upgrade it, or make the skip before train()."
            )

    def get_batch_samples(self, *args: Any, **options: Any) -> Any:
        before = self.train_loader.state_dict()
        batches, targets = super().get_batch_samples(*args, **options)
        if batches:
            self._before_update = self.state.global_step, before
        return batches, targets

    def _save_checkpoint(self, model: Module, trial: dict[str, object] | None) -> None:
        step, state = self.state.global_step, self.train_loader.state_dict()
        if self._before_update and self._before_update[0] == step:
            state = self._before_update[1]  # batches were drawn, and the weights lack them
        if self.args.should_save:  # first, so that every finished checkpoint has it
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            with replace_file(folder / tracing.STATE_FILE) as file:
                file.write(json.dumps(state, indent=1).encode())
        unwrapped = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        with _current_weight_names(unwrapped):
            super()._save_checkpoint(model, trial)

    def _issue_warnings_after_load(self, load_result: _IncompatibleKeys) -> None:
        """The Trainer only logs a checkpoint with other names, and trains on from other weights."""
        if load_result.missing_keys and load_result.unexpected_keys:
            raise StateError(
                f"The checkpoint has {load_result.unexpected_keys[0]} where the model has "
                f"{load_result.missing_keys[0]}, so its weights were not loaded."
            )
        super()._issue_warnings_after_load(load_result)


class EpochFromCursor(TrainerCallback):
    """Corrects the epoch that the Trainer logs."""

    def __init__(self, loader: RestartableDataLoader) -> None:
        self.loader = loader

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: object, **_: object
    ) -> None:
        state.epoch = epochs_done(self.loader)


def _current_weight_names(model: object) -> AbstractContextManager[object]:
    """Within this, a model that would be saved under older names keeps its own.

    `save_pretrained` gives the weights of some models, such as LLaVA, their names from before
    transformers 5, and the Trainer's resume does not map them back.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping  # new in version 5

    if not isinstance(model, PreTrainedModel):
        return nullcontext()
    loaded_with = getattr(model, "_weight_conversions", None)
    if not (loaded_with or get_model_conversion_mapping(model, add_legacy=False)):
        return nullcontext()
    save = partial(model.save_pretrained, save_original_format=False)
    return patch.object(model, "save_pretrained", save)
