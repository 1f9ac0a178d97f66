"""The directories of tags in a TIFF or BigTIFF file."""

import math
import struct

from steadygaze.imaging.cost import Cost

# The `struct` code of each type of value. A fraction is two numbers, but takes the room of one "d".
INTEGERS = {1: "B", 3: "H", 4: "I", 6: "b", 8: "h", 9: "i", 13: "I", 16: "Q"}
OTHERS = {2: "B", 5: "d", 7: "B", 10: "d", 11: "f", 12: "d", 17: "q", 18: "Q"}
WIDTHS = {kind: struct.calcsize(f"<{code}") for kind, code in (INTEGERS | OTHERS).items()}
FRACTIONS = (5, 10)
LONG_POINTER = 18


class Directory:
    """The tags of one page. As in Pillow and libtiff, the first of two with one number counts."""

    def __init__(self, data: bytes, cost: Cost, place: int | None = None, most_tags: float = math.inf) -> None:
        """Read the directory at `place`, or else the file's first, and charge for its tags."""
        self._data, self._order = data, "<" if data[:2] == b"II" else ">"
        counter, word, room = ("Q", "Q", 8) if 43 in data[2:4] else ("H", "I", 4)
        self.place = place = self._unpack(word, room)[0] if place is None else place
        (entries,) = self._unpack(counter, place)
        if entries > most_tags:
            raise ValueError("a page has too many tags")
        place += struct.calcsize(f"<{counter}")
        self._tags: dict[int, tuple[int, int, int]] = {}
        cost.add_pieces("pages")
        for _ in range(entries):
            cost.add_pieces("tags", 2)
            tag, kind, count, offset = self._unpack(f"HH{word}{word}", place)
            place += 4 + 2 * room
            length = count * WIDTHS.get(kind, 0)
            start = offset if length > room else place - room
            # The decoders skip a tag whose values are not all in the file.
            count *= 0 < length <= len(data) - start
            self._tags.setdefault(tag, (kind, count, start))
            # Pillow makes Python objects of numbers, and libtiff copies whatever it finds.
            memory, time = (2, 1) if WIDTHS.get(kind) == 1 else (250, 3000) if kind in FRACTIONS else (50, 100)
            cost.add("tags", memory=memory * count, nanoseconds=time * count)
        self.next = self._unpack(word, place)[0] if place + room <= len(data) else 0

    def __contains__(self, tag: int) -> bool:
        return tag in self._tags

    def count(self, tag: int) -> int:
        return self._tags.get(tag, (0, 0, 0))[1]

    def numbers(self, tag: int, most: int) -> tuple[int, ...]:
        if not self.count(tag):
            return ()
        kind, count, start = self._tags[tag]
        # Pillow and libtiff each make something different of a value of another type.
        if kind not in INTEGERS or min(values := self._unpack(f"{min(count, most)}{INTEGERS[kind]}", start)) < 0:
            raise ValueError(f"tag {tag} does not hold whole numbers")
        return values

    def pointers(self, tag: int, most: int) -> list[int]:
        """The places of other directories, leaving out any that are not in the file."""
        kind, count, start = self._tags.get(tag, (0, 0, 0))
        code = "Q" if kind == LONG_POINTER else INTEGERS.get(kind)
        places = self._unpack(f"{min(count, most)}{code}", start) if code and count else ()
        return [place for place in places if 0 < place < len(self._data)]

    def number(self, tag: int, default: int = 0) -> int:
        return self.numbers(tag, 1)[0] if self.count(tag) else default

    def content(self, tag: int) -> memoryview:
        kind, count, start = self._tags[tag]
        return memoryview(self._data)[start : start + count * WIDTHS.get(kind, 0)]

    def _unpack(self, codes: str, place: int) -> tuple[int, ...]:
        return struct.unpack_from(self._order + codes, self._data, place)
