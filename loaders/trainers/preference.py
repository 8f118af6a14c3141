"""Batches and reference log-probs for TRL's DPOTrainer, RewardTrainer and KTOTrainer."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer

from h5store.batching.columns import chosen_columns
from h5store.batching.images.collate import PIXEL_KEYS
from h5store.batching.pipeline import Pipeline
from h5store.core.schema import IGNORE
from h5store.errors import DataError, UsageError
from h5store.hashing import Indices, digest
from h5store.loaders.evaluation import all_indices
from h5store.loaders.trainers.columns import column_keys, pipelines_of
from h5store.loading.spec import Batched, MapDataset, samples_at, sources_of
from h5store.storage.folder import replace_file
from h5store.views.without import removals

Batch = dict[str, Any]

_KL_KEYS = ("input_ids", "attention_mask", "completion_mask", "token_type_ids", "mm_token_type_ids")
LogProbs = NDArray[np.float32]  # a row for each sample, and a column for each of TRL's keys


def stacked_pairs(batch: Batch, dataset: object) -> Batch:
    """Put the rejected rows below the chosen ones. Columns keep one value for each pair."""
    columns = column_keys(dataset)
    stacked = {}
    for key, values in batch.items():
        if key.startswith("chosen_") and _is_token_key(key, batch, columns):
            name = key.removeprefix("chosen_")
            rows_axis = values.ndim - 2 if name == "position_ids" else 0  # Qwen-VL's have three
            stacked[name] = torch.cat([values, batch[f"rejected_{name}"]], rows_axis)
        elif key.startswith("rejected_") and _is_token_key(key, batch, columns):
            continue
        elif key in PIXEL_KEYS:
            stacked[key] = torch.cat([values, values])  # both sides see the pair's images
        else:
            stacked[key] = values
    return stacked


def _is_token_key(key: str, batch: Batch, columns: set[str]) -> bool:
    name = key.partition("_")[2]
    sides = batch.get(f"chosen_{name}"), batch.get(f"rejected_{name}")
    return key not in columns and all(map(torch.is_tensor, sides))


def dpo_batch(batch: Batch, dataset: object) -> Batch:
    if "completion_mask" in batch and "label" not in batch:  # a collate_fn has made it already
        return batch
    _require(batch, "chosen_labels", "DPOTrainer", "preference pairs in the style 'hf'")
    stacked = stacked_pairs(batch, dataset)
    stacked["completion_mask"] = (stacked.pop("labels") != IGNORE).long()
    return stacked


def reward_batch(batch: Batch, dataset: object, pad_id: int) -> Batch:
    _require(batch, "chosen_attention_mask", "RewardTrainer", "preference pairs in the style 'hf'")
    stacked = stacked_pairs(batch, dataset)
    stacked.pop("labels", None)
    if "margin" in stacked and stacked["margin"].isnan().any():
        raise DataError("A pair has no margin. Leave such pairs out with where(), or give them 0.")
    # The model scores the last token that is not its own pad token, which may not be the store's.
    padding = stacked["attention_mask"] == 0
    stacked["input_ids"] = stacked["input_ids"].masked_fill(padding, pad_id)
    return stacked


def with_kept_margin(dataset: Batched) -> Batched:
    """Stock TRL subtracts a column `margin` in the reward loss, so a kept one reaches the batch."""

    def with_margin(pipeline: Pipeline) -> Pipeline:
        margin = chosen_columns(pipeline.view.store, ["margin"])
        return replace(pipeline, columns={**pipeline.columns, **margin})

    is_kept = any("margin" in pipeline.view.store.columns for pipeline in pipelines_of(dataset))
    if not is_kept or "margin" in column_keys(dataset):
        return dataset
    return dataset.with_spec(dataset.spec.with_pipelines(with_margin))


def kto_batch(batch: Batch) -> Batch:
    _require(batch, "completion_mask", "KTOTrainer", "a store prepared with --task unpaired")
    # TRL would give these to the model with the KL rows too, which have other lengths.
    return {key: values for key, values in batch.items() if key not in ("labels", "position_ids")}


def refuse_verdicts(batch: Batch) -> Batch:
    """For a trainer whose loss is the model's own."""
    if isinstance(batch, Mapping) and {"label", "completion_mask"} <= batch.keys():
        raise UsageError(
            "This trainer would train on the replies whose verdict is false too. Use "
            "RestartableKTOTrainer, or prepare only the good replies, with --task completion."
        )
    return batch


