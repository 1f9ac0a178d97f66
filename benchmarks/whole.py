"""Long and animated uploads, and `unsure`, through HTTP, on images that played no part in the bundles."""

import argparse
import time
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.memory import ask
from benchmarks.photo_attacks import encode
from benchmarks.photos import percent
from benchmarks.servers import machine, print_header, print_row, running, without_memory
from steadygaze import Classification
from steadygaze.bundles.bundle import Bundle
from steadygaze.imaging.folders import find_images, find_labelled_images
from steadygaze_training.evaluation.sample import Sample
from steadygaze_training.importing.labels import folder_aliases

PARTS = ("parts", "unsure")
EACH, SIDE = 60, 299
CLEAN = 2000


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=Path, required=True, help="what benchmarks.photo_sets wrote")
    parser.add_argument("--cifar10", type=Path, required=True, help="with test/")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    print(machine())
    if "parts" in given.only:
        parts(given.sets / "report")
    if "unsure" in given.only:
        unsure(given.sets / "report", given.cifar10)


if __name__ == "__main__":
    main()
