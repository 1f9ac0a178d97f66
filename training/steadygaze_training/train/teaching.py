"""Label unlabelled photos with the model that the run starts from."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from scipy.special import softmax

from steadygaze.errors import DataError
from steadygaze.imaging.folders import ImageSet, class_indices, read_images
from steadygaze_training.data.dataset import FEWEST_PER_CLASS, DataFiles
from steadygaze_training.export.protect import SURE
from steadygaze_training.importing.labels import folder_aliases
from steadygaze_training.train.origin import Origin

IMAGES_AT_ONCE = 2000

log = logging.getLogger(__name__)


def _sure_answers(teacher: Origin, photos: Sequence[Path]) -> dict[Path, int]:
    answers: dict[Path, int] = {}
    for rows in batched(read_images(photos, teacher.input), IMAGES_AT_ONCE):
        images = ImageSet.of(rows)
        shares = softmax(teacher.logits(images.pixels), axis=1)
        answers |= {
            path: int(np.argmax(one)) for path, one in zip(images.paths, shares, strict=True) if one.max() >= SURE
        }
    return answers


def with_model_labels(data_files: DataFiles | None, photos: Sequence[Path], teacher: Origin) -> DataFiles:
    """Add the photos that the teacher surely gives one of the classes. Without `data_files`, they are its own."""
    if data_files:
        known = class_indices(teacher.labels, folder_aliases(teacher.labels))
        if unknown := [label for label in data_files.labels if label not in known]:
            raise DataError(f"{teacher.name} cannot label photos, because it does not know the class {unknown[0]!r}")
        labelled = {path.resolve() for path in data_files.training | data_files.validation}
        answers = _sure_answers(teacher, [path for path in photos if path.resolve() not in labelled])
        classes = [known[label] for label in data_files.labels]
    else:
        counts = Counter((answers := _sure_answers(teacher, photos)).values())
        classes = sorted(index for index, count in counts.items() if count >= FEWEST_PER_CLASS)
        if len(classes) < 2:
            raise DataError(f"{teacher.name} is not sure of {FEWEST_PER_CLASS} photos for each of two classes")
        if lost := [label for index, label in enumerate(teacher.labels) if index not in classes]:
            log.warning(
                "the bundle will lack %d of its %d classes, such as %r: each needs %d photos",
                *(len(lost), len(teacher.labels), lost[0], FEWEST_PER_CLASS),
            )
        data_files = DataFiles([teacher.labels[index] for index in classes], {}, {})
    places = {index: place for place, index in enumerate(classes)}
    taught = {path: places[index] for path, index in answers.items() if index in places}
    log.info("%s labelled %d of %d photos; the others are left out", teacher.name, len(taught), len(photos))
    return DataFiles(data_files.labels, data_files.training | taught, data_files.validation, frozenset(taught))
