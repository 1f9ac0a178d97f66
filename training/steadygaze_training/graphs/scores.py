"""Tell from a classifier's outputs for a few images whether they are logits or probabilities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

SMALLEST_PROBABILITY = 1e-7
"""Probabilities are kept above this before their logarithm is taken."""


def are_probabilities(scores: NDArray[Any]) -> bool:
    """`scores` is (images, outputs). Each of a quantised model's probabilities can be off by half of a 255th."""
    if scores.min() < 0 or scores.max() > 1:
        return False
    return scores.shape[1] == 1 or bool(np.allclose(scores.sum(1), 1, atol=min(0.3, scores.shape[1] / 255)))
