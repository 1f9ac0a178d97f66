"""Grad-CAM (Selvaraju et al.) as ONNX nodes, for any network whose last layers can be differentiated."""

from contextlib import suppress

import numpy as np
import onnx_ir as ir

from steadygaze_training.graphs.building import Builder, as_proto, made_by, setting, upstream
from steadygaze_training.graphs.gradients import RESHAPING, SAMPLE, NoGradientError, backpropagate, sample
from steadygaze_training.graphs.grid import Grid, Layer, choose_layer, feature_maps
from steadygaze_training.graphs.running import noise, open_session, run

MOST_LAYERS_TRIED = 60
REARRANGING = (*RESHAPING, "Transpose")


def _first_gradient(add: Builder, logits: ir.Value, classes: ir.Value, features: ir.Value) -> tuple[ir.Value, ir.Value]:
    """A tensor, and the gradient of each image's logit with respect to it."""
    last = logits.producer()
    # A last linear layer's gradient is a row of its weights. Looking that up saves reading all the others.
    if last and last.op_type == "Gemm" and setting(last, "transB") and setting(last, "alpha", 1) == 1:
        embedding, weights = last.inputs[:2]
        if embedding and weights and weights.const_value is not None and embedding is not features:
            return embedding, add("Gather", weights, classes)
    chosen = add("Equal", add("Unsqueeze", classes, [1]), np.arange(sample(logits).shape[1]))
    return logits, add("Cast", chosen, to=ir.DataType.FLOAT)


def class_map(add: Builder, logits: ir.Value, features: ir.Value, classes: ir.Value) -> ir.Value:
    """Grad-CAM of each image's class before its ReLU, (N, h, w), times the number of cells."""
    gradients = backpropagate(add, *_first_gradient(add, logits, classes, features), features)
    gradient = next((gradient for value, gradient in gradients if value is features), None)
    shape = sample(features).shape
    if gradient is None or (grid := Grid.of(shape)) is None:
        raise NoGradientError("the logits do not depend on a square feature map")
    if grid.channels_first:
        weights = add("Unsqueeze", add("ReduceSum", gradient, [2, 3], keepdims=0), [1])
        cam = add("MatMul", weights, add("Reshape", features, [0, 0, -1]))
    else:
        cells, slopes = (
            add("Slice", add("Reshape", one, [0, -1, shape[-1]]), [grid.extra_tokens], [2**31], [1])
            for one in (features, gradient)
        )
        cam = add("MatMul", cells, add("Transpose", add("ReduceSum", slopes, [1]), perm=[0, 2, 1]))
    return add("Reshape", cam, [-1, grid.side, grid.side])


def _normalises(value: ir.Value) -> bool:
    """Old opsets have no operator for a layer norm, so it is known by what reads it: a linear layer."""
    return made_by(value) == "LayerNormalization" or any(
        node.op_type == "MatMul" and (weights := node.inputs[1]) and weights.const_value is not None
        for node in value.consumers()
    )


def find_layer(source: ir.Model, size: int) -> str | None:
    """The tensor to explain a network by, if only its graph is known. Its values must have their samples."""
    model = source.clone()
    graph, logits = model.graph, model.graph.outputs[0]
    batch, add, gradients = len(sample(logits)), Builder(graph), {}
    values = [
        value for node in graph if node.op_type not in REARRANGING for value in node.outputs if SAMPLE in value.meta
    ]
    # Inside an attention, much that is no feature map has the shape of one.
    products = [
        node
        for node in graph
        if node.op_type == "MatMul" and not any(one and one.const_value is not None for one in node.inputs)
    ]
    attended = upstream(*(node.outputs[0] for node in products))
    values = [value for value in values if value not in attended or _normalises(value)]
    maps = feature_maps({value: sample(value).shape for value in values}, batch)[:MOST_LAYERS_TRIED]
    seed = add("Identity", np.random.default_rng(0).normal(size=sample(logits).shape))
    with suppress(NoGradientError):
        for value, gradient in backpropagate(add, logits, seed, *maps):
            if value in maps:
                gradients[str(value.name), _normalises(value)] = add("Identity", gradient)
    if not gradients:
        return None
    graph.outputs[:] = gradients.values()
    found = run(open_session(as_proto(model)), noise(batch, size))
    return choose_layer(Layer(name, one, norm) for (name, norm), one in zip(gradients, found, strict=True))
