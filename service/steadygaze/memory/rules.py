"""The memory's rules: a near copy with another label is a conflict, and many near copies freeze the scores."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadygaze.memory.events import Addition, Recollection, Sighting
from steadygaze.memory.index import Places, Query
from steadygaze.memory.recent import Recent
from steadygaze.memory.searches import FIRST, Search, Searches

SEVERAL, MANY = 2, 8
"""An image that has several near copies is kept as a search, and one that has many is frozen."""


class Memory:
    """One owner's."""

    def __init__(self, capacity: int, seconds: float) -> None:
        self._recent, self._searches, self._seconds = Recent(capacity), Searches(), seconds

    def see(self, sighting: Sighting) -> Recollection:
        since, sketch = sighting.time - self._seconds, sighting.sketch
        query = Query.of(sketch, sighting.radius)
        places, searches = self._recent.near(query, sketch.tint, since), self._searches.near(query, since)
        found = Recollection(origin=sketch.digest)
        if len(places) or searches:
            copies = self._recent.entries[places]
            # A search keeps only some of its sketches, so its earlier copies lead to it too.
            searches += [one for one in self._searches.of(copies["origin"].tolist(), since) if one not in searches]
            if len(same := copies[copies["digest"] == np.void(sketch.digest)]):
                return self._with_scores(self._repeated(sighting, same[0], copies), searches, sighting.label)
            # An animation's frames are no search on each other.
            found = self._judge(sighting, places[copies["upload"] != np.void(sighting.upload)], searches)
        self._recent.add(sighting, found)
        return found

    @staticmethod
    def _repeated(sighting: Sighting, earlier: Any, copies: NDArray[Any]) -> Recollection:
        """A retry counts once, and gets the answer that it got before. Out of its upload, a part has no such excuse."""
        near_copies, conflict, frozen, origin, upload = earlier[
            ["near_copies", "conflict", "frozen", "origin", "upload"]
        ].item()
        if upload != sighting.upload:
            conflict |= bool((copies["label"][copies["upload"] == np.void(upload)] != sighting.label).any())
        return Recollection(near_copies, conflict, frozen, origin=origin)

    def _judge(self, sighting: Sighting, places: Places, searches: list[Search]) -> Recollection:
        places = places[np.argsort(self._recent.entries["time"][places])]
        copies = self._recent.entries[places]
        origin = searches[0].origin if searches else copies["origin"][:1].tobytes() or sighting.sketch.digest
        count = max(len(copies), *(search.copies for search in searches), 0)
        conflict = bool((copies["label"] != sighting.label).any())
        conflict |= any(search.conflict or search.label != sighting.label for search in searches)
        if not searches and not conflict and count < SEVERAL:
            return Recollection(count, origin=origin)
        search = searches[0] if searches else self._start(sighting, places, origin)
        # Otherwise the flag itself would be something to climb.
        stays = count >= MANY and not sighting.flagged and any(one.flagged for one in (search, *searches))
        if search.last_upload != sighting.upload:
            self._searches.add(search, sighting.sketch.bits, sighting.label, flagged=sighting.flagged)
        search.time, search.last_upload, search.conflict = sighting.time, sighting.upload, search.conflict or conflict
        # A search on a shifted or mirrored copy ends with one upload of the real thing, which the variants catch.
        if wants_variants := search.copies >= 2 * search.variants_at:
            search.variants_at = search.copies
        found = Recollection(
            count,
            conflict or stays,
            count >= MANY,
            origin=origin,
            wants_variants=wants_variants,
            new_search=count == MANY,
        )
        return self._with_scores(found, [search], sighting.label)

    def _start(self, sighting: Sighting, oldest: Places, origin: bytes) -> Search:
        entries = self._recent.entries
        search = self._searches.start(int(entries["label"][oldest[0]]), sighting.time, origin)
        for place in oldest[:FIRST].tolist():
            label, flagged = entries[place][["label", "flagged"]].item()
            self._searches.add(search, self._recent.index.bits(place), label, flagged=flagged)
        return search

    @staticmethod
    def _with_scores(found: Recollection, searches: list[Search], label: int) -> Recollection:
        if not (found.frozen and searches):
            return found
        return found._replace(scores=searches[0].scores.get(label, b""), origin=searches[0].origin)

    def add(self, addition: Addition) -> None:
        for search in self._searches.of([addition.origin]):
            if addition.scores:
                search.keep_scores(addition.label, addition.scores)
            if addition.variants:
                self._searches.keep_variants(search, addition.variants)

    def forget(self, now: float) -> bool:
        """Erase what is too old, and say whether anything is left."""
        return self._recent.forget(now - self._seconds) | self._searches.forget(now - self._seconds)


class Memories:
    """Every owner's memory, in this process."""

    def __init__(self, capacity: int, seconds: float) -> None:
        self._limits, self._by_owner = (capacity, seconds), dict[str, Memory]()

    def tell(self, event: Sighting | Addition) -> Recollection:
        if event.owner not in self._by_owner:
            self._by_owner[event.owner] = Memory(*self._limits)
        if isinstance(event, Sighting):
            return self._by_owner[event.owner].see(event)
        self._by_owner[event.owner].add(event)
        return Recollection()

    def forget(self, now: float) -> None:
        self._by_owner = {owner: memory for owner, memory in self._by_owner.items() if memory.forget(now)}
