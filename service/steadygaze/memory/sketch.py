"""A sketch: 512 bits that tell whether two images are near copies, and that show nothing without the secret.

Each bit is the sign of a secret random projection (Charikar, 2002) of a 16 × 16 thumbnail. So the share of bits that
differ is the angle between two thumbnails, divided by π, whatever their brightness and contrast. The thumbnail's
spectrum is flattened first. That makes unrelated pictures far less alike, and still averages a perturbation away.

The projection is a rotation, made of rounds that flip secret signs and then mix all values (Andoni et al., 2015). It
behaves as a random matrix does, but such a matrix would be too large for a processor's cache.
"""

import hashlib
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadygaze.imaging.decode import Pixels

SIDE, BITS = 16, 512
WORDS = BITS // 64
ROUNDS = 3
SUREST, POSITION = 16, np.dtype("<u2")
COLOUR_WEIGHT = 0.6
MEAN_WEIGHT = 0.02
"""Just enough to tell blank pictures of different colours apart."""
FAINT_CONTRAST = 28
"""In levels. Below it, a small perturbation rivals the picture itself."""
MOST_SHIFT = 4
"""In 32nds of the side."""
VARIANTS = 2 * (2 * MOST_SHIFT + 1) ** 2


class Sketch(NamedTuple):
    bits: bytes
    surest: bytes
    """The positions of the bits whose projections are furthest from zero, from the furthest."""
    digest: bytes
    """Of the exact pixels."""
    tint: bytes
    """The mean colour of a faint image, and empty for any other."""


def _waves(count: int) -> NDArray[np.float32]:
    """The orthonormal cosine transform, with a row for each frequency."""
    cells = np.arange(count)
    waves = np.cos(np.pi * cells[:, None] * (cells + 0.5) / count)
    return np.asarray(waves / np.linalg.norm(waves, axis=1, keepdims=True), np.float32)


def _thumbnails(images: Sequence[Pixels], side: int) -> Pixels:
    """One above the other, they shrink together. A box filter never reaches into the next image."""
    strip = Image.fromarray(np.concatenate(images))
    # Pillow rounds between its two passes, and would choose their order by the strip's shape.
    for size in ((strip.width, side * len(images)), (side, side * len(images))):
        strip = strip.resize(size, Image.Resampling.BOX)
    return np.asarray(strip).reshape(-1, side, side, 3)


def _surest(projections: NDArray[np.float32]) -> NDArray[np.uint16]:
    # Positive floats sort as their bits do. Carrying each one's position in its last bits is faster than `argsort`.
    keys = np.abs(projections).view(np.int32) & -BITS | np.arange(BITS, dtype=np.int32)
    return (np.sort(keys)[:, : -SUREST - 1 : -1] % BITS).astype(POSITION)


class Sketcher:
    """It works on thumbnails as matrices of `SIDE` rows, in which each cell's three colours lie side by side."""

    def __init__(self, secret: bytes) -> None:
        self._secret = hashlib.sha256(secret).digest()
        colours = np.array([[1, 1, 1], [1.22, 0, -1.22], [0.7, -1.4, 0.7]]) * [[1], [COLOUR_WEIGHT], [COLOUR_WEIGHT]]
        self._down, self._mixing = _waves(SIDE), _waves(3 * SIDE)
        self._across = np.ascontiguousarray(np.kron(self._down, colours).T, np.float32)
        # A hash gives the same signs in every release of NumPy, so that replicas agree.
        stream = hashlib.shake_256(self._secret).digest(ROUNDS * 3 * SIDE**2 // 8)
        self._factors = np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(ROUNDS, SIDE, -1) * np.float32(2) - 1
        # The first round also flattens the spectrum, by weighting each frequency by its own size.
        self._factors[0] *= np.hypot(*np.indices((SIDE, SIDE))).clip(MEAN_WEIGHT).repeat(3, 1)

    def _projections(self, thumbnails: NDArray[np.float32]) -> NDArray[np.float32]:
        # NumPy multiplies a stack one small matrix at a time, so BLAS starts no threads, and no image affects another.
        values: NDArray[np.float32] = self._down @ (thumbnails.reshape(-1, SIDE, 3 * SIDE) - 127.5) @ self._across
        for factors in self._factors:
            values = self._down @ (values * factors) @ self._mixing
        return values.reshape(len(values), -1)[:, :BITS]

    def sketch(self, pixels: Pixels) -> Sketch:
        return self.sketches([pixels])[0]

    def sketches(self, images: Sequence[Pixels]) -> list[Sketch]:
        """Of images of one size. Most of the cost is for the call, however many there are."""
        colours = _thumbnails(images, SIDE).astype(np.float32).reshape(len(images), -1, 3)
        faint = (colours[..., 1].var(1) < FAINT_CONTRAST**2).tolist()
        projections = self._projections(colours)
        surest = _surest(projections)
        return [
            Sketch(
                bits.tobytes(),
                surest[index].tobytes(),
                hashlib.sha256(self._secret + images[index].tobytes()).digest()[:8],
                colours[index].mean(0).astype(np.uint8).tobytes() if faint[index] else b"",
            )
            for index, bits in enumerate(np.packbits(projections > 0, 1))
        ]

    def variants(self, pixels: Pixels) -> bytes:
        """The bits of the image's shifted and mirrored copies, one after another."""
        fine = _thumbnails([pixels], 2 * SIDE)[0].astype(np.float32)
        fine = np.pad(fine, ((MOST_SHIFT,) * 2, (MOST_SHIFT,) * 2, (0, 0)), "edge")
        cells = (fine[:-1, :-1] + fine[1:, :-1] + fine[:-1, 1:] + fine[1:, 1:]) / np.float32(4)
        corners = product(range(2 * MOST_SHIFT + 1), repeat=2)
        shifted = np.stack([cells[top : top + 2 * SIDE : 2, left : left + 2 * SIDE : 2] for top, left in corners])
        return np.packbits(self._projections(np.concatenate([shifted, shifted[:, :, ::-1]])) > 0).tobytes()
