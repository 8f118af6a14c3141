"""From a row's encoded images to pixels."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image

from h5store.batching.backend import Backend, Batch, Item
from h5store.batching.collate import Collator, finish
from h5store.batching.images.collate import (
    PIXEL_KEYS,
    Blank,
    ImageKeys,
    Pixels,
    SlotCounter,
    add_blank_slots,
    join_pixels,
    mismatch,
    per_grid,
    per_tile,
    pixels_of,
    sequence_prefixes,
)
from h5store.batching.images.transforms import Rng, Spec, Transform, parse
from h5store.batching.request import Padding
from h5store.core.images import open_image, to_rgb
from h5store.core.samples import Fields
from h5store.errors import DataError, UsageError, first_line
from h5store.interop.modelzoo.rows import SLOTS, is_model_zoo
from h5store.source import Source
from h5store.storage.folder import Location
from h5store.validation import integer

# An image processor gives these to its processor, which turns them into slots. No model takes them.
_SLOT_KEYS = ("rows", "cols", "num_crops")
_SCAN_ROWS = 256


@dataclass(frozen=True)
class ImageLoader:
    """How a dataset loads its images."""

    steps: tuple[Transform, ...]
    folder: str | None
    backend: Backend
    processor: Any = None
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)  # of its calls
    blank: Blank | None = field(default=None, compare=False)
    token_id: int | None = field(default=None, compare=False)  # if set, slots are checked
    slot_counter: SlotCounter | None = field(default=None, compare=False)
    # What the processor's models are known to need, and how much of that batches get by default.
    # `for_model` clears both, since it adds what one model needs.
    needed_keys: ImageKeys | None = field(default=None, compare=False)
    default_keys: ImageKeys | None = field(default=None, compare=False)

    def of(self, stored: Sequence[bytes], where: str, rng: Rng, sample: Batch) -> Pixels:
        """Return what a sample gains. A row without images has empty `pixel_values`, so that a
        collate function that knows nothing of images fails, instead of dropping the others'."""
        images = [self.decoded(image, where) for image in stored]
        pixels = self.pixels(images, rng, where) if images else {}
        if self.token_id is not None:
            self.check_slots(sample, pixels, where)
        return pixels or {"pixel_values": self.backend.array(np.empty(0, np.float32))}

    def decoded(self, image: bytes, where: str) -> Image.Image:
        """Decode an image, which is a path if there is a `folder`."""
        path = image.decode(errors="surrogateescape") if self.folder else ""
        name = f"the image {path!r}" if self.folder else "an image"
        try:
            source = self.file_of(path) if self.folder else io.BytesIO(image)
            with open_image(source) as opened:
                return self.converted(opened)
        except Exception as error:  # Pillow's decoders raise all kinds
            raise DataError(f"{where}: cannot load {name}: {error}.") from error

    def converted(self, image: Image.Image) -> Image.Image:
        # Each processor has its own rule for transparency.
        keep_alpha = not self.steps and bool(getattr(self.processor, "do_convert_rgb", False))
        return to_rgb(image, keep_alpha)

    def file_of(self, name: str) -> str:
        assert self.folder
        if os.path.isabs(name):
            raise ValueError(f"its path leads out of {self.folder}")
        return file_within(os.path.realpath(os.path.join(self.folder, name)), self.folder)

    def pixels(self, images: list[Item], rng: Rng, where: str) -> Pixels:
        try:
            for step in self.steps:
                images = [step(image, rng, self.backend) for image in images]
            if self.processor is None:
                return {"pixel_values": self.backend.collate(images)}
            options = {**self.options, "return_tensors": self.backend.name}
            output = self.processor(images=images, **options)
        except Exception as error:  # each processor has its own limits and exceptions
            raise DataError(f"{where}: its images cannot be transformed: {error}") from error
        unknown = sorted(output.keys() - {*PIXEL_KEYS, *_SLOT_KEYS})
        if unknown:
            raise UsageError(f"The image processor gives {unknown[0]}, which h5store cannot batch.")
        pixels = {name: output[name] for name in PIXEL_KEYS if name in output}
        if "pixel_attention_mask" in pixels:  # tiles, whose first axis is that of the batch
            return {name: values[0] for name, values in pixels.items()}
        return pixels

    def collate(self, samples: list[Item], collator: Collator, padding: Padding) -> Item:
        backend, style = self.backend, collator.style
        if not isinstance(samples[0], Mapping):
            return collator(samples, padding, backend)
        pixels = [pixels_of(sample) for sample in samples]
        texts = [{k: v for k, v in sample.items() if k not in PIXEL_KEYS} for sample in samples]
        batch = collator(texts, padding, backend)
        if self.needed_keys:
            _refuse_unmet_needs(self.needed_keys, batch, style.isolated)
        if self.blank and not any(pixels):
            row = add_blank_slots(batch, self.blank, collator, padding, backend)
            pixels[row] = self.blank.pixels
        batch = finish(batch, style, backend) | join_pixels(pixels, style.varlen, backend)
        if self.default_keys:
            batch |= self.default_keys.of(batch, backend)
        return batch

    def check_slots(self, sample: Batch, pixels: Pixels, where: str) -> None:
        for prefix in sequence_prefixes(sample):
            slots = self.backend.numpy(sample[f"{prefix}input_ids"]) == self.token_id
            problem = mismatch(slots, pixels, self.slot_counter)
            if problem:
                raise DataError(
                    f"{where}: {problem}. Prepare and load with the model's own processor, at the "
                    "same settings, and with no transform that changes an image's shape."
                )


