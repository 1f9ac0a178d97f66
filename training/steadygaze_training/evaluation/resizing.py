"""Uploads whose size differs from the model's input: to reach the `photo` calibration, or to attack the resizing."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from torch import Tensor
from torch.nn.functional import interpolate

from steadygaze.imaging.decode import Pixels
from steadygaze.imaging.framing import seen_region
from steadygaze.manifest import InputRule
from steadygaze_training.attacks.base import Budget, Model
from steadygaze_training.defence.squeezers import squeeze_bits

SPARSE_FACTOR = 4


def border_for(rule: InputRule) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """The rows and columns to add around a square of the model's size, so that the service crops just those away."""
    side = rule.size
    for extra, wider in product(range(2 * side), range(3)):
        # An upload of exactly the model's size gets the `native` calibration, so there must be some border.
        left, top, width, height = seen_region((side + extra + wider, side + extra), rule)
        if extra + wider and (width, height) == (side, side) and min(left, top) >= 0 and not left % 1 + top % 1:
            return (int(top), extra - int(top)), (int(left), extra + wider - int(left))
    return None


def framed(squares: Pixels, rule: InputRule) -> Pixels:
    """Add the border that the service crops away, so that it sees exactly `squares` but treats each as a photo."""
    border = border_for(rule)
    return np.pad(squares, ((0, 0), *border, (0, 0)), mode="edge") if border else squares


def enlarge(images: Tensor, factor: int) -> Tensor:
    return squeeze_bits(interpolate(images, scale_factor=factor, mode="bicubic").clamp(0, 1), 8)


def behind_scaling(model: Model, size: int) -> Model:
    """Wrap `model` in a differentiable version of the service's antialiased bicubic resizing to `size` px."""
    return lambda images: model(squeeze_bits(interpolate(images, size, mode="bicubic", antialias=True).clamp(0, 1), 8))


@dataclass(frozen=True)
class HiddenImage:
    """Xiao et al.'s image-scaling attack: hide another image in the pixels that nearest-neighbour resizing keeps."""

    budget: Budget = Budget("area", 1 / SPARSE_FACTOR**2)  # noqa: RUF009
    needs_all_images = True

    def __str__(self) -> str:
        return f"Another image hidden in {self.budget}"

    def __call__(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        kept = slice(SPARSE_FACTOR // 2, None, SPARSE_FACTOR)
        stranger = (labels[:, None] != labels).byte().argmax(1)
        mixed = images.clone()
        mixed[..., kept, kept] = images[stranger][..., kept, kept]
        return mixed
