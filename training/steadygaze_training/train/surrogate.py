"""Train surrogates: undefended networks like those that the FPAS+ANL paper computes its transfer attacks on."""

import math
from pathlib import Path

from steadygaze.errors import BundleError
from steadygaze.manifest import InputRule
from steadygaze_training.choices import Family
from steadygaze_training.networks.convnet import ConvNet, Layer
from steadygaze_training.train.distributed import joined_processes
from steadygaze_training.train.prepare import Material, start
from steadygaze_training.train.recipe import Augmentation, DataRule, NetworkPlan, Recipe
from steadygaze_training.train.stages import train_undefended
from steadygaze_training.train.workspace import Workspace

LAYERS: dict[Family, list[Layer]] = {
    "alexnet": [(64, 5), "pool", (160, 5), "pool", (256, 3), (192, 3), (192, 3)],
    "vgg": [(16, 3), (16, 3), "pool", (48, 3), (48, 3), "pool", (96, 3), (96, 3), "pool", (128, 3), (128, 3)],
}


def train_surrogate(family: Family, data: Path, out: Path, *, size: int, epochs: int, seed: int) -> None:
    if out.exists():
        raise BundleError(f"{out} already exists; choose another --out")
    halving: list[Layer] = [(16, 3), "pool"]
    network = ConvNet(layers=(*halving * max(0, round(math.log2(size / 32))), *LAYERS[family]))
    own = {
        "input": InputRule(size=size),
        "data": DataRule(),
        "augmentation": Augmentation(shift=0.06),
        "sentinel": NetworkPlan(network=network, epochs=epochs, learning_rate=0.05, batch_size=64),
    }
    workspace = Workspace(out.resolve())
    with joined_processes() as processes:
        context = start(Recipe.load("cifar10").model_copy(update=own), Material(data), workspace, processes, seed)
        checkpoint = train_undefended(context, family, on_views=False)
    if processes.leads:
        checkpoint.network.half().float()
        checkpoint.save(out)
        workspace.finish()
