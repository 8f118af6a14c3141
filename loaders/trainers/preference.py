"""h5store's batches as the batches of TRL's DPOTrainer, RewardTrainer and KTOTrainer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from h5store.batching.columns import chosen_columns
from h5store.batching.images.collate import PIXEL_KEYS
from h5store.batching.pipeline import Pipeline
from h5store.core.schema import IGNORE
from h5store.errors import DataError, UsageError
from h5store.hashing import Indices
from h5store.loaders.trainers.columns import column_keys
from h5store.loading.sources import MapDataset, samples_at
from h5store.loading.spec import Batched, sources_of

Batch = dict[str, Any]

_KL_KEYS = ("input_ids", "attention_mask", "completion_mask", "token_type_ids", "mm_token_type_ids")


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

    def has_margin(pipeline: Pipeline) -> bool:
        return "margin" in pipeline.view.store.columns

    def with_margin(pipeline: Pipeline) -> Pipeline:
        margin = chosen_columns(pipeline.view.store, ["margin"])
        return replace(pipeline, columns={**pipeline.columns, **margin})

    if "margin" in column_keys(dataset) or not any(
        map(has_margin, dataset.spec.pipelines.values())
    ):
        return dataset
    return dataset.with_spec(dataset.spec.with_pipelines(with_margin))


def kto_batch(batch: Batch) -> Batch:
    _require(batch, "completion_mask", "KTOTrainer", "a store prepared with --task unpaired")
    # TRL would give these to the model with the KL rows too, which have other lengths.
    return {key: values for key, values in batch.items() if key not in ("labels", "position_ids")}


def sft_batch(batch: Batch) -> Batch:
    _require(batch, "input_ids", "SFTTrainer", "texts or conversations")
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
        self._dataset, self._first = dataset, first_index(dataset)
        size = sample_count(dataset)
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


def first_index(dataset: object) -> int:
    """Return the index that samplers use for sample number 0. A mixture's is not 0."""
    return min(sources_of(dataset).firsts.values())


def sample_count(dataset: object) -> int:
    return sum(sources_of(dataset).sizes.values())
