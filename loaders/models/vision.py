"""What each family of vision models needs in a batch, and the slots that it gives an image."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from h5store.batching.images.collate import (
    ImageKeys,
    Pixels,
    SlotCounter,
    per_grid,
    per_tile,
    pixels_of,
)
from h5store.batching.images.loading import ImageLoader, smallest_image_row
from h5store.batching.pipeline import Pipeline
from h5store.batching.request import BatchRequest
from h5store.errors import DataError, UsageError
from h5store.interop.modelzoo.rows import is_model_zoo
from h5store.loaders.models.adapter import if_checked
from h5store.loaders.models.inspection import ModelInfo
from h5store.loaders.models.probe import SEPARATE_ROWS

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_ROWS_TO_SEARCH = 256  # for an image to try; the loader checks every sample in any case
# The vision towers that give a feature for each patch, and the class features that they add.
_CLASS_FEATURES = {"clip_vision_model": 1, "siglip_vision_model": 0}


class Family(NamedTuple):
    counter: Callable[[PreTrainedConfig], SlotCounter | None]  # from the model's config
    pixel_key: str = "pixel_values"  # only the family's own image processor gives it
    token_types: str | None = None
    mrope: bool = False
    bidirectional: bool = False  # an image's slots attend to each other, by a mask of its own


def _qwen_counter(config: PreTrainedConfig) -> SlotCounter:
    return partial(per_grid, config.vision_config.spatial_merge_size)


def _gemma_counter(config: PreTrainedConfig) -> SlotCounter:
    return partial(per_tile, config.mm_tokens_per_image)


def _smolvlm_counter(config: PreTrainedConfig) -> SlotCounter:
    side = config.vision_config.image_size // config.vision_config.patch_size
    return partial(per_tile, side**2 // config.scale_factor**2)


def _llava_counter(config: PreTrainedConfig) -> SlotCounter | None:
    tower = config.vision_config
    if tower.model_type not in _CLASS_FEATURES:
        return None
    slots = (tower.image_size // tower.patch_size) ** 2 + _CLASS_FEATURES[tower.model_type]
    if config.vision_feature_select_strategy == "default":  # it drops the first feature
        slots -= 1
    return partial(per_tile, slots)


def _llava_next_counter(config: PreTrainedConfig) -> SlotCounter:
    tower = config.vision_config
    return partial(_any_resolution, config.image_grid_pinpoints, tower.image_size, tower.patch_size)


def _any_resolution(
    resolutions: list[list[int]], tile: int, patch: int, pixels: Pixels
) -> list[int]:
    """LLaVA-NeXT takes an overview, then the tiles without their padding, a line at a time."""
    from transformers.image_processing_utils import select_best_resolution

    side = tile // patch
    counts = []
    for height, width in pixels["image_sizes"].tolist():
        canvas = select_best_resolution((height, width), resolutions)
        rows, columns = (length // tile * side for length in canvas)
        if width * rows > height * columns:
            rows -= (rows - height * columns // width) // 2 * 2
        else:
            columns -= (columns - width * rows // height) // 2 * 2
        counts.append(side**2 + rows * (columns + 1))  # a newline feature ends each line
    return counts


_QWEN = Family(_qwen_counter, "image_grid_thw", "mm_token_type_ids", mrope=True)
_UNKNOWN = Family(lambda config: None, token_types="mm_token_type_ids")
_SMOLVLM = Family(_smolvlm_counter, "pixel_attention_mask")

# By the `model_type` of a config.
_FAMILIES = {
    "gemma3": Family(_gemma_counter, token_types="token_type_ids", bidirectional=True),
    "idefics3": _SMOLVLM,
    "llava": Family(_llava_counter),
    "llava_next": Family(_llava_next_counter, "image_sizes"),
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen4": _QWEN,
    "qwen4_exp": _QWEN,
    "qwen4_moe": _QWEN,
    "smolvlm": _SMOLVLM,
}


def image_keys(model: ModelInfo, has_images: bool) -> ImageKeys | None:
    """Return the keys that a model needs beside pixels. Qwen's need them for packed text too."""
    token_id = _image_token(model)
    if token_id is None:
        return None
    family = _FAMILIES.get(model.model_type, _UNKNOWN)
    if family.bidirectional and not has_images:
        return None  # token types would rule out flash attention
    token_types = family.token_types
    # Older versions of transformers do without some, and so may a wrapper of the user's.
    if not token_types or not model.names(token_types) or not model.takes(token_types):
        token_types = None
    merge_size = model.config.vision_config.spatial_merge_size if family.mrope else None
    return ImageKeys(token_id, token_types, merge_size) if token_types or merge_size else None


def packing_problem(model: ModelInfo) -> str:
    """Say why a model cannot take packed rows with images. A check on text would not show it."""
    if _FAMILIES.get(model.model_type, _UNKNOWN).bidirectional:
        return (
            f"In packed rows, the sliding layers of {model.name} look for every document's images "
            "where the first one has them, so text sees the tokens that it must predict. "
            + SEPARATE_ROWS
        )
    if model.model_type == "llava":
        tower = model.config.vision_config
        if tower.model_type != "siglip_vision_model" and "flash" in str(tower._attn_implementation):
            return (
                f"{model.name} hands the boundaries of packed text to its vision tower, where "
                "flash attention takes them for those of the images. Load the model with "
                'attn_implementation={"text_config": "flash_attention_2", "vision_config": "sdpa"}.'
            )
    problem = _positions_problem(model)
    return problem and f"{problem} {SEPARATE_ROWS}"


