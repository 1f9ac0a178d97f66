"""The default training losses. An objective returns each image's loss, and whether the network misclassified it."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

from steadygaze.manifest import View
from steadygaze_training.attacks.base import Attack, Budget, Model
from steadygaze_training.attacks.ddn import DDN
from steadygaze_training.attacks.gradient import PGD, NoisyFGSM
from steadygaze_training.defence.squeezers import VIEWS, add_noise
from steadygaze_training.devices import fast_precision
from steadygaze_training.networks.anl import ANL
from steadygaze_training.networks.base import Network
from steadygaze_training.train.augment import sometimes
from steadygaze_training.train.recipe import Adversary


def mixed_precision(images: Tensor) -> torch.autocast:
    """bf16 on a GPU that has it. A CPU keeps fp32, so that its results do not depend on its instruction set."""
    return fast_precision(images.device) if images.is_cuda else torch.autocast("cpu", enabled=False)


class Objective(nn.Module):
    def __init__(self, network: Network, *, label_smoothing: float) -> None:
        super().__init__()
        self.network, self._label_smoothing = network, label_smoothing

    def classification_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits.float(), labels, reduction="none", label_smoothing=self._label_smoothing)


class CleanLoss(Objective):
    """Cross-entropy. With `on_views`, half of the images are smoothed or squeezed, so all views get the same label."""

    def __init__(self, network: Network, *, label_smoothing: float, on_views: bool) -> None:
        super().__init__(network, label_smoothing=label_smoothing)
        self._changes = [VIEWS["smoothed"], VIEWS["squeezed"]] if on_views else []

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        images = sometimes(images, self._changes, share=1 / 4)
        with mixed_precision(images):
            logits = self.network(images)
        return self.classification_loss(logits, labels), logits.argmax(1) != labels


class TrainingPair(NamedTuple):
    labels: Tensor
    attacked: Tensor
    features: Tensor
    """The feature maps of the clean images, followed by those of their adversarial copies."""
    clean: Tensor
    adversarial: Tensor
    """`clean` and `adversarial` are the logits of the clean images and of their copies."""


class PairLoss(Objective):
    """The mean cross-entropy of an image and its adversarial copy from DDN, plus ANL's attention loss.

    The attention loss is `beta` times the Euclidean distance between the two images' attention matrices. Unless `noise`
    is 0, one clean image in eight gets Gaussian noise of that standard deviation, and one in eight is squeezed.
    """

    teacher: Model | None = None
    anchoring = 0.0

    def __init__(self, network: Network, *, label_smoothing: float, view: View, noise: float, beta: float) -> None:
        super().__init__(network, label_smoothing=label_smoothing)
        self._view, self._noise, self._beta = VIEWS[view], noise, beta

    def attack(self, adversary: Adversary) -> Attack:
        if not adversary.budget:
            return DDN(Budget("l2", adversary.max_norm), adversary.steps, adversary.start)
        budget = adversary.threat_model
        return PGD(budget, adversary.steps) if adversary.steps > 1 else NoisyFGSM(budget)

    def shown(self, images: Tensor, attacked: Tensor) -> Tensor:
        return torch.cat([images, attacked])

    def pair_loss(self, pair: TrainingPair) -> Tensor:
        clean, adversarial = (self.classification_loss(one, pair.labels) for one in (pair.clean, pair.adversarial))
        return (clean + adversarial) / 2

    def forward(self, images: Tensor, labels: Tensor, attacked: Tensor) -> tuple[Tensor, Tensor]:
        if self._noise:
            images = sometimes(images, [partial(add_noise, deviation=self._noise), VIEWS["squeezed"]], share=1 / 8)
        network, both = self.network, self._view(self.shown(images, attacked))
        with mixed_precision(images):
            trunk = network.trunk(both)
            features = network.neck(trunk)
            clean, adversarial = network.logits(features).float().chunk(2)
            loss = self.pair_loss(TrainingPair(labels, attacked, features, clean, adversarial))
            if isinstance(network.neck, ANL):
                before, after = network.neck.attention(trunk.flatten(2).transpose(1, 2)).float().chunk(2)
                loss = loss + self._beta * ((before - after).square().sum((1, 2)) + 1e-8).sqrt()
        return loss, adversarial.argmax(1) != labels


class FastLoss(PairLoss):
    """Cross-entropy on the adversarial copy alone, which halves the work of a step.

    With `anchors`, the copy's embedding is also pulled towards the one that the pretrained network gave the clean
    image. That tells far more of an image than its class does, so that a few thousand photos go further. `anchors` is
    (N, 2, width): the training images' mean embedding, and the image's own.
    """

    def forward(self, images: Tensor, labels: Tensor, attacked: Tensor, *anchors: Tensor) -> tuple[Tensor, Tensor]:
        with mixed_precision(images):
            embedding = self.network.embed(self.network.features(self._view(attacked)))
            logits = self.network.head(embedding)
        loss = self.classification_loss(logits, labels)
        for mean, own in (one.unbind(1) for one in anchors):
            loss = loss + self.anchoring * (1 - cosine_similarity(embedding.float() - mean, own - mean))
        return loss, logits.argmax(1) != labels
