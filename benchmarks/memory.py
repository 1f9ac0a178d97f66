"""What the memory of recent images does to honest callers, and what it costs. All but the lookups go through HTTP."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from io import BytesIO
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.distinct import distinct
from benchmarks.load import Bodies, load
from benchmarks.photo_attacks import encode
from benchmarks.servers import image_files, machine, print_header, print_row, running, steadygaze, without_memory
from steadygaze import Classification, Classifier, Client
from steadygaze.imaging.folders import find_images
from steadygaze.memory.events import Sighting
from steadygaze.memory.radius import DEFAULT_RADIUS
from steadygaze.memory.rules import Memories
from steadygaze.memory.sketch import Sketcher

PARTS = ("cifar10", "photos", "copies", "camera", "lookups")
FULL, ROUNDS, SECONDS = 100_000, 6, 3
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


def cifar10(folder: Path) -> str:
    """Honest traffic, which then goes on until the memory is full, for the cost."""
    train, test = (image_files(folder / split, FULL) for split in ("train", "test"))
    with running(steadygaze("cifar10")) as remembering, running(without_memory("cifar10")) as forgetting:
        print_findings("CIFAR-10's training images", ask(remembering.url, train))
        print_findings("Then its test images", ask(remembering.url, test))
        # The first copies that `distinct` makes are mirror images, which a search would match.
        others = distinct(train, 3 * len(train))[2 * len(train) :]
        filling = FULL - len(train) - len(test)
        ask(remembering.url, others[:filling])
        rates, fresh = {remembering: [], forgetting: []}, np.array_split(np.arange(filling, len(others)), ROUNDS)
        for places in fresh:
            for server, found in rates.items():
                bodies = Bodies([others[place] for place in places])
                found.append(load(server.url + "/v1/classify", bodies, concurrency=32, seconds=SECONDS).rate)
        return "; ".join(
            f"{name}: {np.median(found):.0f} a second ({min(found):.0f}–{max(found):.0f}), {one.megabytes():.0f} MB"
            for name, (one, found) in zip((f"With {FULL:,} images", "without a memory"), rates.items(), strict=True)
        )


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


def lookups(folder: Path) -> None:
    """In one process. Each filling of 50,000 images is sketched under another secret, which makes it unrelated."""
    images = [np.asarray(Image.open(BytesIO(file))) for file in image_files(folder / "train", FULL)]
    timed = [np.asarray(Image.open(BytesIO(file))) for file in image_files(folder / "test", 4000)]
    memories, now, held = Memories(10 * FULL, 3600), time.time(), 0
    sketcher, random = Sketcher(b""), np.random.default_rng(0)
    sketches = [sketcher.sketch(image) for image in images]
    print_header("Images remembered", "Microseconds for one more")
    for size, batch in ((FULL, timed[:2000]), (10 * FULL, timed[2000:])):
        for number, sketch in enumerate(islice(cycle(sketches), size - held), held):
            if number % len(sketches) == 0:
                mask = random.integers(256, size=len(sketch.bits), dtype=np.uint8) * (number > 0)
            bits = (np.frombuffer(sketch.bits, np.uint8) ^ mask).tobytes()
            memories.tell(Sighting("", DEFAULT_RADIUS, now, sketch._replace(bits=bits), 0, False, sketch.digest))
        held, start = size, time.process_time()
        for image in batch:
            memories.tell(
                Sighting("", DEFAULT_RADIUS, now, (sketch := sketcher.sketch(image)), 0, False, sketch.digest)
            )
        print_row(f"{size:,}", f"{1e6 * (time.process_time() - start) / len(batch):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, required=True, help="with train/ and test/")
    parser.add_argument("--photos", type=Path, nargs="+", required=True, help="folders; the first has ordinary scenes")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    print(machine())
    print_header("Uploads", "Images", "Conflicts", "Frozen", "Either, %", "Labels changed")
    cost = cifar10(given.cifar10) if "cifar10" in given.only else ""
    photos, random = find_images(given.photos), np.random.default_rng(0)
    scenes = [Image.open(path).convert("RGB") for path in find_images(given.photos[:1])[: COPIED + 1]]
    if "photos" in given.only:
        with running(steadygaze("imagenet")) as server:
            print_findings("Photos", ask(server.url, photos))
    with running(steadygaze("imagenet")) as server:
        if "copies" in given.only:
            files = [resaved(scene, random) for scene in scenes[:COPIED] for _ in range(COPIES)]
            print_findings(f"{COPIES} copies each of {COPIED} photos", ask(server.url, files), files, "imagenet")
        if "camera" in given.only:
            camera(scenes[-1], random.permutation(photos)[: CALIBRATED + FRAMES], server.url)
    print(f"\n{cost}")
    if "lookups" in given.only:
        lookups(given.cifar10)


if __name__ == "__main__":
    main()
