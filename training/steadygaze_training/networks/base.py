"""What every classifier here can do, and `Network`, the base class of those that steadygaze trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from steadygaze_training.graphs.grid import Grid

Colour = tuple[float, float, float]


class Look(NamedTuple):
    """One pass of a network over some images."""

    logits: Tensor
    class_map: Callable[[Tensor], Tensor]
    """From a class for each image to its Grad-CAM before the ReLU, (N, h, w), times the number of cells."""


def weighted_cells(features: Tensor, gradient: Tensor) -> Tensor:
    """Grad-CAM, from a feature map and a logit's gradient with respect to it."""
    grid = Grid.of(features.shape)
    assert grid is not None
    cam: Tensor = grid.cells(features) @ grid.cells(gradient).sum(1)[..., None]
    return cam.view(-1, grid.side, grid.side)


def load_tensors(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Load a plain dict. Some modules, such as torchvision's MNASNet, refuse one that lacks their version numbers."""
    state = module.state_dict()
    state.clear()
    state.update(tensors)
    module.load_state_dict(state)


class BaseNetwork(nn.Module, ABC):
    """Images are (N, 3, H, W) in [0, 1]. Normalisation is inside, so that an attack's budget is in pixel units."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Colour, std: Colour) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(1, 3, 1, 1), persistent=False)

    @abstractmethod
    def outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        """Those of its `NetworkGraph`, starting with the logits."""

    @abstractmethod
    def look(self, images: Tensor) -> Look: ...

    def forward(self, images: Tensor) -> Tensor:
        return self.outputs(images)[0]


class Network(BaseNetwork):
    """A backbone, an optional neck, global average pooling and a linear head.

    Export lowers the precision of `backbone` and of nothing else.
    """

    def __init__(self, backbone: nn.Module, neck: nn.Module, head: nn.Linear, *, mean: Colour, std: Colour) -> None:
        super().__init__(mean, std)
        self.backbone = backbone
        self.neck = neck
        self.head = head

    def trunk(self, images: Tensor) -> Tensor:
        """The backbone's feature map, before the neck."""
        features: Tensor = self.backbone((images - self.mean) / self.std)
        return features

    def features(self, images: Tensor) -> Tensor:
        """The last feature map, (N, C, h, w)."""
        features: Tensor = self.neck(self.trunk(images))
        return features

    def embed(self, features: Tensor) -> Tensor:
        """The embedding that the linear head takes as its input."""
        return features.mean((2, 3))

    def logits(self, features: Tensor) -> Tensor:
        logits: Tensor = self.head(self.embed(features))
        return logits

    def class_map(self, features: Tensor, classes: Tensor) -> Tensor:
        gradient = torch.func.grad(lambda own: self.logits(own).gather(1, classes[:, None]).sum())(features)
        return weighted_cells(features, gradient)

    def outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.neck(trunk := self.trunk(images))
        return self.logits(features), features, trunk

    def look(self, images: Tensor) -> Look:
        logits, features, _ = self.outputs(images)
        return Look(logits, partial(self.class_map, features))
