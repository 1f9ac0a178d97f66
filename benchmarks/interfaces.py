"""The command line, the Python interface and the Open Inference routes, beside the bare graph."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from tritonclient import http as triton

from benchmarks.servers import image_files, machine, print_header, print_row, running, steadygaze
from benchmarks.speed import bare_rate
from steadygaze import Classifier, Client
from steadygaze.bundles.bundle import Bundle
from steadygaze.imaging.folders import find_images

COMMAND = [sys.executable, "-m", "steadygaze"]


def median_ms(work: Callable[[], object], rounds: int = 15) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def command_line(folder: Path, bare: float) -> None:
    """From the start of the process to its end."""
    start, memory = time.perf_counter(), []
    with psutil.Popen([*COMMAND, "classify", folder, "--json"], stdout=subprocess.PIPE) as process:
        for lines, _ in enumerate(process.stdout, 1):
            if lines % 1000 == 500:
                memory.append(f"{process.memory_info().rss / 1e6:.0f}")
    rate = lines / (time.perf_counter() - start)
    print(f"classify --json: {lines:,} files at {rate:.0f} a second, {rate / bare:.0%} of the bare graph's {bare:.0f}.")
    print(f"Resident MB, at every 1,000 files: {', '.join(memory)}")
    for words in (["--help"], ["classify", "--help"], ["serve", "--help"], ["evaluate", "--help"]):
        run = partial(subprocess.run, [*COMMAND, *words], capture_output=True, check=True)
        print(f"{' '.join(words)}: {median_ms(run, 5):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True, help="a folder of small files")
    parser.add_argument("--photos", type=Path, nargs="+", required=True, help="larger files, to time one at a time")
    given = parser.parse_args()
    small = image_files(given.images, 3000)
    print(machine())
    command_line(given.images, bare_rate(Bundle.open("cifar10"), small, 6))
    lone = [small[0], *(path.read_bytes() for path in find_images(given.photos))]
    print_header("Interface", *(f"{len(file) / 1000:,.0f} kB, ms" for file in lone), "Small files a second")
    with running(steadygaze()) as server, Classifier() as classifier, Client(server.url) as client:
        v2 = triton.InferenceServerClient(server.url.removeprefix("http://"))

        def infer(*files: bytes) -> object:
            tensor = triton.InferInput("image", [len(files)], "BYTES").set_data_from_numpy(np.array(files, object))
            return v2.infer("cifar10", [tensor])

        interfaces = {
            "`Classifier`": (classifier.classify, lambda: list(classifier.classify_many(small[:1000]))),
            "`Client`": (client.classify, lambda: list(client.classify_many(small[1000:2000]))),
            "`tritonclient`, 50 a request": (
                infer,
                lambda: [infer(*small[at : at + 50]) for at in range(2000, 3000, 50)],
            ),
            "The page's `heatmap=layers`": (partial(client.classify, heatmap="layers"), None),
        }
        for name, (one, many) in interfaces.items():
            times = [f"{median_ms(partial(one, file)):.0f}" for file in lone]
            print_row(name, *times, f"{1e6 / median_ms(many, 1):.0f}" if many else "")
        v2.close()


if __name__ == "__main__":
    main()
