"""Quantise a graph's convolutional backbones to int8, using the measured ranges and means of their activations."""

import logging
import math
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import calibrate

from steadygaze.imaging.decode import Pixels
from steadygaze.runtime.runners import Floats
from steadygaze_training.graphs.linking import BACKBONE_PREFIX, TRANSFORMER_PREFIX
from steadygaze_training.graphs.running import each_batch, open_session
from steadygaze_training.precision.editing import backbone_nodes, prune, without_norms
from steadygaze_training.precision.equalising import equalised
from steadygaze_training.precision.rounding import corrected_bias, patch_rows, round_weights

INT8_OPERATORS = ["Conv", "Add", "Relu", "MaxPool"]
RANGE_QUANTILE = 0.7
"""The largest maps' range is this quantile of their per-image extremes, and that of smaller maps a higher one.

In a large map, clipping a few values loses less than coarser steps would. In a small one, those values are the answer.
"""

PATCHES = 20_000
MOST_COMPENSATED = 70_000
"""Convolutions with up to this many weights are rounded with error compensation. They are the early, sensitive ones."""


@dataclass(frozen=True)
class Activations:
    """What was measured on some images. Tensors go by their names in the graph."""

    ranges: dict[str, tuple[float, float]]
    means: dict[str, Floats]
    """Of each channel of each convolution's input."""
    covariances: dict[str, Floats]
    """Of the input patches of each small convolution, by the name of its weights."""


