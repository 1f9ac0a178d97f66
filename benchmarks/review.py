"""What `--keep-flagged` costs under a flood of flags, and what `--reviewed` gains, through HTTP."""

import argparse
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx
import numpy as np
import torch
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.detection import ATTACKS, ask, attacks_on_others, encode, share
from benchmarks.load import Bodies, load
from benchmarks.servers import machine, print_header, print_row, running, steadygaze, without_memory
from steadygaze.bundles.bundle import Bundle
from steadygaze.imaging.decode import Pixels
from steadygaze.imaging.folders import ImageSet, find_images, find_labelled_images
from steadygaze_training.attacks.base import LOUD, craft
from steadygaze_training.attacks.gradient import FGSM
from steadygaze_training.batches import to_images, to_pixels
from steadygaze_training.defence.loading import load_defence

PARTS = ("flood", "refit")
WARM_UP, PATIENCE_SECONDS = 20, 300
FLOODING = {"cifar10": 1, "imagenet": 0.1}
"""The share of `--images` that floods each bundle."""
SHIFTS: dict[str, Callable[[Pixels], list[bytes]]] = {
    "clean": encode,
    "dithered": lambda pixels: encode(np.stack([Image.fromarray(one).convert("P").convert("RGB") for one in pixels])),
    "jpeg": lambda pixels: encode(pixels, "JPEG", quality=60),
    "noise": lambda pixels: encode(np.random.default_rng(0).normal(pixels, 8).round().clip(0, 255).astype(np.uint8)),
}


def outcomes(url: str) -> dict[str, int]:
    """How many flagged uploads were kept, dropped and failed so far."""
    families = text_string_to_metric_families(httpx.get(url + "/metrics").text)
    samples = (one for family in families for one in family.samples if one.name == "steadygaze_flagged_uploads_total")
    return {one.labels["outcome"]: int(one.value) for one in samples}


def flagged_uploads(name: str, paths: Sequence[Path]) -> list[bytes]:
    bundle = Bundle.open(name)
    logits, files = load_defence(bundle).sentinel_logits, []
    for images in to_images(ImageSet.read(paths, bundle.manifest.input).distinct().pixels).split(16):
        files += encode(to_pixels(craft(FGSM(LOUD), logits, images, logits(images).argmax(1))))
    with running(without_memory(name, "--max-wait", "60")) as server:
        return [file for file, flagged in zip(files, ask(server.url, files).flagged, strict=True) if flagged]


def flood(name: str, files: Sequence[bytes], rounds: int, seconds: int) -> None:
    """Each round has new servers, to which no upload comes twice."""
    rows: dict[bool, list[tuple[float, ...]]] = {False: [], True: []}
    for keeping in [False, True] * rounds:
        with (
            tempfile.TemporaryDirectory() as store,
            running(steadygaze(name, *(["--keep-flagged", store] if keeping else []))) as server,
        ):
            ask(server.url, files[:WARM_UP])
            before = outcomes(server.url)
            result = load(server.url + "/v1/classify", Bodies(files[WARM_UP:]), concurrency=16, seconds=seconds)
            kept = outcomes(server.url)["kept"] - before["kept"]
        assert not result.failed, f"{result.failed} requests failed"
        assert result.answered <= len(files) - WARM_UP, "uploads came twice; raise --images, or lower --seconds"
        rows[keeping].append((result.rate, result.median_ms, result.p99_ms, result.answered, kept))
    for keeping, found in rows.items():
        (rate, *others), rates = np.median(found, 0), [row[0] for row in found]
        spread = f"{rate:.0f} ({min(rates):.0f}–{max(rates):.0f})"
        print_row(f"`{name}`", "Yes" if keeping else "No", spread, *(f"{one:.0f}" for one in others))


def judge_harmless(bundle: Path, files: Sequence[bytes], store: Path) -> int:
    """Send harmless files, and give every false alarm that verdict, as an operator would. Returns their number."""
    key = secrets.token_hex()
    with (
        running(without_memory(str(bundle), "--keep-flagged", str(store), "--operator-key", key)) as server,
        httpx.Client(base_url=server.url, headers={"X-API-Key": key}) as operator,
    ):
        flagged, deadline = ask(server.url, files).flagged.sum(), time.monotonic() + PATIENCE_SECONDS
        while sum(outcomes(server.url).values()) < flagged:
            assert time.monotonic() < deadline, "the store never caught up"
            time.sleep(0.5)
        while entries := operator.get("/v1/review?verdict=unreviewed").raise_for_status().json()["entries"]:
            for entry in entries:
                operator.patch(f"/v1/review/{entry['id']}", json={"verdict": "harmless"}).raise_for_status()
        return outcomes(server.url)["kept"]


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "steadygaze", *map(str, words)], check=True, stdout=sys.stderr)


