"""Get the bytes of a record's image, from a file or from the record itself, and check them."""

import base64
import binascii
import io
import os
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NamedTuple

from h5store.errors import RecordError
from h5store.format.attachments import open_image, upright_8_bit
from h5store.urls import is_url, redact

Size = tuple[int, int]  # width and height

_MAX_BYTES = 256 << 20
_MAX_PIXELS = 89_000_000  # past this, Pillow suspects a decompression bomb
_ORIENTATION_TAG = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)


class CheckedImage(NamedTuple):
    stored: bytes  # the encoded image, or its path
    size: Size


@dataclass(frozen=True)
class ImageReader:
    folder: str
    as_paths: bool
    confined: bool  # no path may lead out of the folder

    def check(self, image: object) -> CheckedImage:
        image = image_source(image)
        if isinstance(image, str | os.PathLike) and not str(image).startswith("data:"):
            path, data = self._read(os.fspath(image))
            size = _decoded_size(data, f"the image {image}")
            return CheckedImage(path.encode() if self.as_paths else data, size)
        if self.as_paths:
            raise RecordError("an image is in the record, so it has no path to keep", "bad image")
        data = _inline_bytes(image)
        return CheckedImage(data, _decoded_size(data, "an image"))

    def content(self, name: str) -> bytes:
        """Return the file that a text names, or nothing if it names none that may be read."""
        try:
            return self._read(name)[1]
        except RecordError:
            return b""

    def _is_outside(self, path: str) -> bool:
        if self.confined and not PurePath(path).is_relative_to(self.folder):
            return True
        if not self.as_paths:
            return False
        # The loader will follow links, and holds them to the folder too.
        return not PurePath(os.path.realpath(path)).is_relative_to(os.path.realpath(self.folder))

    def _read(self, name: str) -> tuple[str, bytes]:
        """Return the path within the folder, and the file's content."""
        name = name.removeprefix("file://")
        if is_url(name):
            raise RecordError(f"the image {redact(name)} is a URL; download it first", "bad image")
        path = os.path.normpath(os.path.join(self.folder, name))
        try:
            if self._is_outside(path):
                message = f"the image {name} lies outside {self.folder} (see --image-dir)"
                raise RecordError(message, "image outside the folder")
            if not os.path.isfile(path):
                message = f"there is no image {name} in {self.folder} (see --image-dir)"
                raise RecordError(message, "missing image")
            with open(path, "rb") as file:
                data = file.read(min(os.path.getsize(path), _MAX_BYTES) + 1)
            relative = PurePath(os.path.relpath(path, self.folder)).as_posix()
            relative.encode()  # fails for a name that is not valid Unicode
        except (OSError, ValueError) as error:
            raise RecordError(f"cannot read the image {name!r}: {error}", "bad image") from None
        return relative, data


def image_source(image: object) -> object:
    """Return the path, bytes or PIL image inside a data set's cell or a part of a message."""
    while isinstance(image, dict):
        keys = ("bytes", "path", "image", "image_url", "url")
        image = next((image[key] for key in keys if image.get(key)), None)
    return image


def _inline_bytes(image: Any) -> bytes:
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    if isinstance(image, str):
        try:
            return base64.b64decode(image.partition(",")[2])
        except (binascii.Error, ValueError) as error:
            raise RecordError(f"an image's data URL is broken: {error}", "bad image") from None
    if not hasattr(image, "getpalette"):
        raise RecordError(f"an image is {image!r:.60}, not a path, bytes or PIL image", "bad image")
    encoded = io.BytesIO()
    try:
        upright_8_bit(image).save(encoded, "PNG")
    except (OSError, ValueError) as error:
        raise RecordError(f"an image is cut or damaged: {error}", "bad image") from None
    return encoded.getvalue()


def _decoded_size(data: bytes, name: str) -> Size:
    """Decode an image to its end, and return the size that the loader will give it."""
    from PIL import Image, UnidentifiedImageError

    if len(data) > _MAX_BYTES:
        raise RecordError(f"{name} is larger than {_MAX_BYTES >> 20} MB", "image too large")
    try:
        image = open_image(io.BytesIO(data))
        width, height = image.size
        if width * height > _MAX_PIXELS:
            raise Image.DecompressionBombError
        is_reduced = image.draft(None, (1, 1))  # a JPEG is read whole, at an eighth of the size
        image.load()
        if not is_reduced:  # Pillow turns a TIFF as it loads it, and then drops the tag
            width, height = image.size
        is_turned = image.getexif().get(_ORIENTATION_TAG) in _QUARTER_TURNS
    except Image.DecompressionBombError:
        raise RecordError(f"{name} has over {_MAX_PIXELS:,} pixels", "image too large") from None
    except UnidentifiedImageError:
        raise RecordError(f"{name} is in no known image format", "bad image") from None
    except Exception as error:  # Pillow's decoders raise all kinds
        raise RecordError(f"{name} is cut or damaged: {error}", "bad image") from None
    return (height, width) if is_turned else (width, height)
