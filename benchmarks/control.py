"""Do FPAS and ANL add anything? Train them and two plain networks by one recipe, and compare them image by image."""

import argparse
import logging
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from steadygaze_training.attacks.autoattack import AutoAttack
from steadygaze_training.attacks.base import craft
from steadygaze_training.batches import in_batches
from steadygaze_training.defence.squeezers import stretch
from steadygaze_training.devices import torch_device
from steadygaze_training.evaluation.cost import hardware
from steadygaze_training.evaluation.sample import Sample
from steadygaze_training.networks.ensemble import Ensemble
from steadygaze_training.studies.measures import paired_gain
from steadygaze_training.train.distributed import Processes
from steadygaze_training.train.prepare import Material, start
from steadygaze_training.train.recipe import Recipe
from steadygaze_training.train.stages import train_lineup
from steadygaze_training.train.workspace import Workspace

LINEUPS = {"modules": ("fpas", "anl"), "plain": ("plain", "plain")}


def right(given: argparse.Namespace, seed: int, name: str) -> NDArray[np.float64]:
    """(2, images): 1 where the ensemble is right on the clean image, and where it is right under attack too."""
    if (file := given.out / f"{name}-{seed}.npy").exists():
        return np.load(file)
    logging.basicConfig(format=f"{name}, seed {seed}: %(message)s", force=True)
    logging.getLogger("steadygaze_training").setLevel(logging.INFO)
    recipe, device = Recipe.load(given.recipe), torch_device()
    context = start(recipe, Material(given.data), Workspace(file.with_suffix("")), Processes(device), seed)
    roles = zip(recipe.members.lineup, LINEUPS[name], strict=True)
    members, votes = train_lineup(context, [role.model_copy(update={"module": module}) for role, module in roles])
    ensemble = Ensemble([member.network for member in members], votes)
    sample = Sample.draw(given.data, context.index.labels, recipe.input, limit=given.limit, seed=0)
    images, labels = sample.tensors(device)

    def model(batch: torch.Tensor) -> torch.Tensor:
        return ensemble(stretch(batch))

    attacked = craft(AutoAttack(recipe.adversary.threat_model, only_apgd=True), model, images, labels)
    clean, robust = (in_batches(model, one).argmax(1) == labels for one in (images, attacked))
    np.save(file, found := torch.stack([clean, clean & robust]).double().cpu().numpy())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="class folders, in train/ and test/")
    parser.add_argument("--out", type=Path, required=True, help="a killed run resumes from this folder")
    parser.add_argument("--recipe", default="finetune")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--limit", type=int, default=500, help="test images")
    parser.add_argument("--processes", type=int, default=1, help="a GPU has room for all the runs at once")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(given.processes, get_context("spawn")) as pool:
        runs = zip(*product(range(given.seeds), LINEUPS), strict=True)
        found = np.array([*pool.map(partial(right, given), *runs)]).reshape(given.seeds, len(LINEUPS), 2, -1)
    print(f"{hardware()}; {found.shape[-1]} images")
    for seed, (ours, theirs) in [*enumerate(found), ("mean", found.mean(0))]:
        for place, kind in enumerate(("clean", "attacked")):
            shares = f"FPAS + ANL {ours[place].mean():.1%}, plain {theirs[place].mean():.1%}"
            print(f"seed {seed}, {kind}: {shares}; {paired_gain(ours[place], theirs[place])}")


if __name__ == "__main__":
    main()
