"""The segments and scans of a JPEG stream (ITU-T T.81), which may be a file or one strip of a TIFF."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from steadygaze.errors import TooLargeError
from steadygaze.imaging.cost import Cost

# The markers that begin a segment or end the image. Decoders pass over the others.
MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
END, SCAN = 0xD9, 0xDA
FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# libjpeg refuses these, and Pillow would not find the same segments around them.
UNSUPPORTED = frozenset([0xC8, 0xDE, *range(0xF0, 0xFE)])
PROGRESSIVE, LOSSLESS, ARITHMETIC = 2, 3, 8
ALL_COEFFICIENTS = 2**64 - 1
# Encoders write about ten.
MAX_SCANS = 500
# A search holds the interpreter's lock, so a long one is made in steps.
SEARCH_STEP = 2**18


@dataclass
class JpegStream:
    width: int = 0
    height: int = 0
    process: int = 0
    """The low bits of the frame's marker."""
    sampling: list[tuple[int, int]] = field(default_factory=list)
    metadata: list[tuple[int, memoryview]] = field(default_factory=list)
    """The other segments before the first scan, with their markers."""
    scans: list[memoryview] = field(default_factory=list)
    buffered: bool = False
    """Whether the decoder holds the whole image until the last scan. If not, only the first scan is looked for."""
    ended: bool = False
    """Whether the end marker was found."""

    @property
    def lossless(self) -> bool:
        return self.process & 3 == LOSSLESS

    @property
    def has_every_scan(self) -> bool:
        """Whether the scans bring every coefficient of every component to full precision."""
        finished: dict[int, int] = {}
        for scan in self.scans:
            first, last, precision = scan[-3:] if self.process & 3 == PROGRESSIVE else (0, 63, 0)
            for component in scan[1:-3:2] if precision & 15 == 0 else ():
                finished[component] = finished.get(component, 0) | (2 << last) - (1 << first)
        return list(finished.values()) == [ALL_COEFFICIENTS] * len(self.sampling)


def survey_stream(data: memoryview, cost: Cost) -> JpegStream:
    """Walk the stream, and charge for its segments and scans, but not for the picture that comes out."""
    stream = JpegStream()
    for marker, body, skipped in _segments(data, cost):
        if not stream.scans and skipped:
            # Pillow passes over these one at a time.
            cost.add("stray bytes", nanoseconds=300 * skipped)
        if marker == END:
            if stream.scans:
                stream.ended = True
                break
        elif marker == SCAN:
            stream.scans.append(body)
            stream.buffered |= stream.process & 3 == PROGRESSIVE or body[0] < len(stream.sampling)
            if not stream.buffered:
                break
            if len(stream.scans) > MAX_SCANS:
                raise TooLargeError(f"the JPEG has more than {MAX_SCANS} scans; save it again")
        elif marker in FRAMES and not stream.scans:
            stream.process, (stream.height, stream.width) = marker & 15, struct.unpack_from(">HH", body, 1)
            if len(body) > 6 + 3 * 4:
                raise ValueError("it has more than four components")
            stream.sampling = [divmod(factors, 16) for factors in body[7::3]]
        elif not stream.scans:
            stream.metadata.append((marker, body))
    if not (stream.scans and stream.sampling):
        raise ValueError("it has no picture")
    _charge_for_scans(stream, cost)
    return stream


def _segments(data: memoryview, cost: Cost) -> Iterator[tuple[int, memoryview, int]]:
    """Each segment's marker and body, and the count of bytes between it and the one before."""
    place = searched = 2
    while searched < len(data):
        found = MARKER.search(data, searched, searched + SEARCH_STEP + 1)
        if not found:
            searched += SEARCH_STEP
            continue
        cost.add_pieces("segments", 3)
        start = found.end()
        marker, skipped = data[start - 1], start - 2 - place
        if marker in UNSUPPORTED:
            raise ValueError(f"it has the unsupported marker {marker:X}")
        place = searched = start if marker == END else start + max(2, int.from_bytes(data[start : start + 2]))
        if place <= len(data):
            yield marker, data[start + 2 : place], skipped


def _charge_for_scans(stream: JpegStream, cost: Cost) -> None:
    slow = stream.lossless or stream.process & ARITHMETIC
    if not (stream.buffered or slow):
        return
    across, down = (max(1, *factors) for factors in zip(*stream.sampling, strict=True))
    units = -(-stream.width // (8 * across)) * -(-stream.height // (8 * down))
    blocks = [units * wide * high for wide, high in stream.sampling]
    # A scan visits every block of its components, even if it has no data for them.
    visits = sum(min(sum(blocks), scan[0] * max(blocks)) for scan in stream.scans)
    memory = 128 * sum(blocks) * stream.buffered
    cost.add("scans", memory=memory, nanoseconds=visits * (1000 if slow else 80))
