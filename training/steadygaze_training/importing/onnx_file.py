"""Import a classifier from an ONNX file. This needs no PyTorch."""

import logging
import textwrap
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, version_converter

from steadygaze.errors import ParameterError
from steadygaze.runtime.runners import BATCH_AXIS
from steadygaze_training.exportable import Exportable
from steadygaze_training.graphs.building import OPSET, Builder, as_proto, forget_shapes, made_by, setting
from steadygaze_training.graphs.grad_cam import find_layer
from steadygaze_training.graphs.gradients import RESHAPING
from steadygaze_training.graphs.network import NetworkGraph
from steadygaze_training.graphs.running import noise, open_session, run, run_all
from steadygaze_training.graphs.scores import SMALLEST_PROBABILITY, are_probabilities
from steadygaze_training.importing.labels import parse_labels
from steadygaze_training.importing.preprocessing import Preprocessing, Settled
from steadygaze_training.importing.source import Source

LARGEST_BYTES = 1_900_000_000
"""One ONNX message holds at most 2 GiB, and a bundle's graph is one."""
SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid")
QUANTISING = ("QuantizeLinear", "DequantizeLinear")
LUMINANCE = np.array([0.299, 0.587, 0.114]).reshape(3, 1, 1)

log = logging.getLogger(__name__)


def _brief(error: Exception) -> str:
    return textwrap.shorten(str(error), 300)


def _in_fp32(model: ir.Model) -> None:
    """Export lowers the precision itself, and needs fp32 to compare with."""
    graph, half = model.graph, ir.DataType.FLOAT16
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    for value in (*graph.inputs, *graph.initializers.values(), *(one for node in graph for one in node.outputs)):
        if value.const_value is not None and value.const_value.dtype == half:
            value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
        if value.dtype == half:
            value.dtype = ir.DataType.FLOAT
    for node in graph:
        if node.op_type == "Cast" and setting(node, "to") == half:
            node.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))


