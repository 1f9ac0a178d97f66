"""`steadygaze train`: train a recipe's networks, and export them as a bundle."""

from argparse import Namespace
from dataclasses import replace

from tqdm.contrib.logging import logging_redirect_tqdm

from steadygaze.errors import ParameterError
from steadygaze.imaging.folders import find_images
from steadygaze_training.commands.budget import budget_from
from steadygaze_training.commands.source import source_from
from steadygaze_training.importing.labels import read_labels
from steadygaze_training.importing.source import Source
from steadygaze_training.networks.imported import TRUSTED_FUNCTIONS
from steadygaze_training.train.origin import Origin
from steadygaze_training.train.prepare import Material
from steadygaze_training.train.recipe import Recipe
from steadygaze_training.train.run import train


def _origin(arguments: Namespace) -> Origin | None:
    labels = read_labels(arguments.labels) if arguments.labels else None
    source = replace(source_from(arguments.origin or "", arguments, ""), labels=labels)
    if arguments.origin:
        return Origin.open(replace(source, test_size=False, needs_labels=bool(arguments.unlabelled)))
    if arguments.unlabelled or source != Source(""):
        raise ParameterError("--unlabelled, and the options that describe a model, need --from: the model")
    return None


def run(arguments: Namespace) -> None:
    TRUSTED_FUNCTIONS.set(frozenset(arguments.functions))
    recipe = Recipe.load(arguments.recipe, epochs=arguments.epochs)
    if arguments.norm or arguments.budget:
        recipe = recipe.against(budget_from(arguments, recipe.adversary.threat_model))
    photos = find_images(arguments.photos) if arguments.photos else ()
    with logging_redirect_tqdm():
        material = Material(arguments.data, _origin(arguments), arguments.unlabelled)
        train(
            recipe,
            material,
            arguments.out,
            seed=arguments.seed,
            overwrite=arguments.overwrite,
            photos=photos,
            notes=arguments.notes or "",
        )
