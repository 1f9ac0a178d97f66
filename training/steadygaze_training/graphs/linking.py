"""Put the networks' graphs, and their Grad-CAM, in the place of a shell's stand-ins."""

import math
from collections.abc import Mapping

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import version_converter

from steadygaze.errors import BundleError
from steadygaze.runtime.runners import BATCH_AXIS, INPUTS
from steadygaze_training.graphs.building import Builder, as_proto, downstream, forget_shapes, setting, upstream
from steadygaze_training.graphs.grad_cam import class_map
from steadygaze_training.graphs.network import NetworkGraph
from steadygaze_training.graphs.running import noise, open_session, run
from steadygaze_training.graphs.shell import (
    CLASS_MAP,
    DOMAIN,
    LOGITS,
    PURIFIED,
    SENTINEL,
    Design,
    Weights,
    bind,
    features_name,
)

BACKBONE_PREFIX = "backbone_"
"""Only the nodes whose names start with this lose precision."""
TRANSFORMER_PREFIX = f"{BACKBONE_PREFIX}transformer_"
"""For a backbone that has most of its weights in matrix products."""
RESIDUAL_STRIDE = 8
BACKBONE = "backbone"


def _mark_backbone(graph: ir.Graph) -> None:
    """It runs from the first layer with weights to the last feature map, or to the logits if there is none."""
    before = upstream(graph.outputs[-1])
    layers = [node for node in graph if node.op_type in ("Conv", "MatMul") and node.outputs[0] in before]
    weights = {"Conv": 0, "MatMul": 0}
    for node in layers[1:]:
        weights[node.op_type] += sum(one.const_value.size for one in node.inputs if one and one.const_value is not None)
    prefix = TRANSFORMER_PREFIX if weights["MatMul"] > weights["Conv"] else BACKBONE_PREFIX
    for value in before & downstream(*(node.outputs[0] for node in layers)):
        if maker := value.producer():
            maker.meta[BACKBONE] = prefix


def _insert(network: NetworkGraph, model: ir.Model, images: ir.Value, prefix: str) -> list[ir.Value]:
    """Copy a network into `model`, reading `images`. Give its outputs."""
    own = network.model.clone()
    if own.opset_imports[""] < model.opset_imports[""]:
        version_converter.convert_version(own, model.opset_imports[""])
    graph, outputs = own.graph, list(own.graph.outputs)
    _mark_backbone(graph)
    model.opset_imports.update(own.opset_imports)
    graph.inputs[0].replace_all_uses_with(images)
    graph.outputs.clear()
    for name in list(graph.initializers):
        weight = graph.initializers.pop(name)
        weight.name = f"{prefix}.{name}"
        model.graph.register_initializer(weight)
    nodes = list(graph)
    graph.remove(nodes)
    model.graph.extend(nodes)
    return outputs


def _replace(stand_in: ir.Node, value: ir.Value) -> None:
    stand_in.outputs[0].replace_all_uses_with(value)
    assert stand_in.graph is not None
    stand_in.graph.remove(stand_in, safe=True)


def _fill_stand_ins(model: ir.Model, networks: Mapping[str, NetworkGraph], *, maps: bool) -> None:
    add, passes = Builder(model.graph), {}
    common.CommonSubexpressionEliminationPass()(model)
    for number, node in enumerate([node for node in model.graph if node.op_type == LOGITS]):
        name = setting(node, "network")
        assert node.inputs[0] is not None
        outputs = _insert(networks[name], model, node.inputs[0], f"{name}.{number}")
        passes[outputs[0]] = name, outputs[1:2]
        if name not in (SENTINEL, PURIFIED) and outputs[1:]:
            outputs[1].name = features_name(name)
        _replace(node, outputs[0])
    for node in [node for node in model.graph if node.op_type == CLASS_MAP]:
        logits, classes = node.inputs
        assert logits is not None and classes is not None  # noqa: PT018
        name, features = passes[logits]
        if not maps:
            cam = add("Mul", add("Cast", add("Unsqueeze", classes, [1, 2]), to=ir.DataType.FLOAT), 0.0)
        else:
            cam = class_map(add, logits, features[0], classes)
            if name == PURIFIED and (grid := networks[SENTINEL].grid) and grid != networks[name].grid:
                cam = add("Resize", add("Unsqueeze", cam, [1]), None, None, [grid.side] * 2, mode="linear", axes=[2, 3])
                cam = add("Squeeze", cam, [1])
        _replace(node, cam)
    del model.opset_imports[DOMAIN]


def link(
    shell: ir.Model, design: Design, networks: Mapping[str, NetworkGraph], weights: Weights, *, maps: bool
) -> onnx.ModelProto:
    """The whole fp32 graph. `weights` are those of the residual network, the detector and the purifier."""
    model, graph = shell, shell.graph
    if len(batches := {network.batch for network in networks.values()} - {None}) > 1:
        raise BundleError("the networks have different fixed batch sizes; export one of them with a free batch size")
    batch = batches.pop() if batches else None
    if (opset := max(network.model.opset_imports[""] for network in networks.values())) > model.opset_imports[""]:
        version_converter.convert_version(model, opset)
    for node in graph:
        # The residual network looks for a patch in a window, which must fit into a small image.
        if node.op_type == "AveragePool":
            cells = math.ceil((design.size - 2) / RESIDUAL_STRIDE)
            window = [min(side, cells) for side in setting(node, "kernel_shape")]
            node.attributes.add(ir.AttrInt64s("kernel_shape", window))
    _fill_stand_ins(model, networks, maps=maps)
    common.DeduplicateHashedInitializersPass()(model)
    bind(model, weights)
    sizes = [design.size, design.second_size or design.size][: len(graph.inputs)]
    for value, name, size in zip(graph.inputs, INPUTS, sizes, strict=False):
        value.name, value.shape = name, ir.Shape([batch or BATCH_AXIS, size, size, 3])
    forget_shapes(graph)
    graph.sort()
    for index, node in enumerate(graph):
        node.name = f"{node.meta.get(BACKBONE, '')}{node.op_type}_{index}"
    # Exporters store stack traces in the metadata, which would leak their machine's file paths.
    common.ClearMetadataAndDocStringPass()(model)
    for value in (*graph.inputs, *graph.initializers.values(), *(one for node in graph for one in node.outputs)):
        value.metadata_props.clear()
        value.doc_string = None
    proto = as_proto(model)
    for output, content in zip(
        proto.graph.output, run(open_session(proto), *(noise(1, size) for size in sizes)), strict=True
    ):
        shape = [batch or BATCH_AXIS, *content.shape[1:]]
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, shape))
    return proto
