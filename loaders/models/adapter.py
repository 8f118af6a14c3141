"""The last step of each batch, which turns it into what one model takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from h5store.batching.collate import finish
from h5store.batching.images.collate import ImageKeys
from h5store.batching.styles import Style
from h5store.errors import UsageError
from h5store.loaders.backend import TORCH
from h5store.loading.spec import spec_of

Batch = dict[str, Any]

CHECKS = ("isolation", "vocabulary", "images", "labels")
BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_NO_CHANCE = 16  # masking leaves one target in ten as it is, and never so many in a row
_ISOLATED = Style("hf", isolated=True)


def if_checked(check: str, condition: str) -> str:
    """Return the sentence that tells a user how to get past one of `CHECKS`."""
    return f'If {condition}, load dataset.for_model(model, checked=["{check}"]).'


@dataclass(frozen=True)
class ModelAdapter:
    """It holds no model, so it travels to workers. Running it twice does no more than once."""

    model_name: str
    adds_boundaries: bool = False
    adds_positions: bool = False  # to rows that are padded on the left
    unwanted_keys: frozenset[str] = frozenset()
    image_keys: ImageKeys | None = None
    longest_packed_row: int | None = None
    # The rest depends on the data too, so two adapters for one model may differ in it.
    checked: frozenset[str] = field(default=frozenset(), compare=False)  # by the user
    pad_id: int | None = field(default=None, compare=False)  # in place of the store's
    id_limit: int | None = field(default=None, compare=False)  # where the data may go beyond it
    may_copy: bool = field(default=False, compare=False)  # its decoder may see the labels
    needs_masking: bool = field(default=False, compare=False)  # which a collate_fn may do
    isolation_problem: str = field(default="", compare=False)  # for rows that are packed later

    def __call__(self, batch: object, isolated: bool) -> object:
        if not isinstance(batch, Mapping):
            return batch
        prefixes = [key.removesuffix("input_ids") for key in batch if _holds_ids(key, batch[key])]
        if not prefixes:
            return batch
        if isolated:
            self._check_packed(width=batch[f"{prefixes[0]}input_ids"].shape[-1])
        if self.may_copy and _labels_repeat_input(batch):
            raise UsageError(
                f"{self.model_name} is an encoder-decoder model, and these labels repeat "
                "input_ids, so it would learn to copy. Prepare the data with --task seq2seq. "
                + if_checked("labels", "copying is meant")
            )
        if self.needs_masking and _labels_repeat_input(batch, least=_NO_CHANCE):
            raise UsageError(
                f"{self.model_name} fills in masked tokens, and these labels repeat input_ids, so "
                "it would learn to copy. Load the data with style='mlm'. "
                + if_checked("labels", "copying is meant")
            )
        adapted = dict(batch)
        for prefix in prefixes:
            _set_padding(adapted, prefix, self.pad_id)
            self._check_ids(adapted[f"{prefix}input_ids"])
            _set_positions(adapted, prefix, self.adds_positions)
        if isolated and self.adds_boundaries and "cu_seq_lens_q" not in adapted:
            adapted = finish(adapted, _ISOLATED, TORCH)
        for key in self.unwanted_keys:
            adapted.pop(key, None)
        if self.image_keys:
            adapted |= self.image_keys.of(adapted, TORCH)
        if "use_cache" in adapted:  # as a tensor, it would make each layer wait for the device
            adapted["use_cache"] = bool(adapted["use_cache"])
        return adapted

    def _check_packed(self, width: int) -> None:
        if self.isolation_problem:
            raise UsageError(self.isolation_problem)
        if self.longest_packed_row and width > self.longest_packed_row:
            raise UsageError(self.too_long())

    def too_long(self) -> str:
        return (
            f"Past {self.longest_packed_row:,} tokens, {self.model_name} scales attention by a "
            "token's place in the row, so a packed document would differ from itself alone. Pack "
            'rows of at most that length, without varlen, or use pack(seq_len, "none").'
        )

    def _check_ids(self, ids: torch.Tensor) -> None:
        if self.id_limit is not None and ids.numel() and int(ids.max()) >= self.id_limit:
            raise UsageError(
                f"The data has the token id {int(ids.max()):,}, and {self.model_name} has only "
                f"{self.id_limit:,} embeddings. If this is its tokenizer with added tokens, call "
                "model.resize_token_embeddings(len(tokenizer)) first."
            )


def checked_by_user(dataset: object) -> frozenset[str]:
    """Return the `checked` of a dataset's last call of `for_model`."""
    spec = spec_of(dataset)
    step = spec.last_step if spec else None
    return step.checked if isinstance(step, ModelAdapter) else frozenset()


def _holds_ids(key: object, value: object) -> bool:
    return isinstance(key, str) and key.endswith("input_ids") and isinstance(value, torch.Tensor)


def _labels_repeat_input(batch: Mapping[str, object], least: int = 1) -> bool:
    ids, labels = batch.get("input_ids"), batch.get("labels")
    if not isinstance(ids, torch.Tensor) or not isinstance(labels, torch.Tensor):
        return False
    if ids.shape != labels.shape:
        return False
    targets = labels >= 0
    return int(targets.sum()) >= least and torch.equal(ids[targets], labels[targets])


def _set_padding(batch: Batch, prefix: str, pad_id: int | None) -> None:
    ids, mask = batch[f"{prefix}input_ids"], batch.get(f"{prefix}attention_mask")
    is_token = pad_id is not None and pad_id >= 0  # some configs have -1
    if is_token and isinstance(mask, torch.Tensor) and mask.shape == ids.shape:
        batch[f"{prefix}input_ids"] = ids.masked_fill(mask == 0, pad_id)


def _set_positions(batch: Batch, prefix: str, wanted: bool) -> None:
    """Under padding on the left, most models need positions. The others count in their own way."""
    mask, name = batch.get(f"{prefix}attention_mask"), f"{prefix}position_ids"
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2 or (name in batch) == wanted:
        return
    positions = (mask.long().cumsum(1) - 1).clamp(min=0)
    if wanted and not mask[:, 0].all():
        batch[name] = positions
    elif not wanted and torch.equal(batch[name], positions):
        del batch[name]
