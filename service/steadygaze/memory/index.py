"""A table of sketches, and the search for those near a new one."""

import math

import numpy as np
from numpy.typing import NDArray

from steadygaze.memory.sketch import BITS, WORDS

Places = NDArray[np.intp]


def as_words(bits: bytes) -> NDArray[np.uint64]:
    """(WORDS, sketches)."""
    return np.frombuffer(bits, "<u8").reshape(-1, WORDS).T


class Index:
    """The operating system gives memory only to the places that have been used."""

    def __init__(self, capacity: int) -> None:
        self._first, self._whole = np.zeros(capacity, np.uint64), np.zeros((capacity, WORDS), np.uint64)
        self.used = 0

    def put(self, place: int, bits: bytes) -> None:
        """One sketch, or several in a row."""
        words = as_words(bits)
        end = place + words.shape[1]
        self._first[place:end], self._whole[place:end], self.used = words[0], words.T, max(self.used, end)

    def erase(self, places: slice | Places) -> None:
        self._first[places], self._whole[places] = 0, 0

    def bits(self, place: int) -> bytes:
        return self._whole[place : place + 1].tobytes()

    def distances(self, bits: bytes, places: Places) -> NDArray[np.float64]:
        """The share of bits that differ."""
        differing = np.bitwise_count(self._whole.take(places, 0) ^ as_words(bits).T)
        return np.asarray(differing.sum(1) / BITS)

    def near(self, bits: bytes, radius: float) -> Places:
        """The first 64 bits rule out nearly all of the table. They lose under 1% of the sketches at the very edge."""
        most = math.ceil(64 * radius + 2.3 * math.sqrt(64 * radius * (1 - radius)))
        places = np.flatnonzero(np.bitwise_count(self._first[: self.used] ^ as_words(bits)[0, 0]) <= most)
        return places[self.distances(bits, places) <= radius] if len(places) else places
