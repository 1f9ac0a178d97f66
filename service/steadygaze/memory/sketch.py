"""A sketch: 512 bits that tell whether two images are near copies, and that show nothing without the secret.

Each bit is the sign of a secret random projection (Charikar, 2002) of a 16 × 16 thumbnail. So the share of bits that
differ is the angle between two thumbnails, divided by π, whatever their brightness and contrast. The thumbnail's
spectrum is flattened first. That makes unrelated pictures far less alike, and still averages a perturbation away.
"""

import hashlib
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadygaze.imaging.decode import Pixels

SIDE, BITS = 16, 512
WORDS = BITS // 64
COLOUR_WEIGHT = 0.6
MEAN_WEIGHT = 0.02
"""Just enough to tell blank pictures of different colours apart."""
FAINT_CONTRAST = 22
"""In levels. Below it, a small perturbation is as strong as the picture itself."""
MOST_SHIFT = 4
"""In 32nds of the side."""
VARIANTS = 2 * (2 * MOST_SHIFT + 1) ** 2


class Sketch(NamedTuple):
    bits: bytes
    digest: bytes
    """Of the exact pixels."""
    tint: bytes
    """The mean colour of a faint image, and empty for any other."""


def _flattening() -> NDArray[np.float64]:
    """From a thumbnail's values to its cosine transform, with each frequency weighted by its own size."""
    cells = np.arange(SIDE)
    waves = np.cos(np.pi * cells[:, None] * (cells + 0.5) / SIDE)
    waves /= np.linalg.norm(waves, axis=1, keepdims=True)
    weights = np.hypot(cells[:, None], cells).clip(MEAN_WEIGHT).reshape(-1, 1)
    colours = np.array([[1, 1, 1], [1.22, 0, -1.22], [0.7, -1.4, 0.7]]) * [[1], [COLOUR_WEIGHT], [COLOUR_WEIGHT]]
    return np.kron(weights * np.kron(waves, waves), colours)


def _thumbnail(pixels: Pixels, side: int) -> NDArray[np.float32]:
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BOX), np.float32)


class Sketcher:
    def __init__(self, secret: bytes) -> None:
        self._secret = hashlib.sha256(secret).digest()
        # A hash gives the same signs in every release of NumPy, so that replicas agree.
        stream = hashlib.shake_256(self._secret).digest(BITS * 3 * SIDE**2 // 8)
        signs = np.unpackbits(np.frombuffer(stream, np.uint8)).reshape(BITS, -1) - 0.5
        self._projection = np.ascontiguousarray((signs @ _flattening()).T, np.float32)

    def _bits(self, thumbnails: NDArray[np.floating]) -> bytes:
        return np.packbits((thumbnails - 127.5) @ self._projection > 0).tobytes()

    def sketch(self, pixels: Pixels) -> Sketch:
        colours = _thumbnail(pixels, SIDE).reshape(-1, 3)
        faint = colours[:, 1].std() < FAINT_CONTRAST
        digest = hashlib.sha256(self._secret + pixels.tobytes()).digest()[:8]
        return Sketch(self._bits(colours.ravel()), digest, colours.mean(0).astype(np.uint8).tobytes() if faint else b"")

    def variants(self, pixels: Pixels) -> bytes:
        """The bits of the image's shifted and mirrored copies, one after another."""
        fine = np.pad(_thumbnail(pixels, 2 * SIDE), ((MOST_SHIFT,) * 2, (MOST_SHIFT,) * 2, (0, 0)), "edge")
        cells = (fine[:-1, :-1] + fine[1:, :-1] + fine[:-1, 1:] + fine[1:, 1:]) / 4
        corners = product(range(2 * MOST_SHIFT + 1), repeat=2)
        shifted = np.stack([cells[top : top + 2 * SIDE : 2, left : left + 2 * SIDE : 2] for top, left in corners])
        return self._bits(np.concatenate([shifted, shifted[:, :, ::-1]]).reshape(VARIANTS, -1))
