"""The attacked and the harmlessly changed uploads that `benchmarks.photos` sends. Attacks are kept on disk."""

import zlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps

from steadygaze.imaging.decode import Pixels
from steadygaze_training.attacks.base import Attack, Budget, craft
from steadygaze_training.attacks.deepfool import DeepFool
from steadygaze_training.attacks.gradient import FGSM, PGD, loss_gradient
from steadygaze_training.attacks.iterative import DIMIFGSM
from steadygaze_training.attacks.patches import Patches
from steadygaze_training.attacks.shaped import ShapedPGD
from steadygaze_training.batches import in_batches, to_images, to_pixels
from steadygaze_training.data import harmless
from steadygaze_training.devices import accelerated
from steadygaze_training.importing.opening import open_network
from steadygaze_training.networks.base import Network

BARE, SURROGATE = "resnet50.a1_in1k", "resnet18.a1_in1k"


@cache
def network(name: str) -> Network:
    return accelerated(open_network(name).network)


def levels(count: int) -> Budget:
    return Budget("linf", count / 255)


def encode(image: Pixels | Image.Image, form: str = "PNG", **options: int) -> bytes:
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file := BytesIO(), form, **options)
    return file.getvalue()


def universal(others: Pixels, steps: int = 150) -> torch.Tensor:
    """By signed steps with momentum on other photos, which is not how the residual network's bank makes them."""
    images, radius = to_images(others), levels(10).radius
    labels = in_batches(network(BARE), images).argmax(1)
    change, momentum = torch.zeros_like(images[:1]), 0
    for _ in range(steps):
        chosen = torch.randint(len(images), (4,))
        gradients = loss_gradient(network(BARE), (images[chosen] + change).clamp(0, 1), labels[chosen])
        momentum = 0.8 * momentum + (gradients / gradients.abs().mean((1, 2, 3), keepdim=True).clamp_min(1e-30)).sum(0)
        change = (change + radius / 10 * momentum.sign()).clamp(-radius, radius)
    return change


def attacked_uploads(
    pixels: Pixels, truth: np.ndarray, others: Pixels, patches: Path | None, folder: Path
) -> Iterator[tuple[str, list[bytes]]]:
    """All are made in fp32 on the bare networks, and rounded to 8 bits."""
    images, labels = to_images(pixels), torch.from_numpy(truth)
    folder.mkdir(parents=True, exist_ok=True)

    def kept(name: str, make: Callable[[], torch.Tensor]) -> Pixels:
        if not (file := folder / f"{name}-{zlib.crc32(pixels):08x}.npy").exists():
            torch.manual_seed(0)
            np.save(file, to_pixels(make()))
        return np.load(file)

    def by(attack: Attack, victim: str = BARE) -> Callable[[], torch.Tensor]:
        return lambda: craft(attack, network(victim), images, labels)

    for name, file, make, quality in [
        ("PGD-5, L∞ 1/255", "pgd1", by(PGD(levels(1), 5)), None),
        ("PGD-5, L∞ 4/255", "pgd4", by(PGD(levels(4), 5)), None),
        ("PGD-5, L∞ 4/255, saved as JPEG 90", "pgd4", by(PGD(levels(4), 5)), 90),
        ("PGD-5, L∞ 4/255, one change for all channels", "grey", by(ShapedPGD(levels(4), 5, grey=True)), None),
        ("FGSM, L∞ 8/255", "fgsm", by(FGSM(levels(8))), None),
        ("DI-MI-FGSM from ResNet-18, L∞ 8/255", "transfer", by(DIMIFGSM(levels(8)), SURROGATE), None),
        ("DI-MI-FGSM from ResNet-18, L∞ 8/255, saved as JPEG 80", "transfer", by(DIMIFGSM(levels(8)), SURROGATE), 80),
        ("Universal perturbation, L∞ 10/255", "universal", lambda: (images + universal(others)).clamp(0, 1), None),
        ("DeepFool, one rival class", "deepfool", by(DeepFool(rivals=1)), None),
        *([("ImageNet-Patch", "patch", by(Patches.load(patches, pixels.shape[1])), None)] if patches else []),
    ]:
        yield name, [encode(one, "JPEG", quality=quality) if quality else encode(one) for one in kept(file, make)]


def changed_uploads(photos: list[Image.Image]) -> Iterator[tuple[str, list[bytes]]]:
    """Noise and sharpening are added at the model's own size too, where the scaler does not soften them."""
    random = np.random.default_rng(0)
    small = [ImageOps.fit(photo, (224, 224), Image.Resampling.BICUBIC) for photo in photos]

    def rescaled(photo: Image.Image, low: int, high: int) -> Image.Image:
        factor = random.uniform(low, high) / min(photo.size)
        size = (round(photo.width * factor), round(photo.height * factor))
        return harmless.scaled(photo, size, (0, 0, *photo.size), random)

    def grid(_: Image.Image) -> Image.Image:
        sheet = Image.new("RGB", (460, 460), "white")
        for place, index in enumerate(random.choice(len(small), 4, replace=False)):
            sheet.paste(small[index], (4 + place % 2 * 228, 4 + place // 2 * 228))
        return sheet

    def changed(change: Callable[..., Image.Image], **options: float) -> Callable[[Image.Image], Image.Image]:
        return partial(change, random=random, **options)

    for name, sources, change in [
        ("At 224 px, as PNG", small, lambda photo: photo),
        ("At 224 px, as JPEG 75", small, changed(harmless.recompressed, quality=75)),
        ("At 224 px, Gaussian noise of 3 levels", small, changed(harmless.noisy, deviation=3)),
        ("At 224 px, Gaussian noise of 8 levels", small, changed(harmless.noisy, deviation=8)),
        ("At 224 px, sharpened", small, lambda photo: photo.filter(ImageFilter.SHARPEN)),
        ("Noise of 1 to 10 levels", photos, changed(harmless.noisy)),
        ("Sharpened", photos, changed(harmless.sharpened)),
        ("Blurred", photos, changed(harmless.blurred)),
        ("Lighting and saturation changed", photos, changed(harmless.relit)),
        ("Greyscale", photos, changed(harmless.greyscale)),
        ("JPEG or WebP of quality 40 to 98", photos, changed(harmless.recompressed)),
        ("Palette of 32 to 256 colours", photos, changed(harmless.palettised)),
        ("With text", photos, changed(harmless.captioned)),
        ("Collages of four", photos, grid),
        ("Scaled to 64 to 200 px", photos, partial(rescaled, low=64, high=200)),
        ("Scaled to 200 to 400 px", photos, partial(rescaled, low=200, high=400)),
        ("Scaled to 400 to 1,200 px", photos, partial(rescaled, low=400, high=1200)),
    ]:
        yield name, [encode(change(photo), compress_level=1) for photo in sources]
