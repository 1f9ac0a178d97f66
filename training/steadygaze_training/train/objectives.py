"""What a network is trained to do. An objective gives each image's loss, and whether the network got it wrong."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from steadygaze.manifest import View
from steadygaze_training.networks.anl import ANL
from steadygaze_training.networks.base import Network
from steadygaze_training.squeezers import VIEWS
from steadygaze_training.train.augment import sometimes


def mixed_precision(images: Tensor) -> torch.autocast:
    return torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda)


class Objective(nn.Module):
    def __init__(self, network: Network, *, label_smoothing: float) -> None:
        super().__init__()
        self.network, self._label_smoothing = network, label_smoothing

    def classification_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits.float(), labels, reduction="none", label_smoothing=self._label_smoothing)


class CleanLoss(Objective):
    """Cross-entropy. Half of the images are smoothed or squeezed, so that the views agree on clean images."""

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        images = sometimes(images, [VIEWS["smoothed"], VIEWS["squeezed"]], share=1 / 4)
        with mixed_precision(images):
            logits = self.network(images)
        return self.classification_loss(logits, labels), logits.argmax(1) != labels


class PairLoss(Objective):
    """The mean cross-entropy of an image and its adversarial copy, plus ANL's attention loss.

    That is `beta` times the Euclidean distance between the two images' attention matrices. One clean image in
    eight has Gaussian noise, and one in eight is squeezed.
    """

    def __init__(self, network: Network, *, label_smoothing: float, view: View, noise: float, beta: float) -> None:
        super().__init__(network, label_smoothing=label_smoothing)
        self._view, self._noise, self._beta = VIEWS[view], noise, beta

    def _add_noise(self, images: Tensor) -> Tensor:
        return (images + self._noise * torch.randn_like(images)).clamp(0, 1)

    def forward(self, images: Tensor, labels: Tensor, attacked: Tensor) -> tuple[Tensor, Tensor]:
        if self._noise:
            images = sometimes(images, [self._add_noise, VIEWS["squeezed"]], share=1 / 8)
        network, both = self.network, self._view(torch.cat([images, attacked]))
        with mixed_precision(images):
            trunk = network.trunk(both)
            clean, adversarial = network.logits(network.neck(trunk)).chunk(2)
            loss = (self.classification_loss(clean, labels) + self.classification_loss(adversarial, labels)) / 2
            if isinstance(network.neck, ANL):
                before, after = network.neck.attention(trunk.flatten(2).transpose(1, 2)).float().chunk(2)
                loss = loss + self._beta * ((before - after).square().sum((1, 2)) + 1e-8).sqrt()
        return loss, adversarial.argmax(1) != labels
