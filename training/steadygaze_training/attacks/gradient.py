"""Attacks that maximise the cross-entropy: FGSM (Goodfellow et al.) and PGD (Madry et al.)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from steadygaze_training.attacks.base import Budget, Model, lead
from steadygaze_training.batches import per_image


def loss_gradient(model: Model, images: Tensor, labels: Tensor) -> Tensor:
    with torch.enable_grad():
        images = images.detach().requires_grad_()
        return torch.autograd.grad(cross_entropy(model(images), labels, reduction="sum"), images)[0]


@dataclass(frozen=True)
class FGSM:
    """A single gradient step that uses the whole budget."""

    budget: Budget

    def __str__(self) -> str:
        return f"FGSM, {self.budget}"

    def __call__(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        step = self.budget.radius * self.budget.steepest(loss_gradient(model, images, labels))
        return self.budget.project(images, images + step)


@dataclass(frozen=True)
class NoisyFGSM:
    """For training: noise as large as the budget, and then one step of that size, with no projection afterwards.

    This is N-FGSM (de Jorge et al., 2022). A network learns to mislead it far less readily than plain FGSM.
    """

    budget: Budget

    def __str__(self) -> str:
        return f"N-FGSM, {self.budget}"

    def __call__(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        noise = 2 * torch.rand_like(images) - 1
        noisy = images + self.budget.radius * (noise if self.budget.norm == "linf" else self.budget.steepest(noise))
        return (noisy + self.budget.radius * self.budget.steepest(loss_gradient(model, noisy, labels))).clamp(0, 1)


@dataclass(frozen=True)
class PGD:
    """Projected gradient steps of size 2.5 × radius / `steps`, from a random start drawn with PyTorch's global seed."""

    budget: Budget
    steps: int = 20

    def __str__(self) -> str:
        return f"PGD-{self.steps}, {self.budget}"

    def __call__(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        radius = self.budget.radius
        start = radius * torch.rand_like(images) * self.budget.steepest(torch.randn_like(images))
        moved = self.budget.project(images, images + start)
        for _ in range(self.steps):
            direction = self.budget.steepest(loss_gradient(model, moved, labels))
            moved = self.budget.project(images, moved + 2.5 * radius / self.steps * direction)
        return moved


@dataclass(frozen=True)
class Convincing:
    """Makes a wrong class lead all the others by as much as it can, trying each of the likeliest wrong classes."""

    budget: Budget
    steps: int = 20
    rivals: int = 3

    def __str__(self) -> str:
        return f"Largest wrong lead-{self.steps}, {self.budget}"

    def __call__(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        others = model(images).scatter(1, labels[:, None], -torch.inf)
        best, longest = images, images.new_full((len(images),), -torch.inf)
        for rival in others.topk(min(self.rivals, others.shape[1] - 1)).indices.T:
            moved = images
            for step in range(self.steps + 1):
                with torch.enable_grad():
                    ahead = lead(model(moved := moved.detach().requires_grad_()), rival)
                    (gradient,) = torch.autograd.grad(ahead.sum(), moved)
                best = torch.where(per_image(ahead > longest), moved.detach(), best)
                longest = longest.maximum(ahead.detach())
                length = self.budget.radius * 0.7 * (1.05 - step / self.steps)
                moved = self.budget.project(images, moved.detach() + length * self.budget.steepest(gradient))
        return best
