"""The FPAS+ANL paper's statistics that only the studies use. Those that the flag uses are in `defence.attention`."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.stats import entropy, ttest_1samp
from torch import Tensor

from steadygaze_training.batches import batch_size
from steadygaze_training.defence.attention import normalise
from steadygaze_training.networks.base import BaseNetwork
from steadygaze_training.report.blocks import Row


def true_class_maps(network: BaseNetwork, images: Tensor, labels: Tensor) -> Tensor:
    """Grad-CAM of each image's true class, not normalised."""
    size = batch_size(images)
    return torch.cat(
        [
            network.look(batch).class_map(classes)
            for batch, classes in zip(images.split(size), labels.split(size), strict=True)
        ]
    ).relu()


def spread_entropy(points: NDArray[np.float32]) -> float:
    """The entropy, in bits, of each point's share of all the distances between the points (Eq. 4 to 7)."""
    return float(entropy(cdist(points, points).sum(1), base=2))


def weakening(clean: Tensor, attacked: Tensor) -> Tensor:
    """The change in mean attention over the clean map's core, relative to that map's peak (Eq. 12, 13).

    The core is the cells at half the peak or more. The result is negative where attention weakened.
    """
    core = normalise(clean) >= 0.5
    change = ((attacked - clean) * core).sum((1, 2)) / core.sum((1, 2)).clamp_min(1)
    return change / clean.amax((1, 2)).clamp_min(1e-6)


def paired_gain(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> Row:
    """Compare two models' per-image accuracies with a paired t-test. The gain is in percentage points."""
    gains = 100 * (ours - theirs)
    if len(gains) < 2 or not gains.std():
        return {"gain": round(float(gains.mean()), 1), "interval": None, "p_value": None}
    test = ttest_1samp(gains, 0)
    interval = "{:+.1f} to {:+.1f}".format(*test.confidence_interval())
    return {"gain": round(float(gains.mean()), 1), "interval": interval, "p_value": float(f"{test.pvalue:.2g}")}


def mean(values: Tensor) -> float | None:
    return round(float(torch.mean(values)), 3) if len(values) else None
