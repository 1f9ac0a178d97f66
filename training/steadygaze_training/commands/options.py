"""Each subcommand's options. They are kept apart from its code, so that `--help` is instant and needs no PyTorch."""

from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from typing import Any

from steadygaze.cli.arguments import add_bundle, add_bundle_output, add_device, add_notes, add_seed, count, number
from steadygaze.defaults import FAILED_CHECK, SHIPPED
from steadygaze_training.choices import (
    ATTACK_FAMILIES,
    ATTACK_NAMES,
    BANK_NETWORKS,
    BUILT_IN,
    FAMILIES,
    FILLINGS,
    FITS,
    GROUPS,
    INTERPOLATIONS,
    STUDIES,
)


def add_budget(parser: ArgumentParser, usual: str) -> None:
    parser.add_argument("--norm", choices=["linf", "l2"], help="the norm that --budget is measured in")
    parser.add_argument(
        "--budget", type=number(), help=f"the largest perturbation, with pixels in [0, 1] (default: {usual})"
    )


def add_surrogates(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--surrogate",
        nargs="+",
        default=[],
        metavar="NETWORK",
        help="checkpoints or published networks to transfer attacks from (default: those shipped, for CIFAR-10)",
    )


def add_import(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="functions",
        nargs="+",
        default=[],
        metavar="MODULE:FUNCTION",
        help="run this code of yours, which the bundle was protected from, to get its gradients",
    )


def add_patches(parser: ArgumentParser) -> None:
    parser.add_argument("--patches", type=Path, metavar="FILE", help="an .npz of ready-made adversarial patches")


def add_flag_options(parser: ArgumentParser) -> None:
    add = partial(parser.add_argument, type=Path, nargs="+", default=[], metavar="DIR")
    add("--photos", help="more images, without labels: to calibrate on or, with --calibration, to fit the flag on")
    add("--calibration", help="calibrate on these images alone, and fit the flag on all the others")
    add("--reviewed", help="--keep-flagged folders; the flag is also fitted on the uploads that were judged harmless")
    parser.add_argument("--residual", type=Path, metavar="FILE", help="your own output of `steadygaze residual`")


def train(parser: ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = "After a kill, the same command resumes. For several GPUs: torchrun OPTIONS -m steadygaze train ..."
    add("recipe", metavar="RECIPE", help=f"a TOML file, or one of {', '.join(sorted(BUILT_IN))}")
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="a folder of class folders, or one with train/ and optionally val/ or test/",
    )
    add_bundle_output(parser)
    add("--epochs", type=int, metavar="N", help="epochs for the members; also caps those of every other stage")
    add_budget(parser, "the recipe's")
    add("--from", dest="origin", metavar="SOURCE", help="the model to start from: a bundle, or any that protect takes")
    add_import(parser)
    add("--unlabelled", type=Path, nargs="+", default=[], metavar="DIR", help="photos for that model to label")
    add("--photos", type=Path, nargs="+", default=[], metavar="DIR", help="more images to calibrate the flag on")
    add_notes(parser)
    add_device(parser)
    add_seed(parser)
    _add_model_options(parser, "", "the model of --from", "These are as for protect.")
    add("--labels", type=Path, metavar="FILE", help="its class names, which --unlabelled needs")


def _add_model_options(parser: ArgumentParser, prefix: str, title: str, description: str) -> None:
    def add(name: str, text: str, **options: Any) -> None:
        group.add_argument(f"--{prefix}{name}", help=f"as --{name}" if prefix else text, **options)

    group, colour = parser.add_argument_group(title, description), {"nargs": 3, "metavar": ("R", "G", "B")}
    add("weights", "a .safetensors, .pt, .pth, .pth.tar, .bin or .ckpt file", type=Path, metavar="FILE")
    add("weights-prefix", "where the network lies in a file that holds several", metavar="NAME")
    add("size", "the width and height of the network's input", type=count, metavar="PX")
    add("resize", "how a picture is made square; squash is Resize((h, w))", choices=FITS)
    add("interpolation", "(default: the model's own, or else bilinear)", choices=INTERPOLATIONS)
    add("crop-fraction", "the share of the square's side that is kept, such as 224/256", type=number(), metavar="SHARE")
    add("pad-colour", "from 0 to 255 (default: the model's own, or else black)", type=int, **colour)
    add("mean", "the normalisation's mean, for pixels in [0, 1]", type=float, **colour)
    add("std", "the normalisation's standard deviation; 1/255 gives pixels from 0 to 255", type=number(), **colour)
    add("bgr", "the network takes its channels in the order blue, green, red", action="store_true", default=None)


