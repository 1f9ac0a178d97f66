from io import BytesIO

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform
from torchvision import transforms

from pictures import cat, saved
from steadygaze.errors import ParameterError
from steadygaze.imaging.decode import decode
from steadygaze_training.importing.preprocessing import Preprocessing, measured

COLOURS = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.25, 0.3)}


def of_timm(**options):
    pipeline = create_transform(64, **COLOURS, **options)
    return lambda picture: pipeline(picture).numpy()


def of_transformers(processor):
    return lambda picture: processor(picture, return_tensors="pt").pixel_values[0].numpy()


PIPELINES = {
    "crop": of_timm(crop_pct=0.875, interpolation="bicubic"),
    "squash": of_timm(crop_pct=0.9, crop_mode="squash"),
    "pad": of_timm(crop_pct=1.0, crop_mode="border", interpolation="lanczos"),
    "ViT": of_transformers(transformers.ViTImageProcessor(size={"height": 64, "width": 64})),
    "ConvNeXt": of_transformers(transformers.ConvNextImageProcessor(size={"shortest_edge": 56})),
    "BGR": lambda picture: (np.asarray(picture.resize((64, 64)))[..., ::-1] - [104, 117, 124]).transpose(2, 0, 1),
}


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("size", [(240, 160), (90, 180)])
def test_the_measured_preprocessing_makes_the_service_feed_what_the_pipeline_does(name, size):
    rule, mean, std, bgr = measured(PIPELINES[name]).settled(name, "--")
    inputs = (decode(BytesIO(saved(cat(size))), rule).pixels / 255 - mean) / std
    expected = PIPELINES[name](cat(size)).transpose(1, 2, 0)[..., :: -1 if bgr else 1]
    assert bgr == (name == "BGR")
    assert np.abs(255 * (inputs - expected) * std).max() < 2.1


@given(st.integers(20, 200), st.integers(20, 200), st.integers(33, 48))
def test_a_crop_of_any_shape_is_torchvisions(width, height, scaled):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
    expected = transforms.CenterCrop(32)(transforms.Resize(scaled)(picture))
    pixels = decode(BytesIO(saved(picture)), Preprocessing(32, crop_fraction=32 / scaled).rule()).pixels
    assert picture.size == (32, 32) or np.abs(pixels.astype(int) - expected).max() <= 2


@given(st.integers(1, 3000), st.integers(1, 3), st.sampled_from(["crop", "squash", "pad"]), st.sampled_from([1, 0.8]))
def test_the_thinnest_pictures_give_a_square(width, height, fit, fraction):
    rule = Preprocessing(32, fit, crop_fraction=fraction).rule()
    pixels = decode(BytesIO(saved(Image.new("RGB", (width, height), "white"))), rule).pixels
    assert (pixels.shape, pixels.max()) == ((32, 32, 3), 255)


def test_what_cannot_be_measured_is_asked_for():
    found = measured(lambda picture: np.asarray(picture.crop((0, 0, 64, 64))).transpose(2, 0, 1) / 255)
    with pytest.raises(ParameterError, match=r"give --resize crop, squash or pad[^;]*$"):
        found.settled("it", "--")
