"""Protect real models from each kind of source, and compare each served bundle with its own library's pipeline.

Bundles and attacks are kept in --work, so a stopped run resumes.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.distinct import distinct
from benchmarks.photo_attacks import encode, levels
from benchmarks.photos import ask, percent
from benchmarks.saved_models import MODELS, Saved, fitted_dinov2
from benchmarks.servers import image_files, machine, print_header, print_row, running, without_memory
from benchmarks.speed import entries, export_undefended, measure
from steadygaze import Client
from steadygaze.bundles.bundle import Bundle
from steadygaze.imaging.folders import ImageSet, find_images
from steadygaze_training.attacks.base import craft
from steadygaze_training.attacks.gradient import PGD
from steadygaze_training.batches import in_batches, to_images, to_pixels
from steadygaze_training.devices import fast_precision
from steadygaze_training.importing.labels import imagenet_labels
from steadygaze_training.importing.pytorch import import_pytorch
from steadygaze_training.importing.source import Source

PHOTOS, COMPARED, ATTACKED = 300, 200, 50


def spread(paths: list[Path], count: int) -> list[Path]:
    return [paths[index * len(paths) // count] for index in range(count)]


def linked(paths: list[Path], folder: Path) -> Path:
    """A folder of class folders that holds just these photos."""
    for path in paths:
        if not (link := folder / path.parent.name / path.name).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
    return folder


def protected(saved: Saved, data: Path, out: Path) -> Bundle:
    if not out.exists():
        start, words = time.monotonic(), ["protect", *saved.words, "--data", str(data), "--out", str(out)]
        subprocess.run([sys.executable, "-m", "steadygaze", *words], check=True)
        print(f"{out.name} was protected in {time.monotonic() - start:.0f} s", file=sys.stderr)
    bundle = Bundle.open(out)
    for file in saved.twins:
        twin = import_pytorch(Source(saved.words[0], file, imagenet_labels()))
        assert (twin.digest, twin.description.input) == (bundle.manifest.sentinel.weights_sha256, bundle.manifest.input)
    return bundle


def quality(saved: Saved, bundle: Bundle, photos: list[Path], everyday: list[Path]) -> Iterator[str]:
    inputs = torch.stack([saved.prepare(Image.open(path).convert("RGB")) for path in photos])
    own, bare = in_batches(saved.model, inputs).argmax(1).numpy(), saved.bare()
    images = to_images(ImageSet.read(spread(photos, ATTACKED), bundle.manifest.input).pixels)
    before = in_batches(bare, images).argmax(1)
    if not (file := bundle.path.with_suffix(".attacked.npy")).exists():
        torch.manual_seed(0)
        with fast_precision(images.device):
            np.save(file, to_pixels(craft(PGD(levels(4), 5), lambda batch: bare(batch).float(), images, before)))
    attacked = np.load(file)
    successful = attacked[(in_batches(bare, to_images(attacked)).argmax(1) != before).numpy()]
    with (
        running(without_memory(str(bundle.path))) as server,
        Client(server.url) as client,
    ):
        labels, flagged = ask(client, [path.read_bytes() for path in photos])
        yield from map(percent, (labels == own, flagged, ask(client, [path.read_bytes() for path in everyday])[1]))
        for form in (encode, partial(encode, form="JPEG", quality=90)):
            yield f"{ask(client, [form(one) for one in successful])[1].sum()} of {len(successful)}"


def rates(saved: Saved, bundle: Bundle, photos: Path, seconds: int) -> Iterator[str]:
    graph = bundle.path.with_suffix(".undefended.onnx")
    if not graph.exists():
        export_undefended(torch.nn.Sequential(saved.bare()).eval(), bundle.manifest.input.size, graph)
    ours, *peers = entries(str(bundle.path), graph, graph, graph, "cpu")
    # A slow model would otherwise refuse some of the load, which Mosec lets wait.
    ours = replace(ours, command=(*ours.command, "--max-wait", "60"))
    # A process for each core, with and without batching, is what serves networks of this size fastest.
    peers = [peer for peer in peers if peer.server == "mosec" and "undefended" in peer.name][:2]
    files, labels = distinct(image_files(photos, 500), 500 * seconds), []
    own, *theirs = (measure(entry, files, seconds, labels).rate for entry in (ours, *peers))
    yield from (f"{own:.3g}", f"{max(theirs):.3g}", f"{own / max(theirs):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=Path, required=True, help="what benchmarks.photo_sets wrote")
    parser.add_argument("--imagenette", type=Path, required=True, help="with train/ and test/")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "dinov2"], default=[*MODELS, "dinov2"])
    parser.add_argument("--rates", type=int, metavar="SECONDS", help="time each against Mosec, and do nothing else")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    print(machine())
    detection = ("Same label", "Flagged", "Everyday flagged", "PGD flagged", "As JPEG 90")
    print_header("Model", "Precision", *(("Ours", "Mosec", "Ratio") if given.rates else detection))
    for name in given.models:
        if name == "dinov2":
            saved = fitted_dinov2(given.work, given.imagenette / "train")
            report = given.imagenette / "test"
            photos, folder = spread(find_images([report]), PHOTOS + COMPARED), given.work / "imagenette"
            compared = [path for index, path in enumerate(photos) if index % 5 < 2]
            data = [path for path in photos if path not in compared]
        else:
            saved, report, folder = MODELS[name](given.work), given.sets / "report" / "labelled", given.work / "photos"
            data = spread(find_images([given.sets / split / "labelled" for split in ("fit", "calibration")]), PHOTOS)
            compared = find_images([report])
        bundle = protected(saved, linked(data, folder), given.work / f"{name}-bundle")
        everyday = find_images([given.sets / "report" / "everyday"])
        cells = rates(saved, bundle, report, given.rates) if given.rates else quality(saved, bundle, compared, everyday)
        print_row(name, bundle.manifest.graph("cpu").comparison.precision, *cells)


if __name__ == "__main__":
    main()
