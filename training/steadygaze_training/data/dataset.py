"""The training data: list the class folders, split the images, and decode them into one file that training reads.

Each image is decoded once, in the same way as the service decodes an upload.
"""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from steadygaze.errors import DataError
from steadygaze.imaging.decode import fingerprint
from steadygaze.imaging.folders import class_folders, images_below, read_images
from steadygaze.manifest import InputRule, Record
from steadygaze_training.batches import to_images
from steadygaze_training.data.splits import find_splits, spread

FEWEST_HELD_OUT, MOST_HELD_OUT = 90, 3000
FEWEST_VALIDATION, MOST_VALIDATION = 10, 500
FEWEST_PER_CLASS = 10
FEWEST_TO_TRAIN = 50

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataFiles:
    """The files in a data folder, each with its class index."""

    labels: list[str]
    training: dict[Path, int]
    validation: dict[Path, int]
    model_labelled: frozenset[Path] = frozenset()

    @classmethod
    def of(cls, root: Path, classes: Sequence[str] | None) -> Self:
        splits = find_splits(root, classes or ())
        source = splits.get("train", root)
        training = _by_class(source, classes)
        if missing := sorted(set(classes or ()) - training.keys()):
            raise DataError(f"{source} lacks {len(missing)} of the recipe's classes, such as {missing[0]}")
        if len(training) < 2:
            raise DataError(f"{source} needs a folder of images for each of two or more classes")
        others = (_by_class(splits[name], classes) for name in ("val", "test") if {"train", name} <= splits.keys())
        validation = next(filter(None, others), {})
        if unknown := sorted(validation.keys() - training.keys()):
            raise DataError(f"the validation images have classes that {source} lacks: {', '.join(unknown)}")
        labels = sorted(training)
        trained, watched = (
            {path: index for index, label in enumerate(labels) for path in part.get(label, ())}
            for part in (training, validation)
        )
        return cls(labels, trained, watched)

    def thinned(self, most: int | None, seed: int) -> Self:
        """A copy with at most `most` training images, which keeps the classes' proportions."""
        paths = list(self.training)
        kept = sorted(spread(list(self.training.values()), seed)[:most])
        return replace(self, training={paths[place]: self.training[paths[place]] for place in kept})


def _by_class(root: Path, classes: Sequence[str] | None) -> dict[str, list[Path]]:
    found = {name: images_below(path) for name, path in class_folders(root).items() if not classes or name in classes}
    for name in [name for name, paths in found.items() if not paths]:
        log.warning("skipping %r: it holds no images", str(root / name))
        del found[name]
    return found


class Index(Record, frozen=True):
    """The path and class of each row in the file of decoded pixels, and the rows that make up each split."""

    labels: list[str]
    paths: list[Path]
    classes: list[int]
    training: list[int]
    validation: list[int]
    held_out: list[int]
    """The rows reserved for export, which are used for neither training nor validation."""
    model_labelled: tuple[int, ...] = ()


def prepare(data_files: DataFiles, rule: InputRule, pixels_file: Path, seed: int, used: Collection[str] = ()) -> Index:
    """Decode every distinct, readable image into `pixels_file`, and split them: training, validation and held-out.

    `used` has the fingerprints of the images that the first weights were trained on. Those are not held out.
    """
    _check_enough(data_files.labels, list(data_files.training.values()), own_validation=bool(data_files.validation))
    offered = list(data_files.validation)
    sample = [offered[place] for place in spread(list(data_files.validation.values()), seed)[:MOST_VALIDATION]]
    classes: Mapping[Path, int] = data_files.training | data_files.validation
    paths: list[Path] = []
    seen: dict[str, int] = {}
    repeats = 0
    with pixels_file.open("wb") as file:
        for path, pixels, *_ in read_images([*sample, *data_files.training], rule):
            # Duplicates are dropped, because training on a copy of a held-out image would spoil the calibration.
            if (mark := fingerprint(pixels)) in seen:
                repeats += 1
                continue
            seen[mark] = len(paths)
            paths.append(path)
            file.write(pixels.tobytes())
    if repeats:
        log.warning("leaving out %d images that repeat others", repeats)

    validation = [row for row, path in enumerate(paths) if path in data_files.validation]
    rows = range(len(validation), len(paths))
    own = [classes[paths[row]] for row in rows]
    _check_enough(data_files.labels, own, own_validation=bool(validation))
    stale = {row for mark, row in seen.items() if mark in used}
    taught = {row for row in rows if paths[row] in data_files.model_labelled}
    order = sorted((rows[place] for place in spread(own, seed)), key=lambda row: row in stale)
    if (fresh := sum(row not in stale for row in rows)) < FEWEST_HELD_OUT:
        raise DataError(f"export needs {FEWEST_HELD_OUT} images that --from was not trained on, and there are {fresh}")
    held = min(fresh, int(np.clip(len(order) // 10, FEWEST_HELD_OUT, MOST_HELD_OUT)))
    watched = 0 if validation else int(np.clip(len(order) // 20, FEWEST_VALIDATION, MOST_VALIDATION))
    return Index(
        labels=data_files.labels,
        paths=[path.absolute() for path in paths],
        classes=[classes[path] for path in paths],
        training=sorted(order[held + watched :]),
        validation=validation or order[held : held + watched],
        held_out=sorted(order[:held]),
        model_labelled=tuple(sorted(taught)),
    )


def _check_enough(labels: Sequence[str], classes: Sequence[int], *, own_validation: bool) -> None:
    counts = Counter(classes)
    for index, label in enumerate(labels):
        if counts[index] < FEWEST_PER_CLASS:
            raise DataError(f"each class needs {FEWEST_PER_CLASS} distinct images, and {label!r} has {counts[index]}")
    apart = FEWEST_HELD_OUT + (0 if own_validation else FEWEST_VALIDATION)
    needed = apart + max(FEWEST_TO_TRAIN, FEWEST_PER_CLASS // 2 * len(labels))
    if len(classes) < needed:
        raise DataError(
            f"training needs {needed} distinct images, {apart} of them to hold out; there are {len(classes)}"
        )


class Rows:
    """The decoded images. They are kept on the GPU if they fit easily, and otherwise read from disk as needed."""

    def __init__(self, index: Index, rule: InputRule, pixels_file: Path, device: torch.device) -> None:
        shape = (len(index.paths), rule.size, rule.size, 3)
        self._pixels = torch.from_numpy(np.memmap(pixels_file, np.uint8, "c", shape=shape))
        if device.type == "cuda" and self._pixels.numel() < torch.cuda.mem_get_info(device)[0] / 4:
            self._pixels = self._pixels.to(device)
        self.device, self.classes = device, torch.tensor(index.classes, device=device)
        self.training, self.validation = (
            torch.tensor(rows, device=device) for rows in (index.training, index.validation)
        )

    def fingerprints(self, rows: Sequence[int]) -> set[str]:
        return {fingerprint(self._pixels[row].cpu().numpy()) for row in rows}

    def images(self, rows: Tensor) -> Tensor:
        return to_images(self._pixels[rows.to(self._pixels.device)].to(self.device))
