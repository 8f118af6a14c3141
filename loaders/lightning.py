"""What Lightning needs besides the loader's own `state_dict`."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from h5store.errors import UsageError
from h5store.loaders.loader import RestartableDataLoader, TorchLoader
from h5store.loaders.models.choosing import adapt_loader
from h5store.loaders.trainers.columns import hiding_columns
from h5store.loading.loader import batches_left, check_updates, updates_left
from h5store.loading.spec import sources_of

__all__ = ["RestartableCallback"]


class RestartableCallback(Callback):
    """Restores a RestartableDataLoader from every checkpoint, and ends epochs where it does.

    Lightning saves the loader's state, but does not load it from an end-of-epoch checkpoint. It
    also takes every epoch to be `len(loader)` long, which a skip or another batch size changes.

    Each of h5store's loaders gets the strategy's data-parallel rank, and gives the batches that
    the model needs. Its stores are compared with `tokenizer`, or else with the module's
    attribute of that name.
    """

    tokenizer: object = None  # for subclasses that do not call __init__

    def __init__(self, *args: object, tokenizer: object = None, **options: object) -> None:
        super().__init__(*args, **options)
        self.tokenizer = tokenizer

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # No callback sees a loader before Lightning takes its length, which depends on the ranks.
        strategy = trainer.strategy
        self._until_teardown = ExitStack()
        own = strategy.process_dataloader
        vars(strategy)["process_dataloader"] = partial(self._process_loader, trainer, own)
        self._until_teardown.callback(vars(strategy).pop, "process_dataloader", None)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._until_teardown.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if hasattr(self, "_until_teardown"):
            self._until_teardown.close()

    def _process_loader(
        self, trainer: Trainer, process: Callable[[object], object], loader: object
    ) -> object:
        if isinstance(loader, TorchLoader):
            _use_strategy_ranks(trainer, loader)
            if sources_of(loader.dataset).plan and trainer.max_epochs != 0:
                trainer.fit_loop.max_epochs = 1  # which is the whole run
            tokenizer = self.tokenizer or getattr(trainer.lightning_module, "tokenizer", None)
            model = trainer.model
            assert model is not None
            with trainer.precision_plugin.forward_context():
                adapt_loader(loader, model, tokenizer)
            self._until_teardown.enter_context(hiding_columns(loader.dataset, [model]))
        return process(loader)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        loader, loop = trainer.train_dataloader, trainer.fit_loop
        if not isinstance(loader, RestartableDataLoader):
            raise UsageError(
                f"RestartableCallback needs one RestartableDataLoader, not a "
                f"{type(loader).__name__}. To train on several datasets, use a Mixture."
            )
        while loop._combined_loader_states_to_load:
            loader.load_state_dict(loop._combined_loader_states_to_load.pop())
        _reopen_stopped_epoch(loop, loader)
        progress = loop.epoch_loop.batch_progress
        done = progress.current.ready
        if done:
            left = 0 if progress.is_last_batch else batches_left(loader, trainer.current_epoch)
            _set_length(trainer, done + left)
        _check_run_length(trainer, loader)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        # A run's file may yet be lengthened, so its one epoch is never saved as over.
        loader, loop = trainer.train_dataloader, checkpoint.get("loops", {}).get("fit_loop")
        if loop and isinstance(loader, RestartableDataLoader) and sources_of(loader.dataset).plan:
            loop["epoch_loop.batch_progress"]["is_last_batch"] = False
            for count in loop["epoch_progress"].values():
                count.update(processed=0, completed=0)

    def on_train_epoch_start(self, trainer: Any, pl_module: LightningModule) -> None:
        _set_length(trainer, len(trainer.train_dataloader))

    def on_train_batch_start(
        self, trainer: Any, pl_module: LightningModule, batch: object, batch_idx: int
    ) -> None:
        loop = trainer.fit_loop
        left = batches_left(trainer.train_dataloader, trainer.current_epoch)
        last = _set_length(trainer, batch_idx + 1 + left) == batch_idx + 1
        loop.epoch_loop.batch_progress.is_last_batch = loop._data_fetcher.done = last


def _use_strategy_ranks(trainer: Trainer, loader: TorchLoader) -> None:
    ranks, sampler = trainer.distributed_sampler_kwargs, loader.batch_sampler
    if not ranks:
        return
    rank, world_size = ranks["rank"], ranks["num_replicas"]
    sampler.use_data_parallel(rank, world_size)
    shares_model = world_size < trainer.world_size
    if shares_model and (sampler.rank, sampler.world_size) not in ((rank, world_size), (0, 1)):
        raise UsageError(
            f"The loader is rank {sampler.rank} of {sampler.world_size}, and Lightning's "
            f"data-parallel rank here is {rank} of {world_size}, so the parts of one model would "
            "get different batches. Leave the loader's rank and world_size out."
        )


def _reopen_stopped_epoch(loop: Any, loader: RestartableDataLoader) -> None:
    """Lightning counts an epoch that was stopped early as done.

    With max_steps, it also carries the batch count of one that is done into the next.
    """
    progress, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress
    closed = 0 < epochs.current.started == epochs.current.processed
    if not closed or loop.epoch_loop.restarted_on_train_batch_end:
        return
    stopped = not progress.is_last_batch and loader.epoch < epochs.current.processed
    for count in (epochs.current, epochs.total):
        count.processed = count.completed = count.processed - stopped
    loop._restarting = loop.epoch_loop.restarting = stopped
    loop.update_restart_stage()


def _check_run_length(trainer: Any, loader: RestartableDataLoader) -> None:
    """Where Lightning's limits do not tell the last batch, the loader raises when it gets there."""
    shortened = trainer.fit_loop._combined_loader.limits[0] < len(loader)
    if shortened or not sources_of(loader.dataset).limits:
        return
    accumulation, limits = trainer.accumulate_grad_batches, []
    if trainer.max_steps >= 0:
        if not trainer.lightning_module.automatic_optimization:
            return
        limits.append(trainer.max_steps - trainer.global_step)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        limits.append(updates_left(loader, trainer.max_epochs, accumulation))
    check_updates(loader, min(limits, default=0), accumulation)


def _set_length(trainer: Any, batches: int) -> int:
    """The last batch of an epoch closes the accumulation window and starts validation."""
    loop = trainer.fit_loop
    limit = loop._combined_loader.limits[0]
    if limit < len(trainer.train_dataloader):
        batches = min(batches, limit)
    if trainer.check_val_every_n_epoch and repr(trainer.val_check_interval) == "1.0":  # not 1
        trainer.val_check_batch = batches
    loop.max_batches = batches
    return batches
