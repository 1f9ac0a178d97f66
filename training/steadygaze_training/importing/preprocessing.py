"""A model's preprocessing: measured from its own pipeline where it has one, and otherwise asked of the user."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from steadygaze.errors import ParameterError
from steadygaze.imaging.framing import square_of
from steadygaze.manifest import InputRule
from steadygaze_training.choices import FITS, INTERPOLATIONS

Colour = tuple[float, float, float]
Pipeline = Callable[[Image.Image], NDArray[Any]]
"""From a picture to a network's input, (3, size, size)."""

SMALLEST_CROP = 0.65
CLOSE_ENOUGH = 1.5
"""The mean difference, in levels, up to which a rule counts as reproducing a pipeline."""


class Settled(NamedTuple):
    rule: InputRule
    mean: Colour
    std: Colour
    bgr: bool

    def __str__(self) -> str:
        mean, std = (" ".join(f"{one:.4g}" for one in colour) for colour in (self.mean, self.std))
        return f"{self.rule}; mean {mean}; standard deviation {std}" + "; channels in BGR order" * self.bgr


@dataclass(frozen=True)
class Preprocessing:
    """What is known of it. The fields are named as the command's options, and `mean` and `std` are in RGB order."""

    size: int | None = None
    resize: str | None = None
    interpolation: str | None = None
    crop_fraction: float | None = None
    pad_colour: tuple[int, int, int] | None = None
    mean: Colour | None = None
    std: Colour | None = None
    bgr: bool | None = None

    def check(self, prefix: str) -> None:
        if (self.crop_fraction or 1) > 1:
            raise ParameterError(f"{prefix}crop-fraction is a share: 1 at most")
        if self.mean and not all(abs(one) <= 1 for one in self.mean):
            raise ParameterError(
                f"{prefix}mean and {prefix}std are for pixels from 0 to 1. With these values every picture would look "
                "alike, and the model's answers would collapse to one class; divide both by 255"
            )
        if self.pad_colour and not all(0 <= one <= 255 for one in self.pad_colour):
            raise ParameterError(f"{prefix}pad-colour takes three levels from 0 to 255")

    def over(self, known: Self) -> Self:
        """These settings, with the gaps filled from `known`. Another way to resize keeps only size and colours."""
        if self.resize not in (None, known.resize):
            known = replace(known, crop_fraction=None, pad_colour=None, interpolation=None)
        return replace(known, **{name: value for name, value in vars(self).items() if value is not None})

    def rule(self) -> InputRule:
        assert self.size is not None
        fit, fraction = self.resize or "crop", self.crop_fraction or 1
        return InputRule.model_validate(
            {
                "size": self.size,
                "resize": f"{self.interpolation or 'bilinear'}_{'centre_crop' if fit == 'crop' else fit}",
                "crop_fraction": fraction,
                "scaled_side": math.floor(self.size / fraction + 1e-6),
                "pad_colour": self.pad_colour if fit == "pad" else None,
            }
        )

    def settled(self, source: str, prefix: str) -> Settled:
        questions = {
            f"{prefix}size PX": self.size,
            f"{prefix}resize crop, squash or pad (squash is Resize((h, w)))": self.resize or self.crop_fraction,
            f"{prefix}mean R G B and {prefix}std R G B (0 0 0 and 1 1 1 if it takes plain pixels from 0 to 1)": (
                self.mean and self.std
            ),
        }
        if missing := [question for question, answer in questions.items() if not answer]:
            raise ParameterError(f"{source} does not say how its images are prepared; give {'; '.join(missing)}")
        assert self.mean is not None and self.std is not None  # noqa: PT018
        return Settled(self.rule(), self.mean, self.std, bool(self.bgr))


def _colour(values: NDArray[Any]) -> Colour:
    red, green, blue = (float(f"{value:.6g}") + 0.0 for value in values)
    return red, green, blue


def measured(pipeline: Pipeline) -> Preprocessing:
    """Find the settings that reproduce `pipeline`, by trying it on made-up pictures. This is the same for any library.

    If no rule reproduces how it resizes, that is left unknown.
    """
    black, white, red = (pipeline(Image.new("RGB", (128, 64), colour)) for colour in ("black", "white", "red"))
    size = black.shape[-1]
    if black.shape != (3, size, size):
        return Preprocessing()
    low, high, tinted = (one[:, size // 2, size // 2].astype(float) for one in (black, white, red))
    bgr = bool(np.argmax((tinted - low) / (high - low)) == 2)

    def levels(inputs: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(255 * (inputs.transpose(1, 2, 0) - low) / (high - low))[..., :: -1 if bgr else 1]

    mean, std = (_colour(one[:: -1 if bgr else 1]) for one in (-low / (high - low), 1 / (high - low)))
    corner = levels(white)[0, 0].round().astype(int).tolist()
    colours = Preprocessing(size, pad_colour=(corner[0], corner[1], corner[2]), mean=mean, std=std, bgr=bgr)
    side = round(1.7 * size)
    probe = Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, 2 * side, 3), np.uint8))
    expected = levels(pipeline(probe))

    def error(candidate: Preprocessing) -> float:
        return float(np.abs(square_of(probe, probe.size, candidate.rule()) - expected).mean())

    shapes = product(FITS, range(size, round(size / SMALLEST_CROP)))
    best = min((replace(colours, resize=fit, crop_fraction=size / scaled) for fit, scaled in shapes), key=error)
    best = min((replace(best, interpolation=interpolation) for interpolation in INTERPOLATIONS), key=error)
    return best if error(best) <= CLOSE_ENOUGH else replace(colours, pad_colour=None)
