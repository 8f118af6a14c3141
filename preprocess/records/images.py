"""Read and check each of a record's images, and give it its slots in the text."""

import base64
import io
import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from h5store.core.images import open_image, upright_8_bit
from h5store.errors import RecordError, UsageError, first_line
from h5store.preprocess.chat.turns import Message
from h5store.preprocess.records.cells import Values
from h5store.preprocess.settings import Settings
from h5store.preprocess.tokenize.encoding import Text
from h5store.preprocess.tokenize.tokenizer import Loaded, Pretrained, copy_of
from h5store.urls import is_url, redact

Size = tuple[int, int]  # width and height
Processor = Any  # transformers', whose attributes differ from model to model

_MAX_BYTES = 256 << 20
_MAX_PIXELS = 89_000_000  # past this, Pillow suspects a decompression bomb
_ORIENTATION_TAG = 0x0112
_QUARTER_TURNS = (5, 6, 7, 8)
TAG = "<image>"  # in the data, whatever the model's own token is

_PROBE_SIZES = ((64, 48), (300, 1500), (1100, 700))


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
        except ValueError as error:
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


class Slots(NamedTuple):
    """What stands for one image in the text, and how many image tokens that is."""

    text: str
    tokens: int


@dataclass(frozen=True)
class Images:
    """How a job handles images."""

    reader: ImageReader
    token: str
    token_id: int
    probed: tuple[Slots, ...]
    added: bool  # the tokenizer did not have the token
    processor: Processor = field(default=None, repr=False)  # only if slots depend on the size
    _by_size: dict[Size, Slots] = field(default_factory=dict, repr=False)

    def tagged(self, turns: list[Message], as_parts: bool) -> list[Message]:
        """Write the data's tags as the template wants them: as parts, or as the model's token."""
        tagged_turns = []
        for turn in turns:
            content = turn["content"]
            if isinstance(content, str):
                content = [{"type": "text", "text": content}]
            content = [new for part in content for new in self._split(part, as_parts)]
            if all(part["type"] == "text" for part in content):
                content = "".join(part["text"] for part in content)
            tagged_turns.append(turn | {"content": content})
        return tagged_turns

    def _split(self, part: Message, as_parts: bool) -> list[Message]:
        if part["type"] == "image":
            return [{"type": "image"}]
        if not as_parts or TAG not in part["text"]:
            return [{"type": "text", "text": part["text"].replace(TAG, self.token)}]
        texts = part["text"].split(TAG)
        parts: list[Message] = []
        for number, text in enumerate(texts):  # the template puts its own line break by an image
            if number > 0:
                parts.append({"type": "image"})
                text = text.removeprefix("\n")
            if number < len(texts) - 1:
                text = text.removesuffix("\n")
            if text:
                parts.append({"type": "text", "text": text})
        return parts

    def attach(self, text: Text, given: list[object]) -> tuple[Text, tuple[bytes, ...], int]:
        """Return the text with its slots, which are no targets; what to store; the slot count."""
        pieces = text.text.split(self.token)
        if len(pieces) - 1 != len(given):
            message = f"{len(pieces) - 1} image tags, but {len(given)} images"
            raise RecordError(message, "tags and images differ")
        images = [self.reader.check(image) for image in given]
        slots = [self._slots(image.size) for image in images]
        expanded = ""
        spans = []
        start = 0  # of the piece, in the text with one token for each image
        for piece, after in zip(pieces, [*slots, Slots("", 0)], strict=True):
            for first, last in text.spans or ():
                first, last = max(first - start, 0), min(last - start, len(piece))
                if first < last:
                    spans.append((len(expanded) + first, len(expanded) + last))
            expanded += piece + after.text
            start += len(piece) + len(self.token)
        stored = tuple(image.stored for image in images)
        return text._replace(text=expanded, spans=spans), stored, sum(one.tokens for one in slots)

    def _slots(self, size: Size) -> Slots:
        if self.processor is None:
            return self.probed[0]
        if size not in self._by_size:
            try:
                self._by_size[size], _ = _ask_processor(self.processor, self.token, size)
            except Exception as error:  # each processor has its own limits and exceptions
                message = f"the processor refuses an image of {size[0]} x {size[1]}: {error}"
                raise RecordError(message, "bad image") from None
        return self._by_size[size]


def listed(values: Values, turns: Sequence[Message] = ()) -> list[object]:
    """Return a record's images: those of its column, else those that its turns hold."""
    value = values.get("image")
    if value is None and not has_parts(turns):
        return []
    cells = value if isinstance(value, list | tuple) else [value]
    in_column = [image for image in cells if image is not None and image != ""]
    contents = (turn["content"] for turn in turns if isinstance(turn["content"], list))
    parts = [part for content in contents for part in content if part["type"] == "image"]
    in_turns = [image for image in map(image_source, parts) if image is not None]
    if in_column and in_turns and in_turns != list(map(image_source, in_column)):
        raise RecordError("its turns and its column name other images", "tags and images differ")
    return in_column or in_turns


