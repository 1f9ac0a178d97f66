"""Backpropagation as ONNX nodes, for the operators that classifiers' heads and transformer blocks are made of."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from steadygaze_training.graphs.building import Builder, downstream, setting

SAMPLE = "sample"
"""The key of a value's metadata that holds its content in one run of the graph. The rules read shapes from it."""


class NoGradientError(Exception):
    """An operator on the way has no rule here."""


def sample(value: ir.Value | None) -> NDArray[Any]:
    if value is not None and value.const_value is not None:
        return value.const_value.numpy()
    if value is None or SAMPLE not in value.meta:
        raise NoGradientError("the layer lies too far from the output")
    content: NDArray[Any] = value.meta[SAMPLE]
    return content


@dataclass(frozen=True)
class Step:
    """The way back through one node, to its input number `place`."""

    add: Builder
    node: ir.Node
    place: int
    gradients: list[ir.Value | None]
    """Of each of the node's outputs."""

    @property
    def x(self) -> ir.Value | None:
        return self.node.inputs[self.place]

    @property
    def y(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def gradient(self) -> ir.Value | None:
        return self.gradients[0]

    def operand(self, place: int) -> ir.Value | None:
        return self.node.inputs[place] if place < len(self.node.inputs) else None

    def numbers(self, place: int, default: Any) -> Any:
        return default if self.operand(place) is None else sample(self.operand(place)).tolist()

    def times(self, factor: Any) -> ir.Value:
        return self.add("Mul", self.gradient, factor)

    def where(self, comparison: str, left: Any, right: Any) -> ir.Value:
        return self.add("Cast", self.add(comparison, left, right), to=ir.DataType.FLOAT)

    def between(self, value: Any, low: Any, high: Any) -> ir.Value:
        return self.add("Mul", self.where("Greater", value, low), self.where("Less", value, high))

    def unbroadcast(self, gradient: ir.Value | None) -> ir.Value:
        """Sum over the axes along which the input was repeated."""
        own, wide = sample(self.x).shape, sample(self.y).shape
        missing = len(wide) - len(own)
        axes = [axis for axis, side in enumerate((1,) * missing + own) if side != wide[axis]]
        summed = self.add("ReduceSum", gradient, axes) if axes else self.add("Identity", gradient)
        return self.add("Squeeze", summed, list(range(missing))) if missing else summed

    def only_first(self) -> None:
        if self.place:
            raise NoGradientError(f"the weights of a {self.node.op_type} depend on the image")


def _gelu(step: Step) -> ir.Value:
    """The slope of the exact form. That of the tanh form differs from it by less than 0.001."""
    add, x = step.add, step.x
    below = add("Add", add("Mul", add("Erf", add("Mul", x, 0.5**0.5)), 0.5), 0.5)
    density = add("Mul", add("Exp", add("Mul", add("Mul", x, x), -0.5)), (2 * math.pi) ** -0.5)
    return add("Add", below, add("Mul", x, density))


def _hard_swish(step: Step) -> ir.Value:
    ramp = step.add("Mul", step.add("Add", step.add("Div", step.x, 3.0), 0.5), step.between(step.x, -3.0, 3.0))
    return step.add("Add", ramp, step.where("GreaterOrEqual", step.x, 3.0))


def _power(step: Step) -> ir.Value:
    step.only_first()
    exponent = sample(step.operand(1)).astype(float)
    return step.add("Mul", step.add("Pow", step.x, exponent - 1), exponent)


def _norm_gain(step: Step) -> NDArray[Any]:
    gain = sample(step.operand(1)) / np.sqrt(sample(step.operand(4)) + setting(step.node, "epsilon", 1e-5))
    return np.reshape(gain, (-1, *[1] * (sample(step.x).ndim - 2)))


SLOPES: dict[str, Callable[[Step], Any]] = {
    "Add": lambda s: 1.0,
    "Expand": lambda s: 1.0,
    "Sub": lambda s: (1.0, -1.0)[s.place],
    "Neg": lambda s: -1.0,
    "Mul": lambda s: s.operand(1 - s.place),
    "Div": lambda s: s.add("Div", s.add("Neg", s.y), s.x) if s.place else s.add("Reciprocal", s.operand(1)),
    "Pow": _power,
    "Sqrt": lambda s: s.add("Div", 0.5, s.y),
    "Reciprocal": lambda s: s.add("Neg", s.add("Mul", s.y, s.y)),
    "Exp": lambda s: s.y,
    "Log": lambda s: s.add("Reciprocal", s.x),
    "Erf": lambda s: s.add("Mul", s.add("Exp", s.add("Neg", s.add("Mul", s.x, s.x))), 2 / math.pi**0.5),
    "Tanh": lambda s: s.add("Sub", 1.0, s.add("Mul", s.y, s.y)),
    "Sigmoid": lambda s: s.add("Mul", s.y, s.add("Sub", 1.0, s.y)),
    "Softplus": lambda s: s.add("Sigmoid", s.x),
    "Relu": lambda s: s.where("Greater", s.y, 0.0),
    "LeakyRelu": lambda s: s.add("Where", s.add("Greater", s.x, 0.0), 1.0, setting(s.node, "alpha", 0.01)),
    "PRelu": lambda s: s.add("Where", s.add("Greater", s.x, 0.0), 1.0, s.operand(1)),
    "Elu": lambda s: s.add("Where", s.add("Greater", s.x, 0.0), 1.0, s.add("Add", s.y, setting(s.node, "alpha", 1.0))),
    "Gelu": _gelu,
    "HardSigmoid": lambda s: s.add("Mul", s.between(s.y, 0.0, 1.0), setting(s.node, "alpha", 0.2)),
    "HardSwish": _hard_swish,
    "Clip": lambda s: s.where("Equal", s.x, s.y),
    "Max": lambda s: s.where("Equal", s.x, s.y),
    "Min": lambda s: s.where("Equal", s.x, s.y),
    "Where": lambda s: s.add("Where", s.operand(0), float(s.place == 1), float(s.place == 2)),
    "BatchNormalization": _norm_gain,
}
"""The derivative of each operator that works element by element."""


def _reduction(step: Step) -> ir.Value:
    add, kind, shape = step.add, step.node.op_type, sample(step.x).shape
    if kind.endswith("Pool"):
        if math.prod(sample(step.y).shape[2:]) > 1 or tuple(setting(step.node, "kernel_shape", shape[2:])) != shape[2:]:
            raise NoGradientError(f"a {kind} does not cover its whole input")
        axes = list(range(2, len(shape)))
    else:
        axes = step.numbers(1, list(range(len(shape))))
    gradient, result = (
        one if setting(step.node, "keepdims", 1) else add("Unsqueeze", one, axes) for one in (step.gradient, step.y)
    )
    if "Max" in kind:
        highest = step.where("Equal", step.x, result)
        return add("Mul", add("Div", gradient, add("ReduceSum", highest, axes)), highest)
    if kind == "ReduceL2":
        return add("Mul", add("Div", gradient, result), step.x)
    share = 1.0 if kind == "ReduceSum" else 1 / math.prod(shape[axis] for axis in axes)
    return add("Expand", add("Mul", gradient, share), add("Shape", step.x))


def _softmax(step: Step) -> ir.Value:
    add, axes = step.add, [setting(step.node, "axis", -1)]
    return add("Mul", step.y, add("Sub", step.gradient, add("ReduceSum", step.times(step.y), axes)))


def _layer_norm(step: Step) -> ir.Value:
    add, rank = step.add, sample(step.x).ndim
    axes = list(range(setting(step.node, "axis", -1) % rank, rank))

    def mean(*factors: ir.Value | None) -> ir.Value:
        return add("ReduceMean", reduce(lambda left, right: add("Mul", left, right), factors), axes)

    centred, scaled = add("Sub", step.x, mean(step.x)), step.times(step.operand(1))
    variance = add("Add", mean(centred, centred), setting(step.node, "epsilon", 1e-5))
    along = add("Mul", centred, add("Div", mean(scaled, centred), variance))
    return add("Div", add("Sub", add("Sub", scaled, mean(scaled)), along), add("Sqrt", variance))


def _matrix_product(step: Step) -> ir.Value:
    other = step.operand(1 - step.place)
    rank = sample(other).ndim
    if rank < 2 or sample(step.x).shape[:-2] != sample(step.y).shape[:-2]:
        raise NoGradientError("a MatMul broadcasts its input")
    turned = step.add("Transpose", other, perm=[*range(rank - 2), rank - 1, rank - 2])
    return step.add("MatMul", *((turned, step.gradient) if step.place else (step.gradient, turned)))


def _linear(step: Step) -> ir.Value:
    step.only_first()
    if setting(step.node, "transA", 0):
        raise NoGradientError("a Gemm transposes its input")
    options = {"alpha": setting(step.node, "alpha", 1.0), "transB": 1 - setting(step.node, "transB", 0)}
    return step.add("Gemm", step.gradient, step.operand(1), **options)


def _convolution(step: Step) -> ir.Value:
    step.only_first()
    if set(setting(step.node, "strides", [1])) != {1}:
        raise NoGradientError("a Conv has a stride")
    options = {name: attribute.value for name, attribute in step.node.attributes.items()}
    return step.add("ConvTranspose", step.gradient, step.operand(1), **options)


def _zeros_around(step: Step, part: ir.Value | None, spans: dict[int, range]) -> ir.Value:
    shape = sample(step.x).shape
    if any(span.step != 1 for span in spans.values()):
        raise NoGradientError("a Slice has a step")
    pads = [span.start for span in spans.values()] + [shape[axis] - span.stop for axis, span in spans.items()]
    return step.add("Pad", part, pads, None, list(spans))


def _slice(step: Step) -> ir.Value:
    starts, shape = step.numbers(1, []), sample(step.x).shape
    axes, steps = step.numbers(3, range(len(starts))), step.numbers(4, [1] * len(starts))
    bounds = zip(axes, map(slice, starts, step.numbers(2, []), steps), strict=True)
    return _zeros_around(step, step.gradient, {axis: range(shape[axis])[bound] for axis, bound in bounds})


def _gather(step: Step) -> ir.Value:
    axis, index = setting(step.node, "axis", 0), sample(step.operand(1))
    if axis == 0:
        places = step.add("Unsqueeze", step.operand(1), [-1])
        return step.add("ScatterND", step.add("Mul", step.x, 0.0), places, step.gradient, reduction="add")
    if index.size != 1:
        raise NoGradientError("a Gather has several indices along an inner axis")
    start = index.item() % sample(step.x).shape[axis]
    part = step.gradient if index.ndim else step.add("Unsqueeze", step.gradient, [axis])
    return _zeros_around(step, part, {axis: range(start, start + 1)})


def _concat(step: Step) -> ir.Value:
    axis = setting(step.node, "axis")
    start = sum(sample(one).shape[axis] for one in step.node.inputs[: step.place])
    return step.add("Slice", step.gradient, [start], [start + sample(step.x).shape[axis]], [axis])


def _split(step: Step) -> ir.Value:
    parts = [one or step.add("Mul", y, 0.0) for one, y in zip(step.gradients, step.node.outputs, strict=True)]
    return step.add("Concat", *parts, axis=setting(step.node, "axis", 0))


def _transpose(step: Step) -> ir.Value:
    order = setting(step.node, "perm", range(sample(step.x).ndim)[::-1])
    return step.add("Transpose", step.gradient, perm=np.argsort(order).tolist())


RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Cast")
REDUCING = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2")
POOLING = ("GlobalAveragePool", "GlobalMaxPool", "AveragePool", "MaxPool")
RULES: dict[str, Callable[[Step], ir.Value]] = {
    **dict.fromkeys(SLOPES, lambda s: s.unbroadcast(s.times(SLOPES[s.node.op_type](s)))),
    **dict.fromkeys(RESHAPING, lambda s: s.add("Reshape", s.gradient, s.add("Shape", s.x))),
    **dict.fromkeys(REDUCING + POOLING, _reduction),
    "Add": lambda s: s.unbroadcast(s.gradient),
    "Softmax": _softmax,
    "LayerNormalization": _layer_norm,
    "MatMul": _matrix_product,
    "Gemm": _linear,
    "Conv": _convolution,
    "Slice": _slice,
    "Gather": _gather,
    "Concat": _concat,
    "Split": _split,
    "Transpose": _transpose,
}


def backpropagate(
    add: Builder, end: ir.Value, seed: ir.Value, *starts: ir.Value
) -> Iterator[tuple[ir.Value, ir.Value]]:
    """From the gradient `seed` of `end`, give each tensor back to `starts` with its own gradient, the last first."""
    varying, gradients = downstream(*starts), {end: seed}
    for node in reversed(list(add.graph)):
        own = [gradients.get(output) for output in node.outputs]
        if not any(own):
            continue
        yield from ((output, gradients[output]) for output in node.outputs if output in gradients)
        for place, value in enumerate(node.inputs):
            if value in varying and sample(value).dtype.kind == "f":
                if node.op_type not in RULES or node.domain:
                    raise NoGradientError(f"the operator {node.op_type} has no gradient here")
                gradient = RULES[node.op_type](Step(add, node, place, own))
                gradients[value] = add("Add", gradients[value], gradient) if value in gradients else gradient
