"""Arguments that several subcommands take."""

import math
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path


def number(*, below: float = math.inf) -> Callable[[str], float]:
    """An argument type for a positive number, written as 0.03 or as 8/255."""

    def parse(text: str) -> float:
        try:
            value = float(Fraction(text))
        except (ValueError, ArithmeticError):
            value = math.nan
        if not 0 < value < below:
            bound = f" and below {below:g}" if below < math.inf else ""
            raise ArgumentTypeError(f"{text!r} is not a number above 0{bound}")
        return value

    return parse


def add_bundle(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a bundle's folder, or cifar10 for the shipped one")


def add_bundle_output(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="BUNDLE", help="the folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a bundle that is already there")
