"""A three-class toy: 16 px stripes, and networks small enough to train on them in seconds."""

from functools import cache

import numpy as np
import torch
from PIL import Image

from steadygaze.manifest import InputRule
from steadygaze_training.batches import to_images
from steadygaze_training.checkpoint import Checkpoint, Description
from steadygaze_training.defence.squeezers import stretch
from steadygaze_training.export.assembly import Assembly
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.graphs.running import noise
from steadygaze_training.networks.wide_resnet import WideResNet

LABELS = ["café au lait", "=1+1 & {x}", "upright"]


def stripes(count, seed):
    random = np.random.default_rng(seed)
    classes = np.arange(count) % 3
    down, across = np.mgrid[:16, :16]
    ramps = np.stack([down, (down + across) * 0.7, across])[classes]
    waves = np.sin(ramps * 0.8 + random.uniform(0, 6.3, (count, 1, 1)))[..., None]
    pixels = 128 + random.uniform(5, 14, (count, 1, 1, 1)) * waves + random.normal(0, 12, (count, 16, 16, 3))
    return pixels.clip(0, 255).astype(np.uint8), classes


def write_classes(folder, count, seed):
    for index, (image, label) in enumerate(zip(*stripes(count, seed), strict=True)):
        (folder / LABELS[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / LABELS[label] / f"{index}.PNG")
    return folder


@cache
def _checkpoints():
    torch.manual_seed(0)
    made = {}
    for name, options in {"sentinel": {}, "fpas": {"fpas": True}, "anl": {"anl": True}}.items():
        architecture = WideResNet(depth=10, widen=1, **options)
        network = architecture.build(len(LABELS))
        optimiser = torch.optim.Adam(network.parameters(), 3e-3)
        for step in range(50):
            pixels, classes = stripes(24, seed=1000 + step)
            optimiser.zero_grad()
            logits = network(stretch(to_images(pixels)))
            torch.nn.functional.cross_entropy(logits, torch.from_numpy(classes)).backward()
            optimiser.step()
        description = Description(architecture=architecture, labels=LABELS, input=InputRule(size=16), training="A toy.")
        made[name] = Checkpoint(description, network.half().float())
    return made


def write_checkpoints(folder):
    for name, checkpoint in _checkpoints().items():
        checkpoint.save(folder / f"{name}.safetensors")
    return folder


def fp32_graph(sentinel, *members):
    """The whole graph of some `Exportable` networks, with the reference detector."""
    plan = ExportPlan(sentinel, members, [1] * len(members), "raw", {}, stretch=bool(members))
    return Assembly(plan, noise(2, sentinel.input.size)).graph()
