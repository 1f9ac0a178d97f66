"""TIFF and BigTIFF. Most camera raw files are TIFFs too, and are refused."""

import re
import struct
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import zip_longest
from math import prod

from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from steadygaze.errors import NotAnImageError
from steadygaze.imaging.cost import LOWEST_LIMIT, MAX_PIECES, Cost, check_size
from steadygaze.imaging.formats.base import Format
from steadygaze.imaging.parsers.jpeg_markers import survey_stream
from steadygaze.imaging.parsers.tiff_tags import Directory
from steadygaze.imaging.profiles import TABLE_END, charge_for_profile

CAMERA_RAW = "a camera raw file"
# What Canon and Phase One put after the TIFF header.
RAW_SIGNATURES = (b"CR\2\0", b"IIIICwaR")
RAW_TAGS = (Tag.DNGVersion, Tag.CFARepeatPatternDim)
YCBCR, SENSOR_COLOURS = 6, (32803, 34892)
UNCOMPRESSED, JPEG, LZMA = 1, 7, 34925
SEPARATE_PLANES = 2
MAX_SUB_PAGES = 8
MASK = 4
MOST_TAGS = 4096
"""libtiff takes a page with more for a stray pointer."""
ALL_ROWS = 2**32 - 1
PAGE_NANOSECONDS = 100_000
"""To pass one page on the way to another."""


