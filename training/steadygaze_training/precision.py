"""Lower the precision of a graph's backbones. Views, heads, maps and signals stay in fp32."""

import copy
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

from steadygaze.images import Pixels
from steadygaze.runtime import INPUT
from steadygaze_training.tracing import BACKBONE_PREFIX

INT8_OPERATORS = ["Conv", "Add", "Relu", "MaxPool"]


def _backbone_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in model.graph.node if node.name.startswith(BACKBONE_PREFIX)]


def _prune(graph: onnx.GraphProto) -> None:
    """Drop unused weights, and the inferred types that an edit may have outdated."""
    used = {name for node in graph.node for name in node.input}
    kept = [weight for weight in graph.initializer if weight.name in used]
    graph.ClearField("initializer")
    graph.initializer.extend(kept)
    graph.ClearField("value_info")


def _norms_as_convolutions(source: onnx.ModelProto) -> onnx.ModelProto:
    """Rewrite each BatchNorm that follows no convolution as a depthwise one, which has an int8 kernel."""
    model = copy.deepcopy(source)
    weights = {weight.name: weight for weight in model.graph.initializer}
    for node in _backbone_nodes(model):
        if node.op_type != "BatchNormalization":
            continue
        gain, offset, mean, variance = (numpy_helper.to_array(weights[name]) for name in node.input[1:])
        epsilon = next((attribute.f for attribute in node.attribute if attribute.name == "epsilon"), 1e-5)
        scale = gain / np.sqrt(variance + epsilon)
        kernel = numpy_helper.from_array(scale.reshape(-1, 1, 1, 1), f"{node.name}_kernel")
        bias = numpy_helper.from_array(offset - mean * scale, f"{node.name}_bias")
        model.graph.initializer.extend([kernel, bias])
        inputs = [node.input[0], kernel.name, bias.name]
        node.CopyFrom(helper.make_node("Conv", inputs, node.output, node.name, group=len(scale), kernel_shape=[1, 1]))
    _prune(model.graph)
    return model


def _pad_colour_channels(model: onnx.ModelProto) -> None:
    """Give each stem's input a fourth channel, of zeros. The fast int8 kernel takes channels four at a time."""
    graph = model.graph
    weights = {weight.name: weight for weight in graph.initializer}
    stems = [node for node in _backbone_nodes(model) if node.op_type == "Conv" and weights[node.input[1]].dims[1] == 3]
    graph.initializer.append(numpy_helper.from_array(np.array([0, 0, 0, 0, 0, 1, 0, 0]), "fourth_channel"))
    padded: set[str] = set()
    for node in stems:
        kernel, name = weights[node.input[1]], f"{node.input[0]}_padded"
        # Networks with equal stems share one kernel, which an earlier one may have widened.
        widened = np.pad(numpy_helper.to_array(kernel), ((0, 0), (0, 4 - kernel.dims[1]), (0, 0), (0, 0)))
        kernel.CopyFrom(numpy_helper.from_array(widened, kernel.name))
        if name not in padded:
            padded.add(name)
            pad = helper.make_node("Pad", [node.input[0], "fourth_channel"], [name], name)
            graph.node.insert(list(graph.node).index(node), pad)
        node.input[0] = name


class _Feed:
    def __init__(self, pixels: Pixels) -> None:
        self._batches: Iterator[dict[str, Pixels]] = ({INPUT: image[None]} for image in pixels)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(self._batches, None)


def to_int8(source: onnx.ModelProto, pixels: Pixels) -> onnx.ModelProto:
    """Quantise, with the activation ranges that `pixels` bring about."""
    model = _norms_as_convolutions(source)
    _pad_colour_channels(model)
    # The quantiser logs advice to preprocess the graph, which the exporter has already done.
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "graph.onnx")
            quantization.quantize_static(
                model,
                path,
                _Feed(pixels),
                op_types_to_quantize=INT8_OPERATORS,
                nodes_to_quantize=[node.name for node in _backbone_nodes(model)],
                per_channel=True,
                # With all 8 bits of the weights, sums saturate on processors without VNNI.
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
            )
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)


def to_fp16(source: onnx.ModelProto) -> onnx.ModelProto:
    """Halve the backbones' weights, and cast what enters and leaves a backbone."""
    floats = {info.name for info in source.graph.value_info if info.type.tensor_type.elem_type == TensorProto.FLOAT}
    model = _norms_as_convolutions(source)
    graph = model.graph
    weights = {weight.name: weight for weight in graph.initializer if weight.data_type == TensorProto.FLOAT}
    # The names under which a tensor exists, by whether it is wanted in fp16.
    names: dict[tuple[str, bool], str] = {(name, False): name for name in weights}
    nodes = []
    for node in graph.node:
        half = node.name.startswith(BACKBONE_PREFIX)
        for place, name in enumerate(node.input):
            if (name, not half) in names and (name, half) not in names:
                converted = names[name, half] = f"{name}_fp{16 if half else 32}"
                if name in weights:
                    array = numpy_helper.to_array(weights[name]).astype(np.float16)
                    graph.initializer.append(numpy_helper.from_array(array, converted))
                else:
                    to = TensorProto.FLOAT16 if half else TensorProto.FLOAT
                    nodes.append(helper.make_node("Cast", [name], [converted], converted, to=to))
            node.input[place] = names.get((name, half), name)
        names |= {(name, half): name for name in node.output if name in floats}
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    _prune(graph)
    return model
