"""The losses of the defences that the FPAS+ANL paper compares itself with. Each overrides hooks of `PairLoss`."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from steadygaze.bundles.bundle import Bundle
from steadygaze.errors import ParameterError
from steadygaze_training.attacks.base import Attack, Budget, Model
from steadygaze_training.batches import per_image
from steadygaze_training.defence.attention import attention_shift, normalise
from steadygaze_training.defence.loading import load_defence
from steadygaze_training.devices import accelerated
from steadygaze_training.train.objectives.standard import FastLoss, PairLoss, TrainingPair
from steadygaze_training.train.recipe import Adversary, Method


def divergence(target: Tensor, logits: Tensor) -> Tensor:
    """KL(target ‖ logits), between each image's softmaxes."""
    return (target.softmax(1) * (target.log_softmax(1) - logits.log_softmax(1))).sum(1)


@dataclass(frozen=True)
class Diverging:
    """An attack that maximises the KL divergence between the model's output and a reference.

    The reference is the teacher's output for the same perturbed image or, without a teacher, the model's own output for
    the clean image.
    """

    budget: Budget
    steps: int
    teacher: Model | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.steps} steps up the KL divergence, {self.budget}"

    def __call__(self, model: Model, images: Tensor, labels: Tensor) -> Tensor:
        clean = None if self.teacher else model(images).detach()
        moved = self.budget.project(images, images + 0.001 * torch.randn_like(images))
        for _ in range(self.steps):
            with torch.enable_grad():
                moved = moved.detach().requires_grad_()
                target = self.teacher(moved) if self.teacher else clean
                assert target is not None
                (gradient,) = torch.autograd.grad(divergence(target, model(moved)).sum(), moved)
            step = 2 * self.budget.radius / self.steps * self.budget.steepest(gradient)
            moved = self.budget.project(images, moved.detach() + step)
        return moved


def _budget(adversary: Adversary) -> Budget:
    return adversary.threat_model if adversary.budget else Budget("l2", adversary.start)


def grid_masks(images: Tensor, dropped: float = 0.4) -> Tensor:
    """A mask for each image that is False on a grid of squares, with a random period and a random offset.

    A square's side is the fraction `dropped` of the period.
    """
    size = images.shape[-1]
    period = (torch.rand(len(images), 1, device=images.device) * 0.4 + 0.3) * size
    places = torch.arange(size, device=images.device)
    rows, columns = ((places / period + torch.rand_like(period)) % 1 < dropped for _ in range(2))
    return ~(rows[:, None, :, None] & columns[:, None, None, :])


class GridMask(PairLoss):
    """GridMask (Chen et al.): in a random half of the pairs, the same grid of squares is blacked out of both images."""

    def shown(self, images: Tensor, attacked: Tensor) -> Tensor:
        kept = grid_masks(images) | per_image(torch.rand(len(images), device=images.device) < 0.5)
        return torch.cat([images * kept, attacked * kept])


class ALP(PairLoss):
    """Adversarial logit pairing (Kannan et al.)."""

    def pair_loss(self, pair: TrainingPair) -> Tensor:
        return super().pair_loss(pair) + 0.5 * (pair.clean - pair.adversarial).square().mean(1)


class TRADES(PairLoss):
    """TRADES (Zhang et al.): cross-entropy on the clean image, plus a KL term that keeps the copy's output close."""

    def attack(self, adversary: Adversary) -> Attack:
        return Diverging(_budget(adversary), adversary.steps)

    def pair_loss(self, pair: TrainingPair) -> Tensor:
        return self.classification_loss(pair.clean, pair.labels) + 6 * divergence(pair.clean, pair.adversarial)


class AAD(PairLoss):
    """AAD, as the FPAS+ANL paper describes it: the loss pulls the clean and adversarial Grad-CAM maps together.

    The hardest adversarial copies are left out: the quarter of the batch whose attention shifted most.
    """

    def pair_loss(self, pair: TrainingPair) -> Tensor:
        maps = self.network.class_map(pair.features, pair.labels.repeat(2)).float().relu()
        before, after = normalise(maps).chunk(2)
        shift = attention_shift(before, after).detach()
        own = self.classification_loss(pair.adversarial, pair.labels) + (before - after).abs().mean((1, 2))
        return (self.classification_loss(pair.clean, pair.labels) + own * (shift <= shift.quantile(0.75))) / 2


class AdaAD(PairLoss):
    """Adaptive adversarial distillation (Huang et al.): match the teacher at the input where the two differ most."""

    def attack(self, adversary: Adversary) -> Attack:
        return Diverging(_budget(adversary), adversary.steps, self.teacher)

    def taught(self, pair: TrainingPair) -> Tensor:
        assert self.teacher
        return self.teacher(pair.attacked).float()

    def pair_loss(self, pair: TrainingPair) -> Tensor:
        return divergence(self.taught(pair), pair.adversarial)


class AdaADWithIAD(AdaAD):
    """AdaAD with introspection (Zhu et al.).

    The lower the teacher's probability for the true class, the more the student follows its own output for the clean
    image instead.
    """

    def pair_loss(self, pair: TrainingPair) -> Tensor:
        taught = self.taught(pair)
        trust = taught.softmax(1).gather(1, pair.labels[:, None])[:, 0] ** 0.1
        return trust * divergence(taught, pair.adversarial) + (1 - trust) * divergence(pair.clean, pair.adversarial)


METHODS: dict[Method, type[PairLoss]] = {
    "pairs": PairLoss,
    "fast": FastLoss,
    "gridmask": GridMask,
    "alp": ALP,
    "trades": TRADES,
    "aad": AAD,
    "adaad": AdaAD,
    "adaad_iad": AdaADWithIAD,
}


def load_teacher(source: str, labels: list[str], size: int) -> Model:
    bundle = Bundle.open(source)
    if (sorted(bundle.manifest.labels), bundle.manifest.input.size) != (labels, size):
        raise ParameterError(f"the teacher {source} has other classes or another input size than this run")
    defence, order = accelerated(load_defence(bundle)), [bundle.manifest.labels.index(one) for one in labels]
    return lambda images: defence.answer_logits(images)[:, order]
