"""Spare a transformer the last block's work on the tokens that its head never reads."""

import onnx_ir as ir

from steadygaze_training.graphs.building import Builder, setting
from steadygaze_training.graphs.gradients import SAMPLE, SLOPES, sample


def _tokens(value: ir.Value | None) -> int:
    """The length of a (N, tokens, C) tensor's second axis, or 1 for any other tensor."""
    known = value is not None and (SAMPLE in value.meta or value.const_value is not None)
    return sample(value).shape[1] if known and sample(value).ndim == 3 else 1


def _works_by_token(node: ir.Node) -> bool:
    if node.op_type == "MatMul":
        return sample(node.inputs[1]).ndim == 2
    if node.op_type == "LayerNormalization":
        return setting(node, "axis", -1) in (-1, 2)
    if node.op_type == "ReduceMean":
        return len(node.inputs) > 1 and sample(node.inputs[1]).tolist() in ([-1], [2])
    return node.op_type in SLOPES.keys() - {"Expand", "BatchNormalization"}


def _reads_first_token(node: ir.Node) -> bool:
    reads = node.op_type == "Gather" and setting(node, "axis", 0) == 1 and _tokens(node.inputs[0]) > 1
    return reads and not sample(node.inputs[1]).any()


def drop_unread_tokens(graph: ir.Graph) -> bool:
    """Move the choice of the class token as early as it can go. Say whether anything changed."""
    narrowed: list[ir.Node] = []
    for node in reversed(graph):
        output = node.outputs[0]
        if _tokens(output) == 1 or output.is_graph_output() or not _works_by_token(node):
            continue
        if all(reader in narrowed or _reads_first_token(reader) for reader in output.consumers()):
            narrowed.append(node)
    add = Builder(graph)
    for node in narrowed:
        for place, value in enumerate(node.inputs):
            if value and _tokens(value) > 1 and value.producer() not in narrowed:
                node.replace_input_with(place, add("Slice", value, [0], [1], [1]))
    return bool(narrowed)
