"""Join the pixels of samples into a batch, and give a batch without any a blank image."""

from typing import Any, NamedTuple

import numpy as np

from h5store.batching.backend import Backend, Batch, Item
from h5store.batching.collate import Collator, round_up
from h5store.batching.images.slots import Pixels, sequence_prefixes
from h5store.batching.request import Padding
from h5store.errors import UsageError

PIXEL_KEYS = ("pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw")


class Blank(NamedTuple):
    """A black image, and the slots that it takes in the text."""

    pixels: Pixels
    slots: int
    token_id: int
    pad_id: int


def pixels_of(sample: Item) -> Pixels:
    """Return a sample's pixel keys, or none if it has no image."""
    if not len(sample.get("pixel_values", ())):
        return {}
    return {name: sample[name] for name in PIXEL_KEYS if name in sample}


def join_pixels(pixels: list[Pixels], one_row: bool, backend: Backend) -> Pixels:
    """Join the images in order. Tiles, as SmolVLM's, keep an axis for the batch's rows."""
    batch = {}
    first = next(filter(None, pixels), {})
    tiled = "pixel_attention_mask" in first
    for name in first:
        parts = [sample[name] for sample in pixels if sample]
        shapes = sorted({tuple(part.shape[1:]) for part in parts})
        if tiled and one_row:
            batch[name] = _padded(parts, backend)[None]
        elif tiled:
            no_tiles = parts[0][:0]
            batch[name] = _padded([sample.get(name, no_tiles)[None] for sample in pixels], backend)
        elif parts[0].ndim == 5 or len(shapes) == 1:
            batch[name] = _padded(parts, backend)  # LLaVA-NeXT's patches differ in number
        else:
            sizes = f"{list(shapes[0])} and {list(shapes[1])}"
            raise UsageError(f"Images of {sizes} cannot share a batch. Resize or crop them.")
    return batch


def _padded(parts: list[Item], backend: Backend) -> Any:
    """Concatenate, with zeros where a part is smaller along another axis."""
    sizes = np.array([part.shape for part in parts])
    if (sizes[:, 1:] == sizes[0, 1:]).all():
        return backend.concatenate(parts)
    joined = backend.full(parts[0], [sizes[:, 0].sum(), *sizes[:, 1:].max(axis=0)], 0)
    start = 0
    for part in parts:
        joined[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return joined


def add_blank_slots(
    batch: Batch, blank: Blank, collator: Collator, padding: Padding, backend: Backend
) -> int:
    """Put the blank image's slots after all real tokens of one row, and return which.

    No real token attends to them and they are no targets, so the loss stays the same.
    """
    prefixes = sequence_prefixes(batch)
    if not prefixes:
        raise UsageError("blank_image needs input_ids, and the transform has removed them.")
    row = _row_with_room(batch, prefixes, blank.slots)
    if row is None:
        _widen(batch, round_up(blank.slots, padding.multiple), blank.pad_id, collator, backend)
        row = len(batch[f"{prefixes[0]}input_ids"]) - 1
    for prefix in prefixes:
        batch[f"{prefix}input_ids"][row, -blank.slots :] = blank.token_id
    return row


def _row_with_room(batch: Batch, prefixes: list[str], slots: int) -> int | None:
    """Return a row that ends in enough padding, on both sides if it is a pair."""
    masks: list[Item] = [batch.get(f"{prefix}attention_mask") for prefix in prefixes]
    if any(mask is None or mask.shape[1] < slots for mask in masks):
        return None
    for row, sides in enumerate(zip(*masks, strict=True)):
        if not any(mask[-slots:].any() for mask in sides):
            return row
    return None


def _widen(batch: Batch, added: int, pad_id: int, collator: Collator, backend: Backend) -> None:
    """Add padding on the right of every key that has a value for each token."""
    for name in collator.token_keys(batch, backend):
        values = batch[name]
        rows, width, *rest = values.shape
        filling = pad_id if name.endswith("input_ids") else collator.filling(name)
        batch[name] = backend.full(values, (rows, width + added, *rest), filling)
        batch[name][:, :width] = values
        if name.endswith("position_ids"):
            batch[name][:, width:] = backend.array(np.arange(added))