def has_parts(turns: Sequence[Message]) -> bool:
    for turn in turns:  # noqa: SIM110, since a generator takes twice as long
        if isinstance(turn["content"], list):
            return True
    return False


def _ask_processor(processor: Processor, token: str, size: Size) -> tuple[Slots, int]:
    """Return what the processor makes of one tag, and the id that fills the slots."""
    from PIL import Image

    batch = processor(text=[token], images=[[Image.new("RGB", size)]], add_special_tokens=False)
    ids = [int(i) for i in batch["input_ids"][0]]
    slot_id = _slot_id(processor, ids)
    tokenizer = processor.tokenizer
    for text in ("".join(tokenizer.convert_ids_to_tokens(ids)), tokenizer.decode(ids)):
        if tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] == ids:
            return Slots(text, ids.count(slot_id)), slot_id
    raise ValueError("its image slots cannot be written as text")


def _slot_id(processor: Processor, ids: list[int]) -> int:
    """Return which of an image's ids the model replaces with pixels."""
    named = getattr(processor, "image_token_id", None)
    # Gemma 3's processor names the token before the slots, and its tokenizer the right one.
    if named is not None and named == getattr(processor.tokenizer, "boi_token_id", None):
        named = getattr(processor.tokenizer, "image_token_id", None)
    if named in ids:
        return int(named)
    return Counter(ids).most_common(1)[0][0]


def _load_processor(settings: Settings) -> Processor:
    from transformers import AutoProcessor

    name = settings.processor or settings.tokenizer
    advice = "Pass --processor with the model's name or folder, or --image-tokens N for each image."
    try:
        processor = AutoProcessor.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    except Exception as error:  # the hub, the network and each model raise their own kinds
        reason = first_line(error)
        raise UsageError(f"Cannot load the processor {name!r}: {reason}. {advice}") from None
    if not hasattr(processor, "image_processor") or not hasattr(processor, "tokenizer"):
        raise UsageError(f"The records have images, and {name} has no image processor. {advice}")
    return processor


def with_token(loaded: Loaded, token: str) -> Pretrained:
    """Return the tokenizer, or a copy that has the image token as well."""
    assert loaded is not None
    if token in loaded.get_added_vocab():
        return loaded
    larger = copy_of(loaded)
    larger.add_tokens([token], special_tokens=True)
    return larger


def set_up(
    settings: Settings, loaded: Loaded, folder: str, processor: Processor = None
) -> tuple[Images, str | dict[str, str] | None]:
    """Return how images are handled, and the processor's chat template if there is one.

    `processor` is one that the caller has loaded already.
    """
    if loaded is None:
        raise UsageError("The bytes tokenizer has no image token. Use the model's tokenizer.")
    if settings.processor and settings.image_tokens:
        raise UsageError("Give --processor or --image-tokens, not both.")
    folder = os.path.abspath(os.path.expanduser(settings.image_dir or folder))
    if not os.path.isdir(folder):
        raise UsageError(f"--image-dir {settings.image_dir} is not a local folder.")
    as_paths = settings.image_mode == "paths"
    reader = ImageReader(folder, as_paths, confined=as_paths or bool(settings.image_dir))
    if settings.image_tokens:
        token = settings.image_token or str(getattr(loaded, "image_token", None) or TAG)
        larger = with_token(loaded, token)
        slots = Slots(token * settings.image_tokens, settings.image_tokens)
        token_id = larger.get_added_vocab()[token]
        return Images(reader, token, token_id, (slots,), added=larger is not loaded), None
    if processor is None:
        processor = _load_processor(settings)
    if processor.tokenizer.get_vocab() != loaded.get_vocab():
        raise UsageError(f"{settings.processor} has another tokenizer. Give it as --tokenizer too.")
    token = settings.image_token or str(getattr(processor, "image_token", TAG))
    try:
        with warnings.catch_warnings(action="ignore"):
            answers = [_ask_processor(processor, token, size) for size in _PROBE_SIZES]
    except Exception as error:
        message = f"The processor fails on {token}: {error}. Pass --image-tokens N."
        raise UsageError(message) from None
    probed, ids = zip(*answers, strict=True)
    by_size = processor if len(set(probed)) > 1 else None
    images = Images(reader, token, ids[0], probed, added=False, processor=by_size)
    return images, processor.chat_template
