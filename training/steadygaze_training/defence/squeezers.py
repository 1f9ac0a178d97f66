"""Vyas and Kapadia's preprocessing filters (the squeezers), the contrast stretch that precedes them, and the views.

Images are (N, C, H, W) in [0, 1]. Every function passes a gradient, so that an attack can optimise through it.
"""

from collections.abc import Callable
from itertools import product
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pad

from steadygaze.imaging.framing import seen_region
from steadygaze.manifest import InputRule, View
from steadygaze_training.graphs.shell import reduction_matrix

STRETCH_TAIL = 0.03
STRETCH_RANGE = 0.65
STRETCH_MAX_GAIN = 4.0


def median(images: Tensor, window: Literal[2, 3]) -> Tensor:
    """A median filter on each channel, built from min and max alone. It matches SciPy's with mirrored borders."""
    padded = pad(images, (1, window - 2, 1, window - 2), mode="replicate")
    shifts = [slice(start, start + 1 - window or None) for start in range(window)]
    rows = _sort([padded[:, :, shift] for shift in shifts])
    # Sorting the columns and then the rows leaves each window's median on its anti-diagonal.
    ranked = [_sort([row[..., shift] for shift in shifts]) for row in rows]
    return _sort([ranked[rank][window - 1 - rank] for rank in range(window)])[1]


def _sort(planes: list[Tensor]) -> list[Tensor]:
    """Sort a few tensors against each other, element by element."""
    for end in range(1, len(planes)):
        for place in range(end, 0, -1):
            left, right = planes[place - 1], planes[place]
            planes[place - 1], planes[place] = torch.minimum(left, right), torch.maximum(left, right)
    return planes


def squeeze_bits(images: Tensor, bits: int) -> Tensor:
    """Round to `bits` bits a channel, with a straight-through gradient."""
    levels = 2**bits - 1
    rounded: Tensor = torch.round(images * levels) / levels
    return images + (rounded - images).detach() if images.requires_grad else rounded


def add_noise(images: Tensor, deviation: float) -> Tensor:
    return (images + deviation * torch.randn_like(images)).clamp(0, 1)


def non_local_means(images: Tensor, *, reach: int = 3, strength: float = 0.06) -> Tensor:
    """Non-local means (Buades et al.), on each channel separately.

    Each pixel is averaged with those within `reach` px, weighted by how alike their 3 × 3 neighbourhoods are.
    """
    height, width = images.shape[2:]
    padded = pad(images, (reach + 1,) * 4, mode="reflect")
    windows = [
        padded[:, :, top : top + height + 2, left : left + width + 2]
        for top, left in product(range(2 * reach + 1), repeat=2)
    ]
    total = weights = torch.zeros_like(images)
    for window in windows:
        weight = torch.exp(-avg_pool2d((window - windows[len(windows) // 2]).square(), 3, 1) / strength**2)
        total, weights = total + weight * window[:, :, 1:-1, 1:-1], weights + weight
    return total / weights


def stretching(images: Tensor) -> tuple[Tensor, Tensor]:
    """The gain minus 1, and the pivot, of `stretch`. Each is (N, 1, 1, 1)."""
    step = max(1, images.shape[-1] // 32)
    sample = images[:, :, ::step, ::step].flatten(2)
    tail = max(1, round(STRETCH_TAIL * sample.shape[-1]))
    low = sample.amin(1).topk(tail, largest=False).values[:, -1]
    high = sample.amax(1).topk(tail).values[:, -1]
    extent = (high - low).clamp(STRETCH_RANGE / STRETCH_MAX_GAIN, STRETCH_RANGE)
    # The pivot is the value that the stretch leaves unchanged. It divides the range in the ratio of the room below and
    # above it, so that the stretched range still fits in [0, 1].
    pivot = low / (low + 1 - high).clamp_min(1e-3)
    return ((STRETCH_RANGE - extent) / extent).view(-1, 1, 1, 1), pivot.view(-1, 1, 1, 1)


def stretch(images: Tensor) -> Tensor:
    """Stretch a dark or washed-out image's contrast so that its range is `STRETCH_RANGE`. Leave others unchanged.

    The gain is at most `STRETCH_MAX_GAIN`. The range is measured between percentiles, so that one bright spot does not
    hide the darkness around it.
    """
    extra_gain, pivot = stretching(images)
    return (images + extra_gain * (images - pivot)).clamp(0, 1)


VIEWS: dict[View, Callable[[Tensor], Tensor]] = {
    "raw": lambda images: images,
    "smoothed": lambda images: median(images, 3),
    "squeezed": lambda images: squeeze_bits(median(images, 2), 5),
}


def reframed(images: Tensor, rule: InputRule | None) -> Tensor:
    """A differentiable copy of what the service makes of square uploads under `rule`."""
    side = images.shape[-1]
    if rule is None or side == rule.size:
        return images
    left, _, extent, _ = seen_region((side, side), rule)
    start, scaled = round(left * rule.size / extent), round(side * rule.size / extent)
    whole = interpolate(
        images, scaled, mode="bilinear" if rule.interpolation == "bilinear" else "bicubic", antialias=True
    )
    return squeeze_bits(whole[..., start : start + rule.size, start : start + rule.size].clamp(0, 1), 8)


class Purifier(nn.Module):
    """Makes the purified view: smoothing, and then a lower bit depth.

    A photo is smoothed by an antialiased reduction to `reduced` px. That undoes more attacks than a median filter,
    and the network then needs a fraction of the time. An image that is too small to reduce gets the 3 × 3 median.
    With `enlarges`, the view is scaled up again, for a network that needs its own size.
    """

    reduction: Tensor

    def __init__(self, size: int, reduced: int, *, enlarges: bool = False) -> None:
        super().__init__()
        self.size, self.enlarges = reduced, enlarges
        self.register_buffer("reduction", torch.from_numpy(reduction_matrix(size, reduced)), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.size == len(self.reduction):
            return squeeze_bits(median(images, 3), 5)
        view = squeeze_bits(self.reduction.T @ (images @ self.reduction), 6)
        return interpolate(view, images.shape[2:], mode="bilinear") if self.enlarges else view
