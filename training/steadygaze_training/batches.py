"""Convert between 8-bit pixels and image tensors, and run a function over images in batches."""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from steadygaze.imaging.decode import Pixels

PIXELS_PER_BATCH = 50 * 32 * 32

Classes = NDArray[np.int64]


def to_images(pixels: Pixels | Tensor) -> Tensor:
    """Convert uint8 pixels, (N, H, W, 3), to float images, (N, 3, H, W) in [0, 1]."""
    tensor = pixels if isinstance(pixels, Tensor) else torch.tensor(pixels)
    return tensor.permute(0, 3, 1, 2).float() / 255


def to_pixels(images: Tensor) -> Pixels:
    return (images * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()


def per_image(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def batch_size(images: Tensor) -> int:
    """A batch size for images of this shape: small enough for a CPU's cache, or large enough to keep a GPU busy."""
    return max(4, 3 * PIXELS_PER_BATCH // math.prod(images.shape[1:])) * (40 if images.is_cuda else 1)


def batches_of(images: Tensor, title: str | None = None) -> Iterable[Tensor]:
    return tqdm(images.split(batch_size(images)), title, unit="batch", leave=False, disable=None if title else True)


def in_batches(function: Callable[[Tensor], Tensor], images: Tensor, title: str | None = None) -> Tensor:
    """Apply `function` to `images` in batches, and join the results. With a `title`, show a progress bar."""
    return torch.cat([function(batch) for batch in batches_of(images, title)])
