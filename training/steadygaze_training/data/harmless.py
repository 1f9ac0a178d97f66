"""Harmless changes that uploads go through. The flag learns to ignore them."""

import string
from collections.abc import Callable
from io import BytesIO

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

from steadygaze.imaging.decode import Pixels

Change = Callable[[Image.Image, Generator], Image.Image]
"""From an RGB image to another of the same size, with a random strength."""

LETTERS = list(string.ascii_lowercase * 3 + string.ascii_uppercase + string.digits + " " * 18 + ".,:!")


def from_levels(levels: np.typing.NDArray[np.floating]) -> Image.Image:
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))


def noisy(image: Image.Image, random: Generator, deviation: float | None = None) -> Image.Image:
    """Gaussian noise with a standard deviation of 1 to 10 levels, which is grey in a third of the images."""
    channels = 1 if deviation is None and random.random() < 1 / 3 else 3
    noise = random.standard_normal((image.height, image.width, channels), np.float32)
    return from_levels(np.asarray(image) + (deviation or 10 ** random.random()) * noise)


def sharpened(image: Image.Image, random: Generator) -> Image.Image:
    if random.random() < 0.3:
        return image.filter(ImageFilter.SHARPEN if random.random() < 0.7 else ImageFilter.EDGE_ENHANCE)
    radius, percent, threshold = random.uniform(0.6, 2.5), random.integers(50, 250), random.integers(4)
    return image.filter(ImageFilter.UnsharpMask(radius, int(percent), int(threshold)))


def blurred(image: Image.Image, random: Generator) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.4, 2)))


def relit(image: Image.Image, random: Generator) -> Image.Image:
    """Darker or brighter, with another contrast and saturation."""
    for enhancer, low, high in (
        (ImageEnhance.Brightness, 0.3, 1.4),
        (ImageEnhance.Contrast, 0.6, 1.5),
        (ImageEnhance.Color, 0.5, 1.8),
    ):
        image = enhancer(image).enhance(random.uniform(low, high))
    return image


def greyscale(image: Image.Image, random: Generator) -> Image.Image:
    return ImageOps.grayscale(image).convert("RGB")


def palettised(image: Image.Image, random: Generator) -> Image.Image:
    """As in a GIF: 32 to 256 colours, dithered in half of the images."""
    palette = image.quantize(int(2 ** random.uniform(5, 8)), Image.Quantize.FASTOCTREE)
    return (image.quantize(palette=palette) if random.random() < 0.5 else palette).convert("RGB")


def captioned(image: Image.Image, random: Generator) -> Image.Image:
    """A few lines of text, on a plain band in a third of the images."""
    draw, size = ImageDraw.Draw(image := image.copy()), int(8 * 4 ** random.random())
    font, top, lines = ImageFont.load_default(size), random.uniform(-0.1, 0.9) * image.height, random.integers(1, 4)
    if random.random() < 1 / 3:
        draw.rectangle((0, top, image.width, top + 1.3 * size * lines), _colour(random))
    text = "\n".join("".join(random.choice(LETTERS, 2 * image.width // size + 1)) for _ in range(lines))
    draw.text((0, top), text, _colour(random), font, stroke_width=int(random.random() < 0.3), stroke_fill="black")
    return image


def _colour(random: Generator) -> tuple[int, ...]:
    return (
        (int(random.choice([0, 255])),) * 3 if random.random() < 0.6 else tuple(random.integers(256, size=3).tolist())
    )


def recompressed(image: Image.Image, random: Generator, quality: int | None = None) -> Image.Image:
    """Saved as a JPEG. Without `quality`, it is from 40 to 98, and one image in six is saved as WebP instead."""
    form = "WEBP" if quality is None and random.random() < 1 / 6 else "JPEG"
    subsampling = 0 if quality is None and random.random() < 0.2 else 2
    image.save(file := BytesIO(), form, quality=quality or int(random.integers(40, 99)), subsampling=subsampling)
    return Image.open(file).convert("RGB")


def scaled(
    image: Image.Image, size: tuple[int, int], box: tuple[float, float, float, float], random: Generator
) -> Image.Image:
    """The region `box`, through one of the scalers that clients use. Some do not antialias, as OpenCV's does not."""
    scaler = random.choice(["BICUBIC", "BILINEAR", "LANCZOS", "BOX", "NEAREST", "aliasing"], p=[0.6, *[0.08] * 5])
    if scaler == "aliasing":
        return image.transform(size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR)
    return image.resize(size, Image.Resampling[scaler], box)


def collage(image: Image.Image, other: Image.Image, random: Generator) -> Image.Image:
    """`image` with a part of `other` pasted on it, inside a plain border."""
    width, height = (max(1, round(side * random.uniform(0.3, 0.9))) for side in image.size)
    inset = ImageOps.expand(other.crop((0, 0, width, height)), int(random.integers(4)), _colour(random))
    left, top = (round(side * random.uniform(-0.2, 0.7)) for side in image.size)
    (image := image.copy()).paste(inset, (left, top))
    return image


CHANGES: dict[str, tuple[Change, float]] = {
    "Lighting and saturation": (relit, 0.25),
    "Greyscale": (greyscale, 0.06),
    "Blur": (blurred, 0.05),
    "Noise": (noisy, 0.15),
    "Sharpening": (sharpened, 0.2),
    "Text": (captioned, 0.1),
    "Palette": (palettised, 0.06),
    "JPEG or WebP": (recompressed, 0.3),
}
"""In the order in which they are applied, each with the share of training images that get it."""
LOOKALIKES: dict[Change, float] = {noisy: 0.35, sharpened: 0.35, palettised: 0.15, relit: 0.15}
"""The changes that add fine detail as an attack does, each with its share."""


def altered(image: Image.Image, random: Generator) -> Image.Image:
    """The image after a random few of the changes, or after none."""
    for change, share in CHANGES.values():
        if random.random() < share:
            image = change(image, random)
    return image


def each_image(change: Change, pixels: Pixels, random: Generator) -> Pixels:
    return np.stack([np.asarray(change(Image.fromarray(one), random)) for one in pixels])


def degraded(pixels: Pixels, random: Generator) -> Pixels:
    """A harmless copy of each image, with at least one change."""
    changes = [change for change, _ in CHANGES.values()]
    return each_image(
        lambda image, _: altered(changes[random.integers(len(changes))](image, random), random), pixels, random
    )


def confusing(pixels: Pixels, random: Generator) -> Pixels:
    """Harmless images that a model is unsure of: close-ups, turned pictures, collages and grey copies."""

    def confuse(image: Image.Image, random: Generator) -> Image.Image:
        if (lot := random.random()) < 0.3:
            return greyscale(image, random)
        if lot < 0.65:
            return collage(image, Image.fromarray(pixels[random.integers(len(pixels))]), random)
        side = image.width * random.uniform(0.4, 0.9)
        left, top = random.uniform(0, image.width - side, 2)
        close = image.resize(image.size, Image.Resampling.BICUBIC, (left, top, left + side, top + side))
        return close.transpose(Image.Transpose(int(random.integers(7))))

    return each_image(confuse, pixels, random)
