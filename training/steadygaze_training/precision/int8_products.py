"""Quantise a transformer's matrix products to int8.

A few of its tokens and channels are far larger than the rest, so one range for a whole tensor would lose the others.
Each token gets its own range when the graph runs, and each channel is first evened out as in SmoothQuant (Xiao et al.,
2023). No image's answer depends on the others in its batch.
"""

from collections import defaultdict

import numpy as np
import onnx
import onnx_ir as ir

from steadygaze.imaging.decode import Pixels
from steadygaze.runtime.runners import Floats
from steadygaze_training.graphs.building import Builder, as_proto
from steadygaze_training.graphs.linking import TRANSFORMER_PREFIX
from steadygaze_training.graphs.running import each_batch, open_session
from steadygaze_training.precision.rounding import WEIGHT_LEVELS

NARROWEST = 32
RUNTIME_DOMAIN = "com.microsoft"

Readers = dict[ir.Value, list[ir.Node]]


def _weights(node: ir.Node) -> Floats:
    assert node.inputs[1] is not None and node.inputs[1].const_value is not None  # noqa: PT018
    return node.inputs[1].const_value.numpy()


def _linear_layers(graph: ir.Graph) -> Readers:
    """By their input. The queries, keys and values often share theirs."""
    readers: Readers = defaultdict(list)
    for node in graph:
        if node.op_type == "MatMul" and str(node.name).startswith(TRANSFORMER_PREFIX):
            tokens, weights = node.inputs
            stored = weights.const_value if weights else None
            if tokens and stored is not None and len(stored.shape) == 2 and len(_weights(node)) >= NARROWEST:
                readers[tokens].append(node)
    return readers


def _measure(source: onnx.ModelProto, inputs: tuple[Pixels, ...]) -> dict[str, tuple[Floats, Floats]]:
    """The mean and the typical largest size of each channel of each linear layer's input."""
    model = ir.from_proto(source)
    add, readers = Builder(model.graph), _linear_layers(model.graph)
    names, outputs = [str(tokens.name) for tokens in readers], []
    for tokens, layers in readers.items():
        rows = add("Reshape", tokens, [-1, len(_weights(layers[0]))])
        outputs += [add("ReduceMean", rows, [0], keepdims=0), add("ReduceMax", add("Abs", rows), [0], keepdims=0)]
    model.graph.outputs[:] = outputs
    batches = each_batch(open_session(as_proto(model)), *inputs, title="measuring the activations")
    averages = [np.mean(one, 0) for one in zip(*batches, strict=True)]
    return dict(zip(names, zip(averages[::2], averages[1::2], strict=True), strict=True))


def with_int8_products(source: onnx.ModelProto, *inputs: Pixels) -> onnx.ModelProto:
    model = ir.from_proto(source)
    graph, add = model.graph, Builder(model.graph)
    if not (readers := _linear_layers(graph)):
        return source
    measured, evening = _measure(source, inputs), {}

    def stored(name: str, array: np.typing.NDArray[np.generic]) -> ir.Value:
        if name not in graph.initializers:
            graph.register_initializer(ir.val(name, const_value=ir.tensor(array, name=name)))
        return graph.initializers[name]

    step, zero = stored("token_step", np.array(1 / 127, np.float32)), stored("token_zero", np.array(128, np.uint8))
    for tokens, layers in readers.items():
        means, peaks = measured[str(tokens.name)]
        # The sentinel's two passes share their weights, so the second takes over what the first has chosen.
        key = "+".join(str(layer.inputs[1] and layer.inputs[1].name) for layer in layers)
        if key not in evening:
            largest = np.max([np.abs(_weights(layer)).max(1) for layer in layers], 0)
            evening[key] = np.sqrt((largest + 1e-3 * largest.mean()) / (peaks + 1e-3 * peaks.mean() + 1e-20))
        gains = evening[key].astype(np.float32)
        even = add("Mul", tokens, stored(f"{key}.gains", gains))
        ranges = add("Max", add("ReduceMax", add("Abs", even), [-1]), 1e-20)
        rounded = add("QuantizeLinear", add("Div", even, ranges), step, zero)
        for number, layer in enumerate(layers):
            weights = _weights(layer) / gains[:, None]
            steps = np.abs(weights).max(0).clip(1e-30) / WEIGHT_LEVELS
            levels = (weights / steps).round()
            parts = (
                stored(f"{key}.{number}.levels", levels.astype(np.int8)),
                step,
                stored(f"{key}.{number}.steps", steps),
            )
            graph.append(node := ir.node("MatMulIntegerToFloat", [rounded, *parts, zero], domain=RUNTIME_DOMAIN))
            product, lost = add("Mul", node.outputs[0], ranges), (means * gains) @ (weights - levels * steps)
            layer.outputs[0].replace_all_uses_with(product)
            _correct_bias(add, product, lost)
    model.opset_imports[RUNTIME_DOMAIN] = 1
    return as_proto(model)


def _correct_bias(add: Builder, product: ir.Value, lost: Floats) -> None:
    """Make up for the rounding's mean effect. ONNX Runtime adds the two constants when it loads the graph."""
    for reader, place in product.uses():
        if reader.op_type == "Add" and (bias := reader.inputs[1 - place]) and bias.const_value is not None:
            reader.replace_input_with(1 - place, add("Add", bias, lost))
