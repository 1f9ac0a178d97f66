"""Make a bundle from a classifier that was trained elsewhere, by adding Grad-CAM, the purified view and the flag."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.writing import seal, staged
from steadygaze.errors import DataError
from steadygaze.imaging.folders import ImageSet, class_folders, find_images, find_labelled_images
from steadygaze.manifest import CALIBRATION_FILE
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.exportable import Exportable
from steadygaze_training.importing.labels import folder_aliases

BUILT_IN_NETWORK = "resnet50.a1_in1k"
"""The network of the `imagenet` bundle, which therefore needs no images."""
SURE = 0.5
MANY_CLASSES = 100
COLLAPSED, COLLAPSED_OF_MANY = 0.9, 0.6
FEWEST_TELLING = 10
MODEL_LABELLED = "The images were model-labelled where the network was confident, so its accuracy was not measured."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BareAnswers:
    """The bare network's answers for the user's images."""

    images: ImageSet
    answers: NDArray[np.int64]
    confidence: NDArray[np.float32]
    truth: NDArray[np.int64] | None

    @classmethod
    def of(cls, network: Exportable, data: Path) -> Self:
        labels, aliases = network.labels, folder_aliases(network.labels)
        labelled = class_folders(data).keys() & {*labels, *aliases}
        classes = find_labelled_images(data, labels, aliases) if labelled else None
        images = ImageSet.read(list(classes) if classes else find_images([data]), network.input)
        graph = network.graph
        log.info("trying the network on %d images", len(images))
        logits = graph.logits(images.pixels, "trying the network")
        if not np.isfinite(logits).all():
            raise DataError("the network's outputs are not finite; check its weights, --mean and --std")
        confidence = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
        truth = np.array([classes[path] for path in images.paths]) if classes else None
        return cls(images, logits.argmax(1), confidence, truth)

    def check_not_collapsed(self, labels: list[str]) -> None:
        """Wrong preprocessing makes all pictures look alike to a network, which then gives nearly all one label."""
        commonest = int(np.bincount(self.answers).argmax())
        others = self.answers if self.truth is None else self.answers[self.truth != commonest]
        limit = COLLAPSED if len(labels) < MANY_CLASSES else COLLAPSED_OF_MANY
        if len(others) >= FEWEST_TELLING and np.mean(others == commonest) > limit:
            escape = " If they really are of one class, sort them into class folders." * (self.truth is None)
            raise DataError(
                f"the model's answers have collapsed: it calls {np.sum(self.answers == commonest)} of "
                f"{len(self.answers)} images {labels[commonest]!r}. Check its weights, and --mean and --std, which are "
                f"for pixels from 0 to 1.{escape}"
            )

    @property
    def classes(self) -> NDArray[np.int64]:
        """An unsure answer is no label, and is -1: any rounding can change it, which would count against int8."""
        sure = self.confidence >= min(SURE, float(np.quantile(self.confidence, 0.25)))
        return np.where(sure, self.answers, -1) if self.truth is None else self.truth


def protection_plan(network: Exportable, data: Path, notes: str) -> ExportPlan:
    """The network sees each image as it was trained to, without the stretch, so it keeps its own answers."""
    bare = BareAnswers.of(network, data)
    bare.check_not_collapsed(network.labels)
    if bare.truth is None:
        log.info("%s has no folders named for the classes, so accuracy cannot be measured", data)
        finding = MODEL_LABELLED
    else:
        accuracy = np.mean(bare.answers == bare.truth)
        finding = (
            f"Before protection, the network's accuracy was {accuracy:.1%} on {len(bare.truth):,} labelled images."
        )
        log.info(finding)
    images = dict(zip(bare.images.paths, bare.classes.tolist(), strict=True))
    notes = f"{finding}\n\n{notes}".strip()
    return ExportPlan(network, [], [], "raw", images, model_labelled=bare.truth is None, stretch=False, notes=notes)


def copy_built_in(network: Exportable, out: Path, *, notes: str, overwrite: bool) -> None:
    """Write the `imagenet` bundle to `out`, with the network's class names."""
    bundle = Bundle.open("imagenet")
    manifest, digest = bundle.manifest, network.checkpoint and network.checkpoint.digest
    if (digest, network.input) != (manifest.sentinel.weights_sha256, manifest.input):
        raise DataError(
            f"the calibration of {BUILT_IN_NETWORK} is for other weights or another preprocessing than these; "
            "give a folder of images as --data"
        )
    with staged(out, overwrite=overwrite) as folder:
        for name in manifest.files.keys() - {CALIBRATION_FILE}:
            (folder / name).write_bytes(bundle.read(name))
        provenance = manifest.provenance.model_copy(update={"notes": f"{manifest.provenance.notes}\n\n{notes}".strip()})
        seal(
            folder, manifest.model_copy(update={"labels": network.labels, "provenance": provenance}), bundle.calibration
        )
