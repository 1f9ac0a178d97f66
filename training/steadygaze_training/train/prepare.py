"""Start or resume a training run: list the data, decode it once, and reject what cannot be trained."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from steadygaze.errors import DataError
from steadygaze.imaging.folders import find_images
from steadygaze_training.data.dataset import DataFiles, Rows, prepare
from steadygaze_training.networks.pretrained import Pretrained
from steadygaze_training.train.context import TrainingContext
from steadygaze_training.train.distributed import Processes
from steadygaze_training.train.download import download_cifar10
from steadygaze_training.train.objectives.rivals import load_teacher
from steadygaze_training.train.origin import Origin
from steadygaze_training.train.recipe import Recipe
from steadygaze_training.train.teaching import with_model_labels
from steadygaze_training.train.workspace import Run, Workspace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Material:
    """What a run learns from."""

    data: Path | None = None
    origin: Origin | None = None
    unlabelled: Sequence[Path] = ()
    """Folders of photos for `origin` to label."""


def start(recipe: Recipe, material: Material, workspace: Workspace, processes: Processes, seed: int) -> TrainingContext:
    recipe = material.origin.adapted(recipe) if material.origin else recipe
    processes.in_leader(lambda: _prepare(recipe, material, workspace, seed, processes.size))
    index = workspace.index()
    rows = Rows(index, recipe.input, workspace.pixels, processes.device)
    return TrainingContext(recipe, index, rows, processes, workspace, seed, material.origin)


def _labelled_files(recipe: Recipe, material: Material, workspace: Workspace, seed: int) -> DataFiles | None:
    if (data := material.data) is None:
        if material.unlabelled:
            return None
        if recipe.data.download is None:
            raise DataError("this recipe has no data set of its own; give a folder of class folders as --data")
        data = download_cifar10(workspace.downloads)
    elif workspace.path.is_relative_to(data.resolve()):
        raise DataError("--out is inside --data, where it would be taken for a class; put it elsewhere")
    return DataFiles.of(data.resolve(), recipe.data.classes).thinned(recipe.data.most_images, seed)


def _prepare(recipe: Recipe, material: Material, workspace: Workspace, seed: int, processes: int) -> None:
    data_files, origin = _labelled_files(recipe, material, workspace, seed), material.origin
    photos = find_images(path.resolve() for path in material.unlabelled) if material.unlabelled else []
    classes = dict.fromkeys(photos, -1) | (data_files.training | data_files.validation if data_files else {})
    files = [(str(path), path.stat().st_size, index) for path, index in classes.items() if path.exists()]
    marks = {"data": hashlib.sha256(repr(files).encode()).hexdigest(), "origin": origin.digest if origin else ""}
    run = Run(recipe=recipe, seed=seed, processes=processes, **marks)
    if workspace.resumes(run):
        log.info("resuming from %s", workspace.path)
        return
    if photos and origin:
        data_files = with_model_labels(data_files, photos, origin)
    assert data_files is not None
    _check_networks(recipe, data_files.labels, download=not (origin and origin.members))
    workspace.clear()
    index = prepare(data_files, recipe.input, workspace.pixels, seed, origin.trained_on if origin else ())
    workspace.start(run, index)
    counts = len(index.labels), len(index.training), len(index.validation), len(index.held_out)
    log.info("%d classes; %d images to train on, %d to validate on, and %d held out for export", *counts)
    log.info("for the curves, run: tensorboard --logdir %s", workspace.curves)


def _check_networks(recipe: Recipe, labels: list[str], *, download: bool) -> None:
    """Fail now if a pretrained network or the teacher is unusable, and not after the sentinel has been trained."""
    members, size = recipe.members, recipe.input.size
    for architecture in (recipe.sentinel.network, *map(members.architecture, members.lineup)):
        if isinstance(architecture, Pretrained):
            network = architecture.build(len(labels), download=download).eval()
            try:
                network(torch.zeros(1, 3, size, size))
            except RuntimeError as error:
                raise DataError(f"{architecture} does not run at {size} px: {error}") from error
    if members.teacher:
        load_teacher(members.teacher, labels, size)
