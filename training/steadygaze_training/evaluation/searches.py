"""The evaluation's searches through the API, with the memory on and off. Their results are cached on disk."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from io import BytesIO
from itertools import product
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from steadygaze.bundles.calibration import DARKNESS
from steadygaze_training.atomic_write import write_whole
from steadygaze_training.attacks.base import Budget, craft
from steadygaze_training.attacks.shaped import ShapedPGD
from steadygaze_training.batches import to_images, to_pixels
from steadygaze_training.devices import torch_device
from steadygaze_training.evaluation.code_digest import code_digest
from steadygaze_training.evaluation.plan import Effort
from steadygaze_training.evaluation.sample import Sample
from steadygaze_training.evaluation.surrogates import Surrogate
from steadygaze_training.evaluation.target import Target
from steadygaze_training.probing.plain import MOST_CELLS
from steadygaze_training.probing.trials import SEARCHES, TRANSFER, Goal, Service
from steadygaze_training.report.blocks import Row, Share, Table

LEVELS = 12
PART = 25


def _goals(served: Target, sample: Sample, images: int, gain: float, surrogates: Sequence[Surrogate]) -> list[Goal]:
    pixels = (gain * sample.images.pixels).round().astype(np.uint8)
    answers = served.answer(served.inputs(pixels), ["native"] * len(pixels))
    chosen = np.flatnonzero((answers.label == sample.truth) & ~answers.flagged)[:images]
    goals = [
        Goal(pixels[at], int(sample.truth[at]), pixels[np.argmax(answers.label != sample.truth[at])]) for at in chosen
    ]
    if not (surrogates and goals):
        return goals
    # As smooth as the searches' own changes, which the flag sees least.
    attack = ShapedPGD(Budget("linf", LEVELS / 255), scale=min(1 / 4, MOST_CELLS / pixels.shape[1]))
    inputs = to_images(pixels[chosen]), torch.from_numpy(sample.truth[chosen])
    made = to_pixels(craft(attack, surrogates[0], *(one.to(torch_device()) for one in inputs)))
    return [goal._replace(transferred=one) for goal, one in zip(goals, made, strict=True)]


def searches(
    served: Target, sample: Sample, effort: Effort, surrogates: Sequence[Surrogate], folder: Path, seed: int
) -> Table:
    graph = served.bundle.version, served.device, served.false_alarm_rate
    identity = code_digest(Service.__module__), graph, seed, effort.requests
    kinds = {"as they are": 1.0} | ({f"darkened ×{DARKNESS}": DARKNESS} if served.bundle.manifest.stretch else {})
    torch.manual_seed(seed)
    goals = {kind: _goals(served, sample, effort.searched, gain, surrogates) for kind, gain in kinds.items()}

    def wins(name: str, part: list[Goal], start: int) -> NDArray[np.int64]:
        key = hashlib.sha256(repr((identity, name, start)).encode())
        for goal in part:
            key.update(np.array([goal.pixels, goal.transferred if name == TRANSFER else goal.other]).tobytes())
        if not (file := folder / f"{key.hexdigest()[:20]}.npy").exists():
            won = service.search(name, part, levels=LEVELS, requests=effort.requests, seed=seed + start)
            np.save(content := BytesIO(), won)
            write_whole(file, content.getvalue())
        return np.asarray(np.load(file))

    names, rows = [name for name in SEARCHES if surrogates or name != TRANSFER], list[Row]()
    with closing(Service(served.bundle, served.device, served.false_alarm_rate)) as service:
        for kind, name in tqdm([*product(filter(goals.get, kinds), names)], "searching", leave=False, disable=None):
            starts = range(0, len(goals[kind]), PART)
            without, remembered = np.hstack([wins(name, goals[kind][at : at + PART], at) for at in starts])
            rows.append(
                {
                    "search": name,
                    "images": kind,
                    "wins_without_the_memory": Share.where(without > 0),
                    "median_requests": int(np.median(without[without > 0])) if without.any() else None,
                    "wins_with_it": Share.where(remembered > 0),
                }
            )
    note = (
        f"Each search has {effort.requests:,} requests, and starts from a correct, unflagged image. It wins "
        f"with an upload within L∞ {LEVELS}/255 of that image that is wrong and unflagged."
    )
    return Table("probing", "An attacker who searches through the API", note, rows)
