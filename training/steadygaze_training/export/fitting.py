"""Attack the sentinel, and fit the flag's detector on the results."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from steadygaze.imaging.decode import Pixels
from steadygaze.runtime.runners import Floats
from steadygaze_training.attacks.base import Attack, craft
from steadygaze_training.attacks.deepfool import DeepFool
from steadygaze_training.attacks.iterative import DIMIFGSM
from steadygaze_training.batches import Classes, to_images, to_pixels
from steadygaze_training.data.harmless import each_image, recompressed
from steadygaze_training.defence.detector import FusedDetector
from steadygaze_training.defence.squeezers import stretch
from steadygaze_training.devices import accelerated, fast_precision
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.graphs.shell import Weights
from steadygaze_training.size_profiles import profile_for

MOST_ATTACKED_PIXELS = 80 * 224 * 224
FEWEST_ATTACKED = 32
"""For each attack. These limit the time that large images take."""
SMALL_FIT = 150
"""A fit on fewer images gets a third of those pixels."""
CARRIED_OVER = 3

log = logging.getLogger(__name__)


class Attacked(NamedTuple):
    attack: Attack
    pixels: Pixels
    truth: Classes
    """An image is an example of an attack if the sentinel gives it another class. With -1, it always is."""
    faint: bool = False
    """Whether the change is so small that int8 mostly undoes it."""


def _as_jpeg(pixels: Pixels, random: Generator) -> Pixels:
    return each_image(lambda image, _: recompressed(image, random, int(random.integers(75, 96))), pixels, random)


def attacked_images(plan: ExportPlan, pixels: Pixels, truth: Classes) -> Iterator[Attacked]:
    """Each attack takes the next few of the images."""
    assert plan.sentinel.checkpoint is not None
    network, size = accelerated(plan.sentinel.checkpoint.network), pixels.shape[1]
    device, random = network.mean.device, np.random.default_rng(plan.seed)
    torch.manual_seed(plan.seed)

    def exact(images: Tensor) -> Tensor:
        logits: Tensor = network(stretch(images) if plan.stretch else images)
        return logits

    def quick(images: Tensor) -> Tensor:
        with fast_precision(device):
            return exact(images).float()

    affordable = MOST_ATTACKED_PIXELS // size**2 // (3 if len(pixels) < SMALL_FIT else 1)
    most = min(len(pixels), max(FEWEST_ATTACKED, affordable))
    for number, attack in enumerate(profile_for(size).fit_attacks):
        log.info("attacking %d images with %s", most, attack)
        chosen = (number * most + np.arange(most)) % len(pixels)
        images, labels = to_images(pixels[chosen]).to(device), torch.from_numpy(truth[chosen]).to(device)
        # DeepFool stops just past the boundary, which bf16 would misplace.
        made = craft(attack, exact if isinstance(attack, DeepFool) else quick, images, labels)
        yield Attacked(attack, attacked := to_pixels(made), truth[chosen], faint=isinstance(attack, DeepFool))
        if attack.budget.norm == "linf" and attack.budget.radius > 3 / 255:
            yield Attacked(attack, _as_jpeg(attacked, random), truth[chosen])
        if isinstance(attack, DIMIFGSM):
            # An attack that was made on another model leaves the same traces, but moves this one's logits far less.
            # So does one that was made for another image.
            change = attacked.astype(np.int16) - pixels[chosen]
            for turn in range(1, CARRIED_OVER + 1):
                carried = (pixels[chosen] + np.roll(change, turn, axis=0)).clip(0, 255).astype(np.uint8)
                yield Attacked(attack, _as_jpeg(carried, random), np.full(most, -1))


def fitted_weights(harmless: Floats, attacked: Floats) -> Weights:
    detector = FusedDetector()
    detector.fit(torch.from_numpy(harmless), torch.from_numpy(attacked))
    return {name: tensor.numpy() for name, tensor in detector.state_dict().items()}
