from argparse import ArgumentParser, Namespace
from pathlib import Path

from tqdm.contrib.logging import logging_redirect_tqdm

from steadygaze.commands.arguments import add_bundle_output
from steadygaze_training.train.chain import train
from steadygaze_training.train.recipe import BUILT_IN, Recipe


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = "After a kill, the same command resumes. For several GPUs: torchrun OPTIONS -m steadygaze train ..."
    add("recipe", metavar="RECIPE", help=f"a TOML file, or one of {', '.join(sorted(BUILT_IN))}")
    add("--data", type=Path, metavar="DIR", help="class folders, alone or in train/ beside val/ or test/")
    add_bundle_output(parser)
    add("--epochs", type=int, metavar="N", help="for each member, and the most for the sentinel")
    add("--seed", type=int, default=0, help="(default: %(default)s)")


def run(arguments: Namespace) -> None:
    recipe = Recipe.load(arguments.recipe, epochs=arguments.epochs)
    with logging_redirect_tqdm():
        train(recipe, arguments.data, arguments.out, seed=arguments.seed % 2**32, overwrite=arguments.overwrite)
