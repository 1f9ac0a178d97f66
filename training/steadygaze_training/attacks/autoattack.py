"""Square (Andriushchenko et al.) and the standard AutoAttack (Croce and Hein), from pyautoattack."""

import logging
from dataclasses import dataclass
from typing import Final

import pyautoattack
import torch
from pyautoattack.square import SquareAttack
from torch import Tensor

from steadygaze_training.attacks.base import Budget, Model
from steadygaze_training.batches import per_image

NORMS: Final = {"linf": "Linf", "l2": "L2"}
FEWEST_CLASSES = 4
"""AutoAttack's targeted loss reads the third and fourth largest logits, so fewer classes are padded to this many."""


@dataclass(frozen=True)
class Square:
    """A black-box random search that needs only the model's scores. Every query is a valid 8-bit image."""

    budget: Budget
    steps: int = 1000

    def __str__(self) -> str:
        return f"Square-{self.steps}, {self.budget}"

    def __call__(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        images = images.contiguous()

        def query(tried: Tensor) -> Tensor:
            # The library drops each image once it is misclassified, and does not say which remain. So each query is
            # matched to the nearest clean image.
            own = images[torch.cdist(tried.flatten(1), images.flatten(1)).argmin(1)]
            return model(self.budget.round_within(own, tried))

        attack = SquareAttack(query, NORMS[self.budget.norm], self.steps, self.budget.radius, device=images.device)
        attack.init_hyperparam(images)
        found, right = images.clone(), model(images).argmax(1) == labels
        # The library's public method returns the clean image where it fails, which would hide the failed attempt.
        if right.any():
            found[right] = attack.attack_single_run(images[right], labels[right])[1]
        return found


@dataclass(frozen=True)
class AutoAttack:
    """APGD-CE, targeted APGD, targeted FAB and Square, with their standard 100 steps, 9 targets and 5,000 queries."""

    budget: Budget
    only_apgd: bool = False
    """The first two find nearly all that the four do, in a small share of the time."""

    def __str__(self) -> str:
        return f"{'APGD-CE and targeted APGD' if self.only_apgd else 'AutoAttack'}, {self.budget}"

    def __call__(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        images, classes = images.contiguous(), model(images[:1]).shape[1]

        def padded(batch: Tensor) -> Tensor:
            logits = model(batch)
            never = logits.amin(1, keepdim=True).detach() - 1
            return torch.cat([logits, never.expand(-1, max(0, FEWEST_CLASSES - classes))], 1)

        # The library's warnings would be noise: they are about few classes, and about settings chosen on purpose.
        logging.getLogger("auto-attack").setLevel(logging.ERROR)
        norm, radius, seed = NORMS[self.budget.norm], self.budget.radius, int(torch.randint(2**31, ()))
        attack = pyautoattack.AutoAttack(padded, norm=norm, eps=radius, seed=seed, device=images.device)
        attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = min(9, classes - 1)
        if self.only_apgd:
            attack.attacks_to_run = ["apgd-ce", "apgd-t"]
        found: Tensor = attack.run_standard_evaluation(images, labels, batch_size=len(images))[0]
        # FAB stops on the decision boundary, where rounding to 8 bits would undo it. So each perturbation is scaled up
        # to the full budget, if the image is still misclassified there.
        change = found - images
        further = (images + change * per_image(radius / self.budget.size(change).clamp_min(1e-6))).clamp(0, 1)
        return torch.where(per_image(model(further).argmax(1) != labels), further, found)
