"""Whether a model is unsure of an image: its label leads by little, or the image seems to show none of its classes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from steadygaze.manifest import Sureness

TINY = 1e-30


def lead_of(probabilities: NDArray[np.floating]) -> float:
    """In logits, over the next class."""
    second, first = np.partition(probabilities, -2)[-2:].tolist()
    return float(np.log((first + TINY) / (second + TINY)))


def sureness_of(probabilities: NDArray[np.floating], view_probabilities: NDArray[np.floating]) -> Sureness:
    """The agreement is high if the answer and all of the sentinel's views settle on one class."""
    mean = (probabilities + view_probabilities.sum(0)) / (1 + len(view_probabilities))
    return Sureness(round(lead_of(probabilities), 3), round(float(mean @ np.log(mean + TINY)), 3))


def least_sure(calibration: Sequence[Sureness], rate: float) -> Sureness:
    """Limits that at most `rate` of such images fall below. Each measure gets the same rank, and so the same say."""
    measures = np.array(calibration)
    lowest_ranks = np.sort(measures.argsort(0).argsort(0).min(1))
    rank = lowest_ranks[max(0, int(rate * (len(measures) + 1)) - 1)]
    return Sureness(*np.sort(measures, 0)[rank].tolist())
