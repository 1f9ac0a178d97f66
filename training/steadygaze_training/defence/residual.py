"""The residual network: a small detector that sees only what a 3 × 3 mean filter removes from an image.

Adversarial perturbations leave patterns there that cameras, scalers and codecs do not. The network knows nothing of
classes, so one set of weights serves every bundle.
"""

from typing import Self

import torch
from safetensors.torch import load
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d

LAYERS = ((16, 1), (32, 2), (48, 2), (64, 2), (64, 1))
"""Each 3 × 3 convolution's width and stride."""
WINDOW = 6
"""The side, in cells of 8 px, of the regions in which a patch is looked for."""


class ResidualNetwork(nn.Module):
    high_pass: Tensor

    def __init__(self) -> None:
        super().__init__()
        removed = torch.full((3, 3), -1 / 9)
        removed[1, 1] += 1
        # A camera's fine detail is nearly grey and an attack's is not, so the colour part is given apart, amplified.
        mixes = torch.cat([torch.eye(3), 4 * (torch.eye(3) - 1 / 3)])
        self.register_buffer("high_pass", 255 * mixes[:, :, None, None] * removed, persistent=False)
        self.layers, in_width = nn.Sequential(), len(mixes)
        for width, stride in LAYERS:
            convolution = nn.Conv2d(in_width, width, 3, stride, padding=1, bias=False)
            self.layers.extend([convolution, nn.BatchNorm2d(width), nn.ReLU()])
            in_width = width
        self.layers.append(nn.Conv2d(in_width, 1, 1))

    @classmethod
    def of(cls, weights: bytes) -> Self:
        network = cls()
        network.load_state_dict(load(weights))
        return network.eval().requires_grad_(False)

    def residual(self, images: Tensor) -> Tensor:
        """In 8-bit levels, compressed so that a change of one level still shows beside a strong edge."""
        levels = conv2d(images, self.high_pass)
        return levels / (1 + levels.abs()).sqrt()

    def forward(self, images: Tensor) -> Tensor:
        """(N, 2): the mean logit of "attacked" over the image, and the highest mean over any one region."""
        logits = self.layers(self.residual(images))
        regions = avg_pool2d(logits, min(WINDOW, *logits.shape[2:]), 1)
        return torch.stack([logits.mean((1, 2, 3)), regions.amax((1, 2, 3))], 1)
