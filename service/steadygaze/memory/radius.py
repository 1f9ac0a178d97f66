"""Choose the radius within which two images are near copies, so that a user's own images are not."""

from collections.abc import Sequence

import numpy as np

from steadygaze.imaging.decode import Pixels
from steadygaze.memory.index import Index, Places
from steadygaze.memory.recent import CROWD, CROWD_REACH, LATEST_REACH, same_tint
from steadygaze.memory.sketch import Sketch, Sketcher

DEFAULT_RADIUS = 0.18
"""For ordinary photos. It is a share of a sketch's bits, and stands for a correlation of 0.84."""
SMALLEST_RADIUS = 0.02
MOST_IMAGES = 2000
DUPLICATED_SHARE = 0.1
"""Up to this share of the images may be near copies by accident."""
MARGIN = 0.6
"""A service remembers far more images than a calibration has, and so finds nearer ones."""
LATEST = 32
"""So many of the images before a faint one stand for a service's latest uploads."""


def _nearest(index: Index, bits: bytes, others: Places) -> float:
    """The distance to another image, or to the centre of a crowd of them if that is less."""
    distances = index.distances(bits, others)
    crowd = others[distances <= CROWD_REACH * DEFAULT_RADIUS]
    return min(float(distances.min()), index.distance_to_majority(bits, crowd) if len(crowd) >= CROWD else 1)


def _nearest_faint(index: Index, sketches: Sequence[Sketch], own: int) -> float:
    """The distance to one of the images just before, if both are faint and of one tint."""
    sketch = sketches[own]
    faint = [place for place in range(max(0, own - LATEST), own) if sketches[place].tint]
    if not (sketch.tint and faint):
        return 1
    tints = np.array([list(sketches[place].tint) for place in faint], np.uint8).T
    alike = np.array(faint, np.intp)[same_tint(tints, sketch.tint)]
    return float(index.distances(sketch.bits, alike).min(initial=1))


def radius_for(images: Pixels) -> float:
    """0 if the images are so alike that a search could not be told from them."""
    sketcher, chosen = Sketcher(b""), images[:MOST_IMAGES]
    sketches, index = [sketcher.sketch(pixels) for pixels in chosen], Index(len(chosen))
    index.put(0, b"".join(sketch.bits for sketch in sketches))
    widest = [
        min(
            MARGIN * _nearest(index, sketch.bits, np.delete(np.arange(len(chosen)), own)),
            _nearest_faint(index, sketches, own) / LATEST_REACH,
        )
        for own, sketch in enumerate(sketches)
    ]
    radius = min(DEFAULT_RADIUS, round(float(np.quantile(widest, DUPLICATED_SHARE)), 3))
    return radius if radius >= SMALLEST_RADIUS else 0


def describe_radius(radius: float) -> str:
    if not radius:
        return "These images are too alike to tell a search from them, so this bundle will keep no memory."
    narrower = f", which is less than the usual {DEFAULT_RADIUS}, because these images are alike" * (
        radius < DEFAULT_RADIUS
    )
    return f"The memory's radius is {radius:g}{narrower}."
