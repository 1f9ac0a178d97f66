"""Published networks from timm or torchvision, to fine-tune, optionally with FPAS or ANL added.

An added module leaves the network's output unchanged until it is trained.
"""

import textwrap
from typing import Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from steadygaze.errors import ParameterError
from steadygaze_training.networks.anl import ANL
from steadygaze_training.networks.base import Colour, Network
from steadygaze_training.networks.fpas import FPAS
from steadygaze_training.networks.hidden_head import HiddenHeadNetwork

FPAS_WIDTH = 16
ALEXNET = "alexnet"


class Trunk(nn.Module):
    """A timm network up to its last feature map."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.model.forward_features(images)
        return features


class GraftedStem(nn.Module):
    """The pretrained first convolution, plus FPAS through a projection that starts at zero."""

    def __init__(self, original: nn.Conv2d) -> None:
        super().__init__()
        self.original = original
        self.fpas = FPAS(FPAS_WIDTH, stride=original.stride[0])
        self.project = nn.Conv2d(self.fpas.out_channels, original.out_channels, 1, bias=False)
        nn.init.zeros_(self.project.weight)

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.original(images) + self.project(self.fpas(images))
        return features


def create_model(name: str, classes: int | None, *, download: bool) -> Any:
    """Create timm's network of that name, or torchvision's AlexNet. Either has timm's `pretrained_cfg`."""
    import timm

    try:
        if name == ALEXNET:
            model = _alexnet(classes, download=download)
            model.pretrained_cfg = timm.models.PretrainedCfg(architecture=ALEXNET, license="torchvision's").to_dict()
        else:
            model = timm.create_model(name, download, num_classes=classes)
    except Exception as error:
        cause = textwrap.shorten(str(error), 300)
        raise ParameterError(f"cannot load the network {name}: {cause}") from error
    return model.eval()


def _alexnet(classes: int | None, *, download: bool) -> Any:
    from torchvision.models import alexnet

    model = alexnet(weights="DEFAULT" if download else None)
    if classes and classes != model.classifier[-1].out_features:
        model.classifier[-1] = nn.Linear(model.classifier[-1].in_features, classes)
    return model


class Pretrained(BaseModel, frozen=True, extra="forbid"):
    """A published architecture. `name` is a timm name, such as `resnet18.a1_in1k`, or `alexnet`.

    `mean` and `std` default to the published values.
    """

    kind: Literal["pretrained"] = "pretrained"
    # No colon: timm would read the rest of the name as a repository or a folder, even when it comes from a checkpoint.
    name: str = Field(pattern=r"^[\w.-]+$")
    fpas: bool = False
    anl: bool = False
    mean: Colour | None = None
    std: Colour | None = None

    def __str__(self) -> str:
        return self.name + " with FPAS" * self.fpas + " with ANL" * self.anl

    def build(self, classes: int, *, download: bool = False) -> Network:
        """Build the network. `download` loads the published weights, with their head if it has `classes` classes."""
        return self.around(create_model(self.name, classes, download=download))

    def around(self, model: Any) -> Network:
        """Split `model` into a backbone and a head. Raise `ParameterError` if it ends in another way."""
        settings, random = model.pretrained_cfg, torch.Generator().manual_seed(0)
        probe = torch.randn(1, *settings["input_size"], generator=random)
        mean, std = self.mean or settings["mean"], self.std or settings["std"]
        with torch.no_grad():
            features = (model.features if self.name == ALEXNET else model.forward_features)(probe)
            if not isinstance(features, Tensor) or features.ndim != 4 or probe.shape[1] != 3:
                raise self._refusal()
            made_up = torch.randn(features.shape, generator=random)
            expected = model.classifier(made_up.flatten(1)) if self.name == ALEXNET else model.forward_head(made_up)
            backbone, layers = _split(model)
            if not all(isinstance(one, nn.Linear) for one in layers):
                raise self._refusal()
            neck = ANL(features.shape[1]) if self.anl else nn.Identity()
            if len(layers) > 1:
                network: Network = HiddenHeadNetwork(backbone, neck, layers, mean=mean, std=std)
            else:
                network = Network(backbone, neck, layers[0], mean=mean, std=std)
            fits = network.embed(made_up).shape[1] == network.head.in_features
            if not fits or not torch.allclose(network.logits(made_up), expected, rtol=1e-3, atol=1e-4):
                raise self._refusal()
        if self.fpas:
            name, stem = next((name, one) for name, one in backbone.named_modules() if isinstance(one, nn.Conv2d))
            backbone.set_submodule(name, GraftedStem(stem))
        return network

    def _refusal(self) -> ParameterError:
        return ParameterError(
            f"{self.name} cannot be trained here: it must end in average pooling and one linear layer, or "
            "as VGG does; choose a ResNet, DenseNet, RegNet, EfficientNet, VGG or alexnet"
        )


def _split(model: Any) -> tuple[nn.Module, list[Any]]:
    """The backbone, and the head's layers."""
    if model.pretrained_cfg["architecture"] == ALEXNET:
        return model.features, [layer for layer in model.classifier if isinstance(layer, nn.Linear)]
    head = model.get_classifier()
    if model.pretrained_cfg["architecture"].startswith("vgg"):
        return model.features, [_as_linear(model.pre_logits.fc1), _as_linear(model.pre_logits.fc2), head]
    model.reset_classifier(0)
    return Trunk(model), [head]


def _as_linear(convolution: nn.Conv2d) -> nn.Linear:
    """Convert one of VGG's hidden layers, which timm implements as a convolution over the whole feature map."""
    linear = nn.Linear(convolution.weight[0].numel(), convolution.out_channels, device="meta")
    linear.load_state_dict({"weight": convolution.weight.flatten(1), "bias": convolution.bias}, assign=True)
    return linear
