"""Models as users write them. Tests name these functions to `protect`, and export them to ONNX."""

import warnings
from functools import cache

import torch
from torch import nn

from steadygaze_training.attacks.base import Budget
from steadygaze_training.attacks.gradient import FGSM
from steadygaze_training.batches import to_images
from tiny import stripes

PLAIN_PIXELS = ["--size", 16, "--resize", "squash", "--mean", 0, 0, 0, "--std", 1, 1, 1]


class Handwritten(nn.Module):
    """It flattens with `view`, and ends in a log-softmax."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 5, 2, 2), nn.ReLU(True), nn.Conv2d(8, 16, 3, 1, 1), nn.ReLU(True))
        self.pool, self.head = nn.MaxPool2d(4), nn.Linear(64, 3)

    def forward(self, images):
        return self.head(self.pool(self.layers(10 * (images - 0.5))).view(images.size(0), -1)).log_softmax(1)


@cache
def _weights(adversarial):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Handwritten()
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for step in range(100):
        pixels, classes = stripes(24, seed=500 + step)
        images, labels = to_images(pixels).contiguous(), torch.from_numpy(classes)
        if adversarial and step > 40:
            images = FGSM(Budget("linf", 1 / 255))(model, images, labels).detach()
        optimiser.zero_grad()
        nn.functional.nll_loss(model(images), labels).backward()
        optimiser.step()
    return model.state_dict()


def trained(*, adversarial=False):
    (model := Handwritten()).load_state_dict(_weights(adversarial))
    return model.eval()


def robust():
    """It takes 32 px."""
    return nn.Sequential(nn.AvgPool2d(2), trained(adversarial=True))


def to_onnx(model, path, shape, *, dtype=torch.float32, free_batch=True, opset=13):
    """By the older exporter, which made most of the files that people have."""
    names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}} if free_batch else None}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(), (torch.zeros(shape, dtype=dtype),), path, dynamo=False, opset_version=opset, **names
        )
    return path
