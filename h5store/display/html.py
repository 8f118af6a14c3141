"""HTML from the templates in this folder. Whatever they are given is text, and is escaped."""

import base64
import io
import os
from functools import cache
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from h5store.core.images import open_image, to_rgb
from h5store.display.text import harmless

if TYPE_CHECKING:
    from jinja2 import Environment

_THUMBNAIL = 320, 320


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    import jinja2  # reading a store never needs it

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: value if hasattr(value, "__html__") else harmless(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["number"] = lambda value: f"{value:,}" if isinstance(value, int) else value
    environment.filters["percent"] = "{:.1%}".format
    return environment


def thumbnail(image: bytes | str, folder: str | os.PathLike[str] | None) -> tuple[str, str]:
    """Return a caption, and if it can a new JPEG in base64, so no stored byte reaches a browser."""
    from PIL import Image

    name = image if isinstance(image, str) else f"{len(image):,} bytes"
    source: Path | io.BytesIO
    if isinstance(image, bytes):
        source = io.BytesIO(image)
    elif folder is None:
        return f"image {name} (pass --image-dir to see it)", ""
    elif os.path.isabs(image) or ".." in PurePath(image).parts:
        return f"image {name} (outside the image folder, so not shown)", ""
    else:
        source = Path(folder, image)
        if not os.path.isfile(source):
            return f"image {name} (not found in {folder})", ""
    jpeg = io.BytesIO()
    try:
        with open_image(source) as opened:
            about = f"{name}, {opened.width:,} × {opened.height:,}"
            opened.draft(None, _THUMBNAIL)  # a JPEG then decodes faster
            small = to_rgb(opened)
            small.thumbnail(_THUMBNAIL)
            small.save(jpeg, "JPEG")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return f"image {name} (cannot be decoded)", ""
    return about, base64.b64encode(jpeg.getvalue()).decode()
