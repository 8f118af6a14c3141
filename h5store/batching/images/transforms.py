"""Image transforms given as plain data, with torchvision's meanings but without torchvision."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from PIL import Image
from pydantic import PositiveFloat, PositiveInt

from h5store.batching.backend import Backend, seeded
from h5store.core.schema import Model
from h5store.errors import UsageError
from h5store.validation import explain, suggest

AnyImage = Any  # one of Pillow's, or after to_tensor, an array of [channels, height, width]
Rng = np.random.Generator
Spec = Mapping[str, Any] | Callable[[Any], Any]  # a transform as the user gives it
Transform = Callable[[AnyImage, Rng, Backend], AnyImage]
Size = PositiveInt | tuple[PositiveInt] | tuple[PositiveInt, PositiveInt]  # height, then width
Interpolation = Literal[
    "nearest", "nearest-exact", "bilinear", "bicubic", "box", "hamming", "lanczos"
]

_EXAMPLE = '{"name": "resize", "size": [336, 336]}'


@dataclass(frozen=True)
class UsersFunction:
    """A function of an image. Its randomness repeats if it comes from a global generator."""

    function: Callable[[Any], Any]

    def __call__(self, image: AnyImage, rng: Rng, backend: Backend) -> AnyImage:
        with seeded(int(rng.integers(2**32))):
            result = self.function(image)
        if result is None:
            raise ValueError(f"{self.function!r:.60} returned None instead of the image")
        return result


class Step(Model, frozen=True):
    def __call__(self, image: Any, rng: Rng, backend: Backend) -> AnyImage:
        raise NotImplementedError


class ExpandToSquare(Step, frozen=True):
    """Centre the image on a square. A colour is in bytes, or in fractions as a mean often is."""

    background_color: tuple[Annotated[float, pydantic.Field(ge=0, le=255)], ...] = pydantic.Field(
        (0, 0, 0), min_length=3, max_length=3
    )

    def __call__(self, image: Image.Image, rng: Rng, backend: Backend) -> AnyImage:
        scale = 255 if any(0 < part < 1 for part in self.background_color) else 1
        color, side = tuple(int(part * scale) for part in self.background_color), max(image.size)
        square = Image.new("RGB", (side, side), color).convert(image.mode)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        return square


class _Resampling(Step, frozen=True):
    size: Size
    interpolation: Interpolation = "bilinear"
    antialias: bool | None = True  # for tensors; Pillow always does

    def _resized(self, image: AnyImage, size: tuple[int, int], backend: Backend) -> AnyImage:
        mode = self.interpolation
        if isinstance(image, Image.Image):
            return image.resize(size[::-1], Image.Resampling[mode.split("-")[0].upper()])
        return backend.resize(image, size, mode, bool(self.antialias))


class Resize(_Resampling, frozen=True):
    max_size: PositiveInt | None = None

    def __call__(self, image: AnyImage, rng: Rng, backend: Backend) -> AnyImage:
        if isinstance(self.size, tuple) and len(self.size) == 2:
            return self._resized(image, self.size, backend)
        height, width = _sides(image)
        short = _pair(self.size)[0]
        long = int(short * max(height, width) / min(height, width))
        if self.max_size and long > self.max_size:
            short, long = int(self.max_size * short / long), self.max_size
        size = (long, short) if width <= height else (short, long)
        return self._resized(image, size, backend)


class CenterCrop(Step, frozen=True):
    size: Size

    def __call__(self, image: AnyImage, rng: Rng, backend: Backend) -> AnyImage:
        top, left = map(_margin, _sides(image), _pair(self.size))
        return _cropped(image, (top, left, *_pair(self.size)), backend)


class RandomResizedCrop(_Resampling, frozen=True):
    scale: tuple[PositiveFloat, PositiveFloat] = (0.08, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)

    @pydantic.model_validator(mode="after")
    def _rising(self) -> Self:
        if self.scale[0] > self.scale[1] or self.ratio[0] > self.ratio[1]:
            raise ValueError("scale and ratio are each [least, most]")
        return self

    def __call__(self, image: AnyImage, rng: Rng, backend: Backend) -> AnyImage:
        cropped = _cropped(image, self._box(*_sides(image), rng), backend)
        return self._resized(cropped, _pair(self.size), backend)

    def _box(self, height: int, width: int, rng: Rng) -> tuple[int, int, int, int]:
        for _ in range(10):
            area = height * width * rng.uniform(*self.scale)
            ratio = math.exp(rng.uniform(math.log(self.ratio[0]), math.log(self.ratio[1])))
            tall, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < tall <= height and 0 < wide <= width:
                top, left = rng.integers([height - tall + 1, width - wide + 1]).tolist()
                return top, left, tall, wide
        tall = max(1, min(height, round(width / self.ratio[0])))
        wide = max(1, min(width, round(height * self.ratio[1])))
        return (height - tall) // 2, (width - wide) // 2, tall, wide


class RandomHorizontalFlip(Step, frozen=True):
    p: Annotated[float, pydantic.Field(ge=0, le=1)] = 0.5

    def __call__(self, image: AnyImage, rng: Rng, backend: Backend) -> AnyImage:
        if rng.random() >= self.p:
            return image
        if isinstance(image, Image.Image):
            return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return image[..., list(reversed(range(image.shape[-1])))]


class Grayscale(Step, frozen=True):
    num_output_channels: Literal[1, 3] = 1

    def __call__(self, image: Image.Image, rng: Rng, backend: Backend) -> AnyImage:
        return image.convert("L").convert("L" if self.num_output_channels == 1 else "RGB")


class ToTensor(Step, frozen=True):
    def __call__(self, image: Image.Image, rng: Rng, backend: Backend) -> AnyImage:
        pixels = np.asarray(image)
        if pixels.dtype != np.uint8:
            raise ValueError(f"to_tensor takes an image of bytes, not {pixels.dtype} values")
        channels = np.atleast_3d(pixels).transpose(2, 0, 1)
        return backend.array(channels.astype(np.float32, order="C") / 255)


class Normalize(Step, frozen=True):
    mean: float | tuple[float] | tuple[float, float, float]
    std: PositiveFloat | tuple[PositiveFloat] | tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    inplace: bool = False

    def __call__(self, image: AnyImage, rng: Rng, backend: Backend) -> AnyImage:
        image -= _per_channel(self.mean, image, backend)
        image /= _per_channel(self.std, image, backend)
        return image


class ToDtype(Step, frozen=True):
    dtype: Literal["float16", "bfloat16", "float32", "float64"] = pydantic.Field(
        "float32", validation_alias=pydantic.AliasChoices("dtype", "mp_type")
    )
    scale: bool = False  # changes nothing between floating-point types

    @pydantic.field_validator("dtype", mode="before")
    @classmethod
    def _named(cls, dtype: Any) -> str:
        return str(dtype).removeprefix("torch.")

    def __call__(self, image: AnyImage, rng: Rng, backend: Backend) -> AnyImage:
        return backend.cast(image, self.dtype)


# Each step, and whether it must come after to_tensor (True), before it (False) or anywhere.
_STEPS: dict[str, tuple[type[Step], bool | None]] = {
    "center_crop": (CenterCrop, None),
    "expand_to_square": (ExpandToSquare, False),
    "grayscale": (Grayscale, False),
    "normalize": (Normalize, True),
    "random_horizontal_flip": (RandomHorizontalFlip, None),
    "random_resized_crop": (RandomResizedCrop, None),
    "resize": (Resize, None),
    "to_dtype": (ToDtype, True),
    "to_tensor": (ToTensor, False),
}


def parse(specs: Sequence[Spec], to_tensor: bool) -> tuple[Transform, ...]:
    """Return steps that end in a tensor, or else in an image for a processor."""
    if not isinstance(specs, list | tuple):
        raise UsageError(f"Image transforms are a list such as [{_EXAMPLE}], not {specs!r:.60}.")
    steps: list[Transform] = []
    is_tensor: bool | None = False  # None after a function, which may return either
    for spec in specs:
        if callable(spec):
            steps.append(UsersFunction(spec))
            is_tensor = None
            continue
        step = _step(spec, to_tensor, is_tensor)
        steps.append(step)
        if isinstance(step, ToTensor):
            is_tensor = True
    if to_tensor and not is_tensor:
        steps.append(_as_tensor)
    return tuple(steps)


def _step(spec: Any, to_tensor: bool, is_tensor: bool | None) -> Step:
    if not isinstance(spec, Mapping):
        raise UsageError(
            f"Image transforms are a list such as [{_EXAMPLE}], which may also hold functions, "
            f"but not {spec!r:.60}."
        )
    name = str(spec.get("name")).lower()
    if name not in _STEPS:
        raise UsageError(
            f"There is no image transform {name!r}{suggest(name, _STEPS)}. "
            f"The known ones are {', '.join(_STEPS)}. For any other, put a function of an image "
            "in the list, such as one of torchvision's transforms."
        )
    kind, takes_tensor = _STEPS[name]
    if not to_tensor and (takes_tensor or kind is ToTensor):
        raise UsageError(f"An image processor takes images, not tensors, so leave {name} out.")
    if None not in (takes_tensor, is_tensor) and takes_tensor != is_tensor:
        raise UsageError(f"{name} must come {'after' if takes_tensor else 'before'} to_tensor.")
    try:
        return kind.model_validate({key: value for key, value in spec.items() if key != "name"})
    except pydantic.ValidationError as error:
        raise UsageError(f"The transform {name}: {explain(error, kind.model_fields)}.") from None


def _as_tensor(image: AnyImage, rng: Rng, backend: Backend) -> AnyImage:
    if isinstance(image, Image.Image):
        return ToTensor()(image, rng, backend)
    return image


def _pair(size: int | tuple[int, ...]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def _margin(side: int, wanted: int) -> int:
    """Return where a centred crop starts. It is negative if the image is too small."""
    if side >= wanted:
        return round((side - wanted) / 2)
    return -((wanted - side) // 2)


def _sides(image: AnyImage) -> tuple[int, int]:
    if isinstance(image, Image.Image):
        return image.height, image.width
    return image.shape[1], image.shape[2]


def _per_channel(values: float | tuple[float, ...], like: AnyImage, backend: Backend) -> AnyImage:
    numbers = np.array(values, np.float64).reshape(-1, 1, 1)
    array = backend.full(like, numbers.shape, 0)
    array[:] = backend.array(numbers)
    return array


def _cropped(image: AnyImage, box: tuple[int, int, int, int], backend: Backend) -> AnyImage:
    """What lies outside the image is black."""
    top, left, height, width = box
    if isinstance(image, Image.Image):
        return image.crop((left, top, left + width, top + height))
    inside = image[:, max(top, 0) : top + height, max(left, 0) : left + width]
    cropped = backend.full(image, (len(image), height, width), 0)
    row, column = max(-top, 0), max(-left, 0)
    cropped[:, row : row + inside.shape[1], column : column + inside.shape[2]] = inside
    return cropped
