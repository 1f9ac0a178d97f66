"""Uploads that are no near copies of each other, so that the service's memory treats each as a new image."""

from collections.abc import Sequence
from io import BytesIO
from itertools import islice, product

from PIL import Image, ImageChops

STEPS = 4


def distinct(files: Sequence[bytes], count: int) -> list[bytes]:
    """The files, and if they are too few, turned and rolled copies in the same format."""

    def copy(file: bytes, turn: int, across: int, down: int) -> bytes:
        image = Image.open(BytesIO(file))
        options = {"qtables": image.quantization} if image.format == "JPEG" else {}
        rolled = ImageChops.offset(image, across * image.width // STEPS, down * image.height // STEPS)
        rolled.transpose(turn).save(saved := BytesIO(), image.format, **options)
        return saved.getvalue()

    ways = product(range(STEPS), range(STEPS), Image.Transpose, files)
    copies = (copy(file, turn, across, down) for across, down, turn, file in ways)
    return [*files, *islice(copies, max(0, count - len(files)))][:count]