def protect(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="a timm name, torchvision:NAME, a transformers id or folder, an .onnx file, or package.module:function",
    )
    add_bundle_output(parser)
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="images to fit and calibrate the flag on, not used in training; class folders are optional",
    )
    add("--labels", type=Path, metavar="FILE", help="the class names, or `imagenet` (default: the model's own)")
    add("--robust", metavar="SOURCE", help="an adversarially trained network with the same classes, to give the label")
    add_flag_options(parser)
    add_notes(parser)
    add_device(parser)
    add_seed(parser)
    _add_model_options(parser, "", "the model", "Weights and preprocessing are by default those published for SOURCE.")
    _add_model_options(parser, "robust-", "the robust network", "--norm and --budget set the attack that tests it.")
    add_budget(parser, "l2 0.5; linf 4/255 above 64 px")


def export(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--sentinel",
        type=Path,
        required=True,
        metavar="FILE",
        help="the checkpoint of the undefended network that the flag is computed from",
    )
    add(
        "--members",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="the checkpoints of the adversarially trained networks that give the label",
    )
    add(
        "--votes",
        type=number(),
        nargs="+",
        metavar="WEIGHT",
        help="each member's weight in the ensemble (default: equal)",
    )
    add(
        "--view",
        choices=["raw", "smoothed", "squeezed"],
        help="the view that the label is computed from (default: raw)",
    )
    add("--data", type=Path, required=True, metavar="DIR", help="class folders, held out of training")
    add("--trained-on", type=Path, metavar="DIR", help="the training images, so that evaluate can warn of them")
    add(
        "--no-factorise",
        action="store_true",
        help="do not factorise the members' convolutions; the CPU graph is then slower",
    )
    add("--no-cascade", action="store_true", help="ask every member about every image; the CPU graph is then slower")
    add_flag_options(parser)
    add_notes(parser)
    add_device(parser)
    add_seed(parser)
    add_bundle_output(parser)


