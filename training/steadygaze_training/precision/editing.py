"""Edits of an ONNX graph that both the int8 and the fp16 conversion need."""

import copy
from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from steadygaze_training.graphs.linking import BACKBONE_PREFIX, TRANSFORMER_PREFIX


def backbone_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.name.startswith(BACKBONE_PREFIX)]


def prune(graph: onnx.GraphProto) -> None:
    """Drop unused weights, and the inferred types and shapes, which an edit may have made stale."""
    used = {name for node in graph.node for name in node.input}
    kept = [weight for weight in graph.initializer if weight.name in used]
    graph.ClearField("initializer")
    graph.initializer.extend(kept)
    graph.ClearField("value_info")


def without_norms(source: onnx.ModelProto) -> onnx.ModelProto:
    """Fold each BatchNorm into the convolution before it, or else make it a depthwise one, which has an int8 kernel.

    In a transformer, one that does not follow a convolution may work on tokens, and stays as it is.
    """
    model = copy.deepcopy(source)
    graph = model.graph
    stored = {weight.name: numpy_helper.to_array(weight) for weight in graph.initializer}
    makers = {node.output[0]: node for node in graph.node}
    readers = Counter(name for node in graph.node for name in node.input)

    def store(name: str, array: np.typing.NDArray[np.float32]) -> str:
        if name not in stored:
            stored[name] = array
            graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    for node in [node for node in backbone_nodes(model) if node.op_type == "BatchNormalization"]:
        gain, offset, mean, variance = (stored[name] for name in node.input[1:])
        epsilon = next((attribute.f for attribute in node.attribute if attribute.name == "epsilon"), 1e-5)
        scale = gain / np.sqrt(variance + epsilon)
        before, kernel, bias = makers.get(node.input[0]), scale.reshape(-1, 1, 1, 1), offset - mean * scale
        if before and before.op_type == "Conv" and readers[node.input[0]] == 1:
            own = [name for name in before.input[1:] if name]
            name = "+".join([*own, *node.input[1:]])
            kernel, bias = kernel * stored[own[0]], bias + (scale * stored[own[1]] if own[1:] else 0)
            before.input[1:] = store(f"{name}_kernel", kernel), store(f"{name}_bias", bias)
            before.output[0] = node.output[0]
            graph.node.remove(node)
        elif not node.name.startswith(TRANSFORMER_PREFIX):
            inputs = [node.input[0], store(f"{node.name}_kernel", kernel), store(f"{node.name}_bias", bias)]
            node.CopyFrom(
                helper.make_node("Conv", inputs, node.output, node.name, group=len(scale), kernel_shape=[1, 1])
            )
    prune(graph)
    return model
