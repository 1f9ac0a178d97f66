"""WebP (RFC 9649)."""

import re
import struct
from math import prod
from time import thread_time_ns
from typing import NamedTuple

from PIL.WebPImagePlugin import WebPImageFile

from steadygaze.imaging.cost import Cost
from steadygaze.imaging.formats.base import Format, on_screen
from steadygaze.imaging.parsers.vp8l import count_groups
from steadygaze.imaging.profiles import TABLE_END, charge_for_profile

FRAME_HEADER = 16
LOSSLESS_ALPHA = 1


class Coded(NamedTuple):
    kind: bytes
    body: memoryview
    alpha: memoryview | None

    def charge_for_tables(self, cost: Cost) -> None:
        size = _size(self.kind, self.body)
        if self.kind == b"VP8L":
            _charge_for_tables(self.body[5:], size, cost)
        elif self.alpha and self.alpha[0] & 3 == LOSSLESS_ALPHA:
            _charge_for_tables(self.alpha[1:], size, cost)


class WebP(Format):
    name, suffixes, plugin = "WebP", ".webp", WebPImageFile
    signature = re.compile(rb"RIFF....WEBPVP8[ LX]", re.DOTALL)

    def survey(self, cost: Cost) -> None:
        data, place = memoryview(self.data), 12
        # libwebp refuses a frame that does not lie within the canvas.
        self.size = _size(bytes(data[12:16]), data[20:])
        cost.add_picture(*self.size)
        cost.add("bytes", memory=2 * len(data))
        end = min(len(data), 8 + int.from_bytes(data[4:8], "little"))
        self._durations: list[float] = []
        self._pictures: list[Coded] = []
        alpha = None
        while place + 8 <= end:
            cost.add_pieces("chunks")
            kind, length = struct.unpack_from("<4sI", data, place)
            body = data[place + 8 : place + 8 + length]
            # A frame's own chunks follow its header.
            place += 8 + (FRAME_HEADER if kind == b"ANMF" else length + length % 2)
            if kind == b"EXIF":
                cost.add_exif(len(body))
            elif kind == b"ICCP":
                charge_for_profile(bytes(body[:TABLE_END]), len(body), cost)
            elif kind == b"XMP ":
                cost.add("chunks", memory=len(body))
            elif kind == b"ANMF":
                self._durations.append(on_screen(int.from_bytes(body[12:15], "little")))
            elif kind == b"ALPH":
                alpha = alpha or body
            elif kind in (b"VP8 ", b"VP8L"):
                self._pictures.append(Coded(kind, body, alpha))
                alpha = None
        for first in self._pictures[:1]:
            first.charge_for_tables(cost)

    def timeline(self, cost: Cost) -> list[float]:
        for picture in self._pictures[1:] if self._durations else ():
            cost.add_frame(self.size, prod(_size(picture.kind, picture.body)))
            start = thread_time_ns()
            picture.charge_for_tables(tables := cost.for_later())
            # Reading a frame's tables here can take longer than decoding the frame.
            tables.add("Huffman tables", nanoseconds=thread_time_ns() - start)
            cost.add_later(tables)
            cost.check_budget()
        return self._durations or [1]


def _size(kind: bytes, body: memoryview) -> tuple[int, int]:
    if kind == b"VP8X":
        width, height = struct.unpack_from("3s3s", body, 4)
        return int.from_bytes(width, "little") + 1, int.from_bytes(height, "little") + 1
    if kind == b"VP8L":
        (bits,) = struct.unpack_from("<I", body, 1)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", body, 6)
    return width & 0x3FFF, height & 0x3FFF


def _charge_for_tables(stream: memoryview, size: tuple[int, int], cost: Cost) -> None:
    groups = count_groups(stream, *size)
    cost.add("Huffman tables", memory=8000 * groups, nanoseconds=12_000 * groups)
