"""Make a network's square input from an upright picture, by its `InputRule`."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadygaze.manifest import InputRule

Pixels = NDArray[np.uint8]
"""sRGB, (H, W, 3), or (N, H, W, 3) for several images."""
Region = tuple[float, float, float, float]
"""Left, top, width and height."""


def shifted(region: Region, rule: InputRule, shift: tuple[int, int]) -> Region:
    """Only a crop can move along a picture. The other rules show all of it anyway."""
    left, top, across, down = region
    return (left + shift[0], top + shift[1], across, down) if rule.fit == "crop" else region


def seen_region(size: tuple[int, int], rule: InputRule) -> Region:
    """The part of a picture of `size` that the square shows. With padding, it reaches beyond the picture."""
    width, height = size
    if size == (rule.size, rule.size):
        return 0, 0, width, height
    if rule.fit == "crop" and not rule.scaled_side:
        side = max(1, round(min(size) * rule.crop_fraction))
        return (width - side) // 2, (height - side) // 2, side, side
    side = rule.scaled_side or round(rule.size / rule.crop_fraction)
    spans = []
    for length in size:
        fits = {"crop": side * length // min(size), "squash": side, "pad": round(side * length / max(size))}
        scaled = max(1, fits[rule.fit])
        start = round((scaled - rule.size) / 2) if scaled > rule.size else -((rule.size - scaled) // 2)
        spans.append((start * length / scaled, rule.size * length / scaled))
    (left, across), (top, down) = spans
    return left, top, across, down


def square_of(image: Image.Image, size: tuple[int, int], rule: InputRule, shift: tuple[int, int] = (0, 0)) -> Pixels:
    """`image` may be a reduced copy of the picture, whose own size is `size`."""
    left, top, across, down = shifted(seen_region(size, rule), rule, shift)
    edges = np.clip([[left, top], [left + across, top + down]], 0, size)
    start, end = ((edges - (left, top)) * rule.size / (across, down)).round().astype(int)
    box = tuple((edges * image.size / size).ravel().tolist())
    inside = image.resize(tuple((end - start).tolist()), Image.Resampling[rule.interpolation.upper()], box)
    if inside.size == (rule.size, rule.size):
        return np.asarray(inside)
    square = Image.new("RGB", (rule.size, rule.size), rule.pad_colour or 0)
    square.paste(inside, tuple(start.tolist()))
    return np.asarray(square)


def inputs_of(squares: Pixels, second: InputRule | None) -> tuple[Pixels, ...]:
    """A graph's inputs, for uploads that already have the sentinel's size."""
    if second is None:
        return (squares,)
    return squares, np.stack([square_of(image, image.size, second) for image in map(Image.fromarray, squares)])
