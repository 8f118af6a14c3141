import numpy as np
import pytest
import torch
from PIL import Image
from transformers import CLIPImageProcessorPil
from zoo import noise

from h5store import UsageError
from h5store.batching.images.transforms import parse
from h5store.loaders.backend import TORCH

TENSOR = {"name": "to_tensor"}


def applied(image, *specs, seed=0):
    rng = np.random.default_rng(seed)
    for step in parse(list(specs), to_tensor=True):
        image = step(image, rng, TORCH)
    return image


@pytest.mark.parametrize("size", [(50, 30), (30, 45), (8, 8)])
def test_clips_steps_give_clips_pixels(size):
    processor = CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size=24)
    steps = [
        {"name": "resize", "size": 24, "interpolation": "bicubic"},
        {"name": "center_crop", "size": 24},
        TENSOR,
        {"name": "normalize", "mean": processor.image_mean, "std": processor.image_std},
    ]
    [expected] = processor(noise(*size), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(applied(noise(*size), *steps), expected)


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        ({"name": "resize", "size": [5, 7]}, (3, 5, 7)),
        ({"name": "resize", "size": [10]}, (3, 10, 16)),
        ({"name": "resize", "size": 10, "max_size": 12}, (3, 7, 12)),
        ({"name": "center_crop", "size": [40, 6]}, (3, 40, 6)),
        ({"name": "random_resized_crop", "size": [4, 6]}, (3, 4, 6)),
        ({"name": "random_horizontal_flip", "p": 1}, (3, 30, 50)),
    ],
)
def test_geometry_is_the_same_on_images_and_on_tensors(step, shape):
    before, after = applied(noise(50, 30), step), applied(noise(50, 30), TENSOR, step)
    assert before.shape == shape
    torch.testing.assert_close(before, after, atol=0.01, rtol=0)


def test_a_centre_crop_rounds_and_pads_as_torchvision_does():
    line = Image.fromarray(np.arange(1, 6, dtype="u1")[None])
    crops = [applied(line, {"name": "center_crop", "size": [1, width]}) for width in (2, 4, 8)]
    found = [(crop * 255).round().flatten().tolist() for crop in crops]
    assert found == [[3, 4], [1, 2, 3, 4], [0, 1, 2, 3, 4, 5, 0, 0]]


@pytest.mark.parametrize("color", [[127, 51, 0], [0.5, 0.2, 0.0]])
def test_a_square_has_the_image_in_its_middle(color):
    square = applied(noise(5, 2), {"name": "expand_to_square", "background_color": color})
    assert torch.equal(square[:, 1:3], applied(noise(5, 2)))
    assert (square[:, [0, 3, 4]] * 255).round().flatten(1).unique(dim=1).T.tolist() == [
        [127, 51, 0]
    ]


def test_random_crops_keep_to_their_scale_and_ratio():
    x, y = np.meshgrid(np.arange(200, dtype="u1"), np.arange(100, dtype="u1"))
    image = Image.fromarray(np.dstack([x, y, x]))
    step = {"name": "random_resized_crop", "size": 200, "interpolation": "nearest"}
    corners = set()
    for seed in range(30):
        crop = (applied(image, step | {"scale": [0.1, 0.2]}, seed=seed) * 255).round()
        width, height, _ = (crop[:, -1, -1] - crop[:, 0, 0] + 1).tolist()
        assert 0.095 < width * height / 20_000 < 0.205 and 0.72 < width / height < 1.37
        corners.add(tuple(crop[:, 0, 0].tolist()))
    assert len(corners) > 25
    central = applied(image, step | {"scale": [1, 1], "ratio": [1, 1]}) * 255
    assert central[0, 0, [0, -1]].round().tolist() == [50, 149]


def test_flips_happen_at_their_rate():
    plain, step = applied(noise(4, 2)), {"name": "random_horizontal_flip", "p": 0.25}
    found = [applied(noise(4, 2), step, seed=seed) for seed in range(400)]
    flips = sum(torch.equal(one, plain.flip(-1)) for one in found)
    assert 70 < flips < 130 and flips + sum(torch.equal(one, plain) for one in found) == 400


@pytest.mark.parametrize("given", [{"dtype": torch.bfloat16}, {"mp_type": "bfloat16"}])
def test_the_type_and_the_channels_can_be_chosen(given):
    found = applied(noise(4, 2), {"name": "grayscale"}, TENSOR, {"name": "to_dtype"} | given)
    assert (found.dtype, found.shape) == (torch.bfloat16, (1, 2, 4))


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([{"name": "resise"}], "did you mean resize.*center_crop, expand_to_square"),
        ([{"name": "resize"}], "size is missing"),
        ([{"name": "resize", "size": 3, "interpolaton": "box"}], "did you mean interpolation"),
        ([{"name": "normalize", "mean": 0, "std": 1}], "after to_tensor"),
        ([TENSOR, {"name": "normalize", "mean": 0, "std": 0}], "std"),
        ([TENSOR, {"name": "expand_to_square"}], "before to_tensor"),
        (["resize"], "a list such as"),
    ],
)
def test_bad_lists_are_refused(specs, message):
    with pytest.raises(UsageError, match=message):
        parse(specs, to_tensor=True)
