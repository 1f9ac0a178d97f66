"""Adversarial weight perturbation (Wu et al., 2020), which narrows the gap between training and test robustness."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def perturbed(kernels: Sequence[Tensor], loss: Tensor, size: float) -> Iterator[None]:
    """Within the block, each kernel has moved up the gradient of `loss`, by the share `size` of its own length."""
    found = zip(kernels, torch.autograd.grad(loss, kernels, allow_unused=True), strict=True)
    weights, steps = map(list, zip(*((one.data, slope) for one, slope in found if slope is not None), strict=True))
    lengths = torch._foreach_add(torch._foreach_norm(steps), 1e-12)
    torch._foreach_mul_(steps, torch._foreach_div(torch._foreach_norm(weights), lengths))
    torch._foreach_add_(weights, steps, alpha=size)
    try:
        yield
    finally:
        torch._foreach_sub_(weights, steps, alpha=size)
