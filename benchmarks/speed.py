"""steadygaze beside its peers, in one run. Each peer is tried in several configurations, and its best counts."""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import httpx
import numpy as np
import onnx
import torch
from safetensors.numpy import load as load_weights

from benchmarks.distinct import distinct
from benchmarks.load import Bodies, as_forms, load
from benchmarks.peers.work import ROUTE
from benchmarks.servers import image_files, machine, print_header, print_row, running, steadygaze
from steadygaze.bundles.bundle import Bundle
from steadygaze.cpus import usable_cpus
from steadygaze.imaging.decode import decode
from steadygaze.manifest import FLAG_FILE
from steadygaze.runtime.runners import CpuRunner
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.export.assembly import Assembly
from steadygaze_training.export.detector import Detector
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.tracing.networks import exportable

PROBES = {"steadygaze": "/readyz", "fastapi": "/docs", "mosec": "/", "litserve": "/health"}
CONCURRENCY, CHECKED = 32, 20
UNDEFENDED = "Mosec, undefended fp32 network, label only"


@dataclass(frozen=True)
class Entry:
    name: str
    server: str
    configuration: str
    command: tuple[str, ...]


@dataclass(frozen=True)
class Timing:
    rate: float
    lone_ms: float
    megabytes: float
    seconds_to_ready: float


def entries(source: str, fp32: Path, undefended: Path | None, own: Path, device: str) -> list[Entry]:
    cpus = usable_cpus()
    alone, batched, wide = (cpus, 1, 1), (cpus, 1, 8), (1, cpus, 1)
    peers = [
        ("Mosec, our CPU graph", "mosec", own, [alone, batched, wide]),
        ("Mosec, fp32 graph", "mosec", fp32, [alone, batched, wide]),
        *([(UNDEFENDED, "mosec", undefended, [alone, (cpus, 1, 2), batched, wide])] if undefended else []),
        ("LitServe, fp32 graph", "litserve", fp32, [alone, batched, wide]),
        ("FastAPI, fp32 graph", "fastapi", fp32, [(1, 1, 1), wide]),
        ("FastAPI, PyTorch, ART, pytorch-grad-cam", "fastapi", "eager", [alone, wide]),
    ]
    found = [Entry("steadygaze", "steadygaze", "defaults", tuple(steadygaze(source, "--device", device)))]
    for name, server, graph, shapes in peers:
        for shape in shapes:
            command = ("benchmarks.peers", server, source, str(graph), *map(str, shape))
            found.append(Entry(name, server, "{} × {} threads, batch {}".format(*shape), command))
    return found


def fp32_graph(bundle: Bundle) -> onnx.ModelProto:
    """The whole defence, before export lowers its precision or factorises it."""
    manifest, (sentinel, *members) = bundle.manifest, map(exportable, Checkpoint.all_in(bundle))
    plan = ExportPlan(
        sentinel, members, [one.vote for one in manifest.members], manifest.view, {}, stretch=manifest.stretch
    )
    graph = Assembly(plan, np.zeros((1, manifest.input.size, manifest.input.size, 3), np.uint8)).graph()
    Detector(load_weights(bundle.read(FLAG_FILE)), 0, []).put_into(graph)
    return graph


def export_undefended(network: torch.nn.Module, size: int, path: Path) -> Path:
    """The network alone, as `torch.onnx.export` gives it."""
    example, shapes = (torch.zeros(2, 3, size, size),), ({0: "batch"},)
    torch.onnx.export(network, example, path, input_names=["images"], dynamic_shapes=shapes, verbose=False)
    return path


