"""From a file's bytes to the pixels that a model sees. Serving, calibration and training all use this."""

import hashlib
import math
import mmap
import os
import re
import struct
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from steadygaze.defaults import MAX_PIXELS
from steadygaze.errors import DamagedImageError, SteadygazeError, TooLargeError, UnavailableError
from steadygaze.imaging.colour import flatten
from steadygaze.imaging.cost import PIXEL_BYTES, Cost, check_size
from steadygaze.imaging.formats import FORMAT_NAMES, FORMATS, SIGNATURE_BYTES, SUFFIXES, identify
from steadygaze.imaging.framing import Pixels, seen_region, square_of
from steadygaze.imaging.profiles import to_srgb
from steadygaze.manifest import FINGERPRINT_BYTES, Arrival, InputRule

__all__ = [
    "FORMATS",
    "FORMAT_NAMES",
    "SUFFIXES",
    "Header",
    "Picture",
    "Pixels",
    "check_size",
    "decode",
    "fingerprint",
    "orientation",
]

PREVIEW_SIDE = 512
MIN_WORKING_SIDE = 256
OUT_OF_MEMORY = re.compile("out of memory|bad_alloc|memory allocation error", re.IGNORECASE)

UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    pixels: Pixels
    size: tuple[int, int]
    """Width and height of the upright file."""
    region: tuple[int, int, int, int]
    """Left, top, width and height of the part of it that `pixels` shows."""
    preview: Image.Image
    """A reduced copy of the whole upright picture, to draw the heatmap on."""
    second: "Picture | None" = None
    """The same upload as the members see it, if they have an input rule of their own."""

    @property
    def inputs(self) -> tuple[Pixels, ...]:
        return (self.pixels, self.second.pixels) if self.second else (self.pixels,)

    @property
    def deciding(self) -> "Picture":
        """The upload as the networks that give the label see it. The answer's heatmap lies on its region."""
        return self.second or self

    @property
    def arrival(self) -> Arrival:
        return "native" if self.size == self.pixels.shape[:2] else "photo"


def fingerprint(pixels: Pixels) -> str:
    return hashlib.sha256(pixels.tobytes()).digest()[:FINGERPRINT_BYTES].hex()


def decode(
    file: BinaryIO, rule: InputRule, second: InputRule | None = None, *, max_pixels: int = MAX_PIXELS
) -> Picture:
    """Read the first frame of an image file, whatever its name says that it is."""
    return Header(file, rule, second, max_pixels=max_pixels).decode()


class Header:
    """An image whose structure has been read and checked, but which no decoder has seen yet."""

    cost: int
    """The time and memory that `decode` takes, in pixels of an ordinary image."""

    def __init__(
        self, file: BinaryIO, rule: InputRule, second: InputRule | None = None, *, max_pixels: int = MAX_PIXELS
    ) -> None:
        length = file.seek(0, os.SEEK_END)
        if not length:
            raise DamagedImageError(f"the file is empty; send a {FORMAT_NAMES} image")
        file.seek(0)
        kind = identify(file.read(SIGNATURE_BYTES))
        file.seek(0)
        self._rules = rule, second
        # A fast, coarse reduction to four times the model's size does not change the final pixels noticeably.
        self._working_side = max(MIN_WORKING_SIDE, 4 * rule.size, 4 * (second or rule).size)
        cost = Cost(length, max_pixels)
        # A file that is too long is refused before it is read.
        cost.total()
        try:
            self._file = kind(file.read(length), cost, self._working_side)
        except SteadygazeError:
            raise
        except Exception as error:
            raise _explained(error, kind.name) from error
        self.cost = cost.total()

    def decode(self) -> Picture:
        try:
            with self._file.open() as source:
                picture = self._picture(source)
                source.close()
                return picture
        except SteadygazeError:
            raise
        except Exception as error:
            raise _explained(error, self._file.name, PIXEL_BYTES * self.cost) from error

    def _picture(self, source: Image.Image) -> Picture:
        """The frame that `source` is at."""
        if source.width * source.height > math.prod(self._file.size):
            raise ValueError("it gives two different sizes")
        source.load()
        width, height = self._file.size if self._file.scale > 1 else source.size
        image = self._reduce(flatten(source), width / self._file.scale, height / self._file.scale)
        image = to_srgb(image, source.info.get("icc_profile") or self._file.coded_profile)
        turn = orientation(source)
        if turn in UPRIGHT:
            image = image.transpose(UPRIGHT[turn])
            width, height = (height, width) if turn >= 5 else (width, height)
        return _frame(image, (width, height), *self._rules)

    def _reduce(self, image: Image.Image, width: float, height: float) -> Image.Image:
        """Shrink a large image by the power of two that a JPEG's draft would, so that formats agree."""
        factor = 1 << max(0, (min(image.size) // self._working_side).bit_length() - 1)
        if factor > 1:
            image, width, height = image.reduce(factor), width / factor, height / factor
        if (width, height) == image.size:
            return image
        # The last row and column stand for less than a whole pixel, which would shift a rotated image.
        return image.resize(image.size, Image.Resampling.BICUBIC, (0, 0, width, height))


def orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:
        # Malformed EXIF raises almost anything, and says nothing about the pixels.
        return 1


def _frame(image: Image.Image, size: tuple[int, int], rule: InputRule, second: InputRule | None = None) -> Picture:
    """Cut the model's square out of `image`, a possibly reduced copy of an upright picture of `size`."""
    other = _frame(image, size, second) if second else None
    if size == (rule.size, rule.size) == image.size:
        return Picture(np.asarray(image), size, (0, 0, *size), image.copy(), other)
    left, top, width, height = map(round, seen_region(size, rule))
    preview = image.reduce(max(1, max(image.size) // PREVIEW_SIDE))
    return Picture(square_of(image, size, rule), size, (left, top, width, height), preview, other)


def _explained(error: Exception, name: str, memory_needed: int = 0) -> SteadygazeError:
    """Decoders raise every kind of exception. Turn each into one that names the cause."""
    cause = " ".join(str(error).split())
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning) or "Security limit" in cause:
        return TooLargeError(f"the {name} file is past its decoder's limits ({cause}); save it again, or scale it down")
    # libjpeg, libwebp and dav1d report a failed allocation as they report a broken file.
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(cause) or not _can_allocate(memory_needed):
        return UnavailableError("there is not enough memory to decode the image; try again, or scale it down")
    detail = "" if isinstance(error, struct.error | LookupError) else f" ({cause})"
    return DamagedImageError(f"the {name} file is truncated or damaged{detail}; save it again")


def _can_allocate(length: int) -> bool:
    try:
        # The pages are never touched, so this takes neither time nor real memory.
        mmap.mmap(-1, max(1, length), access=mmap.ACCESS_COPY).close()
    except (OSError, MemoryError):
        return False
    return True
