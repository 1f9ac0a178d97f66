"""A network as export sees it, whether it came from PyTorch or from an ONNX file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from steadygaze.manifest import AttackCheck, InputRule
from steadygaze_training.graphs.network import NetworkGraph

if TYPE_CHECKING:
    from steadygaze_training.checkpoint import Checkpoint


@dataclass(frozen=True)
class Exportable:
    labels: list[str]
    input: InputRule
    architecture: str
    training: str
    graph_at: Callable[[int], NetworkGraph]
    """Its graph for images of that size. This raises `ParameterError` if the network cannot take them."""
    checkpoint: "Checkpoint | None" = None
    """The same network in PyTorch, which gives gradients."""
    map_layer: str | None = None
    attack_check: AttackCheck | None = None

    @property
    def graph(self) -> NetworkGraph:
        return self.graph_at(self.input.size)
