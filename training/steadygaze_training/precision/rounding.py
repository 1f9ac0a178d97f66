"""Round a convolution's weights to their int8 grid, so that its output changes as little as possible."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from steadygaze.runtime.runners import Floats

WEIGHT_LEVELS = 64
"""On each side of zero. With all 8 bits of the weights, sums saturate on processors without VNNI."""
DAMPING = 1e-3


def patch_rows(features: Floats, kernel: tuple[int, ...], most: int) -> Floats:
    """Up to about `most` of the patches that a kernel sees in one image's features, (C, H, W). Each is a row."""
    # A map can be smaller than the kernel, which then sees padding.
    features = np.pad(
        features, [(0, 0), *((0, max(0, side - own)) for side, own in zip(kernel, features.shape[1:], strict=True))]
    )
    patches = sliding_window_view(features, kernel, (1, 2))
    step = max(1, round((patches[0, ..., 0, 0].size / most) ** 0.5))
    return patches[:, ::step, ::step].transpose(1, 2, 0, 3, 4).reshape(-1, len(features) * kernel[0] * kernel[1])


def round_weights(weights: Floats, covariance: Floats | None = None) -> Floats:
    """With the `covariance` of its input patches, each weight's error is made up for by those not yet rounded.

    That is GPTQ (Frantar et al., 2023). Without it, each kernel keeps its sum, because neighbouring inputs are alike.
    """
    kernels = weights.reshape(*weights.shape[:2], -1)
    step = np.maximum(np.abs(kernels).max((1, 2), keepdims=True), 1e-30) / WEIGHT_LEVELS
    if covariance is None:
        whole, remainders = np.divmod(kernels / step, 1)
        levels = whole + ((-remainders).argsort(2).argsort(2) < remainders.sum(2, keepdims=True).round())
    else:
        levels = _compensated((kernels / step).reshape(len(weights), -1), covariance).reshape(kernels.shape)
    return np.asarray(levels * step, np.float32).reshape(weights.shape)


def _compensated(levels: Floats, covariance: Floats) -> Floats:
    order = np.argsort(-covariance.diagonal())
    moments = covariance[np.ix_(order, order)].astype(np.float64)
    moments += (DAMPING * moments.diagonal().mean() + 1e-12) * np.eye(len(order))
    spread = np.linalg.cholesky(np.linalg.inv(moments)).T
    original = levels[:, order]
    # The quantiser finds each row's grid from its largest weight, so that one must stay at the end of the grid.
    values, largest = original.astype(np.float64), np.abs(original).argmax(1)
    for column in range(len(order)):
        wanted = np.where(largest == column, original[:, column], values[:, column])
        rounded = wanted.round().clip(-WEIGHT_LEVELS, WEIGHT_LEVELS)
        values[:, column:] -= np.outer((values[:, column] - rounded) / spread[column, column], spread[column, column:])
    return values.round()[:, np.argsort(order)].astype(np.float32)


def corrected_bias(weights: Floats, rounded: Floats, bias: Floats, means: Floats) -> Floats:
    """The bias that keeps the convolution's mean output, for input channels of those `means`."""
    by_group = means.reshape(-1, weights.shape[1])
    lost = ((weights - rounded).sum((2, 3)) * by_group.repeat(len(weights) // len(by_group), 0)).sum(1)
    return np.asarray(bias + lost, np.float32)
