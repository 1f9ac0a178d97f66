from io import BytesIO

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pictures import saved
from steadygaze.imaging.decode import decode
from steadygaze.inference.overlay import overlay
from steadygaze.manifest import InputRule


def grey_picture(size, orientation=1):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return decode(BytesIO(saved(Image.new("L", size, 128), exif=tags)), InputRule(size=32))


@pytest.mark.parametrize(
    ("size", "orientation", "drawn", "hottest"),
    [
        ((32, 32), 1, (256, 256), (208, 48)),
        ((800, 400), 1, (256, 128), (64 + 104, 24)),
        ((800, 400), 6, (128, 256), (104, 64 + 24)),
    ],
)
def test_a_hot_cell_lands_on_its_part_of_the_upright_upload(size, orientation, drawn, hottest):
    heatmap = np.zeros((8, 8), np.float32)
    heatmap[1, 6] = 1
    image = overlay([(grey_picture(size, orientation), heatmap)], 256)
    green = np.asarray(image)[..., 1]
    down, across = np.nonzero(green >= green.max() - 10)
    assert image.size == drawn
    assert (across.mean() + 0.5, down.mean() + 0.5) == pytest.approx(hottest, abs=1.5)


def test_an_empty_map_is_cold_and_what_the_model_did_not_see_is_grey():
    image = overlay([(grey_picture((800, 400)), np.zeros((8, 8), np.float32))], 256)
    red, _, blue = image.getpixel((128, 64))
    assert red < blue < 128
    assert len(set(image.getpixel((20, 64)))) == 1


@given(st.tuples(*[st.integers(1, 40) | st.integers(1, 1500)] * 2))
def test_any_shape_of_upload_gets_an_overlay(size):
    assert max(overlay([(grey_picture(size), np.eye(8, dtype=np.float32))], 256).size) == 256
