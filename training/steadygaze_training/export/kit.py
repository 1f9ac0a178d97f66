"""Strip a bundle of its published weights, so that it can ship. `steadygaze.bundles.built_in` restores it."""

import hashlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.deltas import KIT_FILE, Delta, Kit, Placement, Tensors, read_tensors

LARGE_FILE = 10**6
SMALLEST_TENSOR = 4096
ROUNDS = 30
"""Of alternating least squares, for a tensor's scales."""


def _arrays(name: str, content: bytes) -> Iterator[NDArray[np.generic]]:
    if name.endswith(".onnx"):
        yield from map(numpy_helper.to_array, onnx.load_from_string(content).graph.initializer)
    else:
        yield from read_tensors(content).values()


def _source(array: NDArray[np.generic], tensors: Tensors) -> tuple[str, NDArray[np.float32]] | None:
    """The published tensor that comes closest to the array, with a scale for each of its rows and columns."""
    wanted, best, least = array.reshape(*array.shape[:2], -1).astype(np.float64), None, 0.05
    for name in (name for name, tensor in tensors.items() if tensor.shape == array.shape):
        own = tensors[name].reshape(wanted.shape).astype(np.float64)
        products, squares, columns = (wanted * own).sum(2), (own * own).sum(2), np.ones(array.shape[1])
        for _ in range(ROUNDS):
            rows = products @ columns / (squares @ columns**2).clip(1e-300)
            columns = rows @ products / (rows**2 @ squares).clip(1e-300)
        error = 1 - rows @ products @ columns / np.square(wanted).sum()
        if np.array_equal(own, wanted):
            return name, np.ones(1, np.float32)
        if error < least:
            best, least = (name, np.concatenate([rows, columns]).astype(np.float32)), error
    return best


def _delta(name: str, content: bytes, tensors: Tensors) -> tuple[Delta, bytes]:
    placements, all_scales, taken = [], [], set()
    for array in _arrays(name, content):
        if array.size >= SMALLEST_TENSOR and array.ndim > 1 and (source := _source(array, tensors)):
            offset, (tensor, scales) = content.find(array.tobytes()), source
            if offset >= 0 and offset not in taken:
                taken.add(offset)
                fields = {
                    "tensor": tensor,
                    "offset": offset,
                    "dtype": array.dtype.name,
                    "scaled": bool((scales != 1).any()),
                }
                placements.append(Placement.model_validate(fields))
                all_scales += [scales.tobytes()] * placements[-1].scaled
    delta = Delta(size=len(content), placements=placements)
    return delta, delta.shrink(content, b"".join(all_scales), tensors)


def write_kit(bundle: Bundle, weights: Path, hub_path: str, out: Path) -> None:
    """`weights` is the published safetensors file, which users will download from `hub_path`."""
    published, files = weights.read_bytes(), {}
    tensors = read_tensors(published)
    shutil.copytree(bundle.path, out)
    for name in bundle.manifest.files:
        if len(content := bundle.read(name)) > LARGE_FILE:
            files[name], difference = _delta(name, content, tensors)
            (out / f"{name}.xz").write_bytes(difference)
            (out / name).unlink()
    kit = Kit(path=hub_path, size=len(published), sha256=hashlib.sha256(published).hexdigest(), files=files)
    (out / KIT_FILE).write_text(kit.model_dump_json() + "\n")
