"""Check and time all that uses a GPU, within ten minutes, and write one JSON file. `--device cpu` rehearses it."""

import argparse
import json
import platform
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from steadygaze import Classifier, Client
from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.offline import checked_runner, read_all
from steadygaze.imaging.decode import Pixels
from steadygaze.imaging.folders import ImageSet, find_images
from steadygaze.manifest import Device
from steadygaze.runtime.devices import DEVICE_CHOICE
from steadygaze.runtime.runners import PaddedRunner, Reading, Runner, join, open_runner
from steadygaze.sdk.base import BaseClassifier
from steadygaze_training.defence.loading import load_defence
from steadygaze_training.devices import accelerated, torch_device
from steadygaze_training.evaluation.cost import hardware
from steadygaze_training.evaluation.evaluate import evaluate
from steadygaze_training.evaluation.plan import Effort
from steadygaze_training.evaluation.sample import Sample
from steadygaze_training.evaluation.surrogates import load_surrogates
from steadygaze_training.evaluation.target import Target
from steadygaze_training.report.blocks import Table
from steadygaze_training.size_profiles import SMALL
from steadygaze_training.train.download import download_cifar10
from steadygaze_training.train.prepare import Material
from steadygaze_training.train.recipe import Recipe
from steadygaze_training.train.run import train

LEAST_SAME_LABEL, LARGEST_GAP = 0.98, 0.02
"""The gap is between two readings' probabilities, or their heatmaps, at the 99th percentile."""
LEAST_TRAINED_ACCURACY = 0.2
RECIPE = """
extends = "small"
augmentation.darkness = 0.1
[members]
lineup = [{ module = "fpas" }, { module = "anl", method = "fast" }]
optimiser = "adamw"
learning_rate = 0.002
weight_perturbation = 0.01
anchoring = 1
"""

