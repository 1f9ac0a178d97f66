"""Choose the radius within which two images are near copies, so that a user's own images are not."""

import numpy as np

from steadygaze.imaging.decode import Pixels
from steadygaze.memory.index import Index, Places
from steadygaze.memory.recent import CROWD, CROWD_REACH
from steadygaze.memory.sketch import Sketcher

DEFAULT_RADIUS = 0.18
"""For ordinary photos. It is a share of a sketch's bits, and stands for a correlation of 0.84."""
SMALLEST_RADIUS = 0.02
MOST_IMAGES = 2000
DUPLICATED_SHARE = 0.1
"""Up to this share of the images may be near copies by accident."""
MARGIN = 0.6
"""A service remembers far more images than a calibration has, and so finds nearer ones."""


def _nearest(index: Index, bits: bytes, others: Places) -> float:
    """The distance to another image, or to the centre of a crowd of them if that is less."""
    distances = index.distances(bits, others)
    crowd = others[distances <= CROWD_REACH * DEFAULT_RADIUS]
    return min(float(distances.min()), index.distance_to_majority(bits, crowd) if len(crowd) >= CROWD else 1)


def radius_for(images: Pixels) -> float:
    """0 if the images are so alike that a search could not be told from them."""
    sketcher, chosen = Sketcher(b""), images[:MOST_IMAGES]
    sketches, index = [sketcher.sketch(pixels).bits for pixels in chosen], Index(len(chosen))
    index.put(0, b"".join(sketches))
    nearest = [_nearest(index, bits, np.delete(np.arange(len(chosen)), own)) for own, bits in enumerate(sketches)]
    radius = min(DEFAULT_RADIUS, round(MARGIN * float(np.quantile(nearest, DUPLICATED_SHARE)), 3))
    return radius if radius >= SMALLEST_RADIUS else 0


def describe_radius(radius: float) -> str:
    if not radius:
        return "These images are too alike to tell a search from them, so this bundle will keep no memory."
    narrower = f", which is less than the usual {DEFAULT_RADIUS}, because these images are alike" * (
        radius < DEFAULT_RADIUS
    )
    return f"The memory's radius is {radius:g}{narrower}."