def attack(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_bundle(parser)
    add_import(parser)
    add("paths", type=Path, nargs="+", metavar="PATH", help="images, or folders of them")
    add(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the attacked images, as PNGs at the model's input size",
    )
    add(
        "--attack",
        choices=[*ATTACK_NAMES, "evader", "patch"],
        help="evader is the adaptive attack, which also evades the flag (default: pgd)",
    )
    add(
        "--target",
        help="what to attack: sentinel (the default), answer (the networks that give the label), or a surrogate",
    )
    add_budget(parser, "8/255 in linf, 0.5 in l2, none for deepfool, cw and ddn")
    add("--steps", type=count, help="attack steps, or queries for square (default: depends on the attack)")
    add_patches(parser)
    add_device(parser)
    add_seed(parser)


def evaluate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = "Finished attacks are cached in --out, so a later run resumes from them."
    add_bundle(parser)
    add_import(parser)
    add("--data", type=Path, required=True, metavar="DIR", help="a folder of class folders, or one with test/ or val/")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for report.html and report.json")
    add(
        "--limit",
        type=count,
        metavar="N",
        help="images to evaluate on (default: 200; 50 above 64 px; 1,000 with --full)",
    )
    add("--full", action="store_true", help="run every attack, with more steps, and AutoAttack; meant for a GPU")
    add("--autoattack", type=count, metavar="N", help="run AutoAttack on the first N images")
    add(
        "--apgd", action="store_true", help="run APGD-CE and targeted APGD, the quick half of AutoAttack, on all images"
    )
    add("--searches", type=count, metavar="N", help="search through the API on N images, with its memory on and off")
    add("--requests", type=count, metavar="N", help="for each of those searches (default: 1,000; 500 above 64 px)")
    add("--only", choices=GROUPS[1:], nargs="+", help="run just these groups of attacks")
    add_budget(parser, "l2 0.5; linf 4/255 above 64 px")
    add(
        "--steps",
        type=count,
        metavar="N",
        help="PGD steps; other attacks scale with it (default: 10; 5 above 64 px; 20 with --full)",
    )
    add_surrogates(parser)
    add_patches(parser)
    add(
        "--false-alarm-rate",
        type=number(below=1),
        metavar="RATE",
        help="the fraction of clean images that may be flagged (default: the bundle's)",
    )
    add(
        "--fail-under",
        type=float,
        metavar="SHARE",
        help=f"exit with {FAILED_CHECK} if less than this fraction of images, such as 0.65, stay correct or flagged",
    )
    add_device(parser)
    add_seed(parser)


def surrogate(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("family", choices=FAMILIES)
    add("--data", type=Path, required=True, metavar="DIR", help="a folder of class folders, or one with train/")
    add("--out", type=Path, required=True, metavar="FILE", help="the checkpoint to write")
    add(
        "--size",
        type=count,
        default=32,
        metavar="PX",
        help="the input size, ideally the bundle's (default: %(default)s)",
    )
    add("--epochs", type=count, default=15, metavar="N", help="(default: %(default)s)")
    add_device(parser)
    add_seed(parser)


def residual(parser: ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = "After a kill, the same command resumes."
    add("--data", type=Path, nargs="+", required=True, metavar="DIR", help="harmless images, one folder for each kind")
    add("--out", type=Path, required=True, metavar="FILE", help="the weights to write, for --residual")
    add("--bank", type=Path, metavar="DIR", help="keeps the perturbations for later runs (default: FILE.bank)")
    add(
        "--networks",
        nargs="+",
        default=list(BANK_NETWORKS),
        metavar="NAME",
        help=f"timm names or transformers ids to attack (default: {', '.join(BANK_NETWORKS)})",
    )
    add("--without", nargs="+", default=[], choices=ATTACK_FAMILIES, help="attack families to leave out")
    add("--bank-size", type=number(), default=1.0, metavar="FACTOR", help="scales the 110 attacks on each network")
    add("--steps", type=count, default=30_000, metavar="N", help="of training (default: %(default)s)")
    add_device(parser)
    add_seed(parser)


def explain(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_bundle(parser)
    add_import(parser)
    add("image", type=Path, metavar="IMAGE")
    add("--out", type=Path, metavar="FILE", help="the PNG to write (default: IMAGE's name and -explained.png, here)")
    add("--filling", choices=FILLINGS, default="blur", help="what replaces the masked region (default: %(default)s)")
    add(
        "--target",
        choices=["answer", "sentinel"],
        default="answer",
        help="explain the served label (answer) or the sentinel's (default: %(default)s)",
    )
    add("--steps", type=count, default=100, metavar="N", help="steps of optimising the mask (default: %(default)s)")
    add_device(parser)
    add_seed(parser)


def study(parser: ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = "Networks that a recipe trains stay in --out, where later studies find them."
    add("studies", nargs="+", choices=STUDIES, metavar="STUDY", help=f"any of {', '.join(STUDIES)}")
    add("--data", type=Path, required=True, metavar="DIR", help="class folders; with --recipe, in train/ and test/")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for STUDY.html and STUDY.json")
    add("--bundle", default=SHIPPED, help="the bundle whose classes, flag and networks are used (default: %(default)s)")
    networks = parser.add_mutually_exclusive_group().add_argument
    networks(
        "--plain",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="adversarially trained checkpoints with neither FPAS nor ANL, as baselines",
    )
    networks("--recipe", help="train the networks to compare by this recipe, such as small or paper")
    add("--limit", type=count, default=200, metavar="N", help="images to measure on (default: %(default)s)")
    add_budget(parser, "l2 0.5; linf 4/255 above 64 px")
    add_surrogates(parser)
    add_patches(parser)
    add_device(parser)
    add_seed(parser)