class Tiff(Format):
    name, suffixes, plugin = "TIFF", ".tif .tiff", TiffImageFile
    signature = re.compile(rb"(II|MM)(\*\0|\0\*)|II\+\0|MM\0\+")

    def survey(self, cost: Cost) -> None:
        page = first = Directory(self.data, cost)
        pages = [first]
        for place in first.pointers(Tag.SubIFDs, MAX_SUB_PAGES):
            # An editor can leave a stale pointer, which no decoder follows.
            with suppress(struct.error):
                pages.append(Directory(self.data, cost, place))
        if self.data.startswith(RAW_SIGNATURES, 8) or any(map(_is_raw, pages)):
            raise NotAnImageError(f"this is {CAMERA_RAW}, which is not supported; export it as JPEG, PNG or TIFF")
        skipped = 0
        # A lone page stands in for no other, whatever it calls itself.
        while _is_reduced(page) and (first.next or Tag.SubIFDs in first):
            if not page.next:
                raise NotAnImageError("the TIFF file's only pages are thumbnails; export the picture itself")
            page, skipped = Directory(self.data, cost, page.next), skipped + 1
        # Pillow lays out the first page's strips, whichever page is wanted.
        self._first_blocks = first.count(Tag.StripOffsets) + first.count(Tag.TileOffsets)
        if page is not first:
            _charge_for_layout(self._first_blocks, cost)
        self._pages, self.size = [(skipped, page)], (0, 0)
        """Those that are no thumbnails, each with its place among all."""
        self._survey_page(page, cost)

    def timeline(self, cost: Cost) -> list[float]:
        number, page = self._pages[0]
        places = {page.place}
        # An editor can leave a pointer to nowhere, or back to an earlier page. Viewers stop there.
        with suppress(struct.error, ValueError):
            while page.next and page.next not in places:
                places.add(page.next)
                page, number = Directory(self.data, tags := cost.for_later(), page.next, MOST_TAGS), number + 1
                cost.add_later(tags)
                if not (_is_reduced(page) or page.number(Tag.NewSubfileType) & MASK) and page.number(Tag.ImageWidth):
                    self._pages.append((number, page))
        return [1] * len(self._pages)

    def survey_frames(self, numbers: list[int], cost: Cost) -> None:
        for place, page in (self._pages[number] for number in numbers if number):
            _charge_for_layout(self._first_blocks, own := cost.for_later())
            own.add("pages", nanoseconds=PAGE_NANOSECONDS * place)
            self._survey_page(page, own)
            cost.add_later(own)

    def frames(self, numbers: list[int]) -> Generator[ImageFile, None, None]:
        # Each page is opened afresh, so that nothing of it stays in memory, or carries over to the next.
        for number in numbers:
            with closing(self.open()) as image:
                image.seek(self._pages[number][0])
                yield image

    def _survey_page(self, page: Directory, cost: Cost) -> None:
        width, height = page.number(Tag.ImageWidth), page.number(Tag.ImageLength)
        self.size = max(self.size, (width, height), key=prod)
        samples, compression = page.number(Tag.SamplesPerPixel, 1), page.number(Tag.Compression, UNCOMPRESSED)
        sample_bytes = max(page.numbers(Tag.BitsPerSample, 8), default=1) / 8
        # libtiff decodes a strip or tile into one buffer, and converts YCbCr in a second.
        buffer_bytes = samples * sample_bytes + 4 * (page.number(Tag.PhotometricInterpretation) == YCBCR)
        rows = page.number(Tag.RowsPerStrip, ALL_ROWS)
        if 2**31 <= rows < ALL_ROWS and compression != UNCOMPRESSED:
            # Pillow would call this running out of memory.
            raise ValueError("its strips are impossibly long")
        across = page.number(Tag.TileWidth) or width
        down = page.number(Tag.TileLength) or (min(rows, height) if Tag.TileWidth not in page else rows)
        if not across * down:
            raise ValueError("it has no size")
        planes = samples if page.number(Tag.PlanarConfiguration) == SEPARATE_PLANES else 1
        needed = -(-width // across) * -(-height // down) * planes
        blocks = max(needed, page.count(Tag.StripOffsets), page.count(Tag.TileOffsets))
        if compression == UNCOMPRESSED and Tag.StripOffsets in page:
            # Pillow prefers strips to tiles, and draws each that is listed, however few are needed.
            cost.add("strips or tiles", nanoseconds=blocks * width * min(rows, height) * buffer_bytes)
        # The buffers are freed before the picture is converted, which takes several copies only of deep grey.
        conversion = 12 if samples == 1 and sample_bytes > 1 else 6
        buffer = across * down * buffer_bytes * (compression != UNCOMPRESSED)
        cost.add_picture(width, height, pixel_bytes=4 + conversion)
        if Tag.TileWidth in page:
            check_size(across, down, max(cost.max_pixels, LOWEST_LIMIT), "each tile")
        byte_time = 1 if compression == UNCOMPRESSED else 40 if compression == LZMA else 6
        time = blocks * across * down * buffer_bytes / planes * byte_time
        cost.add("strips or tiles", memory=max(0, buffer - conversion * width * height), nanoseconds=time)
        _charge_for_layout(blocks, cost)
        if Tag.InterColorProfile in page:
            profile = page.content(Tag.InterColorProfile)
            charge_for_profile(bytes(profile[:TABLE_END]), len(profile), cost)
        if compression == JPEG:
            self._survey_jpeg_blocks(page, cost)

    def _survey_jpeg_blocks(self, page: Directory, cost: Cost) -> None:
        """Each strip or tile is a JPEG stream, with a size and scans of its own."""
        # libtiff takes the tags of strips and of tiles for the same thing.
        offsets = _either(page, Tag.StripOffsets, Tag.TileOffsets)
        lengths = _either(page, Tag.StripByteCounts, Tag.TileByteCounts)
        cost.add_pieces("strips or tiles", len(offsets))
        unread = 8 * len(self.data)
        for start, length in zip_longest(offsets, lengths[: len(offsets)]):
            block = memoryview(self.data)[start:][: length or None]
            if (unread := unread - len(block)) < 0:
                raise ValueError("its strips overlap")
            survey_stream(block, cost)


def _is_raw(page: Directory) -> bool:
    return any(tag in page for tag in RAW_TAGS) or page.number(Tag.PhotometricInterpretation) in SENSOR_COLOURS


def _is_reduced(page: Directory) -> bool:
    return bool(page.number(Tag.NewSubfileType) & 1) or page.number(Tag.SubfileType) == 2


def _either(page: Directory, strip_tag: int, tile_tag: int) -> tuple[int, ...]:
    strips, tiles = page.numbers(strip_tag, MAX_PIECES), page.numbers(tile_tag, MAX_PIECES)
    if strips and tiles and strips != tiles:
        raise ValueError("it has both strips and tiles")
    return strips or tiles


def _charge_for_layout(blocks: int, cost: Cost) -> None:
    cost.add("strips or tiles", memory=500 * blocks, nanoseconds=15_000 * blocks)