def _positions_problem(model: ModelInfo) -> str:
    """Say why a model cannot take h5store's positions for images. Each M-RoPE has its own rule."""
    if not model.has_mrope or model.model_type in _FAMILIES:
        return ""
    return f"h5store does not know which positions {model.name} gives to image slots."


def with_checked_images(pipeline: Pipeline, model: ModelInfo, checked: bool) -> Pipeline:
    """Return a pipeline that checks each sample's slots against the model, and try it on one.

    `checked` says that the user has seen to what cannot be known of the model.
    """
    if pipeline.images is None or pipeline.style.name == "llava":  # Model Zoo's own keys
        return pipeline
    loader = replace(pipeline.images, needed_keys=None)
    if loader.default_keys and not model.takes(str(loader.default_keys.token_types)):
        loader = replace(loader, default_keys=None)
    pipeline = replace(pipeline, images=loader)
    if pipeline.transforms and loader.processor is None:
        return pipeline  # the user's own code may make the model's pixels
    if model.is_whole and not model.names("pixel_values") and not checked:
        raise UsageError(
            f"{model.name} takes no images, and would ignore those of {pipeline.view.store.path}. "
            "For the text alone, pass image_processor=False. "
            + if_checked("images", "your own code uses them")
        )
    token_id = _image_token(model)
    if token_id is None:
        return pipeline
    _check_support(pipeline, model, checked)
    family = _FAMILIES.get(model.model_type, _UNKNOWN)
    counter = family.counter(model.config) or loader.slot_counter
    loader = replace(loader, token_id=token_id, slot_counter=counter)
    if pipeline.schema.images:  # else it is a mixture's text, which only collates images
        _check_token(pipeline, model, token_id)
        pipeline = replace(pipeline, image_token=token_id)
        _check_a_sample(pipeline, loader, model, family)
    if loader.blank:
        slots = sum(counter(loader.blank.pixels)) if counter else loader.blank.slots
        loader = replace(loader, blank=loader.blank._replace(token_id=token_id, slots=slots))
    return replace(pipeline, images=loader)


def _image_token(model: ModelInfo) -> int | None:
    token_id = getattr(model.config, "image_token_id", None)
    return token_id if isinstance(token_id, int) else None


def _check_support(pipeline: Pipeline, model: ModelInfo, checked: bool) -> None:
    problem = _positions_problem(model)
    if problem and pipeline.style.name == "shifted":
        raise UsageError(f"{problem} Use style='hf', in which the model works them out.")
    if _FAMILIES.get(model.model_type, _UNKNOWN).bidirectional and model.uses_flash_attention:
        raise UsageError(
            f"The image slots of {model.name} attend in both directions, which flash attention "
            'cannot do. Load the model with attn_implementation="sdpa".'
        )
    if model.model_type not in _FAMILIES and model.names("token_type_ids") and not checked:
        raise UsageError(
            f"h5store does not know the token_type_ids of {model.name}, and batches lack them. "
            + if_checked("images", "it needs none, or you add them with with_transform")
        )


def _check_token(pipeline: Pipeline, model: ModelInfo, token_id: int) -> None:
    if is_model_zoo(pipeline.schema):
        return  # Model Zoo's slots take any token
    stored = pipeline.schema.details["image_token_id"]
    # Older stores for Gemma 3 name the token before the slots.
    if stored not in (token_id, getattr(model.config, "boi_token_id", None)):
        raise UsageError(
            f"The image slots of {pipeline.view.store.path} hold the id {stored:,}, and "
            f"{model.name} puts its images at the id {token_id:,}. Prepare the data with the "
            f"model's processor, or set model.config.image_token_id = {stored}."
        )


def _check_a_sample(
    pipeline: Pipeline, loader: ImageLoader, model: ModelInfo, family: Family
) -> None:
    store = pipeline.view.store
    stored_id = store.schema.details.get("image_token_id", 0)  # Model Zoo's slots take any
    smallest = smallest_image_row(store, stored_id, limit=_ROWS_TO_SEARCH)
    if smallest is None:
        return
    row, _ = smallest
    # Without the checks of slots, which need the very key that may be missing.
    unchecked = replace(pipeline, images=replace(loader, token_id=None), transforms=(), columns={})
    request = BatchRequest.of_rows(np.array([row]))
    [sample] = unchecked.dicts(unchecked.read(request.rows), request)
    if family.pixel_key not in sample:
        raise UsageError(
            f"{model.name} needs {family.pixel_key}, which the images of {store.path} do not "
            "get. Pass the model's own processor as image_processor."
        )
    try:
        loader.check_slots(sample, pixels_of(sample), f"{store.path}, row {row}")
    except DataError as error:
        raise UsageError(f"The data does not suit {model.name}. {error}") from None
