"""A reference model's log-probs for every sample, computed ahead and kept for the next start."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from numpy.typing import NDArray
from transformers import Trainer

from h5store.errors import UsageError
from h5store.hashing import Indices, digest
from h5store.loaders.trainers.columns import pipelines_of
from h5store.loaders.trainers.preference import Batch, sample_count
from h5store.loading.spec import sources_of
from h5store.storage.folder import replace_file
from h5store.views.without import removals

LogProbs = NDArray[np.float32]  # a row for each sample, and a column for each of TRL's keys


def computed(trainer: Any, dataset: object, batches: Iterable[tuple[Batch, Indices]]) -> LogProbs:
    """Run the reference over this rank's batches, and gather the results of all ranks."""
    model = _reference_model(trainer)
    numbers, values = [], []
    was_training = model.training
    model.eval()
    try:
        for batch, batch_numbers in batches:
            outputs = trainer.compute_ref_log_probs(model, batch)
            values.append(torch.stack([one.float() for one in outputs if one is not None], 1))
            numbers.append(torch.as_tensor(batch_numbers, device=values[-1].device))
    finally:
        model.train(was_training)
    all_numbers, all_values = trainer.accelerator.gather((torch.cat(numbers), torch.cat(values)))
    table = np.empty((sample_count(dataset), all_values.shape[1]), np.float32)
    table[all_numbers.cpu().numpy()] = all_values.cpu().numpy()
    return table


def cached(
    trainer: Trainer, dataset: object, settings: object, compute: Callable[[], LogProbs]
) -> LogProbs:
    """Return the table from the output folder if the same data, model and settings made one."""
    pipelines, sources = pipelines_of(dataset), sources_of(dataset)
    for pipeline in pipelines:
        random_images = pipeline.images and pipeline.images.steps
        if random_images or any(transform.takes_rng for transform in pipeline.transforms):
            raise UsageError(
                "With a random transform or image_transforms, a sample can differ each time, so "
                "its reference log-probs cannot be computed ahead. Turn precompute_ref_log_probs "
                "off."
            )
    if not sources.all_ours or any(pipeline.calls_users_code for pipeline in pipelines):
        return compute()  # no fingerprint tells what the user's code does
    blanked = [removals(view.store) for view in sources.views.values()]
    name = digest(list(sources.fingerprints.values()), blanked, settings)
    path = Path(str(trainer.args.output_dir), f"reference-logps-{name}.npy")
    # One rank decides, since the others may not see its disk.
    is_main = trainer.accelerator.is_main_process
    table: LogProbs | None = None
    if is_main and path.exists():
        table = np.load(path)
    [table] = broadcast_object_list([table])
    if table is None:
        table = compute()
        if is_main:
            with replace_file(path) as file:
                np.save(file, table)
    return table


def _reference_model(trainer: Any) -> Any:
    if trainer.ref_model is not None:
        return trainer.ref_model
    has_adapter = hasattr(trainer.model, "peft_config")  # TRL turns it off to get the reference
    if not has_adapter and (trainer.state.global_step or trainer.is_fsdp_enabled):
        raise UsageError(
            "The reference model is gone, so this data can get no reference log-probs. Give it "
            "to the trainer as eval_loader, or pass ref_model."
        )
    if not trainer.is_deepspeed_enabled:
        return trainer.model
    from trl.models.utils import prepare_deepspeed

    if trainer._precompute_engine is None:
        trainer._precompute_engine = prepare_deepspeed(trainer.model, trainer.accelerator)
    return trainer._precompute_engine