def _quantisable(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which the layers that read the image itself no longer count as backbone, and so stay in fp32.

    They are cheap. Rounding their input would cost accuracy, and would drown the faintest attacks.
    """
    model = without_norms(source)
    channels = {weight.name: weight.dims[1:2] for weight in model.graph.initializer}
    for node in backbone_nodes(model):
        # Some networks compute their kernels in the graph.
        if node.name.startswith(TRANSFORMER_PREFIX) or (node.op_type == "Conv" and node.input[1] not in channels):
            node.name = node.name.removeprefix(BACKBONE_PREFIX)
    stem_outputs: set[str] = set()
    for node in backbone_nodes(model):
        follows_stem = node.op_type in ("Relu", "MaxPool") and node.input[0] in stem_outputs
        if follows_stem or (node.op_type == "Conv" and channels[node.input[1]] == [3]):
            node.name = node.name.removeprefix(BACKBONE_PREFIX)
            stem_outputs.add(node.output[0])
    return model


def measure_activations(source: onnx.ModelProto, *inputs: Pixels) -> Activations:
    model = _quantisable(source)
    graph, shapes = model.graph, {weight.name: tuple(weight.dims) for weight in model.graph.initializer}
    nodes = [node for node in backbone_nodes(model) if node.op_type in INT8_OPERATORS]
    tensors = sorted({name for node in nodes for name in (*node.input, *node.output) if name and name not in shapes})
    convolutions = [node for node in nodes if node.op_type == "Conv"]
    convolved = sorted({node.input[0] for node in convolutions})
    small = {node.input[1]: node.input[0] for node in reversed(convolutions) if _is_small(node, shapes[node.input[1]])}
    graph.initializer.append(numpy_helper.from_array(np.array([0, 2, 3]), "all_but_channels"))
    reductions = []
    for operator, names, axes in [
        ("ReduceMin", tensors, []),
        ("ReduceMax", tensors, []),
        ("ReduceMean", convolved, ["all_but_channels"]),
    ]:
        graph.node.extend(
            helper.make_node(operator, [name, *axes], [f"{name}.{operator}"], keepdims=0) for name in names
        )
        reductions += [f"{name}.{operator}" for name in names]
    graph.node.extend(helper.make_node("Shape", [name], [f"{name}.Shape"], start=2) for name in tensors)
    reductions += [f"{name}.Shape" for name in tensors]
    wanted = [*reductions, *sorted({*small.values()})]
    seen: defaultdict[str, list[Floats]] = defaultdict(list)
    for found in each_batch(open_session(model, wanted), *inputs, title="measuring the activations"):
        outputs = dict(zip(wanted, found, strict=True))
        for name in reductions:
            seen[name].append(outputs[name])
        for weights, name in small.items():
            seen[weights].append(patch_rows(outputs[name][0], shapes[weights][2:], PATCHES // len(inputs[0]) + 1))
    cells = {name: np.prod(seen[f"{name}.Shape"][0]) for name in tensors}
    clipped = {name: (1 - RANGE_QUANTILE) * count / max(cells.values()) for name, count in cells.items()}
    return Activations(
        {
            name: (
                float(np.quantile(seen[f"{name}.ReduceMin"], clipped[name])),
                float(np.quantile(seen[f"{name}.ReduceMax"], 1 - clipped[name])),
            )
            for name in tensors
        },
        {name: np.mean(seen[f"{name}.ReduceMean"], 0) for name in convolved},
        {weights: np.atleast_2d(np.cov(np.concatenate(seen[weights]).T, dtype=np.float32)) for weights in small},
    )


def _is_small(convolution: onnx.NodeProto, shape: tuple[int, ...]) -> bool:
    grouped = any(attribute.name == "group" and attribute.i > 1 for attribute in convolution.attribute)
    return not grouped and math.prod(shape) <= MOST_COMPENSATED


def _narrowed(model: onnx.ModelProto, ranges: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    """Before a sum and a ReLU, a term needs no range so low that the other term cannot bring it back above zero."""
    readers, narrow = defaultdict(list), dict(ranges)
    for node in model.graph.node:
        for name in node.input:
            readers[name].append(node.op_type)
    for node in backbone_nodes(model):
        if node.op_type == "Add" and readers[node.output[0]] == ["Relu"] and {*node.input} <= ranges.keys():
            for term, other in (node.input, node.input[::-1]):
                if readers[term] == ["Add"]:
                    narrow[term] = max(ranges[term][0], -ranges[other][1]), ranges[term][1]
    return narrow


def to_int8(source: onnx.ModelProto, activations: Activations) -> onnx.ModelProto:
    model = _quantisable(source)
    stored = {weight.name: numpy_helper.to_array(weight) for weight in model.graph.initializer}
    for node in backbone_nodes(model):
        if node.op_type == "Conv":
            weights, *bias = (stored[name] for name in node.input[1:] if name)
            # The sentinel's passes over its views share their weights.
            if (name := f"{node.input[1]}_rounded") not in stored:
                stored[name] = round_weights(weights, activations.covariances.get(node.input[1]))
                model.graph.initializer.append(numpy_helper.from_array(stored[name], name))
            old_bias = bias[0] if bias else np.zeros(len(weights), np.float32)
            offset = corrected_bias(weights, stored[name], old_bias, activations.means[node.input[0]])
            node.input[1:] = name, f"{node.name}_offset"
            model.graph.initializer.append(numpy_helper.from_array(offset, node.input[2]))
    prune(model.graph)
    ranges = {
        name: tuple(np.array(end, np.float32) for end in ends)
        for name, ends in _narrowed(model, activations.ranges).items()
    }
    # The quantiser logs advice to preprocess the graph, which the exporter has already done.
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            path, cache = Path(scratch, "graph.onnx"), Path(scratch, "ranges.json")
            calibrate.save_tensors_data(calibrate.TensorsData(quantization.CalibrationMethod.MinMax, ranges), cache)
            quantization.quantize_static(
                model,
                path,
                calibration_cache_path=cache,
                op_types_to_quantize=INT8_OPERATORS,
                nodes_to_quantize=[node.name for node in backbone_nodes(model)],
                per_channel=True,
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
            )
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)


def with_int8_convolutions(source: onnx.ModelProto, *inputs: Pixels) -> onnx.ModelProto:
    """The activations' ranges are those on `inputs`."""
    if not any(node.op_type == "Conv" for node in backbone_nodes(_quantisable(source))):
        return source
    even = equalised(without_norms(source), *inputs)
    return to_int8(even, measure_activations(even, *inputs))
