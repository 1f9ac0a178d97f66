"""What the memory of recent images does to honest callers, and what it costs. All but the lookups go through HTTP."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from itertools import batched, count, islice
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.distinct import distinct
from benchmarks.load import Bodies, load
from benchmarks.photo_attacks import encode
from benchmarks.servers import image_files, machine, print_header, print_row, running, steadygaze, without_memory
from steadygaze import Classification, Classifier, Client
from steadygaze.bundles.calibration import DARKNESS
from steadygaze.imaging.decode import Pixels
from steadygaze.imaging.folders import find_images
from steadygaze.memory.events import Sighting
from steadygaze.memory.radius import DEFAULT_RADIUS
from steadygaze.memory.rules import Memories
from steadygaze.memory.sketch import Sketch, Sketcher

PARTS = ("cifar10", "dark", "photos", "copies", "camera", "lookups")
ROUNDS, SECONDS = 6, 3
FASTEST = 1500
"""In requests a second. Each round has enough new images for this rate."""
COHORT, TIMED = 8, 2000
COPIED, COPIES = 25, 20
CALIBRATED, FRAMES = 150, 400


def ask(url: str, files: Iterable[bytes | Path], connections: int = 16) -> list[Classification]:
    with Client(url, connections=connections) as client:
        return [one for one in client.classify_many(files, heatmap="none") if isinstance(one, Classification)]


def print_findings(name: str, answers: Sequence[Classification], files: Sequence[bytes] = (), bundle: str = "") -> None:
    """With `files`, their labels are compared with those that they get without a memory."""
    found = np.array([("conflict" in one.flag.reasons, one.probing and one.probing.frozen) for one in answers], bool)
    changed = ""
    if files:
        with Classifier(bundle) as classifier:
            alone = classifier.classify_many(files, heatmap="none")
            changed = sum(one.label != other.label for one, other in zip(answers, alone, strict=True))
    print_row(name, len(answers), *found.sum(0), f"{100 * found.any(1).mean():.3g}", changed)


def cifar10(folder: Path, full: int) -> str:
    """Honest traffic, which then goes on until the memory is full, for the cost."""
    train, test = image_files(folder / "train", full // 2), image_files(folder / "test", full // 10)
    with running(steadygaze("cifar10")) as remembering, running(without_memory("cifar10")) as forgetting:
        print_findings("CIFAR-10's training images", ask(remembering.url, train))
        print_findings("Then its test images", ask(remembering.url, test))
        # The first copies that `distinct` makes are mirror images, which a search would match.
        filling = full - len(train) - len(test)
        others = distinct(train, 2 * len(train) + filling + ROUNDS * SECONDS * FASTEST)[2 * len(train) :]
        ask(remembering.url, others[:filling])
        rates, fresh = {remembering: [], forgetting: []}, np.array_split(np.arange(filling, len(others)), ROUNDS)
        for places in fresh:
            for server, found in rates.items():
                bodies = Bodies([others[place] for place in places])
                found.append(load(server.url + "/v1/classify", bodies, concurrency=32, seconds=SECONDS).rate)
        return "; ".join(
            f"{name}: {np.median(found):.0f} a second ({min(found):.0f}–{max(found):.0f}), {one.megabytes():.0f} MB"
            for name, (one, found) in zip((f"With {full:,} images", "without a memory"), rates.items(), strict=True)
        )


def dark(folder: Path, images: int) -> None:
    photos = (np.asarray(Image.open(BytesIO(file))) for file in image_files(folder / "test", images))
    files = [encode((DARKNESS * pixels).round().astype(np.uint8), form="PNG") for pixels in photos]
    with running(steadygaze("cifar10")) as server:
        print_findings(f"CIFAR-10's test images, darkened ×{DARKNESS}", ask(server.url, files))


def resaved(photo: Image.Image, random: np.random.Generator) -> bytes:
    size = np.multiply(photo.size, random.uniform(0.5, 1.5)).astype(int).tolist()
    return encode(
        np.asarray(photo.resize(size)), form=random.choice(["JPEG", "WEBP"]), quality=int(random.integers(50, 96))
    )


def frames(scene: Image.Image, things: Sequence[Path], random: np.random.Generator) -> Iterable[bytes]:
    """A fixed camera: drifting light, grain, and one thing at a time somewhere in the scene."""
    for thing in things:
        frame, side = scene.copy(), int(min(scene.size) * random.uniform(0.3, 0.55))
        corner = (random.uniform(0.15, 0.85, 2) * np.subtract(scene.size, side)).astype(int).tolist()
        frame.paste(Image.open(thing).resize((side, side)), corner)
        levels = np.asarray(frame) * random.uniform(0.8, 1.1) + random.normal(0, 2, (scene.height, scene.width, 1))
        yield encode(levels.clip(0, 255).astype(np.uint8), form="JPEG", quality=90)


def camera(scene: Image.Image, things: Sequence[Path], url: str) -> None:
    files = list(frames(scene, things, np.random.default_rng(0)))
    print_findings("A fixed camera", ask(url, files[CALIBRATED:]))
    with tempfile.TemporaryDirectory() as folder:
        for number, file in enumerate(files[:CALIBRATED]):
            Path(folder, f"{number}.jpg").write_bytes(file)
        words = ["calibrate", "imagenet", "--data", folder, "--out", out := f"{folder}/calibrated"]
        subprocess.run([sys.executable, "-m", "steadygaze", *words], check=True, stdout=sys.stderr)
        with running(steadygaze(out)) as server:
            print_findings("The same, after `calibrate`", ask(server.url, files[CALIBRATED:]), files[CALIBRATED:], out)


def lookups(folder: Path, full: int) -> None:
    """In one process. Each pass over the training images has another secret, which makes its sketches unrelated."""
    train, test = (
        [np.asarray(Image.open(BytesIO(file))) for file in image_files(folder / split, most)]
        for split, most in (("train", full // 2), ("test", 2 * TIMED))
    )
    memories, now, held = Memories(10 * full, 3600), time.time(), 0

    def sketches(images: Sequence[Pixels], secret: int) -> Iterator[Sketch]:
        sketcher = Sketcher(str(secret).encode())
        for cohort in batched(images, COHORT):
            yield from sketcher.sketches(cohort)

    def remember(some: Iterable[Sketch]) -> None:
        for sketch in some:
            memories.tell(Sighting("", DEFAULT_RADIUS, now, sketch, 0, False, sketch.digest))

    filling, empty = (one for secret in count() for one in sketches(train, secret)), psutil.Process().memory_info().rss
    print_header("Images remembered", "Microseconds for one more", "MB")
    for size, timed in ((full, test[:TIMED]), (10 * full, test[TIMED:])):
        remember(islice(filling, size - held))
        held, start = size, time.process_time()
        remember(sketches(timed, 0))
        seconds, grown = time.process_time() - start, psutil.Process().memory_info().rss - empty
        print_row(f"{size:,}", f"{1e6 * seconds / len(timed):.0f}", f"{grown / 1e6:.0f}")


def with_photos(parts: Sequence[str], folders: Sequence[Path]) -> None:
    photos, random = find_images(folders), np.random.default_rng(0)
    scenes = [Image.open(path).convert("RGB") for path in find_images(folders[:1])[: COPIED + 1]]
    if "photos" in parts:
        with running(steadygaze("imagenet")) as server:
            print_findings("Photos", ask(server.url, photos))
    with running(steadygaze("imagenet")) as server:
        if "copies" in parts:
            files = [resaved(scene, random) for scene in scenes[:COPIED] for _ in range(COPIES)]
            print_findings(f"{COPIES} copies each of {COPIED} photos", ask(server.url, files), files, "imagenet")
        if "camera" in parts:
            camera(scenes[-1], random.permutation(photos)[: CALIBRATED + FRAMES], server.url)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, required=True, help="with train/ and test/")
    parser.add_argument("--photos", type=Path, nargs="+", help="folders; the first has ordinary scenes")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--remembered", type=int, default=100_000, help="images; lookups also try ten times as many")
    given = parser.parse_args()
    needing_photos = [part for part in given.only if part not in ("cifar10", "dark", "lookups")]
    if needing_photos and not given.photos:
        parser.error(f"--photos is needed for {', '.join(needing_photos)}")
    print(machine())
    print_header("Uploads", "Images", "Conflicts", "Frozen", "Either, %", "Labels changed")
    cost = cifar10(given.cifar10, given.remembered) if "cifar10" in given.only else ""
    if "dark" in given.only:
        dark(given.cifar10, given.remembered // 10)
    if needing_photos:
        with_photos(needing_photos, given.photos)
    print(f"\n{cost}")
    if "lookups" in given.only:
        lookups(given.cifar10, given.remembered)


if __name__ == "__main__":
    main()
