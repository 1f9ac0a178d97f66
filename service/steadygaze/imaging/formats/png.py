"""PNG and APNG."""

import re
import struct
import zlib

from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile

from steadygaze.imaging.cost import Cost
from steadygaze.imaging.formats.base import Format, SharedBytes, on_screen
from steadygaze.imaging.profiles import TABLE_END, charge_for_profile, profile_for_codes

CHUNK_HEADER = struct.Struct(">I4s")
# Pillow inflates every compressed chunk, and refuses the file if one is large. So these are hidden from it.
TEXT = (b"tEXt", b"zTXt", b"iTXt")
PIXEL_DATA = (b"IDAT", b"fdAT")
# The texts that can hold an orientation, by their names in the file and in Pillow's `info`.
ORIENTING = {b"exif": "exif", b"Raw profile type exif": "Raw profile type exif", b"XML:com.adobe.xmp": "xmp"}
LONGEST_KEYWORD = 79
# The orientation comes early in a text, so no more of one is inflated than this.
LONGEST_TEXT, TEXT_RATIO = 2**20, 32
DEFLATE_RATIO = 1032


class Png(Format):
    name, suffixes, plugin = "PNG", ".png .apng", PngImageFile
    signature = re.compile(rb"\x89PNG\r\n\x1a\n")

    def survey(self, cost: Cost) -> None:
        data, place = self.data, 8
        self._hidden: list[tuple[int, int]] = []
        self._texts: dict[str, bytes] = {}
        self._profile: tuple[memoryview, int] | None = None
        self._frames: list[tuple[int, float]] = []
        """The pixels and the time of each frame of an animation."""
        self._announced, self._has_cover, started, header = 0, False, False, None
        while place + 8 <= len(data):
            length, kind = CHUNK_HEADER.unpack_from(data, place)
            if kind == b"IEND":
                break
            cost.add_pieces("chunks")
            start, place = place + 8, place + 12 + length
            if kind == b"IHDR":
                if header:
                    raise ValueError("it has two headers")
                header = struct.unpack_from(">II", data, start)
            elif kind == b"acTL" and not started:
                (self._announced,) = struct.unpack_from(">I", data, start)
            elif kind == b"fcTL" and self._announced:
                across, down, delay, unit = struct.unpack_from(">4xII8xHH", data, start)
                self._frames.append((across * down, on_screen(1000 * delay / (unit or 100))))
            elif kind == b"IDAT" and not started:
                started, self._has_cover = True, not self._frames
            elif kind not in PIXEL_DATA:
                self._survey_chunk(kind, start, min(place - 4, len(data)), cost)
        if not header:
            raise ValueError("it has no header")
        self.size = header
        cost.add_picture(*header)
        if self._hidden:
            cost.add("bytes", memory=len(data))

    def timeline(self, cost: Cost) -> list[float]:
        if not self._announced:
            return [1]
        if self._announced != len(self._frames):
            raise ValueError(f"it has {len(self._frames)} of its {self._announced} frames")
        # A cover is what viewers without animation show, and is no part of the animation.
        frames = [(0, 0.0)] * self._has_cover + self._frames
        for pixels, _ in frames[1:]:
            cost.add_frame(self.size, pixels)
        return [time for _, time in frames]

    def _survey_chunk(self, kind: bytes, start: int, end: int, cost: Cost) -> None:
        if kind in TEXT or kind == b"iCCP":
            self._hidden.append((start - 8, end + 4))
            keyword = self.data[start : min(end, start + LONGEST_KEYWORD + 1)].partition(b"\0")[0]
            body = memoryview(self.data)[start + len(keyword) + 1 : end]
            if kind == b"iCCP":
                self._profile = self._profile or _surveyed_profile(body[1:], cost)
            elif (name := ORIENTING.get(keyword)) and name not in self._texts:
                text = self._texts[name] = _text(kind, body)
                if name != "xmp":
                    cost.add_exif(len(text) // 2)
        elif kind == b"cICP":
            self.coded_profile = self.coded_profile or profile_for_codes(*self.data[start : start + 2])
        elif kind == b"eXIf":
            cost.add_exif(end - start)
        elif kind == b"PLTE":
            cost.add("palette", memory=32 * (end - start), nanoseconds=150 * (end - start))
        else:
            cost.add("chunks", memory=2 * (end - start))

    def open(self) -> ImageFile:
        if not self._hidden:
            return super().open()
        starts, ends = zip(*self._hidden, strict=True)
        whole = memoryview(self.data)
        kept = (whole[start:end] for start, end in zip((0, *ends), (*starts, None), strict=True))
        image = self.plugin(SharedBytes(b"".join(kept)))
        for name, text in self._texts.items():
            image.info.setdefault(name, text.decode("latin-1") if name.startswith("Raw") else text)
        if self._profile:
            image.info["icc_profile"] = _inflated(*self._profile)
        return image


def _surveyed_profile(deflated: memoryview, cost: Cost) -> tuple[memoryview, int]:
    """The profile's data, and the length to which it will be inflated: the one that it declares."""
    start = _inflated(deflated, TABLE_END)
    length = min(int.from_bytes(start[:4]), DEFLATE_RATIO * len(deflated)) if start[36:40] == b"acsp" else 0
    charge_for_profile(start, length, cost)
    return deflated, length


def _text(kind: bytes, body: memoryview) -> bytes:
    """The start of a text, cut at a line's end so that hexadecimal stays whole."""
    text, deflated = bytes(body[:LONGEST_TEXT]), kind == b"zTXt"
    if kind == b"iTXt":
        text, deflated = text[2:].split(b"\0", 2)[-1], text[:1] != b"\0"
    elif deflated:
        text = text[1:]
    if not deflated:
        return text
    limit = min(LONGEST_TEXT, TEXT_RATIO * len(text))
    text = _inflated(text, limit)
    return text if len(text) < limit else text[: text.rfind(b"\n")]


def _inflated(deflated: bytes | memoryview, limit: int) -> bytes:
    try:
        # To zlib, a limit of zero means none.
        return zlib.decompressobj().decompress(deflated, limit) if limit else b""
    except zlib.error:
        return b""
