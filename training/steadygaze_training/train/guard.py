"""A guard against catastrophic overfitting, in which a network learns to mislead a one-step attack and nothing else."""

import logging

import torch
from torch import Tensor

from steadygaze_training.attacks.base import Attack, Model
from steadygaze_training.attacks.gradient import FGSM, PGD, NoisyFGSM
from steadygaze_training.train.distributed import Processes

CHECK_EVERY, STEPS = 50, 3
LARGEST_GAP = 0.3
"""Between the accuracies under one step and under several. In a healthy network it is a few points."""

log = logging.getLogger(__name__)


class Guard:
    """Tests the network on a batch now and then. While it fails, the attack takes several steps, which cures it."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self.collapsed = torch.zeros((), dtype=torch.bool)

    def attack(self, usual: Attack, step: int, model: Model, images: Tensor, labels: Tensor) -> Attack:
        if not isinstance(usual, NoisyFGSM):
            return usual
        strong = PGD(usual.budget, STEPS)
        if (step + 1) % CHECK_EVERY == 0:
            weakly, strongly = (
                (model(one(model, images, labels)).argmax(1) == labels).float().mean()
                for one in (FGSM(usual.budget), strong)
            )
            self._processes.average([gap := weakly - strongly])
            if gap > LARGEST_GAP and not self.collapsed and self._processes.leads:
                log.warning("the network has learnt to mislead the one-step attack, so that now takes %d steps", STEPS)
            self.collapsed.copy_(gap > LARGEST_GAP)
        return strong if self.collapsed else usual
