"""How a checkpoint names a network that was trained elsewhere, and how that network is built again."""

import sys
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field
from torch import nn

from steadygaze.errors import NoGradientsError, ParameterError
from steadygaze_training.networks.base import Colour
from steadygaze_training.networks.foreign import ForeignNetwork, Scores

TRANSFORMING, SCRATCH = ("googlenet", "inception_v3"), "scratch"
"""torchvision makes these two renormalise their input with its own weights, but not from scratch."""
TRUSTED_FUNCTIONS: ContextVar[frozenset[str]] = ContextVar("TRUSTED_FUNCTIONS", default=frozenset())
"""Those that the user named on the command line. A file never gets code imported on its own word."""


class Imported(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["imported"] = "imported"
    library: Literal["timm", "torchvision", "transformers", "function"]
    name: str = Field(pattern=r"^[\w.:-]+$")
    """The architecture, transformers' model type, or `package.module:function`."""
    options: dict[str, Any] = {}
    """For transformers, the model's configuration. Otherwise `outputs`, and `size` if the weights depend on it."""
    mean: Colour = (0, 0, 0)
    std: Colour = (1, 1, 1)
    bgr: bool = False
    layer: str | None = None
    scores: Scores = "logits"
    output: int = 0

    def __str__(self) -> str:
        return self.name if self.library in ("timm", "function") else f"{self.name} from {self.library}"

    def build(self, classes: int) -> ForeignNetwork:
        return self.around(self.model())

    def model(self) -> nn.Module:
        builders = {"timm": _timm, "torchvision": _torchvision, "transformers": _transformers, "function": _function}
        return builders[self.library](self.name, self.options)

    def around(self, model: nn.Module) -> ForeignNetwork:
        settings = self.model_dump(include={"mean", "std", "bgr", "layer", "scores", "output"})
        return ForeignNetwork(model, **settings).float().eval().requires_grad_(False)


def _timm(name: str, options: dict[str, Any]) -> nn.Module:
    import timm

    # With a colon, timm would read the name as a repository or a folder.
    if not timm.is_model(name) or ":" in name:
        raise ParameterError(f"timm has no network {name}")
    arguments: dict[str, Any] = {"num_classes": options["outputs"]} if "outputs" in options else {}
    if "size" in options and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        arguments["img_size"] = int(options["size"])
    # This lets a plain transformer take the purified view at its own, smaller size.
    if timm.models.model_entrypoint(name).__module__.rpartition(".")[2] in ("vision_transformer", "deit"):
        arguments["dynamic_img_size"] = True
    model: nn.Module = timm.create_model(name, **arguments)
    return model


def _torchvision(name: str, options: dict[str, Any]) -> nn.Module:
    from torchvision.models import get_model

    arguments: dict[str, Any] = {"num_classes": options["outputs"]} if "outputs" in options else {}
    if name in TRANSFORMING:
        arguments |= {"transform_input": not options.get(SCRATCH), "aux_logits": False, "init_weights": False}
    if "size" in options and name.startswith("vit_"):
        arguments["image_size"] = int(options["size"])
    model: nn.Module = get_model(name, **arguments)
    return model


def _transformers(name: str, options: dict[str, Any]) -> nn.Module:
    import transformers

    if name not in transformers.CONFIG_MAPPING or name == "timm_wrapper":
        raise ParameterError(f"transformers has no model type {name} that steadygaze can rebuild")
    # These entries can name code to download.
    safe = {
        key: one for key, one in options.items() if key[0] != "_" and key not in ("auto_map", "attn_implementation")
    }
    config = transformers.CONFIG_MAPPING[name].from_dict(safe)
    model: nn.Module = transformers.AutoModelForImageClassification.from_config(config, trust_remote_code=False)
    return model


def _function(name: str, options: dict[str, Any]) -> nn.Module:
    if name not in TRUSTED_FUNCTIONS.get():
        raise NoGradientsError(f"its network is built by your own code; pass --import {name}")
    module, _, function = name.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        model = getattr(import_module(module), function)()
    except Exception as error:
        raise ParameterError(f"{name} failed with {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise ParameterError(f"{name} returned a {type(model).__name__}; it must return a torch.nn.Module")
    return model
