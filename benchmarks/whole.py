"""Long and animated uploads, and `unsure`, through HTTP, on images that played no part in the bundles."""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import one_hot

from benchmarks.memory import ask
from benchmarks.photo_attacks import encode
from benchmarks.photos import percent
from benchmarks.servers import machine, print_header, print_row, running, without_memory
from steadygaze import Classification
from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.offline import read_all
from steadygaze.defaults import UNSURE_RATE
from steadygaze.imaging.folders import find_images, find_labelled_images
from steadygaze.inference.verdict import Judge
from steadygaze.sureness import least_sure
from steadygaze_training.attacks.adaptive import AdaptiveAttack
from steadygaze_training.attacks.base import Budget, craft
from steadygaze_training.batches import to_pixels
from steadygaze_training.evaluation.sample import Sample
from steadygaze_training.evaluation.target import Target
from steadygaze_training.importing.labels import folder_aliases

PARTS = ("parts", "unsure")
EACH, SIDE = 60, 299
CLEAN, ATTACKED = 2000, 200


def composed(photos: Sequence[Image.Image], scenes: Sequence[Image.Image]) -> dict[str, list[bytes]]:
    """Uploads whose right label is that of the photo at the same place."""
    random, others = np.random.default_rng(0), [*photos[1:], photos[0]]

    def panorama(photo: Image.Image, scene: Image.Image) -> bytes:
        wide = scene.resize((4 * SIDE, SIDE))
        wide.paste(photo, (int(random.choice([random.integers(SIDE // 2), 3 * SIDE - random.integers(SIDE // 2)])), 0))
        return encode(wide, "JPEG", quality=90)

    def animation(photo: Image.Image, flash: Image.Image) -> bytes:
        flash.save(file := BytesIO(), "GIF", save_all=True, append_images=[photo], duration=[20, 60_000])
        return file.getvalue()

    strips = (np.hstack([photo, other, photo]) for photo, other in zip(photos, others, strict=True))
    return {
        "Panoramas of 4:1, with the object off centre": list(map(panorama, photos, scenes)),
        "Strips with another photo in the middle third": [encode(strip, "JPEG", quality=90) for strip in strips],
        "GIFs that show another photo for 20 ms first": list(map(animation, photos, others)),
    }


def parts(report: Path) -> None:
    labels = Bundle.open("imagenet").manifest.labels
    classes = list(find_labelled_images(report / "labelled", labels, folder_aliases(labels)).items())[::3][:EACH]
    photos = [Image.open(path).convert("RGB").resize((SIDE, SIDE)) for path, _ in classes]
    scenes = [Image.open(path).convert("RGB") for path in find_images([report / "everyday"])[:EACH]]
    truth, uploads = [index for _, index in classes], composed(photos, scenes)
    print_header("Uploads", "--max-parts", "Right", "Right in some part", "Flagged", "Unsure", "Uploads a second")
    for most in ("1", "12"):
        with running(without_memory("imagenet", "--max-parts", most)) as server:
            for name, files in uploads.items():
                start, answers = time.monotonic(), ask(server.url, files, connections=4)
                rate = len(files) / (time.monotonic() - start)
                rows = [
                    (
                        one.class_index == right,
                        any(part.class_index == right for part in one.parts or [one]),
                        one.flag.flagged,
                        one.unsure,
                    )
                    for one, right in zip(answers, truth, strict=True)
                ]
                print_row(name, most, *np.sum(rows, 0), f"{rate:.0f}")


def attacked_to_be_sure(bundle: Bundle, sample: Sample) -> list[bytes]:
    """The adaptive attack, which here goes on until the wrong answer is sure as well."""
    target, least = Target(bundle, "cpu"), least_sure(bundle.calibration.sureness["cpu"], UNSURE_RATE)
    alarm = Judge(bundle, "cpu").threshold(target.false_alarm_rate, "native")
    images, truth = sample.tensors(torch.device("cpu"))

    def goal(label: Tensor, logits: Tensor, views: Tensor, score: Tensor) -> Tensor:
        mean = (logits.softmax(1) + views.sum(1)) / (1 + views.shape[1])
        doubt = least.agreement - (mean * (mean + 1e-30).log()).sum(1)
        handicap = least.lead * one_hot(label, logits.shape[1])
        return torch.column_stack([logits + handicap, torch.maximum(score - alarm, doubt)])

    def served(label: Tensor, batch: Tensor) -> Tensor:
        reading = read_all(target.runner, to_pixels(batch))
        outputs = np.log(reading.probabilities.clip(1e-30)), reading.view_probabilities, reading.score
        return goal(label, *map(torch.from_numpy, outputs))

    def differentiable(label: Tensor, batch: Tensor) -> Tensor:
        found = target.defence.analyse(batch)
        return goal(label, found.logits, found.view_logits.softmax(2), target.defence.detector(found.signals))

    for label in truth.unique():
        attack, chosen = AdaptiveAttack(Budget("l2", 0.5), partial(served, label), 20), truth == label
        images[chosen] = craft(attack, partial(differentiable, label), images[chosen], truth[chosen])
    return list(map(encode, to_pixels(images)))


def print_sureness(name: str, answers: Sequence[Classification], truth: Sequence[int] = ()) -> None:
    unsure, flagged = np.array([(one.unsure, one.flag.flagged) for one in answers]).T
    through = (np.array([one.class_index for one in answers]) != truth) & ~flagged if len(truth) else None
    shares = ("", "") if through is None else map(percent, (through, through & ~unsure))
    print_row(name, len(answers), percent(unsure), percent(flagged), *shares)


def unsure(report: Path, cifar10: Path) -> None:
    everyday = find_images([report / "everyday"])
    print_header("Uploads", "Images", "Unsure", "Flagged", "Wrong and unflagged", "Wrong, unflagged and sure")
    for name, data in (("cifar10", cifar10), ("imagenet", report / "labelled")):
        bundle = Bundle.open(name)
        sample = Sample.draw(data, bundle.manifest.labels, bundle.manifest.input, limit=CLEAN, seed=0)
        with running(without_memory(name)) as server:
            print_sureness(f"`{name}`: its own classes", ask(server.url, sample.images.paths), sample.truth)
            print_sureness(f"`{name}`: everyday photos", ask(server.url, everyday))
            if bundle.manifest.members:
                few = Sample.draw(data, bundle.manifest.labels, bundle.manifest.input, limit=ATTACKED, seed=0)
                print_sureness(
                    f"`{name}`: adaptive attack", ask(server.url, attacked_to_be_sure(bundle, few)), few.truth
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=Path, required=True, help="what benchmarks.photo_sets wrote")
    parser.add_argument("--cifar10", type=Path, required=True, help="with test/")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    torch.manual_seed(0)
    print(machine())
    if "parts" in given.only:
        parts(given.sets / "report")
    if "unsure" in given.only:
        unsure(given.sets / "report", given.cifar10)


if __name__ == "__main__":
    main()
