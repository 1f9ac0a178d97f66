"""A shell is a defence's graph without its networks and weights: the views, the signals and the flag.

It is traced from `steadygaze_training.defence`, with a stand-in node for each network's logits and for each map. Two
shells ship ready, so that an ONNX model can be protected without PyTorch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from PIL import Image

from steadygaze.manifest import View
from steadygaze.runtime.runners import Floats

DOMAIN, LOGITS, CLASS_MAP = "steadygaze", "Logits", "ClassMap"
SENTINEL, PURIFIED = "sentinel", "purified"
"""The names that the stand-ins give the sentinel, at its own size and at the purified view's."""
SIGNALS = "signals"
"""The tensor that the flag's detector reads."""
DOUBT = "doubt"
"""In a cascade, the tensor that is 0 for the images that the first member answers alone."""
LARGEST_SMALL_SIZE = 64
PURIFIED_SHARE = 4 / 7
MODELS = Path(str(files("steadygaze_models")))
SHIPPED_RESIDUAL = MODELS / "imagenet" / "residual.safetensors"

Weights = Mapping[str, NDArray[Any]]


def member_name(index: int) -> str:
    return f"member-{index + 1}"


def features_name(network: str) -> str:
    """The tensor that holds a member's last feature map."""
    return f"{network}.features"


def purified_size(size: int) -> int:
    """A multiple of 16, which suits most networks' strides. Small images are not reduced."""
    return min(size, max(LARGEST_SMALL_SIZE, 16 * round(size * PURIFIED_SHARE / 16)))


def reduction_matrix(size: int, reduced: int) -> Floats:
    """Antialiased bilinear scaling as a matrix, (size, reduced). Products with it are fast on a CPU and on a GPU."""
    return np.array(Image.fromarray(np.eye(size, dtype=np.float32)).resize((reduced, size), Image.Resampling.BILINEAR))


@dataclass(frozen=True)
class Design:
    """What a shell depends on."""

    size: int
    votes: tuple[float, ...] = ()
    view: View = "raw"
    stretch: bool = False
    second_size: int | None = None
    """The members' input size, if they have an input rule of their own."""
    clear_lead: float | None = None

    @property
    def shipped(self) -> Path | None:
        """The ready-made shell, which takes any size and any number of classes, if one fits."""
        name = "small" if self.size <= LARGEST_SMALL_SIZE else "photo"
        return MODELS / f"shell-{name}.onnx" if self == Design(self.size) else None


def bind(shell: ir.Model, weights: Weights) -> None:
    """Turn those of the shell's inputs that `weights` names into stored tensors."""
    for value in [value for value in shell.graph.inputs if value.name in weights]:
        shell.graph.inputs.remove(value)
        value.const_value = ir.tensor(weights[str(value.name)], name=value.name)
        value.shape = ir.Shape(weights[str(value.name)].shape)
        shell.graph.register_initializer(value)
