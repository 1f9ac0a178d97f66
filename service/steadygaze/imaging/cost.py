"""What decoding one file will take, added up from its structure before any decoder sees it."""

import math
from collections import defaultdict

from steadygaze.errors import TooLargeError

MAX_SIDE = 65_535
# The unit of cost: the memory and the time that one pixel of an ordinary image may take.
PIXEL_BYTES, PIXEL_NANOSECONDS = 16, 100
# Any image may carry a little metadata and a simple colour profile at no cost.
FREE_BYTES, FREE_NANOSECONDS = 2**19, 4_000_000
# However low `max_pixels` is, a picture within it may come with this much else.
LOWEST_LIMIT = 2**20
MAX_PIECES = 100_000
PIECE_BYTES, PIECE_NANOSECONDS = 200, 4_000


class OverBudgetError(Exception):
    """The file may be fine, but even its survey is too much for this thread."""


class Cost:
    """A running total, by cause. Times are those of one slow core, and hold to within a small factor."""

    def __init__(self, file_bytes: int, max_pixels: int, budget: float = math.inf) -> None:
        self.max_pixels, self._budget = max_pixels, budget
        self._pixels = 0
        self._memory: dict[str, float] = defaultdict(float)
        self._time: dict[str, float] = defaultdict(float)
        # Pieces can refer to each other, so only this keeps the walk over a small file short.
        self._pieces, self._most_pieces = 0, min(MAX_PIECES, 64 + file_bytes // 2)
        self._later_memory = 0.0
        self.add("bytes", memory=file_bytes, nanoseconds=file_bytes)

    def add(self, cause: str, *, memory: float = 0, nanoseconds: float = 0) -> None:
        self._memory[cause] += memory
        self._time[cause] += nanoseconds

    def add_picture(self, width: int, height: int, *, scale: int = 1, pixel_bytes: float = 12) -> None:
        """Charge for the picture, decoded at 1/`scale` of its size, and for its conversion to sRGB."""
        check_size(width, height, self.max_pixels)
        pixels = -(-width // scale) * -(-height // scale)
        self._pixels = max(self._pixels, pixels)
        self.add("pixels", memory=pixel_bytes * pixels, nanoseconds=20 * pixels)

    def add_inner_picture(self, name: str, width: int, height: int) -> None:
        """Count a coded frame or layer as a picture, since it can be far larger than the one that is shown."""
        check_size(width, height, self.max_pixels, name)
        self._pixels = max(self._pixels, width * height)

    def add_frame(self, canvas: tuple[int, int], pixels: int) -> None:
        """Charge for a later frame of an animation, which draws that many pixels on the canvas."""
        self.add_pieces("frames")
        self.add_inner_picture("a frame", *canvas)
        area = canvas[0] * canvas[1]
        self._time["frames"] += 150_000 + 4 * area + 20 * pixels
        # The decoders keep the canvas of the frame before, and a copy to go back to.
        self._later_memory = max(self._later_memory, 20 * area)

    def add_later(self, other: "Cost") -> None:
        """Charge for a later frame or page that has been surveyed on its own. Its memory is freed before the next."""
        self.add_pieces("frames", other._pieces)
        self._pixels = max(self._pixels, other._pixels)
        self._time["frames"] += sum(other._time.values())
        self._later_memory = max(self._later_memory, sum(other._memory.values()))

    def for_later(self) -> "Cost":
        """An empty total, for `add_later`."""
        other = Cost(0, self.max_pixels)
        other._most_pieces = self._most_pieces - self._pieces
        return other

    def add_pieces(self, cause: str, count: int = 1) -> None:
        """Charge for chunks, segments or the like, as a walk meets them."""
        self._pieces += count
        if self._pieces > self._most_pieces:
            raise TooLargeError(f"the file has far more {cause} than an image needs; save it again")
        self._memory[cause] += PIECE_BYTES * count
        self._time[cause] += PIECE_NANOSECONDS * count

    def add_exif(self, length: int) -> None:
        # At worst it is all fractions, and Pillow makes several Python objects of each.
        self.add("EXIF data", memory=32 * length, nanoseconds=400 * length)

    def check_budget(self) -> None:
        """For a survey that is slow itself."""
        if self.total() > self._budget:
            raise OverBudgetError

    def total(self) -> int:
        """The cost in pixels of an ordinary image. Raises `TooLargeError` if that is past the limit."""
        sizes = self._memory | {"frames": self._memory["frames"] + max(0, self._later_memory - self._memory["pixels"])}
        memory = (sum(sizes.values()) - FREE_BYTES) / PIXEL_BYTES
        time = (sum(self._time.values()) - FREE_NANOSECONDS) / PIXEL_NANOSECONDS
        total = int(max(self._pixels, memory, time))
        if total > max(self.max_pixels, LOWEST_LIMIT):
            causes = sizes if memory > time else self._time
            cause = max(causes.keys() - {"pixels"}, key=causes.__getitem__)
            raise TooLargeError(
                f"because of its {cause}, the file would take as much {'memory' if memory > time else 'time'} as an "
                f"image of {total / 1e6:,.1f} megapixels; the limit is {self.max_pixels / 1e6:g} megapixels, "
                f"so {'shorten it or scale it down' if cause == 'frames' else 'save it again as a plain JPEG or PNG'}"
            )
        return total


def check_size(width: int, height: int, max_pixels: int, name: str = "the image") -> None:
    if width * height > max_pixels or max(width, height) > MAX_SIDE:
        limit = f"{max_pixels / 1e6:g} megapixels, and {MAX_SIDE:,} pixels a side"
        raise TooLargeError(f"{name} is {width} × {height} pixels; the limit is {limit}, so scale it down")
