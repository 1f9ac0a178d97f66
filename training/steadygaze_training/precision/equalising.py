"""Even out the ranges of a convolutional backbone's channels, which in int8 all share one range.

A channel that is scaled up in the convolutions that write it, and down in those that read it, changes nothing in fp32
(Nagel et al., 2019). ReLU, pooling and residual sums let such a scale pass, so the tensors that they join share it.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import onnx
import onnx_ir as ir

from steadygaze.imaging.decode import Pixels
from steadygaze.runtime.runners import Floats
from steadygaze_training.graphs.building import Builder, as_proto, setting
from steadygaze_training.graphs.linking import BACKBONE_PREFIX, TRANSFORMER_PREFIX
from steadygaze_training.graphs.running import each_batch, open_session

PASSING = ("Relu", "MaxPool", "Add")
STRENGTH = 0.6
"""At 1 all channels get the same range, which leaves all of the unevenness to the weights."""
MOST_GAIN = 16.0


def _is_backbone(node: ir.Node) -> bool:
    return str(node.name).startswith(BACKBONE_PREFIX) and not str(node.name).startswith(TRANSFORMER_PREFIX)


def _is_convolution(node: ir.Node) -> bool:
    return (
        node.op_type == "Conv"
        and _is_backbone(node)
        and all(not one or one.is_initializer() for one in node.inputs[1:])
    )


def _groups(graph: ir.Graph) -> list[list[ir.Value]]:
    """The sets of tensors that can take one scale for each channel. Passes that share weights share their scales."""
    parents: dict[Hashable, Hashable] = {}

    def root(item: Hashable) -> Hashable:
        while item in parents:
            item = parents[item]
        return item

    def join(first: Hashable, second: Hashable) -> None:
        if root(first) != root(second):
            parents[root(first)] = root(second)

    tensors: list[ir.Value] = []
    for node in graph:
        if _is_convolution(node):
            join(node.outputs[0], ("written", node.inputs[1]))
            join(node.inputs[0], ("read", node.inputs[1]))
        elif node.op_type in PASSING and _is_backbone(node):
            for value in node.inputs:
                join(value, node.outputs[0])
        else:
            continue
        tensors.append(node.outputs[0])
    scalable = set(tensors)
    fixed = {root(item) for item in parents if isinstance(item, ir.Value) and item not in scalable}
    groups = defaultdict(list)
    for tensor in tensors:
        if root(tensor) not in fixed:
            groups[root(tensor)].append(tensor)
    return [
        group
        for group in groups.values()
        if any(map(_is_convolution, (one for tensor in group for one in tensor.consumers())))
    ]


def _channel_peaks(source: onnx.ModelProto, names: list[str], inputs: tuple[Pixels, ...]) -> dict[str, Floats]:
    """Each channel's size: a high quantile of its largest values in the images."""
    model = ir.from_proto(source)
    add, values = Builder(model.graph), ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs[:] = [add("ReduceMax", add("Abs", values[name]), [0, 2, 3], keepdims=0) for name in names]
    batches = each_batch(open_session(as_proto(model)), *inputs, title="measuring the channels")
    return {
        name: np.quantile(peaks, 0.9, axis=0) for name, peaks in zip(names, zip(*batches, strict=True), strict=True)
    }


def _rescale(convolution: ir.Node, read: Floats | None, written: Floats | None, made: dict[str, ir.Value]) -> None:
    kernel = convolution.inputs[1]
    for place, weight in enumerate(convolution.inputs[1:], 1):
        if weight is None or weight.const_value is None or kernel is None:
            continue
        if (name := f"{weight.name}.even.{kernel.name}" if place > 1 else f"{weight.name}.even") not in made:
            array = weight.const_value.numpy().astype(np.float64)
            if written is not None:
                array = (array.T * written).T
            if read is not None and place == 1:
                groups = setting(convolution, "group", 1)
                array = array / read.reshape(groups, -1, 1, 1).repeat(len(array) // groups, 0)
            made[name] = ir.val(name, const_value=ir.tensor(array.astype(np.float32), name=name))
        convolution.replace_input_with(place, made[name])


def equalised(source: onnx.ModelProto, *inputs: Pixels) -> onnx.ModelProto:
    """The same function, with channels whose ranges on `inputs` are closer together."""
    model = ir.from_proto(source)
    graph, add = model.graph, Builder(model.graph)
    if not (groups := _groups(graph)):
        return source
    # What a ReLU is about to cut off needs no range.
    kept = [
        [str(one.name) for one in group if {node.op_type for node in one.consumers()} != {"Relu"}] for group in groups
    ]
    peaks = _channel_peaks(source, [name for names in kept for name in names], inputs)
    gains: dict[ir.Value | None, Floats] = {}
    for group, names in zip(groups, kept, strict=True):
        shares = np.max([peaks[name] / peaks[name].max(initial=1e-30) for name in names], 0)
        gains |= dict.fromkeys(group, (shares.clip(1e-12) ** -STRENGTH).clip(max=MOST_GAIN))
    made: dict[str, ir.Value] = {}
    for node in [node for node in graph if _is_convolution(node)]:
        _rescale(node, gains.get(node.inputs[0]), gains.get(node.outputs[0]), made)
    for weight in made.values():
        graph.register_initializer(weight)
    for tensor in (tensor for group in groups for tensor in group):
        others = [use for use in tensor.uses() if not _is_convolution(use.node) and use.node.outputs[0] not in gains]
        restored = add("Mul", tensor, 1 / gains[tensor][:, None, None]) if others else None
        for reader, place in others:
            reader.replace_input_with(place, restored)
    return as_proto(model)
