"""The last so many images of one owner. Each new one takes the place of the oldest."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadygaze.memory.events import Recollection, Sighting
from steadygaze.memory.index import Index, Places, Query

FAINT_REACH = 1.45
SAME_TINT = 8
"""A perturbation turns a faint image's sketch further. So between faint images whose mean colours are within this
many levels, the radius is at least `FAINT_REACH` times as large."""
LATEST_REACH, REACH_LOST_PER_DOUBLING = 2.3, 0.075
"""The few images just before one are seldom like it by chance, so for those it is larger still."""
CROWD, CROWD_REACH, CROWD_WINDOW = 32, 2.2, 1024
"""A crowd is at least so many images, within so many times the radius, among so many of the latest."""
FAINT_CENTRE = 1.8
ENTRY = np.dtype(
    [
        *(("time", "f8"), ("digest", "V8"), ("upload", "V8"), ("origin", "V8")),
        *(("label", "i4"), ("near_copies", "u4")),
        *(("flagged", "?"), ("conflict", "?"), ("frozen", "?")),
    ]
)


def same_tint(tints: NDArray[np.uint8], tint: bytes) -> NDArray[np.bool]:
    """`tints` has a row for each colour, and a column for each image."""
    alike = np.ones(tints.shape[1], bool)
    for levels, level in zip(tints, tint, strict=True):
        alike &= (levels >= max(0, level - SAME_TINT)) & (levels <= min(255, level + SAME_TINT))
    return alike


class Recent:
    def __init__(self, capacity: int) -> None:
        self.index, self._count = Index(capacity), 0
        self.entries: NDArray[Any] = np.zeros(capacity, ENTRY)
        self._faint, self._tints = np.zeros(capacity, bool), np.zeros((3, capacity), np.uint8)

    def near(self, query: Query, tint: bytes, since: float) -> Places:
        places = self.index.near(query)
        if tint:
            further = self._faint_near(query, tint)
            places = np.union1d(places, further) if len(further) else places
        if len(places) < CROWD and len(crowd := self._crowd_around(query, FAINT_CENTRE if tint else 1)):
            places = np.union1d(places, crowd)
        return places[self.entries["time"][places] > since] if len(places) else places

    def _crowd_around(self, query: Query, reach: float) -> Places:
        """Copies so noisy that they are not near each other still average out to the image that they were made from."""
        latest = np.arange(self._count - min(CROWD_WINDOW, self.index.used), self._count) % len(self.entries)
        crowd = self.index.within(query.bits, CROWD_REACH * query.radius, latest)
        centred = len(crowd) >= CROWD and self.index.distance_to_majority(query.bits, crowd) <= reach * query.radius
        return crowd if centred else crowd[:0]

    def _faint_near(self, query: Query, tint: bytes) -> Places:
        used = self.index.used
        places = np.flatnonzero(self._faint[:used] & same_tint(self._tints[:, :used], tint))
        uploads_ago = (self._count - 1 - places) % len(self.entries) + 1
        reach = np.maximum(FAINT_REACH, LATEST_REACH - REACH_LOST_PER_DOUBLING * np.log2(uploads_ago))
        return places[self.index.distances(query.bits, places) <= reach * query.radius]

    def add(self, sighting: Sighting, found: Recollection) -> None:
        place, sketch = self._count % len(self.entries), sighting.sketch
        self.index.put(place, sketch.bits)
        seen = sighting.time, sketch.digest, sighting.upload, found.origin, sighting.label, found.near_copies
        self.entries[place] = *seen, sighting.flagged, found.conflict, found.frozen
        if sketch.tint or self._faint[place]:
            self._faint[place], self._tints[:, place] = bool(sketch.tint), list(sketch.tint) or 0
        self._count += 1

    def forget(self, until: float) -> bool:
        """Erase the entries that are that old, and say whether any are left."""
        times = self.entries["time"][: self.index.used]
        old = np.flatnonzero((times > 0) & (times <= until))
        self.index.erase(old)
        self.entries[old], self._faint[old], self._tints[:, old] = np.zeros((), ENTRY), False, 0
        return bool(times.any())
