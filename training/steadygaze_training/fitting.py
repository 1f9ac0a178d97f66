"""Make the clean and attacked examples that the flag is fitted on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO

import torch
from PIL import Image
from torch import Tensor

from steadygaze.errors import DataError
from steadygaze.images import Pixels, decode
from steadygaze.manifest import InputRule
from steadygaze_training.attacks.base import Attack, Budget, craft, per_image
from steadygaze_training.attacks.deepfool import DeepFool
from steadygaze_training.attacks.gradient import FGSM, PGD
from steadygaze_training.defence import Analysis, Defence, to_images, to_pixels
from steadygaze_training.detector import Detector
from steadygaze_training.squeezers import squeeze_bits

FIT_ATTACKS: tuple[Attack, ...] = (
    FGSM(Budget("linf", 8 / 255)),
    PGD(Budget("linf", 8 / 255), steps=5),
    PGD(Budget("linf", 2 / 255), steps=10),
    PGD(Budget("l2", 0.5), steps=10),
    DeepFool(),
)
FEWEST_FOOLED = 10


def degrade(images: Tensor) -> Tensor:
    """A harmless copy of each image: a third recompressed, a third noisy and a third dark."""
    copies = images.clone()
    copies[0::3] = torch.cat([_recompress(pixels) for pixels in to_pixels(images[0::3])]).to(images.device)
    noisy, dark = copies[1::3], copies[2::3]
    noisy += torch.randn_like(noisy) * per_image(noisy.new_empty(len(noisy)).uniform_(1 / 255, 5 / 255))
    dark *= per_image(dark.new_empty(len(dark)).uniform_(0.25, 0.75))
    return squeeze_bits(copies.clamp(0, 1), 8)


def _recompress(pixels: Pixels) -> Tensor:
    file = BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=int(torch.randint(70, 96, ())))
    return to_images(decode(file, InputRule(size=len(pixels))).pixels[None])


@dataclass(frozen=True)
class Examples:
    clean: Analysis
    degraded: Analysis
    fooled: Mapping[Attack, Analysis]
    """For each attack, the images on which it turned the sentinel from right to wrong."""

    def detector(self, attacks: Sequence[Attack] = FIT_ATTACKS) -> Detector:
        attacked = torch.cat([self.fooled[attack].signals for attack in attacks])
        return Detector.fit(torch.cat([self.clean.signals, self.degraded.signals]), attacked)

    @property
    def shift_threshold(self) -> float:
        """The mean of Eq. 1 over the attacks, which the paper takes as the line between the two kinds.

        Each family counts once, however many of its variants were run.
        """
        families: dict[type, list[Tensor]] = {}
        for attack, analysis in self.fooled.items():
            families.setdefault(type(attack), []).append(analysis.shift)
        return float(torch.stack([torch.cat(shifts).mean() for shifts in families.values()]).nanmean())


def make_examples(defence: Defence, images: Tensor, labels: Tensor) -> Examples:
    clean = defence.analyse_all(images)
    right = clean.view_logits[:, 0].argmax(1) == labels
    if right.sum() < FEWEST_FOOLED:
        raise DataError(
            f"the sentinel is right on only {int(right.sum())} of {len(images)} images, and the flag needs "
            f"{FEWEST_FOOLED}; check that the class folders match what it was trained on"
        )
    fooled = {}
    for attack in FIT_ATTACKS:
        analysis = defence.analyse_all(craft(attack, defence.sentinel_logits, images[right], labels[right]))
        wrong = analysis.view_logits[:, 0].argmax(1) != labels[right]
        fooled[attack] = Analysis(*(output[wrong] for output in analysis))
    if sum(len(analysis.signals) for analysis in fooled.values()) < FEWEST_FOOLED:
        raise DataError("hardly any attack fools the sentinel; use a network without adversarial training")
    return Examples(clean, defence.analyse_all(degrade(images)), fooled)