def _refuse_unmet_needs(needed: ImageKeys, batch: Batch, packed: bool) -> None:
    if packed and needed.token_types == "token_type_ids":
        raise UsageError(
            "Gemma 3 attends wrongly in packed rows with images. Load the documents unpacked. For "
            "another model with this image processor, load dataset.for_model(model)."
        )
    if needed.merge_size and any(name.endswith("position_ids") for name in batch):
        raise UsageError(
            "These batches have position_ids, and most models of this image processor need "
            "M-RoPE's in their place. Load dataset.for_model(model), which gives each its own."
        )


def file_within(path: str, folder: str) -> str:
    if not PurePath(path).is_relative_to(folder):
        raise ValueError(f"its path leads out of {folder}")
    if not os.path.isfile(path):
        raise ValueError(f"there is no such file in {folder}")
    return path


def image_folder(store: Source, folder: Location | None, keyword: str) -> str | None:
    if store.schema.images != "paths":
        return None
    if folder is None:
        raise UsageError(f"{store.path} keeps its images as paths. Give their folder as {keyword}.")
    path = os.path.realpath(os.path.expanduser(folder))
    if not os.path.isdir(path):
        raise UsageError(f"{keyword} is {os.fspath(folder)!r}, which is not a local folder.")
    return path


def token_of(store: Source, given: int | None) -> int | None:
    """Return the id of the image token. Only Model Zoo's slots can be filled with another."""
    stored: int | None = store.schema.details.get("image_token_id")
    if given is None or not store.schema.images:
        return stored
    if not is_model_zoo(store.schema) and given != stored:
        raise UsageError(f"The image token of {store.path} is {stored}, not {given}.")
    return integer("image_token_id", given, 0)


