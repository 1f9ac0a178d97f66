"""A stored input and each graph's answer to it, which catch a processor that computes something else."""

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from steadygaze.bundle import Bundle
from steadygaze.errors import BundleError
from steadygaze.manifest import REPLAY_FILE, Device
from steadygaze.runtime import Runner

# The maps and the score follow the likeliest class, so they jump at a tie. The probabilities do not.
COMPARED = ("probabilities", "view_probabilities")
TOLERANCE = 0.08


def record_replay(folder: Path, runners: Mapping[Device, Runner], size: int) -> None:
    """Store random blotches: strong enough to saturate a faulty int8 kernel, and nobody's picture."""
    random = np.random.default_rng(0)
    blotches = [Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)) for side in (4, 12)]
    pixels = np.stack([np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)) for image in blotches])
    arrays = {
        f"{device}_{name}": np.concatenate([getattr(runner(image[None]), name) for image in pixels])
        for device, runner in runners.items()
        for name in COMPARED
    }
    np.savez_compressed(folder / REPLAY_FILE, allow_pickle=False, pixels=pixels, **arrays)


class Replay:
    def __init__(self, bundle: Bundle, device: Device) -> None:
        self._bundle, self._device = bundle, device
        with np.load(BytesIO(bundle.read(REPLAY_FILE))) as stored:
            self._stored = dict(stored)

    def check(self, runner: Runner) -> None:
        for index, image in enumerate(self._stored["pixels"]):
            reading = runner(image[None]).row(0)
            for name in COMPARED:
                found, expected = getattr(reading, name), self._stored[f"{self._device}_{name}"][index]
                if found.shape != (*expected.shape[:-1], len(self._bundle.manifest.labels)):
                    raise BundleError(f"the bundle {self._bundle.path} has not one label for each class")
                gap = np.abs(found - expected).max()
                if not gap <= TOLERANCE:
                    raise BundleError(
                        f"on this {self._device} the bundle {self._bundle.path} answers its stored input "
                        f"differently (by {gap:.2f}); export it again on this kind of machine"
                    )