def _read(path: Path) -> ir.Model:
    """With its external data, its functions inlined, and at the opset of a bundle's graph or a later one."""
    logging.getLogger("onnxscript").setLevel(logging.ERROR)
    try:
        model = ir.load(path)
        weights = (one.const_value for one in model.graph.initializers.values())
        if sum(tensor.nbytes for tensor in weights if tensor is not None) > LARGEST_BYTES:
            raise ParameterError(f"{path} has over {LARGEST_BYTES / 1e9:g} GB of weights, which no bundle can hold")
        ir.external_data.load_to_model(model)
        common.InlinePass()(model)
        model.graph.sort()
        _in_fp32(model)
        if model.opset_imports[""] < OPSET:
            version_converter.convert_version(model, OPSET, fallback=True)
        common.RemoveInitializersFromInputsPass()(model)
    except (ParameterError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise ParameterError(f"{error.filename} does not exist; keep an ONNX file's external data beside it") from error
    except Exception as error:
        raise ParameterError(f"{path} is not a readable ONNX model: {_brief(error)}") from error
    if model.opset_imports[""] < OPSET:
        raise ParameterError(f"{path} cannot be converted from opset {model.opset_imports['']}; export it with {OPSET}")
    model.ir_version = max(model.ir_version, 10)
    return model


class _Input:
    """The layout of the model's one input."""

    def __init__(self, model: ir.Model, path: Path) -> None:
        inputs = model.graph.inputs
        shapes = [[side if isinstance(side, int) and side > 0 else None for side in one.shape or []] for one in inputs]
        if len(shapes) != 1 or len(shape := shapes[0]) != 4 or not {shape[1], shape[3]} & {1, 3}:
            found = "; ".join(f"{one.name} {one.shape}" for one in inputs)
            raise ParameterError(f"{path} must have one input, of images as NCHW or NHWC, but has: {found}")
        self.batch, self.channels_first, self.dtype = shape[0], shape[1] in (1, 3), inputs[0].dtype
        self.channels, height, self.size = shape[1:] if self.channels_first else (shape[3], *shape[1:3])
        if height != self.size:
            raise ParameterError(f"{path} takes images of {self.size} × {height} px, and a bundle needs square ones")

    @property
    def known(self) -> Preprocessing:
        """An input of bytes can only be plain pixels."""
        if self.dtype == ir.DataType.UINT8:
            return Preprocessing(self.size, mean=(0, 0, 0), std=(1 / 255, 1 / 255, 1 / 255))
        return Preprocessing(self.size)

    def feed(self, model: ir.Model, settled: Settled, shape: list[int | str]) -> None:
        """Make the model take images as a `NetworkGraph` does."""
        graph, add = model.graph, Builder(model.graph)
        mean, std = (np.reshape(np.array(one, float), (3, 1, 1)) for one in (settled.mean, settled.std))
        images = ir.val("steadygaze_images", ir.DataType.FLOAT, shape)
        inputs = add("Div", add("Sub", images, mean), std)
        if self.channels == 1:
            inputs = add("ReduceSum", add("Mul", inputs, LUMINANCE), [1])
        elif settled.bgr:
            inputs = add("Gather", inputs, [2, 1, 0], axis=1)
        if not self.channels_first:
            inputs = add("Transpose", inputs, perm=[0, 2, 3, 1])
        if self.dtype and self.dtype != ir.DataType.FLOAT:
            inputs = add("Cast", add("Round", inputs) if self.dtype.is_integer() else inputs, to=self.dtype)
        graph.inputs[0].replace_all_uses_with(inputs)
        graph.inputs[0] = images
        forget_shapes(graph)


def _free_batch(model: ir.Model, batch: int) -> ir.Model:
    """A copy in which each Reshape that names the batch size keeps its input's instead."""
    model = model.clone()
    model.graph.inputs[0].shape = ir.Shape([BATCH_AXIS, *(model.graph.inputs[0].shape or [])[1:]])
    for node in [node for node in model.graph if node.op_type == "Reshape"]:
        stored = ir.convenience.get_const_tensor(node.inputs[1]) if node.inputs[1] else None
        if stored is not None and stored.size and (shape := stored.numpy().tolist())[0] == batch:
            node.replace_input_with(1, Builder(model.graph)("Identity", [0, *shape[1:]]))
            node.attributes.pop("allowzero", None)
    return model


def _with_any_batch(model: ir.Model, batch: int, size: int) -> ir.Model:
    """The model for any batch size, if it then gives the same answers. Otherwise it keeps its own."""
    pixels, free = noise(batch + 2, size), _free_batch(model, batch)
    expected = run_all(open_session(as_proto(model)), pixels)[0]
    # ONNX Runtime raises its own kinds of exception when a shape does not fit.
    with suppress(Exception):
        (found,) = run(open_session(as_proto(free)), pixels)
        if found.shape == expected.shape and np.allclose(found, expected, atol=1e-3 * np.abs(expected).max()):
            return free
    log.info("the model takes only batches of %d, and so will the bundle", batch)
    return model


def _end_in_logits(model: ir.Model, size: int, classes: int | None) -> None:
    """Keep the one output that holds the classes' scores, from before any softmax or sigmoid."""
    graph, add = model.graph, Builder(model.graph)
    batch = int((graph.inputs[0].shape or [1])[0])  # type: ignore[arg-type]
    outputs = zip(graph.outputs, run(open_session(as_proto(model)), noise(batch, size)), strict=True)
    scores = {value: one for value, one in outputs if isinstance(one, np.ndarray) and one.dtype.kind == "f"}
    scores = {value: one for value, one in scores.items() if one.size // batch in (1, *one.shape)}
    if not scores:
        raise ValueError("none of its outputs holds one score for each class")
    logits = next((value for value, one in scores.items() if max(2, one.size // batch) == classes), next(iter(scores)))
    rows, squashed = scores[logits].reshape(batch, -1), logits
    while made_by(squashed) in (*RESHAPING, *QUANTISING) and (node := squashed.producer()) and node.inputs[0]:
        squashed = node.inputs[0]
    lone, node = rows.shape[1] == 1, squashed.producer()
    is_squashed = made_by(squashed) in SQUASHING
    logits = node.inputs[0] if is_squashed and node and node.inputs[0] else logits
    # A lone output between 0 and 1 can as well be a logit, unless it was picked from a sigmoid or a softmax.
    picked = made_by(squashed) in ("Gather", "Slice") and node and made_by(node.inputs[0]) in SQUASHING
    logits = add("Cast", add("Reshape", logits, [-1, rows.shape[1]]), to=ir.DataType.FLOAT)
    if not is_squashed and (picked or not lone) and are_probabilities(rows):
        shares = add("Concat", add("Sub", 1.0, logits), logits, axis=1) if lone else logits
        logits = add("Log", add("Max", shares, SMALLEST_PROBABILITY))
    elif lone:
        # Splitting a lone logit between the two classes gives each of them a map.
        logits = add("Mul", logits, [-0.5, 0.5])
    graph.outputs[:] = [logits]


def import_onnx(source: Source) -> Exportable:
    path = Path(source.name)
    original = _read(path)
    layout = _Input(original, path)
    settled = source.preprocessing(layout.known)
    if layout.size not in (None, own_size := settled.rule.size):
        raise ParameterError(f"{path} takes images of {layout.size} px; leave {source.prefix}size out")

    @cache
    def graph_at(size: int) -> NetworkGraph:
        model, batch = original.clone(), layout.batch or 1
        try:
            layout.feed(model, settled, [batch, 3, size, size])
            _end_in_logits(model, size, (source.labels and len(source.labels)) or None)
            model = _with_any_batch(model, batch, size)
            optimizer.optimize_ir(model)
            graph = NetworkGraph.of(model, size)
        except MemoryError:
            raise
        except Exception as error:
            raise ParameterError(f"{path} does not run as a classifier at {size} px: {_brief(error)}") from error
        if size != own_size and graph.classes != graph_at(own_size).classes:
            raise ParameterError(f"{path} has other outputs at {size} px")
        # If ONNX Runtime cannot run the way back, the model is served without a map.
        with suppress(Exception):
            if layer := find_layer(model, size):
                model.graph.outputs.append(ir.convenience.create_value_mapping(model.graph)[layer])
        return graph

    names, outputs = original.metadata_props.get("names"), graph_at(own_size).model.graph.outputs
    own = None
    with suppress(ParameterError):
        own = parse_labels(names, structured=True) if names else None
    labels = source.labels_for(graph_at(own_size).classes, own)
    training = "Its owner's weights, unchanged. steadygaze trained nothing."
    layer = outputs[1].name if len(outputs) > 1 else None
    return Exportable(labels, settled.rule, "An ONNX model", training, graph_at, map_layer=layer)
