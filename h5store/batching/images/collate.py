"""Images in a batch: their slots in the text, their pixels, and a blank one where there is none."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from h5store.batching.backend import Backend, Batch, Item
from h5store.batching.collate import Collator, round_up
from h5store.batching.request import Padding
from h5store.core.runs import Mask
from h5store.errors import UsageError
from h5store.hashing import Indices

Pixels = dict[str, Any]  # what an image processor gives for the images of one sample
SlotCounter = Callable[[Pixels], list[int]]  # the slots of each image, or of each tile
PIXEL_KEYS = ("pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw")


def per_tile(slots: int, pixels: Pixels) -> list[int]:
    return [slots] * len(pixels["pixel_values"])


def per_grid(merge_size: int, pixels: Pixels) -> list[int]:
    return [int(grid.prod()) // merge_size**2 for grid in pixels["image_grid_thw"]]


def mismatch(slots: Mask, pixels: Pixels, counter: SlotCounter | None) -> str | None:
    """Say how the slots of a sequence and its pixels disagree, if they do."""
    places = np.flatnonzero(slots)
    has = f"its text has {len(places):,} image slots"
    if not pixels:
        return f"{has}, but it has no image" if len(places) else None
    if counter is None:
        if "image_grid_thw" in pixels or "image_sizes" in pixels:  # only the model knows
            return None
        tiles = len(pixels["pixel_values"])
        if not len(places) or len(places) % tiles:
            return f"{has}, which {tiles} tiles of one size cannot fill"
        return None
    counts = np.array(counter(pixels))
    if counts.sum() != len(places):
        return f"{has}, but its pixels fill {counts.sum():,}"
    ends = counts.cumsum()
    if (places[ends - 1] - places[ends - counts] != counts - 1).any():
        return f"{has}, but not in the runs of {counts.tolist()} that its pixels fill"
    return None


@dataclass(frozen=True)
class ImageKeys:
    """The keys that tell a model where the images of a batch lie."""

    token_id: int
    token_types: str | None = None  # the name of a key that is 1 at image slots, and else 0
    # For M-RoPE, as in Qwen2-VL: a slot covers this many patches along each side of an image.
    merge_size: int | None = None

    def of(self, batch: Batch, backend: Backend) -> dict[str, Any]:
        """Return the keys to add to a batch or to replace in it, for each side of a pair."""
        keys = {}
        for prefix in sequence_prefixes(batch):
            slots = backend.numpy(batch[f"{prefix}input_ids"]) == self.token_id
            if self.token_types:
                keys[prefix + self.token_types] = backend.array(slots.astype(np.int64))
            # A model that gets no positions works them out for itself.
            if self.merge_size and f"{prefix}position_ids" in batch:
                positions = backend.numpy(batch[f"{prefix}position_ids"])
                if positions.ndim == 3:  # the batch has been here before
                    positions = positions[0]
                grids = np.zeros((0, 3), np.int64)
                if "image_grid_thw" in batch:
                    patches = backend.numpy(batch["image_grid_thw"])
                    grids = patches // [1, self.merge_size, self.merge_size]
                keys[f"{prefix}position_ids"] = backend.array(mrope(positions, slots, grids))
        return keys


def sequence_prefixes(batch: Item) -> list[str]:
    """Return the prefix of each token sequence in a batch or a sample. A pair has two."""
    return [prefix for prefix in ("", "chosen_", "rejected_") if f"{prefix}input_ids" in batch]


def mrope(positions: Indices, slots: Mask, grids: Indices) -> Indices:
    """Return positions as [4, rows, width]: those of the text, then time, height and width.

    The model finds documents by the first, and rotates by the others. An image's slots count
    along its grid, and the text after it goes on from the largest of those counts.
    """
    text = positions.ravel()
    rotary = np.tile(text, (3, 1))
    document_ends = np.append(np.flatnonzero(text == 0), text.size)
    places = np.flatnonzero(slots)
    used = 0
    for grid in grids.tolist():
        offsets = np.indices(grid).reshape(3, -1)
        count = offsets.shape[1]
        start = places[used]
        end = document_ends[np.searchsorted(document_ends, start, "right")]
        rotary[:, start : start + count] = rotary[0, start] + offsets
        rotary[:, start + count : end] -= count - max(grid)
        used += count
    return np.vstack([text, rotary]).reshape(4, *positions.shape)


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
