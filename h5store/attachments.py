"""A row's images as one run of bytes: each is its size, as 8 little-endian bytes, then itself."""

from collections.abc import Iterable

# Pillow's names for those that are prepared and loaded. Others, such as EPS, can run programs.
IMAGE_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")


def join(items: Iterable[bytes]) -> bytes:
    return b"".join(len(item).to_bytes(8, "little") + item for item in items)


def split(data: bytes) -> list[bytes]:
    items, start = [], 0
    while start < len(data):
        stop = start + 8 + int.from_bytes(data[start : start + 8], "little")
        items.append(data[start + 8 : stop])
        start = stop
    return items
