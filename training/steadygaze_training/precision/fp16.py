"""Convert a graph's backbones to fp16. The views, heads, heatmaps and signals stay in fp32."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from steadygaze_training.graphs.linking import BACKBONE_PREFIX
from steadygaze_training.precision.editing import prune, without_norms

FP32_ONLY = {"Cast", "Constant", "ConstantOfShape", "Range", "Resize", "Pow", "ReduceSum", "ReduceL2", "If", "Loop"}
"""These fix the type of an input or an output, or overflow easily."""


def to_fp16(source: onnx.ModelProto) -> onnx.ModelProto:
    """Store the backbones' weights in fp16, and cast the tensors that enter and leave a backbone."""
    model = without_norms(source)
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    floats = {info.name for info in inferred if info.type.tensor_type.elem_type == TensorProto.FLOAT}
    graph = model.graph
    weights = {weight.name: weight for weight in graph.initializer if weight.data_type == TensorProto.FLOAT}
    # Maps a tensor's original name, and whether it is wanted in fp16, to its name in that precision.
    names: dict[tuple[str, bool], str] = {(name, False): name for name in weights}
    nodes = []
    for node in graph.node:
        half = node.name.startswith(BACKBONE_PREFIX) and node.op_type not in FP32_ONLY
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
    prune(graph)
    return model
