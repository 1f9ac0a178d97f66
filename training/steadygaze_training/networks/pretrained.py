"""A timm network, with FPAS or ANL grafted on so that neither changes anything until it is trained."""

from typing import Any, Literal

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from steadygaze.errors import ParameterError
from steadygaze_training.networks.anl import ANL
from steadygaze_training.networks.base import Network
from steadygaze_training.networks.fpas import FPAS

FPAS_WIDTH = 16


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


class Pretrained(BaseModel, frozen=True, extra="forbid"):
    """`name` is timm's, such as `resnet18.a1_in1k`."""

    kind: Literal["pretrained"] = "pretrained"
    # No colon: timm would take the rest for a repository or a folder to read, even for a stored checkpoint.
    name: str = Field(pattern=r"^[\w.-]+$")
    fpas: bool = False
    anl: bool = False

    def __str__(self) -> str:
        return self.name + " with FPAS" * self.fpas + " with ANL" * self.anl

    def build(self, classes: int, *, download: bool = False) -> Network:
        """With `download`, it has the published weights, and their head too if that has `classes` classes."""
        import timm

        try:
            model: Any = timm.create_model(self.name, pretrained=download, num_classes=classes).eval()
        except Exception as error:
            raise ParameterError(f"timm cannot load the network {self.name}: {error}") from error
        head = self._linear_head(model)
        model.reset_classifier(0)
        if self.fpas:
            name, stem = next((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d))
            model.set_submodule(name, GraftedStem(stem))
        neck = ANL(head.in_features) if self.anl else nn.Identity()
        return Network(Trunk(model), neck, head, mean=model.pretrained_cfg["mean"], std=model.pretrained_cfg["std"])

    def _linear_head(self, model: Any) -> nn.Linear:
        """The head, if the logits are it applied to the mean of a feature map. Only then is our Grad-CAM true."""
        head = model.get_classifier()
        probe = torch.randn(1, *model.pretrained_cfg["input_size"], generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            features = model.forward_features(probe)
            if isinstance(head, nn.Linear) and features.ndim == 4 and features.shape[1] == head.in_features:
                made_up = torch.randn(features.shape, generator=torch.Generator().manual_seed(0))
                if torch.allclose(model.forward_head(made_up), head(made_up.mean((2, 3))), atol=1e-4):
                    return head
        raise ParameterError(
            f"{self.name} does not end in average pooling and one linear layer, so it has no closed-form "
            "Grad-CAM; choose a ResNet, DenseNet, RegNet or EfficientNet"
        )