Findings = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    device: Device
    data: Path
    bundles: list[str]
    photos: Path | None
    folder: Path

    def files(self, bundle: Bundle, count: int) -> list[Path]:
        """Fewer for a rehearsal."""
        folder = self.photos if self.photos and bundle.manifest.input.size > 64 else self.data / "test"
        paths = sorted(find_images([folder]), key=lambda path: path.name)
        return paths[: count if self.device == "cuda" else count // 10]

    def runner(self, bundle: Bundle) -> Runner:
        """The GPU's graph, padded and bound to fixed buffers even in a rehearsal."""
        opener = open_runner if self.device == "cuda" else lambda graph, _, size: PaddedRunner(graph, "cpu", size)
        return checked_runner(bundle, "cuda", opener)


def _gap(found: np.ndarray, expected: np.ndarray) -> float:
    return round(float(np.quantile(np.abs(found - expected), 0.99)), 5)


def _timing(runner: Runner, pixels: Pixels) -> Findings:
    seconds, deadline = [], time.monotonic() + 1
    while (start := time.monotonic()) < deadline or len(seconds) < 3:
        runner(pixels)
        seconds.append(time.monotonic() - start)
    return {"ms": round(1000 * np.median(seconds), 3), "images_a_second": round(len(pixels) / np.median(seconds))}


def _graph(bench: Bench, bundle: Bundle) -> Findings:
    pixels = ImageSet.read(bench.files(bundle, 500), bundle.manifest.input).pixels
    defence, start = accelerated(load_defence(bundle, "cuda")), time.monotonic()
    runner = bench.runner(bundle)
    ready = time.monotonic() - start
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        outputs = [defence(batch.to(torch_device())) for batch in torch.from_numpy(pixels).split(50)]
    expected = join([Reading.of([one.detach().cpu().numpy() for one in batch]) for batch in outputs])
    # Batches of every padded size take turns, so that a stale buffer would show.
    ends = np.cumsum(np.resize([min(size, runner.max_batch) for size in (1, 3, 50, 4, 11, 1, 64)], len(pixels)))
    found = join([runner(batch) for batch in np.split(pixels, ends[ends < len(pixels)])])
    same = found.probabilities.argmax(1) == expected.probabilities.argmax(1)
    gaps = {name: _gap(one[same], other[same]) for name, one, other in zip(found._fields, found, expected, strict=True)}
    sizes = [size for size in (1, 4, 16, 64) if size <= min(runner.max_batch, len(pixels))]
    return {
        "passed": bool(same.mean() >= LEAST_SAME_LABEL and max(gaps["probabilities"], gaps["heatmap"]) <= LARGEST_GAP),
        "version": bundle.version,
        "images": len(pixels),
        "same_label": float(same.mean()),
        "gaps": gaps,
        "seconds_to_capture": round(ready, 1),
        "by_batch_size": {size: _timing(runner, pixels[:size]) for size in sizes},
    }


def graphs(bench: Bench) -> Findings:
    """Each bundle's CUDA graphs against the same defence in PyTorch, in fp32."""
    found = {name: _graph(bench, Bundle.open(name)) for name in bench.bundles}
    return {"passed": all(one["passed"] for one in found.values())} | found


def _rates(bench: Bench, name: str, classifier: BaseClassifier[Any]) -> Findings:
    files = [path.read_bytes() for path in bench.files(Bundle.open(name), 3000)]
    lone, start = [], time.monotonic()
    for file in files[:20]:
        classifier.classify(file)
        lone.append(-start + (start := time.monotonic()))
    answers = [*classifier.classify_many(files[20:])]
    rate = len(answers) / (time.monotonic() - start)
    failed = sum(not hasattr(answer, "label") for answer in answers)
    return {"failed": failed, "images": len(answers), "a_second": round(rate), "lone_ms": 1000 * np.median(lone)}


def _through(bench: Bench, measure: Callable[[str], Findings]) -> Findings:
    found = {name: measure(name) for name in bench.bundles}
    return {"passed": not any(one["failed"] for one in found.values())} | found


def classifier(bench: Bench) -> Findings:
    def measure(name: str) -> Findings:
        with Classifier(name, device=bench.device) as model:
            return _rates(bench, name, model)

    return _through(bench, measure)


def http(bench: Bench) -> Findings:
    if missing := [name for name in ("fastapi", "uvicorn", "httpx", "psutil") if not find_spec(name)]:
        return {"passed": True, "skipped": f"{', '.join(missing)} not installed"}
    from benchmarks.servers import running, steadygaze

    def measure(name: str) -> Findings:
        with running(steadygaze(name, "--device", bench.device)) as server, Client(server.url) as client:
            return _rates(bench, name, client) | {"seconds_to_ready": round(server.seconds_to_ready, 1)}

    return _through(bench, measure)


def training(bench: Bench) -> Findings:
    """A few epochs of tiny networks, through to a calibrated bundle that the GPU then runs."""
    (recipe := bench.folder / "recipe.toml").write_text(RECIPE)
    train(Recipe.load(str(recipe), epochs=2), Material(bench.data), bench.folder / "trained")
    bundle = Bundle.open(bench.folder / "trained")
    sample = Sample.draw(bench.data, bundle.manifest.labels, bundle.manifest.input, limit=500, seed=0)
    answers = read_all(bench.runner(bundle), sample.images.pixels).probabilities.argmax(1)
    accuracy = float(np.mean(answers == sample.truth))
    return {"passed": accuracy >= LEAST_TRAINED_ACCURACY, "images": len(sample), "accuracy": accuracy}


def attacks(bench: Bench) -> Findings:
    """Every attack of `evaluate --full`, on too few images and with too few steps to measure robustness."""
    target, images = Target(Bundle.open("cifar10"), bench.device), 20 if bench.device == "cuda" else 2
    manifest, out = target.bundle.manifest, bench.folder / "attacks"
    sample = Sample.draw(bench.data, manifest.labels, manifest.input, limit=images, seed=0)
    effort = Effort(SMALL.threat_model, images, images, 4, 10, images // 4, full=True, searched=2, requests=20)
    report = evaluate(target, sample, effort, out, surrogates=load_surrogates([], manifest.labels)[:1])
    tables = {block.key: block.rows for block in report.blocks if isinstance(block, Table)}
    ran = {row["attack"] for rows in tables.values() for row in rows if "label_right" in row and "attack" in row}
    left = tables["by_budget"][-1]["label_right"].count
    return {"passed": not left, "images": images, "right_at_the_largest_budget": left, "attacks": sorted(ran)}


CHECKS = {check.__name__: check for check in (graphs, classifier, http, training, attacks)}


def _attempt(check: Callable[[Bench], Findings], bench: Bench) -> Findings:
    DEVICE_CHOICE.set(bench.device)
    start = time.monotonic()
    try:
        found = check(bench)
    except Exception as error:
        # A rented machine is dear, so one fault must not hide the others.
        traceback.print_exc()
        found = {"passed": False, "error": repr(error)}
    return found | {"seconds": round(time.monotonic() - start)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="CIFAR-10's class folders, in train/ and test/ (default: download)")
    parser.add_argument("--bundles", nargs="+", default=["cifar10"], help="those to check and time")
    parser.add_argument("--photos", type=Path, help="images for the bundles above 64 px")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    given = parser.parse_args()
    if given.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU; to rehearse without one, pass --device cpu")
    versions = {"python": platform.python_version(), "torch": torch.__version__, "onnxruntime": onnxruntime.__version__}
    results: Findings = {"device": given.device, "hardware": hardware(), "versions": versions}
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(
            given.device, given.data or download_cifar10(Path(folder)), given.bundles, given.photos, Path(folder)
        )
        for name in given.only:
            results[name] = _attempt(CHECKS[name], bench)
            print(name, json.dumps(results[name]), flush=True)
            given.out.write_text(json.dumps(results, indent=2))
    sys.exit(not all(results[name]["passed"] for name in given.only))


if __name__ == "__main__":
    main()
