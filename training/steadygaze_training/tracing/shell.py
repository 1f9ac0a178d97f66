"""Trace a defence, with stand-ins for its networks, into a shell."""

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor

from steadygaze.manifest import InputRule
from steadygaze.runtime.runners import INPUTS, Reading
from steadygaze_training.batches import to_images
from steadygaze_training.defence.model import FusedDefence
from steadygaze_training.defence.residual import ResidualNetwork
from steadygaze_training.defence.squeezers import Purifier
from steadygaze_training.graphs.building import forget_shapes
from steadygaze_training.graphs.shell import (
    CLASS_MAP,
    DOMAIN,
    DOUBT,
    LOGITS,
    PURIFIED,
    SENTINEL,
    SIGNALS,
    Design,
    member_name,
    purified_size,
)
from steadygaze_training.networks.base import BaseNetwork, Look
from steadygaze_training.networks.ensemble import Ensemble
from steadygaze_training.tracing.networks import Traced, to_onnx

# No node of a shell depends on these two numbers.
CLASSES, CELLS = 7, 5


class StandIn(BaseNetwork):
    def __init__(self, name: str, size: int) -> None:
        super().__init__((0, 0, 0), (1, 1, 1))
        self._name, self._size = name, size

    def outputs(self, images: Tensor) -> tuple[Tensor, ...]:
        name = self._name if images.shape[-1] == self._size else PURIFIED
        return (_node(LOGITS, [images], [CLASSES], network=name),)

    def look(self, images: Tensor) -> Look:
        logits = self(images)
        return Look(logits, lambda classes: _node(CLASS_MAP, [logits, classes], [CELLS, CELLS]))


def _node(operator: str, inputs: list[Tensor], shape: list[int], **attributes: str) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{operator}",
        inputs,
        {**attributes},
        dtype=torch.float32,
        shape=[inputs[0].shape[0], *shape],
        version=1,
    )


class _Cascade(Ensemble):
    """Keeps its doubt, so that the tensor can be given a name."""

    kept: Tensor

    def doubt(self, first_logits: Tensor) -> Tensor:
        self.kept = super().doubt(first_logits)
        return self.kept


class _WithSignals(FusedDefence):
    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        images, *second = map(to_images, inputs)
        analysis = self.analyse(images, *second)
        doubt = [vars(self.ensemble).pop("kept")] if isinstance(self.ensemble, _Cascade) else []
        return *self.reading(images, analysis), analysis.signals, *doubt


def trace_shell(design: Design) -> ir.Model:
    """Its inputs are the pixels, and then each of its own weights, by its name in `FusedDefence`."""
    sizes = [design.size, *([design.second_size] if design.second_size else [])]
    members = [StandIn(member_name(index), sizes[-1]) for index in range(len(design.votes))]
    parts = {"purifier": Purifier(design.size, purified_size(design.size)), "residual": ResidualNetwork()}
    defence = _WithSignals(
        StandIn(SENTINEL, design.size),
        members,
        design.votes,
        design.view,
        stretches=design.stretch,
        **parts,  # type: ignore[arg-type]
    )
    defence.second = InputRule(size=design.second_size) if design.second_size else None
    inner = [SIGNALS]
    if design.clear_lead:
        defence.ensemble, inner = _Cascade(members, design.votes, design.clear_lead), [SIGNALS, DOUBT]
    weights = {name: one for name, one in defence.state_dict().items() if one.is_floating_point()}
    if purified_size(design.size) < design.size:
        weights["purifier.reduction"] = defence.purifier.reduction

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(weights, inputs[len(sizes) :], strict=True))
        outputs: tuple[Tensor, ...] = torch.func.functional_call(defence, given, inputs[: len(sizes)])
        return outputs

    pixels = [torch.zeros(2, size, size, 3, dtype=torch.uint8) for size in sizes]
    fields = [field for field in Reading._fields if field != "gain" or design.stretch]
    names = {"input_names": [*INPUTS[: len(sizes)], *weights], "output_names": [*fields, *inner]}
    model = to_onnx(
        Traced(run, defence), [*pixels, *(one.clone() for one in weights.values())], batched=len(sizes), **names
    )
    for _ in inner:
        model.graph.outputs.pop()
    forget_shapes(model.graph)
    ClearMetadataAndDocStringPass()(model)
    return model
