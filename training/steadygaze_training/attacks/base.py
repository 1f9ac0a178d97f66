"""The attack interface. An attack only searches: `craft` rounds its result and holds it to its budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from steadygaze_training.squeezers import squeeze_bits

Classifier = Callable[[Tensor], Tensor]
"""Images, (N, 3, H, W) in [0, 1], to logits."""

PIXELS_PER_BATCH = 50 * 32 * 32


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


@dataclass(frozen=True)
class Budget:
    """The threat model: how far an image may move, with pixels in [0, 1]."""

    norm: Literal["linf", "l2"]
    radius: float

    def __str__(self) -> str:
        return f"L∞ {self.radius * 255:.3g}/255" if self.norm == "linf" else f"L2 {self.radius:g}"

    def size(self, change: Tensor) -> Tensor:
        flat = change.flatten(1)
        return flat.abs().amax(1) if self.norm == "linf" else flat.square().sum(1).sqrt()

    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that gains the most along `gradient`."""
        if self.norm == "linf":
            return gradient.sign()
        scaled = gradient / per_image(gradient.flatten(1).abs().amax(1).clamp_min(1e-30))
        return scaled / per_image(self.size(scaled).clamp_min(1))

    def project(self, images: Tensor, moved: Tensor) -> Tensor:
        """Bring `moved` back within the budget of `images`, and into [0, 1]."""
        change = moved - images
        if self.norm == "linf":
            change = change.clamp(-self.radius, self.radius)
        else:
            change = change * per_image((self.radius / self.size(change).clamp_min(1e-12)).clamp_max(1))
        return (images + change).clamp(0, 1)

    def round_within(self, images: Tensor, moved: Tensor) -> Tensor:
        """Round to 8 bits. Where rounding breaks the budget, shrink the change until it does not."""
        change = self.project(images, moved) - images
        while True:
            rounded = squeeze_bits(images + change, 8)
            over = self.size(rounded - images) > self.radius + 1e-6
            if not over.any():
                return rounded
            change = torch.where(per_image(over), change * 0.99, change)


UNBOUNDED = Budget("l2", math.inf)


class Attack(Protocol):
    @property
    def budget(self) -> Budget: ...

    def __call__(self, model: Classifier, images: Tensor, labels: Tensor) -> Tensor:
        """Copies of `images` that `model` should not put in the classes `labels`."""


def batch_size(images: Tensor) -> int:
    """As many images as stay in a processor's cache, or keep a GPU busy."""
    return max(4, PIXELS_PER_BATCH // math.prod(images.shape[2:])) * (10 if images.is_cuda else 1)


def craft(attack: Attack, model: Classifier, images: Tensor, labels: Tensor) -> Tensor:
    """Attack any number of 8-bit images, a batch at a time. The result could be saved as it is."""
    size = batch_size(images)
    batches = list(zip(images.split(size), labels.split(size), strict=True))
    return torch.cat(
        [
            attack.budget.round_within(batch, attack(model, batch, truth).detach())
            for batch, truth in tqdm(batches, desc=str(attack), unit="batch", leave=False, disable=None)
        ]
    )
