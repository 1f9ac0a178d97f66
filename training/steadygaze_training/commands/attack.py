"""`steadygaze attack`: write adversarial copies of images, and print how the bundle responds to each."""

from argparse import Namespace
from typing import cast

import torch
from PIL import Image

from steadygaze.bundles.bundle import Bundle
from steadygaze.errors import NoGradientsError, ParameterError
from steadygaze.imaging.folders import ImageSet, find_images, free_name
from steadygaze_training.attacks.adaptive import AdaptiveAttack
from steadygaze_training.attacks.base import LOUD, UNBOUNDED, Attack, Model, craft
from steadygaze_training.attacks.by_name import ATTACKS, FIXED_LENGTH, MINIMAL
from steadygaze_training.attacks.patches import Patches
from steadygaze_training.batches import to_images, to_pixels
from steadygaze_training.choices import AttackName
from steadygaze_training.commands.budget import budget_from
from steadygaze_training.devices import torch_device
from steadygaze_training.evaluation.resizing import framed
from steadygaze_training.evaluation.surrogates import load_surrogates
from steadygaze_training.evaluation.target import Target
from steadygaze_training.networks.imported import TRUSTED_FUNCTIONS

PATCH_STEPS = 200


def _target(name: str, arguments: Namespace, served: Target) -> Model:
    if arguments.target not in (None, "sentinel", "answer"):
        return load_surrogates([arguments.target], served.bundle.manifest.labels)[0]
    on_answer, scores_suffice = arguments.target == "answer", name == "square" or bool(arguments.patches)
    if scores_suffice and (on_answer or served.no_gradients):
        return served.logits if on_answer else served.sentinel_logits
    try:
        if on_answer and name != "evader":
            return served.answer_logits
        sentinel = served.defence.sentinel_logits
        return served.differentiable if name == "evader" else sentinel
    except NoGradientsError as error:
        raise ParameterError(
            f"{name} needs gradients, and {error}. These need none: --attack square, --patches FILE, and any attack "
            "on a surrogate that you name as --target"
        ) from error


def _attack(name: str, arguments: Namespace, served: Target) -> Attack:
    if name in MINIMAL and arguments.norm == "linf":
        raise ParameterError(f"{name} works in l2; leave --norm out")
    if name in FIXED_LENGTH and arguments.steps:
        raise ParameterError(f"{name} has a fixed number of steps; leave --steps out")
    budget = budget_from(arguments, UNBOUNDED if name in MINIMAL else LOUD, needs_norm=False)
    steps = {"steps": arguments.steps} if arguments.steps else {}
    return (
        AdaptiveAttack(budget, served.logits_and_alarm, **steps)
        if name == "evader"
        else ATTACKS[cast(AttackName, name)](budget, **steps)
    )


def run(arguments: Namespace) -> None:
    name = arguments.attack or ("patch" if arguments.patches else "pgd")
    if arguments.patches and name != "patch":
        raise ParameterError("--patches goes with --attack patch")
    if name == "patch" and (arguments.budget or arguments.norm):
        raise ParameterError("a patch has its own size; leave --budget and --norm out")
    if name == "evader" and arguments.target not in (None, "answer"):
        raise ParameterError("evader aims at the answer and the flag; leave --target out")
    TRUSTED_FUNCTIONS.set(frozenset(arguments.functions))
    served = Target(Bundle.open(arguments.bundle), "cpu")
    manifest, model = served.bundle.manifest, _target(name, arguments, served)
    attack = None if name == "patch" else _attack(name, arguments, served)
    images = ImageSet.read(find_images(arguments.paths), manifest.input, manifest.second_input)
    arguments.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(arguments.seed)
    before = served.answer(images.inputs, images.arrivals)
    clean = to_images(images.pixels).to(torch_device())
    on_sentinel = name != "evader" and arguments.target in (None, "sentinel")
    classes = torch.from_numpy(before.sentinel if on_sentinel else before.label).to(clean.device)
    if arguments.patches:
        attack = Patches.load(arguments.patches, manifest.input.size)
    elif attack is None:
        attack = Patches.optimise(model, clean, classes, arguments.steps or PATCH_STEPS)
        attack.save(file := free_name(arguments.out, "patch", ".npz"))
        print(f"{str(file)!r}: the patch, for --patches")
    attacked = to_pixels(craft(attack, model, clean, classes))
    uploads = framed(attacked, manifest.input) if name == "evader" and served.laxest == "photo" else attacked
    after = served.answer(*served.receive(uploads))
    for index, path in enumerate(images.paths):
        copy = free_name(arguments.out, path.stem, ".png")
        Image.fromarray(uploads[index]).save(copy)
        labels, sentinel = (
            " -> ".join(repr(manifest.labels[one[index]]) for one in pair)
            for pair in ((before.label, after.label), (before.sentinel, after.sentinel))
        )
        outcome = f"flagged as {after.kind[index]}" if after.flagged[index] else "not flagged"
        print(f"{str(copy)!r}: label {labels}, sentinel {sentinel}, {outcome} (p = {after.p_value[index]:.2g})")
