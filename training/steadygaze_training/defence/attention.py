"""The FPAS+ANL paper's measures of how a network's attention, its Grad-CAM map, changed.

Maps are (N, h, w) and non-negative. Each measure is bounded, and finite on an all-zero map. Equation numbers are the
paper's.
"""

import torch
from torch import Tensor

FAINTEST = 1e-6


def _peak(maps: Tensor) -> Tensor:
    return maps.amax((1, 2), keepdim=True).clamp_min(FAINTEST)


def normalise(maps: Tensor) -> Tensor:
    """Divide each map by its maximum."""
    return maps / _peak(maps)


def attention_shift(reference: Tensor, seen: Tensor) -> Tensor:
    """How far attention moved (Eq. 1): the variance of the softmax of the normalised maps' difference.

    It is multiplied by the square of the cell count, so that it means the same at any map size. It ranges from 0 to
    1.39.
    """
    weights = (normalise(reference) - normalise(seen)).exp()
    return (weights / weights.mean((1, 2), keepdim=True) - 1).square().mean((1, 2))


def key_region(maps: Tensor, alpha: float) -> Tensor:
    """Zero each cell below `alpha` (Eq. 2)."""
    return maps * (maps >= alpha).to(maps.dtype)


def attention_attenuation(reference: Tensor, seen: Tensor, alpha: float = 0.5) -> Tensor:
    """The fraction of the key regions' attention that was lost (Eq. 3), from -1 (doubled or more) to 1 (all lost).

    Both maps are divided by the reference's maximum: normalising each by its own would hide the loss.
    """
    peak = _peak(reference)
    before, after = (key_region(maps / peak, alpha).sum((1, 2)) for maps in (reference, seen))
    return ((before - after) / before.clamp_min(FAINTEST)).clamp(-1, 1)


def attention_overlap(reference: Tensor, seen: Tensor) -> Tensor:
    """Intersection over union of the cells at half the maximum or more (Eq. 10, 11). 1 if both are empty."""
    first, second = ((normalise(maps) >= 0.5).to(maps.dtype) for maps in (reference, seen))
    union = torch.maximum(first, second).sum((1, 2))
    return 1 - (first - second).abs().sum((1, 2)) / union.clamp_min(1)
