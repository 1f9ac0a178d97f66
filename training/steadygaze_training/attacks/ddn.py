"""DDN (Rony et al.): an L2 attack that adjusts its change's direction and its length separately."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from steadygaze_training.attacks.base import Budget, Classifier, per_image


@dataclass(frozen=True)
class DDN:
    """The form for training: it gives the last iterate, which lies near the decision boundary or at the budget.

    The length starts at `start`. It shrinks by `gamma` while the image fools the model, and else grows by it.
    """

    budget: Budget
    steps: int = 5
    start: float = 0.7
    gamma: float = 0.1

    def __str__(self) -> str:
        return f"DDN-{self.steps}, {self.budget}"

    def __call__(self, model: Classifier, images: Tensor, labels: Tensor) -> Tensor:
        moved, length = images, images.new_full((len(images),), self.start)
        for step in range(self.steps):
            with torch.enable_grad():
                moved = moved.detach().requires_grad_()
                logits = model(moved)
                (gradient,) = torch.autograd.grad(cross_entropy(logits, labels, reduction="sum"), moved)
            stride = self.budget.radius * (0.01 + 0.99 * (1 + math.cos(math.pi * step / self.steps)) / 2)
            change = moved.detach() - images + stride * self.budget.steepest(gradient)
            length = length * torch.where(logits.argmax(1) == labels, 1 + self.gamma, 1 - self.gamma)
            length = length.clamp_max(self.budget.radius)
            moved = (images + per_image(length) * self.budget.steepest(change)).clamp(0, 1)
        return moved
