"""Trace a network into its ONNX graph, and check that the graph computes the same."""

import copy
import io
import logging
import textwrap
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from steadygaze.errors import ParameterError
from steadygaze.runtime.runners import BATCH_AXIS
from steadygaze_training.batches import to_images
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.exportable import Exportable
from steadygaze_training.graphs.building import OPSET
from steadygaze_training.graphs.network import NetworkGraph
from steadygaze_training.graphs.running import noise
from steadygaze_training.networks.base import BaseNetwork

TOLERANCE = 0.01
"""Of the logits' range."""

log = logging.getLogger(__name__)


class Traced(nn.Module):
    """The exporter takes only modules. `owner` holds the weights that `function` uses."""

    def __init__(self, function: Callable[..., Any], owner: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def to_onnx(module: Traced, examples: Sequence[Tensor], *, batched: int, **names: Sequence[str]) -> ir.Model:
    """The first `batched` inputs can have any batch size."""
    batch = torch.export.Dim(BATCH_AXIS)
    shapes = tuple({0: batch} if place < batched else None for place in range(len(examples)))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    logging.getLogger("onnxscript").setLevel(logging.ERROR)
    # After a failure, the exporter prints the whole graph.
    with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
        program = torch.onnx.export(
            module.eval(),
            tuple(examples),
            dynamic_shapes=(shapes,),
            opset_version=OPSET,
            verbose=False,
            **names,  # type: ignore[arg-type]
        )
    assert program is not None
    return program.model


def _root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return textwrap.shorten(f"{type(error).__name__}: {error}", 300)


def trace_network(network: BaseNetwork, size: int) -> NetworkGraph:
    """For any batch size or, if the network's code does not allow that, for one image at a time."""
    plain = copy.deepcopy(network).cpu().to(memory_format=torch.contiguous_format)
    pixels = noise(3, size)
    images, fault = to_images(pixels).contiguous(), ""
    try:
        expected = plain(images).detach().numpy()
    except Exception as error:
        raise ParameterError(f"the network does not run at {size} px ({_root_cause(error)})") from error
    log.info("tracing the network at %d px", size)
    for batch in (2, 1):
        try:
            model = to_onnx(Traced(plain.outputs, plain), [images[:batch].clone()], batched=batch - 1)
            graph = NetworkGraph.of(model, size)
            gap = np.abs(graph.logits(pixels) - expected).max()
        except Exception as error:
            fault = _root_cause(error)
            continue
        if gap <= TOLERANCE * np.ptp(expected) + 1e-6:
            return graph
        fault = f"the logits then differ by {gap:.2g}"
    raise ParameterError(f"PyTorch cannot export the network to ONNX: {fault}")


def exportable(checkpoint: Checkpoint) -> Exportable:
    description, network = checkpoint.description, checkpoint.network
    return Exportable(
        description.labels,
        description.input,
        str(description.architecture),
        description.training,
        cache(partial(trace_network, network)),
        checkpoint,
        getattr(description.architecture, "layer", None),
    )
