"""A table of sketches, and the search for those near a new one.

A near copy differs from an image only in bits whose projections are close to zero. So the search first asks which
sketches share all of the image's surest bits. For that the table is also kept turned over, with one row for each bit,
and a search reads only a few of those rows.
"""

import math
from functools import lru_cache
from itertools import accumulate
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from steadygaze.memory.sketch import BITS, POSITION, SUREST, WORDS, Sketch

Places = NDArray[np.intp]
MOST_LOST = 0.005
"""The share of the sketches at the very edge of the radius that a search may miss."""
SHARES = np.full(WORDS, 1 / BITS, np.float32)
BIT_VALUES = np.packbits(np.eye(8, dtype=bool), 1)


@lru_cache
def _bits_to_trust(radius: float) -> int:
    """How many of an image's surest bits its near copies share. Projections are normally distributed."""
    normal, steepness = NormalDist(), math.tan(math.pi * (0.5 - radius))
    flips = (normal.cdf(steepness * normal.inv_cdf((rank + 1) / (2 * BITS))) for rank in range(SUREST))
    return sum(lost <= MOST_LOST for lost in accumulate(flips))


class Query(NamedTuple):
    bits: bytes
    radius: float
    ones: Places
    zeros: Places
    """The positions at which a near copy is taken to have a one, and a zero."""

    @classmethod
    def of(cls, sketch: Sketch, radius: float) -> Self:
        zeros, ones = by_bit = list[int](), list[int]()
        for position in np.frombuffer(sketch.surest, POSITION, _bits_to_trust(radius)).tolist():
            by_bit[sketch.bits[position // 8] >> (7 - position % 8) & 1].append(position)
        return cls(sketch.bits, radius, np.array(ones, np.intp), np.array(zeros, np.intp))


class Index:
    """The operating system gives memory only to the places that have been used."""

    def __init__(self, capacity: int) -> None:
        self._sketches = np.zeros((64 * math.ceil(capacity / 64), WORDS), np.uint64)
        # One sketch touches every row, so the rows start short and grow.
        self._rows = np.zeros((BITS, 0), np.uint64)
        self.used = 0

    def put(self, place: int, bits: bytes) -> None:
        """One sketch, or several in a row."""
        words = np.frombuffer(bits, np.uint64).reshape(-1, WORDS)
        end = place + len(words)
        self._sketches[place:end], self.used = words, max(self.used, end)
        if end > 64 * (width := self._rows.shape[1]):
            self._rows = np.pad(self._rows, ((0, 0), (0, min(end // 32 + 1, len(self._sketches) // 64) - width)))
        for first in range(place - place % 8, end, 8):
            eight = np.unpackbits(self._sketches[first : first + 8].view(np.uint8), 1)
            self._rows.view(np.uint8)[:, first // 8] = np.bitwise_or.reduce(eight * BIT_VALUES)

    def erase(self, places: slice | Places) -> None:
        kept = np.ones(len(self._sketches), bool)
        self._sketches[places], kept[places] = 0, False
        staying = np.packbits(kept).view(np.uint64)[: self._rows.shape[1]]
        changed = (~staying).nonzero()[0]
        self._rows[:, changed] &= staying[changed]

    def bits(self, place: int) -> bytes:
        return self._sketches[place].tobytes()

    def distances(self, bits: bytes, places: Places) -> NDArray[np.float32]:
        """The share of bits that differ."""
        # A product adds up short rows much faster than `sum` does.
        return np.asarray(np.bitwise_count(self._sketches.take(places, 0) ^ np.frombuffer(bits, np.uint64)) @ SHARES)

    def distance_to_majority(self, bits: bytes, places: Places) -> float:
        differing = np.unpackbits((self._sketches[places] ^ np.frombuffer(bits, np.uint64)).view(np.uint8), 1)
        return float(np.mean(differing.mean(0) >= 0.5))

    def within(self, bits: bytes, radius: float, places: Places) -> Places:
        return places[self.distances(bits, places) <= radius] if len(places) else places

    def near(self, query: Query) -> Places:
        rows = self._rows[:, : math.ceil(self.used / 64)]
        agreeing = np.bitwise_and.reduce(rows[query.ones]) & ~np.bitwise_or.reduce(rows[query.zeros])
        words: Places = agreeing.nonzero()[0]
        if not len(words):
            return words
        found = np.unpackbits(agreeing[words].view(np.uint8)).nonzero()[0]
        return self.within(query.bits, query.radius, 64 * words[found >> 6] + (found & 63))
