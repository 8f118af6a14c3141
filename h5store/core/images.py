"""Open images safely, and show them as a viewer does."""

from os import PathLike
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from PIL.Image import Image as PILImage
    from PIL.ImageFile import ImageFile

# Pillow's names for those that are opened. Others, such as EPS, can run programs.
_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")


def open_image(source: str | PathLike[str] | IO[bytes]) -> "ImageFile":
    """Open an image, if it is in one of the formats that are safe to decode."""
    from PIL import Image

    Image.init()
    return Image.open(source, formats=[name for name in _FORMATS if name in Image.OPEN])


def _to_8_bit(image: "PILImage") -> "PILImage":
    """Scale a deep grey image, which Pillow's own conversion would clip to white or black."""
    import numpy as np
    from PIL import Image

    pixels = np.nan_to_num(np.asarray(image, np.float32))
    brightest = float(pixels.max(initial=0))
    if image.mode == "F" and brightest <= 1:
        white = 1.0
    elif image.mode.startswith("I;16") or brightest > 255:
        white = max(65535.0, brightest)
    else:  # 8-bit values in a wider type
        white = 255.0
    return Image.fromarray(np.rint(pixels.clip(0) * (255 / white)).astype(np.uint8))


def upright_8_bit(image: "PILImage") -> "PILImage":
    """Return an image turned as its EXIF tag says, in the mode L, RGB or RGBA."""
    from PIL import ImageOps

    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith(("I", "F")):
        return _to_8_bit(image)
    if image.has_transparency_data:
        return image.convert("RGBA")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def to_rgb(image: "PILImage", keep_alpha: bool = False) -> "PILImage":
    """Return an image as a viewer shows it: upright, and on white where it is transparent.

    With `keep_alpha`, a transparent image stays RGBA, for a processor with a rule of its own.
    """
    from PIL import Image

    image = upright_8_bit(image)
    if image.mode == "RGBA":
        if keep_alpha:
            return image
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")
