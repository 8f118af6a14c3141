"""Deep, transparent and turned images reach the model as a viewer shows them."""

import io

import numpy as np
import pytest
from made import GPT2, pretrained
from PIL import Image
from transformers import CLIPImageProcessorPil, Idefics3ImageProcessorPil

from h5store.core.images import open_image, to_rgb
from h5store.loaders import HDF5Dataset
from h5store.preprocess import prepare
from h5store.preprocess.records.images import ImageReader

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def encoded(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def loaded(source):
    """Return the size that prepare measures, and the image that the loader decodes."""
    checked = ImageReader(".", as_paths=False, confined=False).check(source)
    return checked.size, to_rgb(open_image(io.BytesIO(checked.stored)))


@pytest.mark.parametrize("kind", [None, "PNG", "TIFF", "PPM"])
def test_a_16_bit_image_is_scaled(kind):
    image = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    if kind == "PPM":
        image = image.convert("I")
    _, decoded = loaded(encoded(image, kind) if kind else image)
    assert np.asarray(decoded)[0].tolist() == [[0] * 3, [100] * 3, [255] * 3]


def test_a_float_image_is_scaled():
    _, decoded = loaded(encoded(Image.fromarray(np.array([[0, 0.2, 1]], np.float32)), "TIFF"))
    assert np.asarray(decoded)[0, :, 0].tolist() == [0, 51, 255]


def drawing(mode):
    pixels = np.zeros((8, 8, 4), np.uint8)
    pixels[:, :4, 3] = 255
    if mode != "P":
        return Image.fromarray(pixels).convert(mode)
    image = Image.fromarray(pixels[..., 3] // 255).convert("P")
    image.putpalette([0] * 6)
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_drawing_on_transparency_lies_on_white(mode):
    for source in (drawing(mode), encoded(drawing(mode))):
        assert np.asarray(loaded(source)[1])[0, :, 0].tolist() == [0] * 4 + [255] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "processor",
    [
        CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8),
        Idefics3ImageProcessorPil(
            size={"longest_edge": 8}, max_image_size={"longest_edge": 8}, do_image_splitting=False
        ),
    ],
    ids=["clip", "idefics3"],
)
def test_a_processor_treats_transparency_in_its_own_way(tmp_path, processor):
    records = [{"image": drawing("RGBA"), "caption": "A bar."}]
    prepare(records, tmp_path, tokenizer=pretrained(GPT2), image_tokens=2, seq_len=16)
    pixels = HDF5Dataset(tmp_path, image_processor=processor)[0]["pixel_values"]
    wanted = processor(images=[drawing("RGBA")], return_tensors="np")["pixel_values"]
    assert np.array_equal(np.ravel(pixels), np.ravel(wanted))


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
@pytest.mark.parametrize("kind", ["TIFF", "JPEG", "PNG", "WEBP"])
def test_a_turned_image_has_one_size(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    size, decoded = loaded(encoded(Image.new("RGB", (40, 16)), kind, exif=exif))
    assert size == decoded.size == ((16, 40) if orientation > 4 else (40, 16))