def choose(
    store: Source,
    processor: Any,
    transforms: Sequence[Spec] | None,
    folder: Location | None,
    blank: bool,
    token_id: int | None,
    backend: Backend,
) -> ImageLoader | None:
    """Return how a dataset with these keywords loads images, or None if it loads none."""
    schema, layout = store.schema, store.layout
    steps = parse([] if transforms is None else transforms, processor is None)
    if not schema.images or processor is False:
        if blank:
            raise UsageError(
                f"blank_image needs images to copy its shape from, and none is loaded from "
                f"{store.path}. In a Mixture, give it to a source that has some."
            )
        return None
    if processor is None and transforms is None:
        raise UsageError(
            f"{store.path} has images, and a model would train without them. Give "
            "image_processor= or image_transforms=; for the text alone, image_processor=False."
        )
    if is_model_zoo(schema) and SLOTS not in schema.details["features"]:
        raise UsageError(f"{store.path} has no {SLOTS} to say where its images go.")
    if token_id is None:
        raise UsageError(f"{store.path} does not name its image token. Pass image_token_id=.")
    if blank and layout.open_ended:
        raise UsageError("A model would generate from the slots of blank_image. Leave it out.")
    loader = ImageLoader(steps, image_folder(store, folder, "image_dir"), backend)
    if processor is not None:
        loader = _with_processor(loader, _loaded(processor), token_id)
    if blank:
        loader = replace(loader, blank=_blank(store, loader, token_id))
    return loader


def _loaded(processor: Any) -> Any:
    if isinstance(processor, str | os.PathLike):
        from transformers import AutoImageProcessor

        try:
            name = os.path.expanduser(processor)
            return AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        except Exception as error:  # the hub, the network and each class raise their own kinds
            reason = first_line(error)
            raise UsageError(f"Cannot load the image processor {processor}: {reason}.") from None
    if not callable(processor):
        raise UsageError(
            f"image_processor is transformers' own, or its name, not {processor!r:.60}."
        )
    return processor


def _with_processor(loader: ImageLoader, processor: Any, token_id: int) -> ImageLoader:
    image_processor = getattr(processor, "image_processor", processor)
    kind = type(image_processor).__name__
    needed, counter = None, None  # slots can be counted only where the processor says how
    if kind.startswith("Qwen2VL"):
        needed = ImageKeys(token_id, "mm_token_type_ids", image_processor.merge_size)
        counter = partial(per_grid, image_processor.merge_size)
    elif kind.startswith("Gemma3"):
        needed = ImageKeys(token_id, "token_type_ids")
    elif kind.startswith(("Idefics3", "SmolVLM")) and hasattr(processor, "image_seq_len"):
        counter = partial(per_tile, processor.image_seq_len)
    # M-RoPE is left to for_model, since models without it use this image processor too.
    default = replace(needed, merge_size=None) if needed else None
    return replace(
        loader,
        processor=image_processor,
        options=dict(getattr(processor, "images_kwargs", None) or {}),  # a whole processor's own
        token_id=token_id,
        slot_counter=counter,
        needed_keys=needed if loader.backend.name == "pt" else None,  # as transformers' do
        default_keys=default,
    )


def smallest_image_row(store: Source, token_id: int, limit: int) -> tuple[int, int] | None:
    """Return an early row that has images but few slots, and the number of its slots."""
    stop = min(limit, len(store))
    for start in range(0, stop, _SCAN_ROWS):
        rows = np.arange(start, min(start + _SCAN_ROWS, stop))
        tokens = store.read(rows, Fields(image_token=token_id)).sequences[0]
        slots = tokens.each(tokens.ids == token_id)
        counts = [(count, row) for row, count in zip(rows.tolist(), slots, strict=True) if count]
        if counts:
            count, row = min(counts)
            return row, int(count)
    return None


def _blank(store: Source, loader: ImageLoader, token_id: int) -> Blank:
    """Blacken a row's images: only a row tells how many slots go with an image of some size."""
    smallest = smallest_image_row(store, token_id, limit=len(store))
    if smallest is None:
        raise UsageError(
            f"blank_image needs an image to copy its shape from. {store.path} has none."
        )
    row, slots = smallest
    where = f"{store.path}, row {row}"
    [stored] = store.read(np.array([row]), Fields(tokens=False, images=True)).images
    black = [Image.new("RGB", loader.decoded(image, where).size) for image in stored]
    pixels = loader.pixels(black, np.random.default_rng(0), where)
    tokenizer = store.schema.tokenizer
    pad_id = tokenizer.pad_id if tokenizer else int(token_id == 0)
    return Blank(pixels, slots, token_id, pad_id)
