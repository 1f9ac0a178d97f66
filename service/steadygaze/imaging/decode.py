"""From a file's bytes to the pixels that a model sees. Serving, calibration and training all use this."""

import hashlib
import math
import mmap
import os
import re
import struct
from contextlib import closing
from typing import BinaryIO

from PIL import ExifTags, Image

from steadygaze.defaults import MAX_PIXELS
from steadygaze.errors import DamagedImageError, SteadygazeError, TooLargeError, UnavailableError
from steadygaze.imaging.colour import flatten
from steadygaze.imaging.cost import PIXEL_BYTES, Cost, OverBudgetError, check_size
from steadygaze.imaging.formats import FORMAT_NAMES, FORMATS, SIGNATURE_BYTES, SUFFIXES, identify
from steadygaze.imaging.framing import Pixels
from steadygaze.imaging.parts import TILES_OF_A_FRAME, is_long, sample_frames
from steadygaze.imaging.picture import Parts, Picture, area_seen, tiles_of
from steadygaze.imaging.profiles import to_srgb
from steadygaze.manifest import FINGERPRINT_BYTES, InputRule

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


def fingerprint(pixels: Pixels) -> str:
    return hashlib.sha256(pixels.tobytes()).digest()[:FINGERPRINT_BYTES].hex()


def decode(
    file: BinaryIO, rule: InputRule, second: InputRule | None = None, *, max_pixels: int = MAX_PIXELS
) -> Picture:
    """Read the middle of an image file's first frame, whatever its name says that it is."""
    return Header(file, rule, second, max_pixels=max_pixels).decode().pictures[0]


class Header:
    """An image whose structure has been read and checked, but which no decoder has seen yet."""

    cost: int
    """The time and memory that `decode` takes, in pixels of an ordinary image."""

    def __init__(
        self,
        file: BinaryIO,
        rule: InputRule,
        second: InputRule | None = None,
        *,
        max_pixels: int = MAX_PIXELS,
        max_parts: int = 1,
        budget: float = math.inf,
    ) -> None:
        length = file.seek(0, os.SEEK_END)
        if not length:
            raise DamagedImageError(f"the file is empty; send a {FORMAT_NAMES} image")
        file.seek(0)
        kind = identify(file.read(SIGNATURE_BYTES))
        file.seek(0)
        self._rules, self._max_parts = [rule, second] if second else [rule], max_parts
        # A fast, coarse reduction to four times the model's size does not change the final pixels noticeably.
        self._working_side = max(MIN_WORKING_SIDE, 4 * rule.size, 4 * (second or rule).size)
        cost = Cost(length, max_pixels, budget)
        # A file that is too long is refused before it is read.
        cost.total()
        try:
            self._file = kind(file.read(length), cost, self._working_side)
            self._durations = self._file.timeline(cost) if max_parts > 1 else [1]
            most = max(1, max_parts // TILES_OF_A_FRAME) if is_long(self._file.size) else max_parts
            self._frames = sample_frames(self._durations, most, self._file.data)
            self._file.survey_frames(list(self._frames), cost)
        except (SteadygazeError, OverBudgetError):
            raise
        except Exception as error:
            raise _explained(error, kind.name) from error
        self.cost = cost.total()

    def decode(self) -> Parts:
        pictures, seen, most = [], 0.0, self._max_parts // len(self._frames)
        try:
            with closing(self._file.frames(list(self._frames))) as sources:
                for (frame, share), source in zip(self._frames.items(), sources, strict=True):
                    number = frame if len(self._durations) > 1 else None
                    pictures += (tiles := tiles_of(*self._upright(source), self._rules, most, number, share))
                    seen += area_seen(tiles) * self._durations[frame]
            return Parts(pictures, seen / sum(self._durations))
        except SteadygazeError:
            raise
        except Exception as error:
            raise _explained(error, self._file.name, PIXEL_BYTES * self.cost) from error

    def _upright(self, source: Image.Image) -> tuple[Image.Image, tuple[int, int]]:
        """The frame that `source` is at, possibly reduced, and its own size."""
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
        return image, (width, height)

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
