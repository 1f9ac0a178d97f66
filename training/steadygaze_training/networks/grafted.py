"""Any imported PyTorch classifier, made trainable: it gets a new head on its Grad-CAM layer, and FPAS or ANL."""

from contextlib import ExitStack
from typing import Literal

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor, nn

from steadygaze.errors import ParameterError
from steadygaze_training.graphs.grid import Grid
from steadygaze_training.networks.anl import ANL
from steadygaze_training.networks.base import Network
from steadygaze_training.networks.foreign import ForeignNetwork
from steadygaze_training.networks.fpas import FPAS
from steadygaze_training.networks.imported import Imported
from steadygaze_training.networks.pretrained import FPAS_WIDTH


def _first_convolution(network: nn.Module) -> nn.Conv2d:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.in_channels == 3:
            return layer
    raise ParameterError("FPAS goes beside a convolution that reads the image, and this network has none")


class ForeignTrunk(nn.Module):
    """A foreign network's feature map, as (N, C, h, w). A hook adds FPAS, because the network may read its stem."""

    def __init__(self, foreign: ForeignNetwork, *, fpas: bool) -> None:
        super().__init__()
        self.foreign, self.fpas = foreign, None
        if fpas:
            stem = _first_convolution(foreign)
            pyramid = FPAS(FPAS_WIDTH, stride=stem.stride[0])
            project = nn.Conv2d(pyramid.out_channels, stem.out_channels, 1, bias=False)
            nn.init.zeros_(project.weight)
            self.fpas = nn.Sequential(pyramid, project)

    def _add_fpas(self, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        assert self.fpas is not None
        added: Tensor = self.fpas(inputs[0])
        # A stem without padding gives a smaller map.
        margins = [(own - theirs) // 2 for own, theirs in zip(added.shape[2:], output.shape[2:], strict=True)]
        return output + added.narrow(2, margins[0], output.shape[2]).narrow(3, margins[1], output.shape[3])

    def forward(self, images: Tensor) -> Tensor:
        with ExitStack() as stack:
            if self.fpas is not None:
                stack.enter_context(_first_convolution(self.foreign).register_forward_hook(self._add_fpas))
            features = self.foreign.outputs(images)[1]
        grid = Grid.of(features.shape)
        assert grid is not None
        if grid.channels_first:
            return features
        cells = features.flatten(1, -2)[:, grid.extra_tokens :].transpose(1, 2)
        return torch.unflatten(cells, 2, (grid.side, grid.side))


class Grafted(BaseModel, frozen=True, extra="forbid"):
    """`size` is an input size that the source takes."""

    kind: Literal["grafted"] = "grafted"
    source: Imported
    size: PositiveInt
    fpas: bool = False
    anl: bool = False

    def __str__(self) -> str:
        return str(self.source) + " with FPAS" * self.fpas + " with ANL" * self.anl

    def build(self, classes: int) -> Network:
        backbone = ForeignTrunk(self.source.build(classes), fpas=self.fpas)
        with torch.no_grad():
            width = backbone(torch.zeros(1, 3, self.size, self.size)).shape[1]
        neck = ANL(width) if self.anl else nn.Identity()
        return Network(backbone, neck, nn.Linear(width, classes), mean=(0, 0, 0), std=(1, 1, 1))