def measure(entry: Entry, files: list[bytes], seconds: int, labels: list[str]) -> Timing:
    """Time one server. The first one's answers fill `labels`, and the others' must nearly all match them."""
    tenth = len(files) // 10
    parts = files[:CHECKED], files[CHECKED : 2 * tenth], files[2 * tenth :]
    checked, few, many = map(as_forms if entry.server == "litserve" else Bodies, parts)
    with running(entry.command, PROBES[entry.server]) as server, httpx.Client(timeout=60) as client:
        url, headers = server.url + ROUTE, {"Content-Type": checked.content_type}
        replies = [client.post(url, content=body, headers=headers) for body in checked.contents]
        answers = [reply.json()["label"] for reply in replies]
        labels[:] = labels or answers
        assert np.mean(np.array(answers) == labels) >= 0.9, f"{entry.name} gives other labels"
        lone = load(url, few, concurrency=1, seconds=max(1, seconds // 3))
        loaded = load(url, many, concurrency=CONCURRENCY, seconds=seconds)
        assert not lone.failed + loaded.failed, f"{entry.name} failed some requests"
        repeated = lone.answered > len(few.contents) or loaded.answered > len(many.contents)
        assert entry.server != "steadygaze" or not repeated, "there are too few distinct images"
        return Timing(loaded.rate, lone.median_ms, server.megabytes(), server.seconds_to_ready)


def bare_rate(bundle: Bundle, files: list[bytes], seconds: int) -> float:
    """Images a second through the CPU graph alone, in full batches, on a thread for each processor."""
    runner = CpuRunner(bundle.read(bundle.manifest.graph("cpu").file))
    batch = np.stack([decode(BytesIO(file), bundle.manifest.input).pixels for file in files[: runner.max_batch]])

    def one_thread(_: int) -> float:
        start, done = time.monotonic(), 0
        while time.monotonic() < start + seconds:
            done += len(runner(batch).score)
        return done / (time.monotonic() - start)

    with ThreadPoolExecutor() as pool:
        return sum(pool.map(one_thread, range(usable_cpus())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder of files to upload")
    parser.add_argument("--peers", nargs="+", choices=list(PROBES)[1:], default=list(PROBES)[1:])
    parser.add_argument("--matching", default="", help="time only the peers whose name contains this")
    parser.add_argument("--bundle", default="cifar10")
    parser.add_argument("--device", default="cpu", help="for steadygaze; the peers stay on the CPU")
    parser.add_argument("--seconds", type=int, default=10, help="of load, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    bundle, files, labels = Bundle.open(given.bundle), image_files(given.images, 10_000), []
    files = distinct(files, round(2 * given.seconds * bare_rate(bundle, files, 1)))
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        fp32 = Path(folder, "fp32.onnx")
        onnx.save(fp32_graph(bundle), fp32)
        alone = Checkpoint.all_in(bundle)[0].network, bundle.manifest.input.size, Path(folder, "undefended.onnx")
        undefended = None if bundle.manifest.members else export_undefended(*alone)
        print_header("Trial", "Configuration", "Requests a second", "Lone request, ms")
        trials = {}
        for entry in entries(
            given.bundle, fp32, undefended, bundle.path / bundle.manifest.graph("cpu").file, given.device
        ):
            if entry.server != "steadygaze" and (entry.server not in given.peers or given.matching not in entry.name):
                continue
            trial = trials[entry] = measure(entry, files, max(3, given.seconds // 2), labels)
            print_row(entry.name, entry.configuration, f"{trial.rate:.3g}", f"{trial.lone_ms:.1f}")
        best = {entry.name: entry for entry in sorted(trials, key=lambda entry: trials[entry].rate)}
        # The servers take turns, so that a slow minute on the machine falls on all of them.
        # A configuration that nearly has the quickest lone request takes part too, for that column.
        quickest = min(trial.lone_ms for trial in trials.values())
        rivals = [entry for entry, trial in trials.items() if trial.lone_ms < 1.5 * quickest]
        rounds, bare = {entry: [] for entry in (*best.values(), *rivals)}, []
        for _ in range(given.rounds):
            bare.append(bare_rate(bundle, files, given.seconds // 2))
            for entry, timings in rounds.items():
                timings.append(measure(entry, files, given.seconds, labels))

    rates = {entry.name: statistics.median(one.rate for one in rounds[entry]) for entry in best.values()}
    print_header("Server", "Configuration", "Requests a second", "Range", "Ours ÷ it", "Lone, ms", "MB", "Ready, s")
    for name in sorted(rates, key=rates.get, reverse=True):
        timings = rounds[best[name]]
        lone = [
            statistics.median(one.lone_ms for one in rounds.get(entry, [trial]))
            for entry, trial in trials.items()
            if entry.name == name
        ]
        print_row(
            name,
            best[name].configuration,
            f"{rates[name]:.3g}",
            f"{min(one.rate for one in timings):.3g}–{max(one.rate for one in timings):.3g}",
            f"{rates['steadygaze'] / rates[name]:.2f}",
            f"{min(lone):.1f}",
            f"{max(one.megabytes for one in timings):.0f}",
            f"{statistics.median(one.seconds_to_ready for one in timings):.1f}",
        )
    rate = statistics.median(bare)
    print(f"\nThe bare graph reads {rate:.3g} images a second; steadygaze reaches {rates['steadygaze'] / rate:.0%}.")


if __name__ == "__main__":
    main()
