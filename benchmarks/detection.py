"""The shipped model's accuracy and flag, through HTTP, on images that played no part in making the bundle."""

import argparse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import httpx
import numpy as np
import torch
from PIL import Image

from benchmarks.servers import machine, print_header, print_row, running, without_memory
from steadygaze.bundles.bundle import Bundle
from steadygaze.imaging.decode import Pixels
from steadygaze.imaging.folders import ImageSet, find_images, find_labelled_images
from steadygaze_training.attacks.base import LOUD, Attack, Budget, craft
from steadygaze_training.attacks.deepfool import DeepFool
from steadygaze_training.attacks.gradient import FGSM, PGD
from steadygaze_training.batches import to_images, to_pixels
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.defence.attention import attention_shift
from steadygaze_training.defence.loading import load_defence
from steadygaze_training.defence.model import Defence
from steadygaze_training.defence.squeezers import stretch
from steadygaze_training.evaluation.surrogates import SHIPPED_SURROGATES
from steadygaze_training.report.blocks import Share

QUIET = Budget("linf", 2 / 255)
ATTACKS: list[tuple[str, Attack]] = [
    ("sentinel", FGSM(LOUD)),
    ("sentinel", PGD(LOUD)),
    ("sentinel", PGD(QUIET)),
    ("sentinel", DeepFool()),
    ("surrogate", FGSM(LOUD)),
    ("surrogate", PGD(LOUD)),
]


@dataclass(frozen=True)
class Replies:
    label: np.ndarray
    sentinel: np.ndarray
    flagged: np.ndarray
    shifted: np.ndarray


def encode(pixels: Pixels, form: str = "PNG", **options: int) -> list[bytes]:
    files = [BytesIO() for _ in pixels]
    for image, file in zip(pixels, files, strict=True):
        Image.fromarray(image).save(file, form, **options)
    return [file.getvalue() for file in files]


def ask(url: str, files: Sequence[bytes]) -> Replies:
    def post(start: int) -> list[dict]:
        form = [("files", file) for file in files[start : start + 50]]
        return client.post("/v1/classify/batch?heatmap=none", files=form).raise_for_status().json()["results"]

    with httpx.Client(base_url=url, timeout=120) as client, ThreadPoolExecutor(3) as pool:
        replies = [reply for batch in pool.map(post, range(0, len(files), 50)) for reply in batch]
    return Replies(
        np.array([reply["class_index"] for reply in replies]),
        np.array([reply["views"]["raw"]["class_index"] for reply in replies]),
        np.array([reply["flag"]["flagged"] for reply in replies]),
        np.array([reply["flag"]["kind"] == "attention_shift" for reply in replies]),
    )


def share(hits: np.ndarray) -> str:
    """The share, with half the width of its 95% Wilson interval."""
    found = Share.where(hits)
    return f"{100 * found.share:.1f} ± {50 * (found.high - found.low):.1f}"


def harmless(url: str, pixels: Pixels, truth: np.ndarray, photos: list[Path], attacked: int) -> None:
    some = pixels[:attacked]
    dark = (some * 0.3).round().astype(np.uint8)
    spotted = dark.copy()
    spotted[:, 4:8, 4:8] = 255
    noise = np.random.default_rng(0).normal(size=some.shape)
    print_header("Images", "n", "Right, %", "Flagged, %")
    for name, files in {
        "Clean": encode(pixels),
        "Darkened ×0.3": encode(dark),
        "Darkened ×0.3, with a 4 × 4 white spot": encode(spotted),
        "JPEG, quality 75": encode(some, "JPEG", quality=75),
        "Gaussian noise of 3 levels": encode((some + 3 * noise).round().clip(0, 255).astype(np.uint8)),
        "Gaussian noise of 8 levels": encode((some + 8 * noise).round().clip(0, 255).astype(np.uint8)),
    }.items():
        replies = ask(url, files)
        print_row(name, len(files), share(replies.label == truth[: len(files)]), share(replies.flagged))
    for folder in photos:
        replies = ask(url, [path.read_bytes() for path in find_images([folder])])
        print_row(f"Photos: {folder.name}", len(replies.label), "", share(replies.flagged))


def true_shift(defence: Defence, clean: Pixels, attacked: Pixels, labels: np.ndarray) -> np.ndarray:
    """Eq. 1 as the paper has it: against the sentinel's map of the clean image itself."""
    maps = []
    for pixels in (clean, attacked):
        features = torch.cat([defence.sentinel.features(stretch(batch)) for batch in to_images(pixels).split(50)])
        maps.append(defence.sentinel.class_map(features, torch.from_numpy(labels)).relu())
    return attention_shift(*maps).numpy()


