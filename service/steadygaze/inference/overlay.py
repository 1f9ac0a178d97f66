"""Lay a heatmap on the upload."""

from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO

import numpy as np
from PIL import Image

from steadygaze.imaging.decode import Picture
from steadygaze.runtime.runners import Floats

# The colour map runs from dark to bright, so it can be read without seeing colour.
STOPS = np.array([(8, 4, 48), (104, 20, 124), (216, 56, 72), (252, 152, 16), (255, 248, 128)])
PALETTE = (
    np.stack([np.interp(np.arange(256), np.linspace(0, 255, len(STOPS)), channel) for channel in STOPS.T], axis=1)
    .astype(np.uint8)
    .tobytes()
)
OPACITY = 0.5
UNSEEN = (150, 150, 150)

Maps = Sequence[tuple[Picture, Floats]]
"""Tiles of one frame, each with its heatmap. Later ones lie on top."""


def fitted_size(picture: Picture, side: int) -> tuple[int, int]:
    """The picture's shape, with its longer side `side` pixels long."""
    width, height = (max(1, round(length * side / max(picture.size))) for length in picture.size)
    return width, height


def paint(maps: Maps, size: tuple[int, int]) -> Image.Image:
    """A sheet of the picture's shape, with each map on the region that the model saw, and grey elsewhere."""
    sheet = Image.new("RGB", size, UNSEEN)
    for picture, heatmap in maps:
        left, top, width, height = picture.region
        across, down = size[0] / picture.size[0], size[1] / picture.size[1]
        extent = (max(1, round(width * across)), max(1, round(height * down)))
        heat = Image.fromarray((heatmap * 255).round().astype(np.uint8)).resize(extent, Image.Resampling.BICUBIC)
        heat.putpalette(PALETTE)
        sheet.paste(heat, (int(left * across), int(top * down)))
    return sheet


def overlay(maps: Maps, side: int) -> Image.Image:
    """The whole upright upload, under its maps."""
    picture = maps[0][0]
    # A tiny upload is painted small and enlarged once, which is quicker and looks the same.
    canvas = picture.preview.resize(fitted_size(picture, min(side, max(32, *picture.size))), Image.Resampling.BILINEAR)
    blended = Image.blend(canvas, paint(maps, canvas.size), OPACITY)
    return blended.resize(fitted_size(picture, side), Image.Resampling.BILINEAR)


def data_url(image: Image.Image) -> str:
    return "data:image/jpeg;base64," + b64encode(jpeg(image)).decode()


def jpeg(image: Image.Image, quality: int = 80) -> bytes:
    """Encode as JPEG, which takes a hundredth of the time of PNG. The upload's metadata is left behind."""
    file = BytesIO()
    image.save(file, "JPEG", quality=quality, comment=b"", xmp=b"")
    return file.getvalue()
