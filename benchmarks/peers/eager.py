"""The glued stack: eager PyTorch, ART's squeezers and pytorch-grad-cam. Gradients reach back only to the map."""

import numpy as np
import torch
from art.defences.preprocessor import FeatureSqueezing, SpatialSmoothing
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import Tensor, nn

from steadygaze.bundles.bundle import Bundle
from steadygaze.imaging.decode import Pixels
from steadygaze.runtime.runners import Reading
from steadygaze_training.batches import to_images
from steadygaze_training.defence.attention import attention_attenuation, attention_shift
from steadygaze_training.defence.loading import load_defence
from steadygaze_training.defence.signals import fused_signals
from steadygaze_training.defence.squeezers import stretch
from steadygaze_training.networks.base import Network


class Head(nn.Module):
    """From the networks' features, side by side, to their weighted logits."""

    def __init__(self, networks: list[Network], shares: list[float]) -> None:
        super().__init__()
        self.networks, self.shares, self.tap = nn.ModuleList(networks), shares, nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        parts = self.tap(features).split([network.head.in_features for network in self.networks], dim=1)
        votes = zip(self.shares, self.networks, parts, strict=True)
        return sum(share * network.logits(part) for share, network, part in votes)


class Explainer:
    def __init__(self, networks: list[Network], shares: list[float]) -> None:
        self.head = Head(networks, shares)
        self._cam = GradCAM(self.head, [self.head.tap])

    def features(self, images: Tensor) -> Tensor:
        return torch.cat([network.features(images) for network in self.head.networks], dim=1)

    def maps(self, features: Tensor, classes: Tensor) -> Tensor:
        targets = [ClassifierOutputTarget(index) for index in classes.tolist()]
        return torch.from_numpy(self._cam(features.clone().requires_grad_(), targets))


class Eager:
    def __init__(self, bundle: Bundle, threads: int) -> None:
        torch.set_num_threads(threads)
        defence = load_defence(bundle, "cuda").to(memory_format=torch.channels_last)
        self._detector, self._sentinel = defence.detector, Explainer([defence.sentinel], [1.0])
        self._answer = Explainer(defence.ensemble.members, defence.ensemble.shares)
        self._residual = defence.residual
        self._smooth, self._squeeze = SpatialSmoothing(3, channels_first=True), FeatureSqueezing((0, 1), bit_depth=5)

    def __call__(self, pixels: Pixels) -> Reading:
        """One image."""
        raw = stretch(images := to_images(pixels))
        purified = self._squeeze(self._smooth(raw.numpy())[0])[0]
        views = torch.from_numpy(np.concatenate([raw.numpy(), purified], dtype=np.float32))
        members, sentinel = self._answer.features(raw), self._sentinel.features(views)
        logits, view_logits = self._answer.head(members), self._sentinel.head(sentinel)
        label = logits.argmax(1)
        maps = self._sentinel.maps(sentinel[[0, 1, 1, 0]], torch.cat([view_logits.argmax(1), label, label]))
        shift, attenuation = attention_shift(maps[2:3], maps[3:]), attention_attenuation(maps[2:3], maps[3:])
        signals = fused_signals(
            answer=logits,
            sentinel=list(view_logits.split(1)),
            residual=self._residual(images),
            shift=shift,
            attenuation=attenuation,
        )
        outputs = logits.softmax(1), self._answer.maps(members, label), view_logits.softmax(1)[None], maps[None, :2]
        scores = self._detector(signals), shift, attenuation, self._detector.reason_scores(signals)
        return Reading.of([output.numpy() for output in (*outputs, *scores)])
