"""Run a graph over many images without the service, for calibration, export and evaluation."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from tqdm import tqdm

from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.replay import Replay
from steadygaze.cpus import usable_cpus
from steadygaze.imaging.decode import Pixels
from steadygaze.manifest import Device
from steadygaze.runtime.devices import DEVICE_CHOICE, open_on
from steadygaze.runtime.runners import CpuRunner, Reading, Runner, join, open_runner

log = logging.getLogger(__name__)


@cache
def _log_once(message: str) -> None:
    log.info(message)


def offline_runner(graph: bytes, device: Device, input_size: int) -> Runner:
    """Run a graph made for `device`. Without a GPU, the CUDA graph runs on the CPU, which rounds a little less."""
    return open_on(
        "auto" if device == "cuda" and DEVICE_CHOICE.get() != "cpu" else "cpu",
        lambda available: open_runner(graph, available, input_size),
        lambda error: _log_once(f"running the GPU's graph on the CPU, because {error}"),
    )


def checked_runner(
    bundle: Bundle, device: Device, opener: Callable[[bytes, Device, int], Runner] = offline_runner
) -> Runner:
    """A runner for the bundle's graph for `device`, after it has passed the bundle's replay check."""
    runner = opener(bundle.read(bundle.manifest.graph(device).file), device, bundle.manifest.input.size)
    Replay(bundle, device).check(runner)
    return runner


def read_all(runner: Runner, *inputs: Pixels, title: str | None = None) -> Reading:
    """Read any number of images. With a `title`, show the progress."""
    starts = range(0, len(inputs[0]), runner.max_batch)
    batches = [[pixels[start : start + runner.max_batch] for start in starts] for pixels in inputs]
    with ThreadPoolExecutor(usable_cpus()) as pool:
        readings = (pool.map if isinstance(runner, CpuRunner) else map)(runner, *batches)
        return join(list(tqdm(readings, title, len(starts), leave=False, disable=None if title else True)))
