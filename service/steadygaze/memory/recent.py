"""The last so many images of one owner. Each new one takes the place of the oldest."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadygaze.memory.events import Recollection, Sighting
from steadygaze.memory.index import Index, Places

FAINT_REACH = 1.45
SAME_TINT = 5
"""A perturbation turns a faint image's sketch further. So between faint images whose mean colours are within this
many levels, the radius is `FAINT_REACH` times as large."""
ENTRY = np.dtype(
    [
        *(("time", "f8"), ("digest", "V8"), ("upload", "V8"), ("origin", "V8")),
        *(("label", "i4"), ("near_copies", "u4")),
        *(("flagged", "?"), ("conflict", "?"), ("frozen", "?")),
    ]
)


class Recent:
    def __init__(self, capacity: int) -> None:
        self.index, self._count = Index(capacity), 0
        self.entries: NDArray[Any] = np.zeros(capacity, ENTRY)
        self._faint, self._tints = np.zeros(capacity, bool), np.zeros((capacity, 3), np.int16)

    def near(self, sighting: Sighting, since: float) -> Places:
        sketch = sighting.sketch
        places = self.index.near(sketch.bits, sighting.radius)
        if sketch.tint:
            faint = np.flatnonzero(self._faint[: self.index.used])
            alike = faint[(np.abs(self._tints.take(faint, 0) - list(sketch.tint)) <= SAME_TINT).all(1)]
            places = np.union1d(
                places, alike[self.index.distances(sketch.bits, alike) <= FAINT_REACH * sighting.radius]
            )
        return places[self.entries["time"][places] > since] if len(places) else places

    def add(self, sighting: Sighting, found: Recollection) -> None:
        place, sketch = self._count % len(self.entries), sighting.sketch
        self.index.put(place, sketch.bits)
        seen = sighting.time, sketch.digest, sighting.upload, found.origin, sighting.label, found.near_copies
        self.entries[place] = *seen, sighting.flagged, found.conflict, found.frozen
        self._faint[place], self._tints[place] = bool(sketch.tint), list(sketch.tint) or 0
        self._count += 1

    def forget(self, until: float) -> bool:
        """Erase the entries that are that old, and say whether any are left."""
        times = self.entries["time"][: self.index.used]
        old = np.flatnonzero((times > 0) & (times <= until))
        self.index.erase(old)
        self.entries[old], self._faint[old], self._tints[old] = np.zeros((), ENTRY), False, 0
        return bool(times.any())
