"""GIF."""

import re
import struct

from PIL.GifImagePlugin import GifImageFile

from steadygaze.imaging.cost import Cost
from steadygaze.imaging.formats.base import Format, on_screen

EXTENSION, FRAME, TRAILER = b"!,;"
CONTROL, COMMENT, APPLICATION = 249, 254, 255
BLOCKS_A_PIECE = 16
"""A frame's pixels come in many blocks, which are quick to pass."""


def _palette_bytes(flags: int) -> int:
    return 6 << (flags & 7) if flags & 128 else 0


class Gif(Format):
    name, suffixes, plugin = "GIF", ".gif", GifImageFile
    signature = re.compile(rb"GIF8[79]a")

    def survey(self, cost: Cost) -> None:
        width, height, flags = struct.unpack_from("<HHB", self.data, 6)
        self.size, self._delay = (width, height), 0
        if not (first := self._find_frame(13 + _palette_bytes(flags), cost, first=True)):
            raise ValueError("it has no frame")
        self._first = first
        cost.add_picture(*self.size)
        cost.add("blocks", memory=2 * first)

    def timeline(self, cost: Cost) -> list[float]:
        durations, place = [on_screen(self._delay)], self._first
        while place := self._find_frame(self._after_frame(place, cost), cost):
            across, down = struct.unpack_from("<2H", self.data, place + 5)
            cost.add_frame(self.size, across * down)
            durations.append(on_screen(self._delay))
        return durations

    def _find_frame(self, place: int, cost: Cost, *, first: bool = False) -> int:
        """The place of the next frame, or 0. It sets the frame's delay, and the screen grows to hold the frame."""
        self._delay = 0
        while place < len(self.data) and (kind := self.data[place]) != TRAILER:
            if kind == FRAME:
                left, top, across, down = struct.unpack_from("<4H", self.data, place + 1)
                self.size = max(self.size[0], left + across), max(self.size[1], top + down)
                return place
            cost.add_pieces("blocks")
            place = self._after_extension(place, cost, first=first) if kind == EXTENSION else place + 1
        return 0

    def _after_frame(self, start: int, cost: Cost) -> int:
        data, place, blocks = self.data, start + 11 + _palette_bytes(self.data[start + 9]), 0
        while place < len(data) and data[place]:
            place, blocks = place + 1 + data[place], blocks + 1
            if blocks % BLOCKS_A_PIECE == 0:
                cost.add_pieces("blocks")
        return place + 1

    def _after_extension(self, start: int, cost: Cost, *, first: bool) -> int:
        data, label, place = self.data, self.data[start + 1], start + 2
        if label == CONTROL and data[place] >= 3:
            self._delay = 10 * int.from_bytes(data[place + 2 : place + 4], "little")
        # Pillow reads on past an extension's first block, and past a loop count, even if they are empty.
        looping = label == APPLICATION and data.startswith(b"NETSCAPE2.0", place + 1, place + 1 + data[place])
        for _ in range((label != COMMENT) + (looping and first)):
            place += 1 + data[place]
        while data[place]:
            cost.add_pieces("blocks")
            place += 1 + data[place]
        return place + 1
