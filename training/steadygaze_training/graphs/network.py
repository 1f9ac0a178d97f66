"""One network as an ONNX graph, ready to be linked into a bundle's."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from steadygaze.imaging.decode import Pixels
from steadygaze.runtime.runners import Floats
from steadygaze_training.graphs.building import Builder, as_proto, forget_shapes, tidy
from steadygaze_training.graphs.class_token import drop_unread_tokens
from steadygaze_training.graphs.grad_cam import class_map
from steadygaze_training.graphs.gradients import SAMPLE, NoGradientError, sample
from steadygaze_training.graphs.grid import Grid
from steadygaze_training.graphs.running import noise, open_session, run, run_all

SAMPLED_NODES = 300
"""The last nodes of a graph, among which Grad-CAM's way back must lie."""


def _fixed_batch(model: ir.Model) -> int | None:
    batch = (model.graph.inputs[0].shape or [None])[0]
    return batch if isinstance(batch, int) else None


def _take_samples(model: ir.Model, size: int) -> None:
    tidy(model)
    tail = list(model.graph)[-SAMPLED_NODES:]
    values = {str(one.name): one for node in tail for one in (*node.inputs, *node.outputs) if one and one.name}
    values |= {str(one.name): one for one in model.graph.outputs}
    computed = [name for name, value in values.items() if value.producer()]
    contents = run(open_session(ir.to_proto(model), computed), noise(_fixed_batch(model) or 2, size))
    for name, content in zip(computed, contents, strict=True):
        if isinstance(content, np.ndarray):
            values[name].meta[SAMPLE] = content


@dataclass(frozen=True)
class NetworkGraph:
    """Its input is images, (N, 3, size, size) in [0, 1].

    Its outputs are the logits; then, if it has one, the feature map that Grad-CAM explains it by; and then, if the
    backbone ends before that, the backbone's output.
    """

    model: ir.Model
    size: int

    @classmethod
    def of(cls, model: ir.Model, size: int) -> Self:
        """Take over `model`, and run it once to learn its shapes."""
        _take_samples(model, size)
        if drop_unread_tokens(model.graph):
            forget_shapes(model.graph)
            _take_samples(model, size)
        return cls(model, size)

    @property
    def batch(self) -> int | None:
        """The one batch size that it takes, or None if it takes any."""
        return _fixed_batch(self.model)

    @property
    def classes(self) -> int:
        return int(sample(self.model.graph.outputs[0]).shape[1])

    @property
    def grid(self) -> Grid | None:
        outputs = self.model.graph.outputs
        return Grid.of(sample(outputs[1]).shape) if len(outputs) > 1 else None

    def why_no_map(self) -> str | None:
        if self.grid is None:
            return "it has no square feature map whose gradient can be followed"
        graph = self.model.clone().graph
        add = Builder(graph)
        try:
            class_map(add, graph.outputs[0], graph.outputs[1], add("ArgMax", graph.outputs[0], axis=1, keepdims=0))
        except NoGradientError as error:
            return str(error)
        return None

    def logits(self, pixels: Pixels, title: str | None = None) -> Floats:
        session = open_session(as_proto(self.model), [str(self.model.graph.outputs[0].name)])
        return run_all(session, pixels, title=title)[0]

    def enlarging(self, size: int) -> Self:
        """The same network for smaller images, which it first scales up to its own size."""
        model = self.model.clone()
        images = model.graph.inputs[0]
        readers = list(images.uses())
        scaled = Builder(model.graph)("Resize", images, None, None, [self.size] * 2, mode="linear", axes=[2, 3])
        for reader, place in readers:
            reader.replace_input_with(place, scaled)
        images.shape = ir.Shape([self.batch or "batch", 3, size, size])
        tidy(model)
        return replace(self, model=model, size=size)
