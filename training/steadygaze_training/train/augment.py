"""Data augmentation for a batch of training images, on the batch's device. Images are (N, 3, H, H) in [0, 1]."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from steadygaze_training.batches import per_image
from steadygaze_training.defence.squeezers import squeeze_bits, stretch, stretching
from steadygaze_training.train.recipe import Augmentation

DARKENING = 0.25, 0.6


def _uniform(images: Tensor, low: float, high: float) -> Tensor:
    return torch.rand(len(images), device=images.device) * (high - low) + low


def augment(images: Tensor, rule: Augmentation, size: int | None = None) -> Tensor:
    """Randomly flip, zoom, shift, relight and cut out, and then apply the contrast stretch that the service applies."""
    images = _move(images, rule, size or images.shape[-1])
    if rule.lighting:
        contrast, brightness = (per_image(_uniform(images, 1 - rule.lighting, 1 + rule.lighting)) for _ in range(2))
        grey = images.mean((1, 2, 3), keepdim=True)
        images = (((images - grey) * contrast + grey) * brightness).clamp(0, 1)
    if rule.cutout:
        places = torch.linspace(0, 1, images.shape[-1], device=images.device)
        rows, columns = ((places - _uniform(images, 0, 1)[:, None]).abs() < rule.cutout / 2 for _ in range(2))
        cut = rows[:, None, :, None] & columns[:, None, None, :] & per_image(_uniform(images, 0, 1) < 0.5)
        images = torch.where(cut, images.mean((2, 3), keepdim=True), images)
    return stretch(images).contiguous(memory_format=torch.channels_last)


def _move(images: Tensor, rule: Augmentation, side: int) -> Tensor:
    """Flip, zoom and shift. Shifts are whole pixels, so that without a zoom nothing is blurred."""
    size, reach = images.shape[-1], round(rule.shift * images.shape[-1])
    scale = 1 / _uniform(images, 1, rule.zoom)
    mirror = torch.where(_uniform(images, 0, 1) < 0.5 * rule.flip, -1, 1)
    across, down = (
        2 / size * _uniform(images, -reach - 0.5, reach + 0.5).round() + (1 - scale) * _uniform(images, -1, 1)
        for _ in range(2)
    )
    zero = torch.zeros_like(scale)
    matrices = torch.stack([scale * mirror, zero, across, zero, scale, down], dim=1).view(-1, 2, 3)
    grid = affine_grid(matrices, [len(images), 3, side, side], align_corners=False)
    return grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def sometimes(images: Tensor, changes: Sequence[Callable[[Tensor], Tensor]], share: float) -> Tensor:
    """Apply each of `changes` to a random fraction `share` of the images. No image gets more than one."""
    lot, mixed = per_image((_uniform(images, 0, 1) / share).floor()), images
    for number, change in enumerate(changes):
        mixed = torch.where(lot == number, change(images), mixed)
    return mixed


def darken_some(images: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Give some images the coarse levels that a dark upload has after the stretch. Also return each one's gain."""
    dark = per_image(_uniform(images, 0, 1) < share)
    dim = torch.where(dark, squeeze_bits(images * per_image(_uniform(images, *DARKENING)), 8), images)
    return stretch(dim), 1 + stretching(dim)[0]
