"""Add nodes to an ONNX graph, and follow its edges."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

# ONNX Runtime's CUDA kernels lag behind new opsets, and a single node that falls back to the CPU disables CUDA graphs.
OPSET = 18


class Builder:
    """`add("Mul", x, 2.0)` appends a node and gives its output. Numbers and lists become constants."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        node = ir.node(operator, [self._value(one) for one in inputs], attributes)
        self.graph.append(node)
        return node.outputs[0]

    def _value(self, one: Any) -> ir.Value | None:
        if one is None or isinstance(one, ir.Value):
            return one
        array = np.asarray(one)
        return self("Constant", value=ir.tensor(array.astype(np.float32 if array.dtype.kind == "f" else np.int64)))


def _reachable(values: Iterable[ir.Value], neighbours: Callable[[ir.Value], Iterable[ir.Value]]) -> set[ir.Value]:
    found, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += neighbours(value)
    return found


def upstream(*values: ir.Value) -> set[ir.Value]:
    """The values, and all that they are computed from."""
    return _reachable(values, lambda value: filter(None, node.inputs) if (node := value.producer()) else ())


def downstream(*values: ir.Value) -> set[ir.Value]:
    """The values, and all that are computed from their content. A tensor's shape is not its content."""

    def computed(value: ir.Value) -> Iterable[ir.Value]:
        return (one for node in value.consumers() if node.op_type not in ("Shape", "Size") for one in node.outputs)

    return _reachable(values, computed)


def made_by(value: ir.Value | None) -> str:
    """The operator that computes `value`, or "" for an input or a weight."""
    node = value.producer() if value else None
    return node.op_type if node else ""


def setting(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def tidy(model: ir.Model) -> None:
    """Order the nodes, drop the unused ones, and make every name unique."""
    for step in (common.TopologicalSortPass, common.RemoveUnusedNodesPass, common.NameFixPass):
        step()(model)


def forget_shapes(graph: ir.Graph) -> None:
    """Drop the shapes that were inferred for the inner tensors, which an edit has made stale."""
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None


def as_proto(model: ir.Model) -> onnx.ModelProto:
    tidy(model)
    return ir.to_proto(model)
