"""What a format must provide."""

import re
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from io import BytesIO
from typing import ClassVar

from PIL.ImageFile import ImageFile

from steadygaze.imaging.cost import Cost


def on_screen(milliseconds: float) -> float:
    """Browsers show a frame that asks for 10 ms or less for 100 ms."""
    return milliseconds if milliseconds > 10 else 100


class Format(ABC):
    """One file of a format. Making one surveys the file; only `open` hands it to a decoder."""

    name: ClassVar[str]
    signature: ClassVar[re.Pattern[bytes]]
    suffixes: ClassVar[str]
    plugin: ClassVar[type[ImageFile]]

    size: tuple[int, int]
    """Width and height, as the survey found them. If the frames differ, they are the largest's."""
    scale = 1
    """How many times smaller than `size` the opened image is."""
    coded_profile: bytes | None = None
    """An ICC profile for the colour space that the file names by a code."""

    def __init__(self, data: bytes, cost: Cost, working_side: int) -> None:
        """The picture may be opened at a smaller scale, as long as both its sides reach `working_side`."""
        self.data, self.working_side = data, working_side
        self.survey(cost)

    @abstractmethod
    def survey(self, cost: Cost) -> None:
        """Set `size`, and charge for all that opening the file and loading its first frame will do.

        This runs on the event loop, so its own work must be in proportion to the file's length. It must find what
        the decoder will find, in a malformed file too, or else raise: any exception counts as a damaged file.
        """

    def timeline(self, cost: Cost) -> list[float]:
        """How long each frame is shown. For an animation, charge for all later frames, as each is drawn on the last."""
        return [1]

    def survey_frames(self, numbers: list[int], cost: Cost) -> None:  # noqa: B027
        """Charge for loading these frames, if `timeline` has not."""

    def frames(self, numbers: list[int]) -> Generator[ImageFile, None, None]:
        """The image at each of these frames in turn, not yet loaded."""
        with closing(self.open()) as image:
            for number in numbers:
                if number:
                    image.seek(number)
                yield image

    def open(self) -> ImageFile:
        """The image at its first frame, not yet loaded."""
        return self.plugin(SharedBytes(self.data))


class SharedBytes(BytesIO):
    def getbuffer(self) -> memoryview:
        # Pillow asks only to learn the length, and a writable buffer would be a copy of the whole file.
        return memoryview(self.getvalue())
