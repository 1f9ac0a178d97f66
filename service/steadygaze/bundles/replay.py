"""A self-test at load time: run a stored input, and compare with the output recorded at export."""

from collections.abc import Mapping
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from steadygaze.bundles.bundle import Bundle
from steadygaze.errors import BundleError
from steadygaze.imaging.framing import inputs_of
from steadygaze.manifest import REPLAY_FILE, Device, InputRule
from steadygaze.runtime.runners import PADDED_SIZES, Runner

# The maps and the score depend on the top class, so they can jump at a near tie. The probabilities cannot.
COMPARED = ("probabilities", "view_probabilities")
TOLERANCE = 0.08


def record_replay(folder: Path, runners: Mapping[Device, Runner], size: int, second: InputRule | None) -> None:
    """The input is random blotches: they saturate a faulty int8 kernel, and reveal no real image."""
    random = np.random.default_rng(0)
    blotches = [Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)) for side in (4, 12)]
    pixels = np.stack([np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)) for image in blotches])
    arrays = {
        f"{device}_{name}": np.concatenate([getattr(runner(*inputs_of(image[None], second)), name) for image in pixels])
        for device, runner in runners.items()
        for name in COMPARED
    }
    np.savez_compressed(folder / REPLAY_FILE, allow_pickle=False, pixels=pixels, **arrays)


class Replay:
    def __init__(self, bundle: Bundle, device: Device) -> None:
        self._path, self._device, manifest = bundle.path, device, bundle.manifest
        with np.load(BytesIO(bundle.read(REPLAY_FILE))) as stored:
            self._pixels = stored["pixels"]
            self._expected = {name: stored[f"{device}_{name}"] for name in COMPARED}
        if self._expected["probabilities"].shape[1] != len(manifest.labels):
            raise BundleError(f"the bundle {self._path} has not one label for each class; export it again")
        if self._pixels.shape[1] != manifest.input.size:
            raise BundleError(f"the bundle {self._path} names another input size than its graph's; export it again")
        self._inputs = inputs_of(self._pixels, manifest.second_input)

    def check(self, runner: Runner) -> None:
        """Replay in each padded batch size, because on a GPU each has a session of its own."""
        for size in (size for size in PADDED_SIZES if size <= runner.max_batch):
            chosen = np.arange(size) % len(self._pixels)
            reading = runner(*(pixels[chosen] for pixels in self._inputs))
            for name, expected in self._expected.items():
                gap = np.abs(getattr(reading, name) - expected[chosen]).max()
                if not gap <= TOLERANCE:
                    raise BundleError(
                        f"on this {self._device} the bundle {self._path} answers its stored input "
                        f"differently (by {gap:.2f}); export it again on this kind of machine"
                    )
