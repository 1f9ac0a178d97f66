"""Choose the parts of an upload that the model sees: tiles along a long picture, and some frames of an animation."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

LONGEST_UNTILED = 1.85
"""The ratio of a picture's sides. Photos of 16:9 are within it."""
SLACK = 0.1
"""The share of a tile that a picture's length may exceed its tiles by."""
TILES_OF_A_FRAME = 3
"""The least that each frame of a long animation gets."""


def is_long(size: tuple[int, int]) -> bool:
    return max(size) > LONGEST_UNTILED * min(size)


def tile_shifts(size: tuple[int, int], most: int) -> list[tuple[int, int]]:
    """How far each square tile lies from the centre. Their number is odd, so a central subject stays whole."""
    if not is_long(size):
        return [(0, 0)]
    each_side = min(math.ceil(max(size) / min(size) - SLACK) // 2, (most - 1) // 2)
    reach = (max(size) - min(size)) // 2
    shifts = [round(reach * step / max(1, each_side)) for step in range(-each_side, each_side + 1)]
    return [(shift, 0) if size[0] > size[1] else (0, shift) for shift in shifts]


def covered(spans: Sequence[tuple[float, float]], length: int) -> float:
    """The share of `length` that lies in any of these spans, which are starts and extents in rising order."""
    total = end = 0.0
    for start, extent in spans:
        start, end = max(start, end), min(length, start + extent)
        total += end - start
    return total / length


def sample_frames(durations: Sequence[float], most: int, file: bytes) -> dict[int, float]:
    """At most that many frames, in order, each with the share of the time that it stands for.

    The first and the last are among them, because viewers rest on those. The others are on screen at one moment in each
    of equal stretches of the time. The file's hash picks the moments, so its author cannot put decoys at them.
    """
    if most == 1 or len(durations) == 1:
        return {0: 1}
    shares = np.divide(durations, sum(durations))
    if len(shares) <= most:
        return dict(enumerate(shares.tolist()))
    ends = {frame: float(shares[frame]) for frame in ((0, len(shares) - 1) if most > 2 else ())}
    shares[list(ends)], count = 0, most - len(ends)
    within = np.frombuffer(hashlib.shake_256(file).digest(4 * count), "<u4") / 2**32
    moments = (np.arange(count) + within) / count * shares.sum()
    hits = Counter(np.searchsorted(shares.cumsum(), moments, "right").clip(max=len(shares) - 1).tolist())
    return dict(sorted((ends | {frame: times / count * float(shares.sum()) for frame, times in hits.items()}).items()))