def sft_batch(batch: Batch) -> Batch:
    _require(batch, "input_ids", "SFTTrainer", "texts or conversations")
    labels = batch.get("shift_labels", batch.get("labels"))
    refuse_verdicts(batch)
    if labels is None or labels.shape != batch["input_ids"].shape:
        raise UsageError("SFTTrainer needs texts or conversations, not prompts or classes.")
    return batch


def _require(batch: object, key: str, trainer: str, data: str) -> None:
    if not isinstance(batch, Mapping) or key not in batch:
        given = ", ".join(batch) if isinstance(batch, Mapping) else "no keys"
        raise UsageError(f"{trainer} needs {data}. The loader's batches have {given}.")


class KLPartners:
    """KTO estimates its KL term from each prompt with the reply of another sample.

    As in TRL, that is the sample before it in a group of fixed neighbours. It does not depend on
    the loader's order or ranks, so its reference log-prob can be computed ahead.
    """

    def __init__(self, dataset: MapDataset, group_size: int, seed: int | None) -> None:
        indices = all_indices(dataset)
        self._dataset, self._first, size = dataset, indices.start, len(indices)
        places = np.arange(size)
        order = places if seed is None else np.random.default_rng(seed).permutation(size)
        before = places - 1
        starts = places[::group_size]
        before[starts] = np.minimum(starts + group_size, size) - 1
        self._partners = np.empty(size, np.int64)
        self._partners[order] = order[before]

    def keys_for(self, batch: Batch, numbers: Indices, pad_id: int) -> Batch:
        """Return the `KL_` keys for a batch that holds the samples with these numbers."""
        partners = samples_at(self._dataset, (self._partners[numbers] + self._first).tolist())
        prompt_lengths = [_reply_start(mask) for mask in batch["completion_mask"]]
        keys = {}
        for name in _KL_KEYS:
            if name not in batch:
                continue
            rows = [
                torch.cat([values[:length].cpu(), _reply(partner, name)])
                for values, length, partner in zip(
                    batch[name], prompt_lengths, partners, strict=True
                )
            ]
            filling = pad_id if name == "input_ids" else 0
            keys[f"KL_{name}"] = pad_sequence(rows, batch_first=True, padding_value=filling)
        return keys


def _reply(sample: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
    """Return a key's values for the tokens of a sample's reply, which holds no image."""
    values = sample.get(name, torch.zeros_like(sample["input_ids"]))
    return values[_reply_start(sample["completion_mask"]) : int(sample["attention_mask"].sum())]


def _reply_start(completion_mask: torch.Tensor) -> int:
    """A document that `without` has blanked has no reply, and keeps one token as its prompt."""
    return max(1, int(completion_mask.argmax()))


def _reference_log_probs(
    trainer: Any, dataset: object, batches: Iterable[tuple[Batch, Indices]]
) -> LogProbs:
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
    table = np.empty((len(all_indices(dataset)), all_values.shape[1]), np.float32)
    table[all_numbers.cpu().numpy()] = all_values.cpu().numpy()
    return table


def cached_log_probs(
    trainer: Trainer, dataset: object, settings: object, batches: Iterable[tuple[Batch, Indices]]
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
        # No fingerprint tells what the user's code does.
        return _reference_log_probs(trainer, dataset, batches)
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
        table = _reference_log_probs(trainer, dataset, batches)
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
