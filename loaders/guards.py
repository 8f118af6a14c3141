"""Refuse the ways in which other libraries would use a dataset or a sampler wrongly.

Neither is told who uses it, so only the call stack can tell.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from h5store.errors import UsageError
from h5store.order.ranks import Ranks


def stock_fetcher() -> Any:
    """Call this while fetching samples. Return what fetches them for a stock DataLoader, if any."""
    fetching = next(_frames_in("torch.utils.data._utils.fetch"), None)
    return fetching.f_locals.get("self") if fetching else None


def refuse_stock_workers() -> None:
    """Call this as a sampler with a cursor starts a pass."""
    for frame in _frames_in("torch.utils.data.dataloader"):
        if frame.f_code.co_qualname.startswith("_MultiProcessingDataLoaderIter"):
            raise UsageError(
                "A stock DataLoader with workers asks its sampler ahead of the batches that it "
                "hands out, so a saved state would skip samples. Use RestartableDataLoader("
                "dataset, batch_sampler=sampler, num_workers=...)."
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
