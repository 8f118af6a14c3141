"""Make a loader fit the Trainer's processes, its model and its tokenizer."""

from contextlib import ExitStack
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from transformers import Trainer

from h5store.errors import UsageError
from h5store.loaders.loader import RestartableDataLoader, TorchLoader
from h5store.loaders.models.choosing import adapt_loader
from h5store.loaders.trainers.columns import hiding_columns
from h5store.loading.spec import spec_of

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class FittingMixin(_Base):
    """What training and evaluation share."""

    train_loader: RestartableDataLoader
    _fitted: "WeakKeyDictionary[TorchLoader, object]"  # the wrapped model that each loader suits

    def _fit_to_model(self, loader: TorchLoader) -> None:
        """Call this once the Trainer has wrapped the model. It checks each pairing once."""
        model = self.model_wrapped
        if self._fitted.get(loader) is model:
            return
        if self.args.n_gpu > 1:  # for evaluation, nn.DataParallel is put on anew each time
            model = self._wrap_model(model, training=False)
        with self.accelerator.autocast():
            adapt_loader(loader, model, self.processing_class)
        self._fitted[loader] = self.model_wrapped

    def _hiding_columns(self, loader: TorchLoader) -> ExitStack:
        return hiding_columns(loader.dataset, [self.model, getattr(self, "ref_model", None)])


def processes_per_batch(trainer: Trainer) -> int:
    """Count the neighbouring processes that work on one batch together."""
    return int(trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size())


def use_trainer_ranks(trainer: Trainer, loader: TorchLoader, name: str) -> None:
    """Give a loader the Trainer's data-parallel rank, or refuse the one that it was given."""
    args, sampler = trainer.args, loader.batch_sampler
    _check_mode(trainer, loader, name)
    together = processes_per_batch(trainer)
    world_size = args.world_size // together
    rank = args.process_index // together
    # A lone Trainer among several launched processes is a mistake, which must show below.
    if args.world_size > 1:
        sampler.use_data_parallel(rank, world_size)
    if sampler.world_size != world_size:
        raise UsageError(
            f"{name} has world_size {sampler.world_size}, and the Trainer has {world_size} "
            "data-parallel ranks. Leave the loader's rank and world_size out; for several "
            "processes without a GPU, set use_cpu=True."
        )
    if sampler.rank != rank:
        raise UsageError(
            f"{name} has rank {sampler.rank}, and the Trainer's data-parallel rank here is {rank}. "
            "Leave the loader's rank and world_size out."
        )


def _check_mode(trainer: Trainer, loader: TorchLoader, name: str) -> None:
    if trainer.get_sp_size() > 1:
        raise UsageError(
            f"DeepSpeed's sequence parallelism gathers the batches of several ranks and reads "
            f"ahead of {name}'s state, so samples would be repeated or lost. Set sp_size=1, and "
            "use context parallelism (cp_size) for long rows."
        )
    if trainer.get_cp_size() == 1:
        return
    spec = spec_of(loader.dataset)
    if spec and spec.isolated:
        raise UsageError(
            f"Context parallelism drops the attention mask, so the documents in {name}'s rows "
            "would attend to each other. Pack with 'none', or pass isolate_documents=False if "
            "they may."
        )
    if loader.padding_side == "left":
        raise UsageError(
            f"Context parallelism drops the attention mask, so {name}'s tokens would attend to "
            "the padding before them. Use padding_side='right'."
        )
