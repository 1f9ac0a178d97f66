"""A protected ResNet-50 through HTTP, on the `report` images of `benchmarks.photo_sets`, which played no part in it."""

import argparse
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.photo_attacks import BARE, attacked_uploads, changed_uploads, encode, levels, network
from benchmarks.servers import machine, print_header, print_row, running, without_memory
from steadygaze import Client
from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.offline import checked_runner, read_all
from steadygaze.imaging.decode import decode
from steadygaze.imaging.folders import ImageSet, find_images, find_labelled_images
from steadygaze.inference.verdict import Judge
from steadygaze.manifest import InputRule
from steadygaze_training.attacks.adaptive import AdaptiveAttack
from steadygaze_training.attacks.base import craft
from steadygaze_training.batches import in_batches, to_images, to_pixels
from steadygaze_training.evaluation.target import Target
from steadygaze_training.importing.labels import folder_aliases

PARTS = ("harmless", "attacks", "adaptive")
ATTACKED = InputRule(size=224, crop_fraction=0.95)
"""The part of each photo that is attacked and sent. It is the same for every bundle, so that they share the attacks."""


def ask(client: Client, files: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Each upload's label, and whether it was flagged. An upload that the service refuses is left out."""
    answers = [answer for answer in client.classify_many(files, heatmap="none") if hasattr(answer, "flag")]
    return np.array([one.class_index for one in answers]), np.array([one.flag.flagged for one in answers])


def through_gpu_graph(bundle: Bundle, files: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """As `ask`, without a service. This graph rounds less than the int8 one, so faint attacks survive it."""
    pixels, judge = (
        np.stack([decode(BytesIO(file), bundle.manifest.input).pixels for file in files]),
        Judge(bundle, "cuda"),
    )
    readings = [*map(read_all(checked_runner(bundle, "cuda"), pixels).row, range(len(files)))]
    flags = [judge.flag(one, "native", bundle.manifest.flag.false_alarm_rate) for one in readings]
    labels = [judge.decided(*pair).probabilities.argmax() for pair in zip(readings, flags, strict=True)]
    return np.array(labels), np.array([flag.flagged for flag in flags])


def bare_labels(files: Sequence[bytes], rule: InputRule) -> np.ndarray:
    pixels = np.stack([decode(BytesIO(file), rule).pixels for file in files])
    return in_batches(network(BARE), to_images(pixels)).argmax(1).numpy()


def percent(hits: np.ndarray) -> str:
    return f"{100 * hits.mean():.1f}" if len(hits) else ""


def harmless(client: Client, report: Path) -> None:
    print_header("Harmless uploads", "Images", "Flagged, %")
    kinds = {folder.name: [path.read_bytes() for path in find_images([folder])] for folder in sorted(report.iterdir())}
    photos = [Image.open(BytesIO(file)).convert("RGB") for file in kinds["everyday"]]
    for uploads in (kinds.items(), changed_uploads(photos)):
        for name, files in uploads:
            flagged = ask(client, files)[1]
            print_row(name, len(flagged), percent(flagged))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=Path, required=True, help="what benchmarks.photo_sets wrote")
    parser.add_argument("--attacks", type=Path, required=True, help="a folder to keep the attacked images in")
    parser.add_argument("--patches", type=Path, help="ImageNet-Patch's, as an .npz")
    parser.add_argument("--bundle", default="imagenet")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--adaptive-images", type=int, default=50)
    given = parser.parse_args()
    bundle = Bundle.open(given.bundle)
    rule, names = bundle.manifest.input, bundle.manifest.labels
    classes, others = (
        find_labelled_images(given.sets / split / "labelled", names, folder_aliases(names))
        for split in ("report", "fit")
    )
    used = {*bundle.calibration.fitted_on, *bundle.calibration.calibrated_on}
    assert used.isdisjoint(ImageSet.read(list(classes), rule).fingerprints), "the bundle has seen some of the photos"
    photos = ImageSet.read(list(classes), ATTACKED)
    truth, originals = np.array(list(classes.values())), [path.read_bytes() for path in photos.paths]
    print(f"{machine()}; bundle {bundle.version}, at a false-alarm rate of {bundle.manifest.flag.false_alarm_rate}")

    def row(name: str, files: Sequence[bytes], chosen: slice = slice(None), answer: Callable | None = None) -> None:
        bare = pool.submit(bare_labels, files, rule)
        (labels, flagged), right = answer(bundle, files) if answer else ask(client, files), truth[chosen]
        successful = was_right[chosen] & (bare.result() != right)
        shares = (bare.result() == right, labels == right, flagged, flagged[successful], (labels != right) & ~flagged)
        print_row(name, len(files), *map(percent, shares))

    with (
        running(without_memory(given.bundle)) as server,
        Client(server.url) as client,
        ThreadPoolExecutor() as pool,
    ):
        if "harmless" in given.only:
            harmless(client, given.sets / "report")
        was_right = bare_labels(originals, rule) == truth
        print_header(
            "Attack", "Images", "Bare accuracy", "Accuracy", "Flagged", "Of the successful", "Wrong and unflagged"
        )
        row("None", originals)
        if "attacks" in given.only:
            fit = ImageSet.read(list(others)[:100], ATTACKED).pixels
            for name, files in attacked_uploads(photos.pixels, truth, fit, given.patches, given.attacks):
                row(name, files)
                if name.startswith("DeepFool"):
                    row("The same, through the GPU's graph, run on the CPU", files, answer=through_gpu_graph)
        if "adaptive" in given.only:
            torch.manual_seed(0)
            target, chosen = Target(bundle, "cpu"), slice(None, None, len(truth) // given.adaptive_images)
            attack = AdaptiveAttack(levels(4), target.logits_and_alarm, steps=20)
            made = craft(
                attack, target.differentiable, to_images(photos.pixels[chosen]), torch.from_numpy(truth[chosen])
            )
            row(f"Adaptive, 20 steps, {attack.budget}", [encode(one) for one in to_pixels(made)], chosen)


if __name__ == "__main__":
    main()