def attacks_on_others(defence: Defence, pixels: Pixels, truth: np.ndarray) -> list[Pixels]:
    surrogate = Checkpoint.load(SHIPPED_SURROGATES / "cifar10-alexnet.safetensors").network
    targets, labels = {"sentinel": defence.sentinel_logits, "surrogate": surrogate}, torch.from_numpy(truth)
    return [to_pixels(craft(attack, targets[target], to_images(pixels), labels)) for target, attack in ATTACKS]


def send_unaware(url: str, defence: Defence, pixels: Pixels, truth: np.ndarray, made: list[Pixels]) -> None:
    clean, pooled = ask(url, encode(pixels)), []
    print_header("Aimed at", "Attack", "Label right, %", "Fooled the sentinel", "Of those, flagged, %")
    for (target, attack), attacked in zip(ATTACKS, made, strict=True):
        replies = ask(url, encode(attacked))
        fooled = (clean.sentinel == truth) & (replies.sentinel != truth)
        print_row(target, attack, share(replies.label == truth), fooled.sum(), share(replies.flagged[fooled]))
        shift = true_shift(defence, pixels[fooled], attacked[fooled], replies.label[fooled])
        pooled.append((replies.flagged[fooled], replies.shifted[fooled], shift))
    flagged, shifted, shift = map(np.concatenate, zip(*pooled, strict=True))
    agrees = (shifted == (shift > shift.mean()))[flagged]
    print(f"\nOf all {len(flagged)} that fooled the sentinel, {share(flagged)}% were flagged.")
    print(f"Of those, the kind agrees with the one from the true clean image on {share(agrees)}%.")


def attack_ensemble(url: str, bundle: Bundle, pixels: Pixels, truth: np.ndarray, steps: int) -> None:
    """White-box attacks, on the CPU graph's own networks and on the whole ones that a GPU runs."""
    attack, labels = PGD(Budget("l2", 0.5), steps), torch.from_numpy(truth)
    served, whole = (load_defence(bundle, device).to(memory_format=torch.channels_last) for device in ("cpu", "cuda"))
    clean = ask(url, encode(pixels))
    print_header("Aimed at the ensemble", "Label right, %", "Label changed", "Of those, flagged, %", "Wrong, unflagged")
    for one in (attack, PGD(LOUD, steps)):
        replies = ask(url, encode(to_pixels(craft(one, served.answer_logits, to_images(pixels), labels))))
        changed, right = replies.label != clean.label, replies.label == truth
        print_row(one, share(right), changed.sum(), share(replies.flagged[changed]), share(~right & ~replies.flagged))
    for name, images in {
        "clean": to_images(pixels),
        attack: craft(attack, whole.answer_logits, to_images(pixels), labels),
    }.items():
        answers = torch.cat([whole.answer_logits(batch) for batch in images.split(50)]).argmax(1)
        print(f"The whole fp32 ensemble in PyTorch, {name}: {share(answers.numpy() == truth)}% right.")
    print(f"The CPU graph, clean, on the same images: {share(clean.label == truth)}% right.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test", type=Path, required=True, help="CIFAR-10's test images, as CLASS/INDEX.png")
    parser.add_argument("--bundle", default="cifar10")
    parser.add_argument(
        "--rivals", nargs="*", default=[], help="bundles of the same networks, to send the same attacks to"
    )
    parser.add_argument("--false-alarm-rate", default="0.01")
    parser.add_argument("--photos", type=Path, nargs="*", default=[], help="folders of ordinary photos")
    parser.add_argument("--attacked", type=int, default=1000, help="how many of the first test images to attack")
    parser.add_argument("--ensemble-steps", type=int, default=10)
    given = parser.parse_args()
    torch.manual_seed(0)
    bundle = Bundle.open(given.bundle)
    classes = find_labelled_images(given.test, bundle.manifest.labels)
    test = ImageSet.read(sorted(classes, key=lambda path: int(path.stem)), bundle.manifest.input)
    photos = [ImageSet.read(find_images([folder]), bundle.manifest.input) for folder in given.photos]
    used = {*bundle.calibration.fitted_on, *bundle.calibration.calibrated_on}
    assert all(used.isdisjoint(images.fingerprints) for images in (test, *photos)), "the bundle has seen some images"
    truth, first = np.array([classes[path] for path in test.paths]), slice(given.attacked)
    print(machine())
    defence = load_defence(bundle).to(memory_format=torch.channels_last)
    unaware = attacks_on_others(defence, test.pixels[first], truth[first])
    for name in (given.bundle, *given.rivals):
        print(f"\n## {name}, version {Bundle.open(name).version}")
        with running(without_memory(name, "--false-alarm-rate", given.false_alarm_rate)) as server:
            harmless(server.url, test.pixels, truth, given.photos, given.attacked)
            send_unaware(server.url, defence, test.pixels[first], truth[first], unaware)
            if name == given.bundle:
                attack_ensemble(server.url, bundle, test.pixels[first], truth[first], given.ensemble_steps)


if __name__ == "__main__":
    main()