def written(folder: Path, files: Sequence[bytes], classes: Sequence[str] = ()) -> Path:
    for number, file in enumerate(files):
        (path := folder / (classes[number] if classes else "") / str(number)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file)
    return folder


def refit(test: Path, count: int, shift: str, work: Path) -> None:
    """The images that fit, calibrate, are reviewed and measure are all different. The flag needs no members."""
    shipped = Bundle.open("cifar10")
    labels, classes = shipped.manifest.labels, find_labelled_images(test, shipped.manifest.labels)
    images = ImageSet.read(sorted(classes, key=lambda path: path.name)[:count], shipped.manifest.input)
    pixels, truth = images.pixels, np.array([classes[path] for path in images.paths])
    fit, calibration, traffic, held_out = np.split(np.arange(len(pixels)), len(pixels) * np.array([1, 3, 7]) // 10)
    data = written(work / "fit", encode(pixels[fit]), [labels[index] for index in truth[fit]])
    samples = {kind: written(work / kind, SHIFTS[kind](pixels[calibration])) for kind in ("clean", shift)}
    export = "export", "--sentinel", shipped.path / "sentinel.safetensors", "--data", data, "--calibration"
    command(*export, samples["clean"], "--out", work / "before")
    # Any change to the fit moves the figures. This one shows by how much they move by chance.
    command(*export, samples["clean"], "--seed", 1, "--out", work / "before, another seed")
    reviewed = judge_harmless(work / "before", SHIFTS[shift](pixels[traffic]), work / "store")
    command(*export, samples["clean"], "--reviewed", work / "store", "--out", work / "after")
    some, columns = held_out[: len(held_out) // 3], {}
    attacks = attacks_on_others(load_defence(shipped), pixels[some], truth[some])
    recalibrated = {f"{name}, calibrated on {shift}": work / name for name in ("before", "after")}
    for name, source in recalibrated.items():
        command("calibrate", source, "--data", samples[shift], "--out", work / name)
    for name in ("before", "before, another seed", "after", *recalibrated):
        with running(without_memory(str(work / name))) as server:
            columns[name] = [share(ask(server.url, make(pixels[held_out])).flagged) for make in SHIFTS.values()]
            right = ask(server.url, encode(pixels[some])).sentinel == truth[some]
            for attacked in attacks:
                replies = ask(server.url, encode(attacked))
                columns[name].append(share(replies.flagged[right & (replies.sentinel != truth[some])]))
    print(f"\n{reviewed} false alarms of {len(traffic)} `{shift}` uploads were judged harmless.")
    print_header("Flagged, %", *map(str.capitalize, columns))
    titles = [f"{len(held_out)} harmless images: {kind}" for kind in SHIFTS]
    titles += [f"{attack} on the {target}, where it fooled the sentinel" for target, attack in ATTACKS]
    for row in zip(titles, *columns.values(), strict=True):
        print_row(*row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, required=True, help="with test/")
    parser.add_argument("--photos", type=Path, nargs="*", default=[], help="folders, to flood `imagenet` too")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--shift", choices=list(SHIFTS)[1:], default="dithered", help="of the reviewed traffic")
    parser.add_argument("--images", type=int, default=10_000, help="the flood of `imagenet` takes a tenth as many")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=8)
    given = parser.parse_args()
    torch.manual_seed(0)
    print(machine())
    if "flood" in given.only:
        print_header("Bundle", "--keep-flagged", "A second", "Median ms", "99th percentile", "Answered", "Kept by then")
        for name, folders in {"cifar10": [given.cifar10 / "test"], "imagenet": given.photos}.items():
            if paths := find_images(folders)[: int(given.images * FLOODING[name])]:
                flood(name, flagged_uploads(name, paths), given.rounds, given.seconds)
    if "refit" in given.only:
        with tempfile.TemporaryDirectory() as work:
            refit(given.cifar10 / "test", given.images, given.shift, Path(work))


if __name__ == "__main__":
    main()
