"""What one owner's memory knows of searches. It is kept apart from the recent images, so junk cannot push it out."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from steadygaze.memory.index import Index, Query
from steadygaze.memory.sketch import VARIANTS

MOST_SEARCHES = 256
FIRST, LATEST = 8, 22
"""A search keeps the sketches of its first images and of its latest, and the variants of one."""
BLOCK = FIRST + LATEST + VARIANTS
MOST_SCORES = 4


@dataclass(eq=False)
class Search:
    """A chain of near copies, of which there are several or some disagree."""

    slot: int
    label: int
    time: float
    origin: bytes
    last_upload: bytes = b""
    copies: int = 0
    conflict: bool = False
    flagged: bool = False
    scores: dict[int, bytes] = field(default_factory=dict)
    """By label."""
    variants_at: int = 0
    """The number of copies when its variants were last taken."""

    def keep_scores(self, label: int, scores: bytes) -> None:
        self.scores.setdefault(label, scores)
        if len(self.scores) > MOST_SCORES:
            # The first label's scores stay: they are the ones that a search would climb.
            del self.scores[list(self.scores)[1]]


class Searches:
    def __init__(self) -> None:
        self._index, self._by_slot = Index(MOST_SEARCHES * BLOCK), dict[int, Search]()

    def near(self, query: Query, since: float = 0) -> list[Search]:
        """The longest first."""
        if not self._by_slot:
            return []
        found = map(self._by_slot.get, sorted({place // BLOCK for place in self._index.near(query).tolist()}))
        return sorted((one for one in found if one and one.time > since), key=lambda one: -one.copies)

    def of(self, origins: Iterable[bytes], since: float = 0) -> list[Search]:
        wanted = set(origins)
        return [one for one in self._by_slot.values() if one.origin in wanted and one.time > since] if wanted else []

    def start(self, label: int, time: float, origin: bytes) -> Search:
        if len(self._by_slot) == MOST_SEARCHES:
            # The shortest of the older half goes, so neither many short searches nor long idle ones displace this one.
            older = sorted(self._by_slot.values(), key=lambda one: one.time)[: MOST_SEARCHES // 2]
            self._drop(min(older, key=lambda one: one.copies))
        slot = min(set(range(MOST_SEARCHES)) - self._by_slot.keys())
        return self._by_slot.setdefault(slot, Search(slot, label, time, origin))

    def add(self, search: Search, bits: bytes, label: int, *, flagged: bool) -> None:
        place = search.copies if search.copies < FIRST else FIRST + search.copies % LATEST
        self._index.put(search.slot * BLOCK + place, bits)
        search.copies += 1
        search.conflict |= label != search.label
        search.flagged |= flagged

    def keep_variants(self, search: Search, variants: bytes) -> None:
        self._index.put(search.slot * BLOCK + FIRST + LATEST, variants)

    def _drop(self, search: Search) -> None:
        self._index.erase(slice(search.slot * BLOCK, (search.slot + 1) * BLOCK))
        del self._by_slot[search.slot]

    def forget(self, until: float) -> bool:
        """Drop the searches that have been idle since then, and say whether any are left."""
        for search in [one for one in self._by_slot.values() if one.time <= until]:
            self._drop(search)
        return bool(self._by_slot)
