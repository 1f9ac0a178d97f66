"""Recognise a feature map by its shape, and choose the one that Grad-CAM explains a network by."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

MOST_EXTRA_TOKENS = 8


class Grid(NamedTuple):
    """How a tensor holds a square of cells: as (N, C, h, w), (N, h, w, C), or a transformer's (N, tokens, C)."""

    side: int
    channels_first: bool
    extra_tokens: int = 0
    """The class and register tokens, which precede the cells."""

    @classmethod
    def of(cls, shape: Sequence[int]) -> Self | None:
        match tuple(shape[1:]):
            case (_, height, width) if height == width:
                return cls(height, channels_first=True)
            case (height, width, _) if height == width:
                return cls(height, channels_first=False)
            case (tokens, _) if tokens - (side := math.isqrt(tokens)) ** 2 <= MOST_EXTRA_TOKENS:
                return cls(side, False, tokens - side**2)
        return None

    def cells(self, tensor: Any) -> Any:
        """A NumPy or PyTorch tensor, as (N, cells, C)."""
        if self.channels_first:
            return tensor.reshape(len(tensor), -1, self.side**2).swapaxes(1, 2)
        return tensor.reshape(len(tensor), -1, tensor.shape[-1])[:, self.extra_tokens :]


class Layer(NamedTuple):
    name: str
    gradient: NDArray[Any]
    """Of a logit, with respect to the layer's output."""
    normalises: bool


def feature_maps[Key](shapes: Mapping[Key, Sequence[int]], batch: int) -> list[Key]:
    """Of tensors in the order in which they are computed, those that have a feature map's shape, the last first."""
    # A convolution's map that has been flattened to (N, C, cells) would pass for tokens.
    squares = (shape for shape in shapes.values() if len(shape) == 4 and shape[2] == shape[3])
    flattened = {(channels, side**2) for _, channels, side, _ in squares if channels != side**2}
    return [
        key
        for key, shape in reversed(list(shapes.items()))
        if (grid := Grid.of(shape)) and grid.side > 1 and shape[0] == batch and tuple(shape[1:]) not in flattened
    ]


def choose_layer(maps: Iterable[Layer]) -> str | None:
    """Of a network's feature maps, given last first, the last one that the logits depend on.

    A transformer that reads only its class token ignores the cells of its last maps. Its layer is then the
    normalisation before the last attention, as in pytorch-grad-cam.
    """
    for place, layer in enumerate(maps):
        grid = Grid.of(layer.gradient.shape)
        if grid and (layer.normalises or not place) and np.any(grid.cells(layer.gradient)):
            return layer.name
    return None
