"""Make a loader fit the Trainer's processes, its model and its tokenizer."""

from contextlib import ExitStack
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from transformers import Trainer

from h5store.loaders.base_loader import TorchLoader
from h5store.loaders.loader import RestartableDataLoader
from h5store.loaders.models.choosing import adapt_loader
from h5store.loaders.models.vocabulary import check_tokenizer
from h5store.loaders.trainers.columns import hiding_columns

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
        check_tokenizer(loader.dataset, self.processing_class)
        if self.args.n_gpu > 1:  # for evaluation, nn.DataParallel is put on anew each time
            model = self._wrap_model(model, training=False)
        with self.accelerator.autocast():
            adapt_loader(loader, model)
        self._fitted[loader] = self.model_wrapped

    def _hiding_columns(self, loader: TorchLoader) -> ExitStack:
        return hiding_columns(loader.dataset, [self.model, getattr(self, "ref_model", None)])
