"""Training examples for the residual network: pairs with and without a perturbation, and harmless lookalikes."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from steadygaze.imaging.decode import Pixels
from steadygaze_training.data.harmless import LOOKALIKES, altered, collage, from_levels, noisy, recompressed
from steadygaze_training.residual.bank import SIDE as BANK_SIDE
from steadygaze_training.residual.bank import Entry
from steadygaze_training.residual.scenes import Scenes

SIDE = 64
LEAST_VISIBLE = 0.6
STRONGEST = 10
SURVIVES_JPEG = 1.8
"""The RMS, in levels, below which JPEG erases a perturbation. What is left could not be told from a clean image."""


def make_lookalike(scenes: Scenes, random: Generator) -> Pixels:
    """A harmless piece with one of the changes that are most often taken for an attack."""
    piece = scenes.piece(SIDE if random.random() < 0.5 else int(SIDE * random.uniform(1.05, 2)), random)
    if random.random() < 0.3:
        piece = recompressed(piece, random)
    piece = list(LOOKALIKES)[random.choice(len(LOOKALIKES), p=list(LOOKALIKES.values()))](piece, random)
    if random.random() < 0.25:
        piece = recompressed(piece, random)
    return np.asarray(piece.resize((SIDE, SIDE), Image.Resampling.BICUBIC))


def _background(scenes: Scenes, random: Generator) -> Image.Image:
    """A third of the pieces are changed at a larger size and then scaled down, as most uploads are."""
    side = SIDE if random.random() < 2 / 3 else int(SIDE * random.uniform(1.05, 2))
    piece = scenes.piece(side, random)
    if random.random() < 0.08:
        piece = collage(piece, scenes.piece(side, random), random)
    return altered(piece, random).resize((SIDE, SIDE), Image.Resampling.BICUBIC)


def _window(entry: Entry, random: Generator) -> tuple[slice, slice]:
    """The busier of two random squares, because minimal attacks leave much of an image unchanged."""
    reach = 8 if entry.family == "patch" else (BANK_SIDE - SIDE) // 2
    corners = (BANK_SIDE - SIDE) // 2 + random.integers(-reach, reach + 1, (2, 2))
    windows = [(slice(top, top + SIDE), slice(left, left + SIDE)) for top, left in corners]
    return max(windows, key=lambda window: np.count_nonzero(entry.change[window]))


def _rms(levels: NDArray[np.float32]) -> float:
    return float(np.sqrt(np.square(levels).mean()))


def _fine_detail(levels: NDArray[np.float32]) -> tuple[float, float]:
    """The RMS of the differences between diagonal neighbours, in brightness and in colour."""
    steps = levels[1::2, 1::2] - levels[:-1:2, :-1:2]
    return _rms(steps[..., 1]), _rms(steps[..., 0] - steps[..., 2])


def _rescaled(change: NDArray[np.float32], background: NDArray[np.float32], random: Generator) -> NDArray[np.float32]:
    """The same pattern at another strength, so that each network's attacks are seen at every budget.

    One that would drown in the background's own detail is amplified, because it would only teach the network noise.
    """
    if (strength := _rms(change)) > 1 and random.random() < 0.3:
        change = change * (10 ** random.random() / strength)
    ratios = [
        ours / (theirs + 0.3) for ours, theirs in zip(_fine_detail(change), _fine_detail(background), strict=True)
    ]
    gain = min(LEAST_VISIBLE / max(*ratios, 1e-3), STRONGEST / max(_rms(change), 1e-3))
    return change * max(1, gain)


def _delivered(image: Image.Image, strength: float, random: Generator) -> Image.Image:
    """What can happen to an attacked image on its way to the model."""
    if strength > SURVIVES_JPEG and random.random() < 0.5:
        image = recompressed(image, random, int(random.integers(max(60, int(96 - 5 * strength)), 97)))
    if strength > 0.7 and random.random() < 0.15:
        extent = SIDE * random.uniform(0.85, 0.99)
        image = image.resize(image.size, Image.Resampling.BICUBIC, (0, 0, extent, extent))
    return image


def make_pair(scenes: Scenes, bank: Sequence[Entry], random: Generator) -> tuple[Pixels, Pixels]:
    entry = bank[int(random.integers(len(bank)))]
    window = _window(entry, random)
    own = entry.family == "patch" or random.random() < 0.25
    clean = Image.fromarray(entry.clean[window]) if own else _background(scenes, random)
    change = entry.change[window].astype(np.float32)
    if entry.family != "patch":
        change = _rescaled(change, np.asarray(clean, np.float32), random) * (1 if own else random.choice([-1, 1]))
    strength = _rms(change)
    attacked = from_levels(np.asarray(clean) + change)
    # Some harmless pieces get plain noise of about the same strength, so that strength alone gives nothing away.
    if 1 < strength < 14 and random.random() < 0.15:
        clean = noisy(clean, random, strength * random.uniform(0.5, 1.2))
    turn = Image.Transpose(int(random.integers(7))) if random.random() < 7 / 8 else None
    same_way = random.integers(2**32)
    pieces = [_delivered(one, strength, np.random.default_rng(same_way)) for one in (clean, attacked)]
    first, second = (np.asarray(one if turn is None else one.transpose(turn)) for one in pieces)
    return first, second
