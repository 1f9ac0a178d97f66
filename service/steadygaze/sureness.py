"""Whether a model is unsure of an image: its label leads by little, or the image seems to show none of its classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadygaze.manifest import Sureness

TINY = 1e-30
FREE_GAIN = 1.5
"""Ordinary images are often stretched by up to this much, and need no larger lead for it."""


def lead_of(probabilities: NDArray[np.floating]) -> float:
    """In logits, over the next class."""
    second, first = np.partition(probabilities, -2)[-2:].tolist()
    return float(np.log((first + TINY) / (second + TINY)))


def excess_gain(gain: Any) -> Any:
    """Of a NumPy or a PyTorch array."""
    return (gain - FREE_GAIN).clip(min=0)


def sureness_of(
    probabilities: NDArray[np.floating],
    view_probabilities: NDArray[np.floating],
    gain: Any,
    lead_per_gain: float | None,
) -> Sureness:
    """The agreement is high if the answer and all of the sentinel's views settle on one class.

    The stretch amplifies an attacker's perturbation, so a lead counts for less in a stretched image.
    """
    mean = (probabilities + view_probabilities.sum(0)) / (1 + len(view_probabilities))
    lead = lead_of(probabilities) - (lead_per_gain * float(excess_gain(gain)) if lead_per_gain else 0)
    return Sureness(round(lead, 3), round(float(mean @ np.log(mean + TINY)), 3))


def is_unsure(found: Any, least: Sureness, flagged: Any) -> Any:
    """For one image, or for arrays of them.

    In a flagged image, the sentinel's dissent is a sign of the attack, and casts no doubt on the label.
    """
    return (found.lead < least.lead) | ((found.agreement < least.agreement) > flagged)


def least_sure(calibration: Sequence[Sureness], rate: float) -> Sureness:
    """Limits that at most `rate` of such images fall below, with a standard deviation to spare for the draw's luck.

    Each measure gets the same rank, and so the same say.
    """
    measures = np.array(calibration)
    lowest_ranks = np.sort(measures.argsort(0).argsort(0).min(1))
    expected = rate * (len(measures) + 1)
    rank = lowest_ranks[max(0, int(expected - (expected * (1 - rate)) ** 0.5) - 1)]
    return Sureness(*np.sort(measures, 0)[rank].tolist())
