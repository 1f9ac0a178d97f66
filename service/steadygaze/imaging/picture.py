"""An upload as a model sees it: one square, or several parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from steadygaze.imaging.framing import Pixels, seen_region, shifted, square_of
from steadygaze.imaging.parts import covered, tile_shifts
from steadygaze.manifest import Arrival, InputRule

PREVIEW_SIDE = 512


@dataclass(frozen=True)
class Picture:
    pixels: Pixels
    size: tuple[int, int]
    """Width and height of the upright file."""
    region: tuple[int, int, int, int]
    """Left, top, width and height of the part of it that `pixels` shows."""
    preview: Image.Image
    """A reduced copy of the whole upright picture, to draw the heatmap on."""
    second: "Picture | None" = None
    """The same upload as the members see it, if they have an input rule of their own."""
    frame: int | None = None
    """Its number from 0, if the file has several frames or pages."""
    share: float = 1
    """How much of the upload it stands for, in area and time."""

    @property
    def inputs(self) -> tuple[Pixels, ...]:
        return (self.pixels, self.second.pixels) if self.second else (self.pixels,)

    @property
    def deciding(self) -> "Picture":
        """The upload as the networks that give the label see it. The answer's heatmap lies on its region."""
        return self.second or self

    @property
    def arrival(self) -> Arrival:
        return "native" if self.size == self.pixels.shape[:2] else "photo"


class Parts(NamedTuple):
    pictures: list[Picture]
    seen: float
    """The share of the upload, in area and time, that they show."""


def tiles_of(
    image: Image.Image, size: tuple[int, int], rules: Sequence[InputRule], most: int, frame: int | None, share: float
) -> list[Picture]:
    """Cut the model's squares out of `image`, a possibly reduced copy of an upright picture of `size`."""
    preview = image.reduce(factor) if (factor := max(image.size) // PREVIEW_SIDE) > 1 else image.copy()
    shifts = tile_shifts(size, most if any(rule.fit == "crop" for rule in rules) else 1)

    def tile(shift: tuple[int, int], rule: InputRule, second: Picture | None = None) -> Picture:
        native = size == (rule.size, rule.size) == image.size
        pixels = np.asarray(image) if native else square_of(image, size, rule, shift)
        left, top, width, height = map(round, shifted(seen_region(size, rule), rule, shift))
        return Picture(pixels, size, (left, top, width, height), preview, second, frame, share / len(shifts))

    return [tile(shift, rules[0], tile(shift, rules[1]) if len(rules) > 1 else None) for shift in shifts]


def area_seen(tiles: Sequence[Picture]) -> float:
    """The share of one frame that its tiles show to the networks that give the label."""
    regions, (width, height) = [tile.deciding.region for tile in tiles], tiles[0].size
    return covered([one[0::2] for one in regions], width) * covered([one[1::2] for one in regions], height)
