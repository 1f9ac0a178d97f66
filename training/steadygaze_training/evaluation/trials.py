"""Trials: run one attack over the sample, and score the results on the served graph. Results are cached on disk."""

import hashlib
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadygaze.imaging.decode import Pixels
from steadygaze.manifest import Arrival
from steadygaze_training.atomic_write import write_whole
from steadygaze_training.attacks.base import Attack, Budget, Model, craft
from steadygaze_training.batches import Classes, in_batches, to_pixels
from steadygaze_training.choices import Group
from steadygaze_training.devices import torch_device
from steadygaze_training.evaluation.code_digest import code_digest
from steadygaze_training.evaluation.resizing import framed
from steadygaze_training.evaluation.sample import Sample
from steadygaze_training.evaluation.target import Mask, ServedResults, Target
from steadygaze_training.size_profiles import profile_for

PICTURES_KEPT = 3


@dataclass(frozen=True, eq=False)
class Trial:
    """One attack on one model, over the first `images` of the sample. With no attack, the images are only prepared."""

    group: Group
    aim: str
    """The model that the attack is computed on, in words for the report."""
    model: Model
    attack: Attack | None
    images: int
    passes: float = 0
    """The estimated work per image, in passes through a network like the bundle's. Only the progress bar uses it."""
    prepare: Callable[[Tensor], Tensor] | None = None
    """Makes the images that the attack starts from, and that its budget is measured from."""
    arrival: Arrival = "native"
    comparable: bool = True
    """Whether the prepared images are still the sample's own, so that a result can count as within the budget."""
    spares_wrong: bool = False
    """Do not attack the images that are already misclassified."""
    part: int = 50
    """The number of images that are attacked between two saves to the cache."""
    made_from: str = ""
    """A hash of the surrogate or the patches. It keeps trials with the same description apart in the cache."""

    def __str__(self) -> str:
        return f"{self.attack}, on {self.aim}" if self.attack else self.aim


class Outcome(NamedTuple):
    answers: ServedResults
    truth: Classes
    own_label: Classes
    """The label from the model that the attack was computed on, run in PyTorch."""
    linf: NDArray[np.float32]
    l2: NDArray[np.float32]
    """`linf` and `l2` are the norms of each image's perturbation."""
    pictures: dict[int, Pixels]
    """The model's input, by index in the sample, for the first image and for a few that were wrong and unflagged."""

    @property
    def wrong(self) -> Mask:
        return np.not_equal(self.answers.label, self.truth)

    @property
    def fooled(self) -> Mask:
        """Whether the networks that decide were wrong, even if the flag then brought in the purified view's label."""
        return np.not_equal(self.answers.unflagged_label, self.truth)

    @property
    def through(self) -> Mask:
        return self.wrong & ~self.answers.flagged

    def within(self, budget: Budget) -> Mask:
        return (self.linf if budget.norm == "linf" else self.l2) <= budget.radius + 1e-5


class TrialRunner:
    def __init__(self, served: Target, sample: Sample, folder: Path, seed: int) -> None:
        self._served, self._sample, self._folder, self._seed = served, sample, folder, seed
        self._identity = (code_digest(), served.bundle.version, served.device, served.false_alarm_rate, seed)
        self._marks = list(zip(sample.images.fingerprints, sample.truth.tolist(), sample.images.arrivals, strict=True))

    def run(self, trial: Trial, progress: Callable[[float, bool], object]) -> Outcome:
        """Run `trial` part by part, reusing cached parts.

        `progress` is called after each part with its amount of work, and True if it was computed or False if it was
        cached.
        """
        parts = []
        pictures: dict[int, Pixels] = {}
        for part in self._parts(trial):
            what = (trial.aim, trial.attack, trial.arrival, trial.spares_wrong, trial.made_from)
            key = hashlib.sha256(repr((self._identity, what, self._marks[part])).encode())
            file = self._folder / f"{key.hexdigest()[:20]}.npz"
            if new := not file.exists():
                # The seed depends only on the images' position, so all trials and code versions share random starts.
                torch.manual_seed(zlib.crc32(repr((self._seed, part.start)).encode()))
                content = BytesIO()
                np.savez_compressed(content, allow_pickle=False, **self._attempt(trial, part))
                write_whole(file, content.getvalue())
            with np.load(file) as stored:
                parts.append(dict(stored))
            pictures |= dict(zip((parts[-1]["shown"] + part.start).tolist(), parts[-1]["pictures"], strict=True))
            progress((part.stop - part.start) * (trial.passes + 1), new)
        joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        answers, truth = (
            ServedResults(*(joined[name] for name in ServedResults._fields)),
            self._sample.truth[: trial.images],
        )
        return Outcome(answers, truth, joined["own_label"], joined["linf"], joined["l2"], pictures)

    def _parts(self, trial: Trial) -> Iterator[slice]:
        size = trial.part
        if torch_device().type == "cuda":
            size *= profile_for(self._served.bundle.manifest.input.size).gpu_part_factor
        return (slice(start, min(start + size, trial.images)) for start in range(0, trial.images, size))

    def _attempt(self, trial: Trial, part: slice) -> dict[str, NDArray[np.generic]]:
        served, rule = self._served, self._served.bundle.manifest.input
        originals, labels = self._sample.tensors(torch_device(), part)
        start = trial.prepare(originals) if trial.prepare else originals
        made = start.clone()
        if trial.attack:
            chosen = served.logits(start).argmax(1) == labels if trial.spares_wrong else labels >= 0
            if chosen.any():
                made[chosen] = craft(trial.attack, trial.model, start[chosen], labels[chosen])
            budget = trial.attack.budget
            assert (budget.size(made - start) <= budget.radius + 1e-5).all(), f"{trial} broke its budget"
            uploads = to_pixels(made)
            inputs, arrivals = served.receive(framed(uploads, rule) if trial.arrival == "photo" else uploads)
        else:
            inputs, arrivals = served.inputs(to_pixels(made)), self._sample.images.arrivals[part].tolist()
        answers = served.answer(inputs, arrivals)
        through = np.flatnonzero((answers.label != self._sample.truth[part]) & ~answers.flagged)
        # The failures worth showing are those that were classified correctly before the attack.
        before = served.logits(originals[through.tolist()]).argmax(1).cpu().numpy()
        turned = through[before == self._sample.truth[part][through]]
        shown = np.union1d([0], turned[:PICTURES_KEPT]).astype(int)
        classes = len(served.bundle.manifest.labels)
        measures = {
            "own_label": in_batches(trial.model, made)[:, :classes].argmax(1),
            "linf": Budget("linf", 1).size(made - start),
            "l2": Budget("l2", 1).size(made - start),
        }
        arrays = {name: values.cpu().numpy() for name, values in measures.items()}
        return answers._asdict() | arrays | {"shown": shown, "pictures": inputs[0][shown]}
