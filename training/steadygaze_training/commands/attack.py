from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path

import torch
from PIL import Image

from steadygaze.bundle import Bundle
from steadygaze.commands.arguments import add_bundle, number
from steadygaze.errors import ParameterError
from steadygaze.flag import DEFAULT_FALSE_ALARM_RATE
from steadygaze.folders import ImageSet, find_images
from steadygaze.runtime import Reading
from steadygaze.scoring import offline_runner, read_all
from steadygaze.verdict import Judge
from steadygaze_training.attacks.base import UNBOUNDED, Attack, Budget, craft
from steadygaze_training.attacks.deepfool import DeepFool
from steadygaze_training.attacks.gradient import FGSM, PGD
from steadygaze_training.defence import Defence, to_images, to_pixels

DEFAULT_RADII = {"linf": 8 / 255, "l2": 0.5}
ATTACKS: dict[str, Callable[[Budget, int], Attack]] = {
    "fgsm": lambda budget, _: FGSM(budget),
    "pgd": PGD,
    "deepfool": DeepFool,
}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_bundle(parser)
    add("paths", type=Path, nargs="+", metavar="PATH", help="images, or folders of them")
    add("--out", type=Path, required=True, metavar="DIR", help="gets a PNG of the model's size for each")
    add("--attack", choices=ATTACKS, default="pgd", help="(default: %(default)s)")
    add(
        "--target",
        choices=["sentinel", "answer"],
        default="sentinel",
        help="the undefended sentinel (the default), or the networks that decide the label",
    )
    add("--norm", choices=DEFAULT_RADII, help="(default: linf; DeepFool is always l2)")
    add(
        "--budget",
        type=number(),
        help="with pixels in [0, 1] (default: 8/255 in linf, 0.5 in l2, none for DeepFool)",
    )
    add("--steps", type=int, help="(default: 20 for PGD, 50 for DeepFool)")
    add("--seed", type=int, default=0, help="decides PGD's start (default: %(default)s)")


def _attack(arguments: Namespace) -> Attack:
    minimal = arguments.attack == "deepfool"
    norm = arguments.norm or ("l2" if minimal else "linf")
    steps = (DeepFool.steps if minimal else PGD.steps) if arguments.steps is None else arguments.steps
    radius = arguments.budget or (UNBOUNDED.radius if minimal else DEFAULT_RADII[norm])
    if minimal and norm != "l2":
        raise ParameterError("DeepFool works in l2; leave --norm out")
    if steps < 1:
        raise ParameterError("--steps must be 1 or more")
    if norm == "linf" and not 1 / 255 <= radius <= 1:
        raise ParameterError(f"a linf budget runs from 1/255 to 1, so {radius:g} is out; write it as 8/255")
    return ATTACKS[arguments.attack](Budget("l2" if norm == "l2" else "linf", radius), steps)


def _free_name(folder: Path, stem: str) -> Path:
    """Never an existing file: it could be an original, or the copy of a namesake from another folder."""
    names = (folder / (f"{stem}-{number}.png" if number > 1 else f"{stem}.png") for number in count(1))
    return next(name for name in names if not name.exists())


def _change(judge: Judge, readings: Sequence[Reading]) -> str:
    labels = " -> ".join(repr(judge.prediction(one.probabilities).label) for one in readings)
    sentinel = " -> ".join(repr(judge.prediction(one.view_probabilities[0]).label) for one in readings)
    flag = judge.flag(readings[-1], "native", DEFAULT_FALSE_ALARM_RATE)
    outcome = f"flagged as {flag.kind}" if flag.flagged else "not flagged"
    return f"label {labels}, sentinel {sentinel}, {outcome} (p = {flag.p_value:.2g})"


def run(arguments: Namespace) -> None:
    attack, bundle = _attack(arguments), Bundle.open(arguments.bundle)
    manifest = bundle.manifest
    images = ImageSet.read(find_images(arguments.paths), manifest.input)
    arguments.out.mkdir(parents=True, exist_ok=True)
    defence = Defence.from_bundle(bundle).accelerated()
    runner = offline_runner(bundle.read(manifest.graphs["cpu"].file), "cpu", manifest.input.size)
    before = read_all(runner, images.pixels, title="classifying")

    torch.manual_seed(arguments.seed % 2**32)
    on_sentinel = arguments.target == "sentinel"
    classes = (before.view_probabilities[:, 0] if on_sentinel else before.probabilities).argmax(1)
    attacked = to_pixels(
        craft(
            attack,
            defence.sentinel_logits if on_sentinel else defence.answer_logits,
            to_images(images.pixels).to(defence.device),
            torch.from_numpy(classes).to(defence.device),
        )
    )
    after, judge = read_all(runner, attacked, title="classifying"), Judge(bundle, "cpu")
    for index, path in enumerate(images.paths):
        copy = _free_name(arguments.out, path.stem)
        Image.fromarray(attacked[index]).save(copy)
        print(f"{str(copy)!r}: {_change(judge, [before.row(index), after.row(index)])}")
