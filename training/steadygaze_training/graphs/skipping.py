"""Make a cascade's graph run its later members only on the images that the first member leaves in doubt.

Their features are zero for the other images, whose answers do not read them. A GPU's graph is left whole, because a
CUDA graph needs fixed shapes.
"""

from collections.abc import Sequence

import onnx
import onnx_ir as ir

from steadygaze_training.graphs.building import Builder, as_proto, downstream, upstream
from steadygaze_training.graphs.running import noise, open_session, run
from steadygaze_training.graphs.shell import DOUBT, features_name


def _branch(name: str) -> tuple[ir.Graph, Builder]:
    graph = ir.Graph([], [], nodes=[], name=name)
    return graph, Builder(graph)


def _skip(graph: ir.Graph, features: ir.Value, shape: Sequence[int], doubt: ir.Value) -> None:
    add, shared = Builder(graph), upstream(doubt)
    own, images = upstream(features) - shared, downstream(*graph.inputs)
    nodes, readers = [node for node in graph if own.intersection(node.outputs)], list(features.uses())
    rows = add("Transpose", add("NonZero", doubt))
    blank = add("ConstantOfShape", add("Concat", add("Shape", doubt), list(shape), axis=0))

    (asked, inside), (unasked, otherwise) = _branch(f"{features.name}.asked"), _branch(f"{features.name}.unasked")
    inputs = dict.fromkeys(one for node in nodes for one in node.inputs if one in shared and one in images)
    copies = {one: inside("GatherND", one, rows) for one in inputs}
    for node in nodes:
        outputs = [ir.Value(name=f"{one.name}.asked") for one in node.outputs]
        read = [one and copies.get(one, one) for one in node.inputs]
        asked.append(
            ir.Node(node.domain, node.op_type, read, node.attributes.values(), outputs=outputs, name=node.name)
        )
        copies |= zip(node.outputs, outputs, strict=True)
    asked.outputs.append(inside("ScatterND", blank, rows, copies[features]))
    unasked.outputs.append(otherwise("Identity", blank))

    chosen = add("If", add("Greater", add("Size", rows), 0), then_branch=asked, else_branch=unasked)
    for reader, place in readers:
        reader.replace_input_with(place, chosen)


def skipping(source: onnx.ModelProto, members: Sequence[str]) -> onnx.ModelProto:
    """`members` names the later ones."""
    names, model = [features_name(member) for member in members], ir.from_proto(source)
    sizes = [value.type.tensor_type.shape.dim[1].dim_value for value in source.graph.input]
    samples = run(open_session(source, names), *(noise(1, size) for size in sizes))
    values = ir.convenience.create_value_mapping(model.graph)
    for name, sample in zip(names, samples, strict=True):
        _skip(model.graph, values[name], sample.shape[1:], values[DOUBT])
    return as_proto(model)
