"""`steadygaze study`: run the papers' experiments, and write a report for each."""

from argparse import Namespace
from importlib import import_module

import torch
from tqdm.contrib.logging import logging_redirect_tqdm

from steadygaze.bundles.bundle import Bundle
from steadygaze.errors import DataError, ParameterError
from steadygaze_training.attacks.patches import Patches
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.commands.budget import budget_from
from steadygaze_training.evaluation.cost import hardware
from steadygaze_training.evaluation.sample import Sample
from steadygaze_training.evaluation.surrogates import load_surrogates
from steadygaze_training.evaluation.target import Target
from steadygaze_training.report.blocks import Report, Row
from steadygaze_training.report.page import write_report
from steadygaze_training.size_profiles import profile_for
from steadygaze_training.studies.context import StudyContext
from steadygaze_training.studies.networks import Networks, Stored, Trained
from steadygaze_training.train.distributed import Processes
from steadygaze_training.train.prepare import Material, start
from steadygaze_training.train.recipe import Recipe
from steadygaze_training.train.workspace import Workspace

TRANSFERRING = {"modules", "ablation", "rivals"}


def _networks(arguments: Namespace, served: Target, sample: Sample) -> Networks:
    if not arguments.recipe:
        return Stored(served.bundle, [Checkpoint.load(path) for path in arguments.plain])
    if sample.folder == arguments.data:
        raise DataError("with --recipe, --data needs train/ to train on, and test/ or val/ to measure on")
    recipe, manifest = Recipe.load(arguments.recipe), served.bundle.manifest
    if recipe.input != manifest.input:
        raise ParameterError("the recipe has another input size than --bundle; give one that it has trained")
    recipe = recipe.model_copy(update={"members": recipe.members.model_copy(update={"teacher": arguments.bundle})})
    workspace = Workspace(arguments.out.resolve() / "networks")
    context = start(recipe, Material(arguments.data), workspace, Processes(served.defence.device), arguments.seed)
    if context.index.labels != sorted(manifest.labels):
        raise DataError("the training images have other classes than --bundle; give one that was trained on them")
    return Trained(context, manifest.labels)


def run(arguments: Namespace) -> None:
    if "rivals" in arguments.studies and not arguments.recipe:
        raise ParameterError("the rivals have to be trained; give --recipe small, or paper on a GPU")
    served = Target(Bundle.open(arguments.bundle), arguments.device)
    labels, rule = served.bundle.manifest.labels, served.bundle.manifest.input
    sample = Sample.draw(arguments.data, labels, rule, limit=arguments.limit, seed=arguments.seed)
    sample.check_outside(arguments.out)
    surrogates = load_surrogates(arguments.surrogate, labels)
    if not surrogates and TRANSFERRING.intersection(arguments.studies):
        raise ParameterError("transfer attacks need --surrogate; `steadygaze surrogate` trains one")
    budget = budget_from(arguments, profile_for(rule.size).threat_model)
    patches = Patches.load(arguments.patches, rule.size) if arguments.patches else None
    arguments.out.mkdir(parents=True, exist_ok=True)
    with logging_redirect_tqdm():
        networks = _networks(arguments, served, sample)
        context = StudyContext(
            served, networks, sample, budget=budget, surrogates=surrogates, patches=patches, seed=arguments.seed
        )
        for name in dict.fromkeys(arguments.studies):
            setting: Row = {"networks": networks.description, "images": sample.describe(), "seed": arguments.seed}
            if name == "masks":
                setting["networks"] = f"Those of {served.bundle.name}"
            if name in TRANSFERRING:
                setting["surrogates"] = ", ".join(surrogate.name for surrogate in surrogates)
            torch.manual_seed(arguments.seed)
            study, context.left_out = import_module(f"steadygaze_training.studies.{name}"), []
            blocks, warnings = list(study.run(context)), sample.warnings(served.bundle)
            report = Report(study.TITLE, setting | {"hardware": hardware()}, blocks, [], warnings, context.left_out)
            print(f"wrote {write_report(report, arguments.out, name)}")
