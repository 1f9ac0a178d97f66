"""Run a graph that is still being built, and read any of its tensors."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from tqdm import tqdm

from steadygaze.cpus import usable_cpus
from steadygaze.imaging.decode import Pixels
from steadygaze.runtime.runners import SLOWING_OPTIMISERS, fixed_batch, padded

Arrays = list[NDArray[Any]]


def noise(count: int, size: int) -> Pixels:
    """Images to try a graph on: blocks of random colours."""
    blocks = np.random.default_rng(0).integers(0, 256, (count, 8, 8, 3), np.uint8)
    places = np.arange(size) * 8 // size
    return blocks[:, places][:, :, places]


def open_session(model: onnx.ModelProto, outputs: Sequence[str] = ()) -> Any:
    """With `outputs`, the session gives those tensors in place of the graph's own outputs."""
    options, own = onnxruntime.SessionOptions(), list(model.graph.output)
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if outputs:
        model.graph.ClearField("output")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    try:
        content = model.SerializeToString()
    finally:
        model.graph.ClearField("output")
        model.graph.output.extend(own)
    return onnxruntime.InferenceSession(
        content, options, ["CPUExecutionProvider"], disabled_optimizers=SLOWING_OPTIMISERS
    )


def run(session: Any, *inputs: Pixels) -> Arrays:
    """One batch. A network's own graph takes floats, so for it the pixels are converted."""
    feeds = {}
    for wanted, pixels in zip(session.get_inputs(), inputs, strict=True):
        batch = padded(pixels, fixed_batch(session))
        feeds[wanted.name] = batch if "uint8" in wanted.type else batch.transpose(0, 3, 1, 2) / np.float32(255)
    outputs: Arrays = session.run(None, feeds)
    return outputs


def each_batch(session: Any, *inputs: Pixels, title: str | None = None) -> Iterator[Arrays]:
    """The outputs for each image or, if the graph's batch size is fixed, for each batch."""
    step = fixed_batch(session) or 1
    starts = range(0, len(inputs[0]), step)
    with ThreadPoolExecutor(usable_cpus()) as pool:
        results = pool.map(lambda start: run(session, *(one[start : start + step] for one in inputs)), starts)
        yield from tqdm(results, title, len(starts), leave=False, disable=None if title else True)


def run_all(session: Any, *inputs: Pixels, title: str | None = None) -> Arrays:
    """Each output for all the images."""
    outputs = zip(*each_batch(session, *inputs, title=title), strict=True)
    return [np.concatenate(output)[: len(inputs[0])] for output in outputs]
