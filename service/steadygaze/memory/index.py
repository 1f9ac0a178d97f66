"""A table of sketches, and the search for those near a new one.

A near copy differs from an image only in bits whose projections are close to zero. So the search first asks which
sketches share all of the image's surest bits. For that the table is also kept turned over, with one row for each bit,
and a search reads only a few of those rows.
"""

import math
from functools import lru_cache
from itertools import accumulate
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from steadygaze.memory.sketch import BITS, POSITION, SUREST, WORDS, Sketch

Places = NDArray[np.intp]
PAGE = 8192
"""The rows are cut into pages of this many sketches, so that a short table lies in one piece of memory."""
MOST_LOST = 0.005
"""The share of the sketches at the very edge of the radius that a search may miss."""
SHARES = np.full(WORDS, 1 / BITS, np.float32)
BIT_VALUES = np.packbits(np.eye(8, dtype=bool), 1)
IF_CLEAR = 255 * (1 - np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1))
"""For each bit of each byte, the mask that inverts a row if that bit is clear."""


@lru_cache
def _bits_to_trust(radius: float) -> int:
    """How many of an image's surest bits its near copies share. Projections are normally distributed."""
    normal, steepness = NormalDist(), math.tan(math.pi * (0.5 - radius))
    flips = (normal.cdf(steepness * normal.inv_cdf((rank + 1) / (2 * BITS))) for rank in range(SUREST))
    return sum(lost <= MOST_LOST for lost in accumulate(flips))


class Index:
    """The operating system gives memory only to the places that have been used."""

    def __init__(self, capacity: int) -> None:
        pages = math.ceil(capacity / PAGE)
        self._sketches = np.zeros((pages * PAGE, WORDS), np.uint64)
        self._rows = np.zeros((pages, BITS, PAGE // 8), np.uint8)
        self.used = 0

    def put(self, place: int, bits: bytes) -> None:
        """One sketch, or several in a row."""
        words = np.frombuffer(bits, np.uint64).reshape(-1, WORDS)
        end = place + len(words)
        self._sketches[place:end], self.used = words, max(self.used, end)
        for first in range(place - place % 8, end, 8):
            eight = np.unpackbits(self._sketches[first : first + 8].view(np.uint8), 1)
            self._rows[first // PAGE, :, first % PAGE // 8] = np.bitwise_or.reduce(eight * BIT_VALUES)

    def erase(self, places: slice | Places) -> None:
        kept = np.ones(len(self._sketches), bool)
        self._sketches[places], kept[places] = 0, False
        for rows, staying in zip(self._rows, kept.reshape(-1, PAGE), strict=True):
            if not staying.all():
                rows &= np.packbits(staying)

    def bits(self, place: int) -> bytes:
        return self._sketches[place].tobytes()

    def distances(self, bits: bytes, places: Places) -> NDArray[np.float32]:
        """The share of bits that differ."""
        # A product adds up short rows much faster than `sum` does.
        return np.bitwise_count(self._sketches.take(places, 0) ^ np.frombuffer(bits, np.uint64)) @ SHARES

    def within(self, bits: bytes, radius: float, places: Places) -> Places:
        return places[self.distances(bits, places) <= radius] if len(places) else places

    def near(self, sketch: Sketch, radius: float) -> Places:
        positions = np.frombuffer(sketch.surest, POSITION, _bits_to_trust(radius))
        pages = math.ceil(self.used / PAGE)
        rows = self._rows.swapaxes(0, 1)[positions, :pages].reshape(len(positions), pages * PAGE // 8)
        rows ^= IF_CLEAR.take(np.frombuffer(sketch.bits, np.uint8), 0).take(positions)[:, None]
        agreeing = np.bitwise_and.reduce(rows)
        eights = (agreeing != 0).nonzero()[0]
        if not len(eights):
            return eights
        found = np.unpackbits(agreeing[eights]).nonzero()[0]
        return self.within(sketch.bits, radius, 8 * eights[found >> 3] + (found & 7))
