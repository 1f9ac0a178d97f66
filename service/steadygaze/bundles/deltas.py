"""Store a large file as its difference from what published weights predict, so that it can ship in a few kilobytes.

A graph's tensors are the published ones, scaled for each output and input channel and rounded. The prediction uses
only correctly rounded arithmetic, so it is the same on every machine. XOR with the difference restores the exact file.
"""

import json
import lzma
from collections.abc import Mapping
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from steadygaze.manifest import FileName

KIT_FILE = "kit.json"
Tensors = Mapping[str, NDArray[np.float32]]


def read_tensors(safetensors: bytes) -> Tensors:
    """The fp32 tensors of a safetensors file."""
    start = 8 + int.from_bytes(safetensors[:8], "little")
    data = memoryview(safetensors)[start:]
    return {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], "<f4").reshape(entry["shape"])
        for name, entry in json.loads(safetensors[8:start]).items()
        if entry.get("dtype") == "F32"
    }


class Placement(BaseModel):
    """Where one published tensor lies in a file, and in what type."""

    tensor: str
    offset: int
    dtype: Literal["int8", "float16", "float32"]
    scaled: bool

    def predict(self, tensors: Tensors, scales: NDArray[np.float32]) -> NDArray[np.uint8]:
        values = tensors[self.tensor].reshape(*tensors[self.tensor].shape[:2], -1)
        if self.scaled:
            rows, columns = np.split(scales, [len(values)])
            values = values * rows[:, None, None] * columns[:, None]
        rounded = values.round().clip(-127, 127) if self.dtype == "int8" else values
        return rounded.astype(self.dtype).ravel().view(np.uint8)


class Delta(BaseModel):
    """The stored difference holds the file's bytes, followed by each scaled placement's row and column scales."""

    size: int
    placements: list[Placement]

    def _toggle(self, stored: bytearray, tensors: Tensors) -> None:
        content, scales = np.frombuffer(stored, np.uint8, self.size), np.frombuffer(stored, "<f4", offset=self.size)
        for placement in self.placements:
            own, scales = np.split(scales, [sum(tensors[placement.tensor].shape[:2]) * placement.scaled])
            predicted = placement.predict(tensors, own)
            content[placement.offset : placement.offset + len(predicted)] ^= predicted

    def shrink(self, content: bytes, scales: bytes, tensors: Tensors) -> bytes:
        self._toggle(stored := bytearray(content + scales), tensors)
        return lzma.compress(stored)

    def restore(self, difference: bytes, tensors: Tensors) -> memoryview:
        self._toggle(stored := bytearray(lzma.decompress(difference)), tensors)
        return memoryview(stored)[: self.size]


class Kit(BaseModel):
    """What a shipped bundle lacks, and how to make it."""

    path: str
    """Of the published safetensors file, on the Hugging Face hub."""
    size: int
    sha256: str
    files: dict[FileName, Delta]
