"""What an export is made from, and how its images are split between fitting and calibrating the flag."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from steadygaze.bundles.calibration import calibratable
from steadygaze.defaults import DEFAULT_FALSE_ALARM_RATE, MAX_PARTS
from steadygaze.errors import DataError
from steadygaze.imaging.decode import Header
from steadygaze.imaging.folders import ImageSet, Row
from steadygaze.manifest import InputRule, View
from steadygaze_training.exportable import Exportable
from steadygaze_training.graphs.shell import SHIPPED_RESIDUAL

FEWEST_IMAGES = 60
MOST_FIT_IMAGES = 1000


@dataclass(frozen=True)
class ExportPlan:
    sentinel: Exportable
    members: Sequence[Exportable]
    votes: Sequence[float]
    view: View
    images: Mapping[Path, int]
    """Files that none of the networks was trained on, and their classes. A class of -1 means that it is unknown."""
    model_labelled: bool = False
    """Whether those classes are only the sentinel's own answers."""
    photos: Sequence[Path] = ()
    """More images to calibrate on, without labels."""
    calibration: Sequence[Path] = ()
    """If given, these alone calibrate the flag, and all of `images` and `photos` can fit it."""
    harmless: Sequence[Path] = ()
    """False alarms. They only fit the flag: in a calibration, they would raise the threshold above the stated rate."""
    residual: Path = SHIPPED_RESIDUAL
    stretch: bool = True
    trained_on: Collection[str] = ()
    """The fingerprints of the training images, so that an evaluation can warn of them."""
    factorise: bool = True
    cascade: bool = True
    notes: str = ""
    seed: int = 0

    @property
    def second_input(self) -> InputRule | None:
        return next((member.input for member in self.members if member.input != self.sentinel.input), None)


@dataclass(frozen=True)
class Split:
    fit: ImageSet
    truth: NDArray[np.int64]
    calibration: ImageSet
    false_alarm_rate: float
    of_the_classes: ImageSet
    """Those of `plan.images`, which calibrate `unsure`. Fitting the flag does not change a network's own answers."""
    harmless: ImageSet | None


def _every_part(paths: Sequence[Path], rule: InputRule, second: InputRule | None) -> ImageSet:
    """The flag may have come from any tile or frame."""
    return ImageSet.of(
        Row(path, part.pixels, part.arrival, part.second.pixels if part.second else None)
        for path in paths
        for part in Header(BytesIO(path.read_bytes()), rule, second, max_parts=MAX_PARTS).decode().pictures
    )


def split_data(plan: ExportPlan) -> Split:
    """No image both fits the flag's detector and calibrates it.

    Without separate calibration images, a third of `plan.images` fit it. The rest, and `plan.photos`, calibrate it.
    """
    rules, random = (plan.sentinel.input, plan.second_input), np.random.default_rng(plan.seed)
    images = ImageSet.read([*plan.photos, *plan.images], *rules).distinct(without=plan.trained_on)
    own = [index for index, path in enumerate(images.paths) if path in plan.images]
    if len(own) < FEWEST_IMAGES:
        raise DataError(f"export needs {FEWEST_IMAGES} distinct images, and has {len(own)}")
    of_the_classes = images.take(own)
    if plan.calibration:
        fit = images.take(random.permutation(len(images))[:MOST_FIT_IMAGES])
        images = ImageSet.read(plan.calibration, *rules)
    else:
        fit = images.take(random.permutation(own)[: min(len(own) // 3, MOST_FIT_IMAGES)])
    rest = images.distinct(without={*fit.fingerprints, *plan.trained_on})
    # Leaving a false alarm out of the calibration would bias it too, so such an image stays there alone.
    harmless = _every_part(plan.harmless, *rules).distinct(without=rest.fingerprints) if plan.harmless else None
    truth = np.array([plan.images.get(path, -1) for path in fit.paths])
    return Split(fit, truth, *calibratable(rest, DEFAULT_FALSE_ALARM_RATE), of_the_classes, harmless)
