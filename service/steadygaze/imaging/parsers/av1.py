"""The frames in a piece of AV1 data, by sections 5.3 and 5.5 of the AV1 specification."""

from collections.abc import Iterator
from typing import NamedTuple

from steadygaze.imaging.cost import Cost
from steadygaze.imaging.parsers.bits import Bits
from steadygaze.imaging.profiles import UNSPECIFIED

SEQUENCE_HEADER, FRAME_HEADER, FRAME = 1, 3, 6


class Frame(NamedTuple):
    """What the sequence header says of a frame."""

    width: int = 0
    height: int = 0
    pixel_bytes: float = 6
    curve: int = UNSPECIFIED


def frames(data: memoryview, cost: Cost) -> Iterator[Frame]:
    """Every frame, since hidden ones are decoded too."""
    frame, place = Frame(), 0
    while place < len(data):
        cost.add_pieces("AV1 units")
        header = data[place]
        kind, place = header >> 3 & 15, place + 1 + (header >> 2 & 1)
        length, place = _leb128(data, place) if header & 2 else (len(data) - place, place)
        if kind == SEQUENCE_HEADER:
            cost.add_pieces("AV1 units", 4)
            frame = _sequence_header(Bits(data[place : place + length]))
        elif kind in (FRAME_HEADER, FRAME):
            yield frame
        place += length


def _leb128(data: memoryview, place: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[place : place + 8]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, place + index + 1
    raise ValueError("a length is unfinished")


def _sequence_header(bits: Bits) -> Frame:
    read = bits.read
    profile, _, reduced = read(3), read(1), read(1)
    if reduced:
        read(5)
    else:
        _skip_operating_points(bits)
    width_bits, height_bits = read(4) + 1, read(4) + 1
    width, height = read(width_bits) + 1, read(height_bits) + 1
    read(7 if not reduced and read(1) else 0)  # The lengths of frame ids.
    read(3)
    if not reduced:
        _skip_inter_frame_tools(bits)
    read(3)
    deep = read(1)
    read(profile == 2 and deep)
    grey = profile != 1 and read(1)
    curve = read(24) >> 8 & 255 if read(1) else UNSPECIFIED
    return Frame(width, height, (1 if grey else 3 if profile else 1.5) * (1 + deep), curve)


def _skip_operating_points(bits: Bits) -> None:
    read, delay_bits = bits.read, 0
    if read(1):  # Timing.
        read(64)
        if read(1):
            read(next(zeros for zeros in range(32) if read(1)))
        if read(1):  # A decoder model.
            delay_bits = read(5) + 1
            read(42)
    display_delays = read(1)
    for _ in range(read(5) + 1):
        read(12)
        read(read(5) > 7)  # A level, and the tier of a high one.
        read(2 * delay_bits + 1 if delay_bits and read(1) else 0)
        read(4 if display_delays and read(1) else 0)


def _skip_inter_frame_tools(bits: Bits) -> None:
    read = bits.read
    read(4)
    order_hints = read(1)
    read(2 * order_hints)
    if read(1) or read(1):  # Screen content tools.
        read(not read(1))
    read(3 * order_hints)
