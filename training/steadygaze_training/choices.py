"""The choices that the command-line options offer. They are kept apart so that `--help` does not import PyTorch."""

from importlib.resources import files
from typing import Literal, get_args

AttackName = Literal[
    "fgsm", "i-fgsm", "pgd", "mi-fgsm", "di-fgsm", "ti-fgsm", "deepfool", "cw", "square", "ddn", "autoattack"
]
Group = Literal["harmless", "transfer", "unaware", "query", "weights", "everything", "patch", "sweeps", "parts"]
"""The groups of trials in an evaluation. `docs/evaluation.md` describes them."""
Family = Literal["alexnet", "vgg"]
AttackFamily = Literal[
    "one-step", "iterative", "transfer", "minimal", "grey", "low-frequency", "scaler", "patch", "square", "universal"
]
"""The kinds of attack in the residual network's bank."""
Filling = Literal["blur", "constant", "noise"]

ATTACK_NAMES: tuple[AttackName, ...] = get_args(AttackName)
GROUPS: tuple[Group, ...] = get_args(Group)
FAMILIES: tuple[Family, ...] = get_args(Family)
ATTACK_FAMILIES: tuple[AttackFamily, ...] = get_args(AttackFamily)
BANK_NETWORKS = (
    "resnet18.a1_in1k",
    "resnet50.a1_in1k",
    "wide_resnet50_2.tv_in1k",
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
)
FITS = ("crop", "squash", "pad")
INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")
FILLINGS: tuple[Filling, ...] = get_args(Filling)
STUDIES = ("attention", "modules", "ablation", "rivals", "squeezing", "masks")
BUILT_IN = {file.name.removesuffix(".toml"): file for file in (files(__package__) / "train" / "recipes").iterdir()}
"""The built-in recipes' files, by name."""
