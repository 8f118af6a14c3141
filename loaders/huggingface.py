"""transformers' Trainer and TRL's trainers on h5store's loaders.

RestartableSFTTrainer, RestartableDPOTrainer, RestartableKTOTrainer and RestartableRewardTrainer are
TRL's with the mixin. TRL is imported when one of them is first used.
"""

from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Module
from transformers import Trainer, TrainingArguments

from h5store.loaders.evaluation import OnceLoader
from h5store.loaders.loader import RestartableDataLoader
from h5store.loaders.trainers import arguments
from h5store.loaders.trainers.arguments import DPO, KTO, REWARD, SFT, check_version, trl_base
from h5store.loaders.trainers.resuming import EpochFromCursor, ResumingMixin
from h5store.loaders.trainers.with_trl import TRLMixin

__all__ = ["RestartableTrainer", "RestartableTrainerMixin"]

_FOR_TRL = {f"Restartable{name}": name for name in (SFT, DPO, KTO, REWARD)}


class RestartableTrainerMixin(ResumingMixin, TRLMixin):
    """Put this before a Trainer subclass: `class Mine(RestartableTrainerMixin, DPOTrainer)`.

    `train_loader` is a RestartableDataLoader. `eval_loader` comes from `evaluation_loader`, or
    is a dict of such. The loaders decide batch size, order, workers and collation. The model,
    `ref_model` and `args` may come by position, and all else is the base class's, by name.
    """

    @arguments.reference_by_position
    def __init__(
        self,
        model: Module | str | None = None,
        args: TrainingArguments | None = None,
        *,
        train_loader: RestartableDataLoader,
        eval_loader: OnceLoader | dict[str, OnceLoader] | None = None,
        **options: Any,
    ) -> None:
        check_version("transformers")
        arguments.check_class(type(self), RestartableTrainerMixin)
        self._trl_base = trl_base(type(self))
        arguments.check_loaders(train_loader, eval_loader, options)
        self.train_loader = train_loader
        self._fitted = WeakKeyDictionary()
        options |= {"model": model, "args": args, "train_dataset": train_loader.dataset}
        options["eval_dataset"] = eval_loader or options.get("eval_dataset")
        if self._trl_base:
            self._start_trl(options)
        else:
            super().__init__(**options)
        self.callback_handler.callbacks.insert(0, EpochFromCursor(train_loader))


class RestartableTrainer(RestartableTrainerMixin, Trainer):
    """A Trainer whose `resume_from_checkpoint` goes on at the exact batch, and reads no other.

    Give it `train_loader`, and perhaps `eval_loader`, in place of the data sets. Each checkpoint
    holds the loader's state as h5store_loader.json.
    """


def __getattr__(name: str) -> type:
    """Make RestartableSFTTrainer and its like at their first use, which alone needs TRL."""
    if name not in _FOR_TRL:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        import trl
    except ModuleNotFoundError as error:
        raise ImportError(f"{name} needs TRL. Run pip install trl.") from error
    check_version("trl")
    base = getattr(trl, _FOR_TRL[name])
    about = (
        f"TRL's {base.__name__} with `train_loader` and `eval_loader`, as in RestartableTrainer."
    )
    made = type(name, (RestartableTrainerMixin, base), {"__module__": __name__, "__doc__": about})
    return globals().setdefault(name, made)  # type: ignore[no-any-return]
