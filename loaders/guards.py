"""Refuse the ways in which other libraries would use a dataset or a sampler wrongly.

Neither is told who uses it, so only the call stack can tell.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from h5store.errors import UsageError
from h5store.order.ranks import Ranks

_HARMLESS = {"default_data_collator", "torch_default_data_collator", "DefaultDataCollator"}


def refuse_stock_collator() -> None:
    """Call this while fetching for a model. A library's collator never calls `dataset.collate`."""
    collator = _collator_in_use()
    if hasattr(collator, "signature_columns"):  # the Trainer's wrapper
        collator = collator.data_collator
    if _module_of(collator).startswith(("torch.", "transformers.", "trl.")):
        raise UsageError(
            "This collate function leaves out what for_model adds to a batch. Pass "
            "dataset.collate as the loader's collate_fn, or as the Trainer's data_collator."
        )


def _collator_in_use() -> Any:
    fetching = next(_frames_in("torch.utils.data._utils.fetch"), None)
    return getattr(fetching.f_locals.get("self"), "collate_fn", None) if fetching else None


def _module_of(collator: Any) -> str:
    return getattr(collator, "__module__", None) or ""


def refuse_lossy_collator() -> None:
    """Call this while fetching isolated rows, whose boundaries a collator could lose."""
    collator = _collator_in_use()
    kept = getattr(collator, "signature_columns", None)
    if kept is not None:
        if "position_ids" not in kept:
            raise UsageError(
                "These rows are packed, and the Trainer would drop the position_ids that keep "
                "their documents apart, since the model's forward() does not name them. Try "
                "check_isolation(model), then use RestartableTrainer."
            )
        collator = collator.data_collator
    kind = collator if hasattr(collator, "__name__") else type(collator)
    name, module = getattr(kind, "__name__", ""), _module_of(collator)
    if module.startswith(("transformers.", "trl.")) and name not in _HARMLESS:
        raise UsageError(
            f"These rows are packed, and after {name} their documents would attend to each "
            "other. Pass data_collator=dataset.collate, or use RestartableTrainer."
        )
    # From version 5 the Trainer turns the model's cache off, with which it ignores boundaries.
    if module.startswith("transformers.") and sys.modules["transformers"].__version__[:2] == "4.":
        raise UsageError(
            f"These rows are packed, and with transformers 4 and {name} their documents would "
            "attend to each other. Pass data_collator=dataset.collate."
        )


def refuse_accelerate(skipping_is_safe: bool) -> None:
    """Call this as a sampler starts a pass. Accelerate wraps one without a word to it."""
    for frame in _frames_in("accelerate.data_loader"):
        if not frame.f_code.co_qualname.startswith("SkipBatchSampler"):
            raise UsageError(
                "accelerator.prepare() would shard this loader a second time and read ahead of "
                "its state. Leave the loader out of prepare(), give it device=accelerator.device, "
                "and call accelerator.register_for_checkpointing(loader)."
            )
        if not skipping_is_safe:
            raise UsageError(
                "This loader has already resumed, so skip_first_batches() would skip a second "
                "time. Leave that call out; with transformers, use RestartableTrainer."
            )


def refuse_bare_lightning(ranks: Ranks, trains: bool) -> None:
    """Call this as Lightning looks for a sampler. `trains` says that it has a cursor."""
    callers = _frames_in("lightning.fabric.utilities.", "lightning_fabric.utilities.")
    if not any(frame.f_code.co_name == "_set_sampler_epoch" for frame in callers):
        return  # until an epoch starts, the callback may not have seen the loader
    for frame in _frames_in("lightning.pytorch.loops.", "pytorch_lightning.loops."):
        trainer = frame.f_locals.get("trainer")
        if trainer is None:
            continue
        bases = {base.__name__ for callback in trainer.callbacks for base in type(callback).__mro__}
        if trains and trainer.training and "RestartableCallback" not in bases:
            raise UsageError(
                "By itself, Lightning resumes a loader at the wrong batch, and does not check "
                "batches against the model. Give the Trainer callbacks=[RestartableCallback()], "
                "from h5store.loaders.lightning, and one RestartableDataLoader."
            )
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", ranks.world_size)
        if replicas < ranks.world_size:
            raise UsageError(
                f"The loader has world_size {ranks.world_size}, and Lightning has {replicas} "
                "data-parallel ranks, so the parts of one model would get different batches. Add "
                "RestartableCallback(), and leave the loader's rank and world_size out."
            )


def _frames_in(*modules: str) -> Iterator[FrameType]:
    """Yield the callers in modules whose names start so, the nearest first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if str(frame.f_globals.get("__name__")).startswith(modules):
            yield frame
        frame = frame.f_back
