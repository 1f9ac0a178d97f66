"""The settings that depend on whether a model takes small images, such as CIFAR-10's, or photos.

A larger image gives an attacker more pixels to change, so smaller perturbations succeed. Each attack step is also
slower.
"""

from dataclasses import dataclass

from steadygaze_training.attacks.base import LOUD, Attack, Budget
from steadygaze_training.attacks.deepfool import DeepFool
from steadygaze_training.attacks.gradient import FGSM, PGD
from steadygaze_training.attacks.iterative import DIMIFGSM
from steadygaze_training.attacks.shaped import ShapedPGD
from steadygaze_training.graphs.shell import LARGEST_SMALL_SIZE


@dataclass(frozen=True)
class SizeProfile:
    threat_model: Budget
    """The default budget of `evaluate` and `study`."""
    loud: Budget
    faint: Budget
    """`loud` and `faint` are a large and a small budget for attacks on an undefended network."""
    deepfool_rivals: int
    fit_attacks: tuple[Attack, ...]
    """The attacks that the flag's detector is fitted on."""
    images: int
    few_images: int
    steps: int
    queries: int
    """These four are the sample sizes and attack lengths of a default evaluation. Slow attacks run on `few_images`."""
    searched: int
    requests: int
    """The images that a full evaluation searches on through the API, and the requests for each search."""
    loud_pgd_is_slow: bool
    gpu_part_factor: int
    """On a GPU, an evaluation attacks this many times more images between two saves to its cache."""


FOUR_LEVELS, TWO_LEVELS, ONE_LEVEL = (Budget("linf", levels / 255) for levels in (4, 2, 1))
SMALL = SizeProfile(
    threat_model=Budget("l2", 0.5),
    loud=LOUD,
    faint=TWO_LEVELS,
    deepfool_rivals=3,
    fit_attacks=(FGSM(LOUD), PGD(LOUD, 5), PGD(TWO_LEVELS, 10), PGD(Budget("l2", 0.5), 10), DeepFool()),
    images=200,
    few_images=100,
    steps=10,
    queries=50,
    searched=100,
    requests=1000,
    loud_pgd_is_slow=False,
    gpu_part_factor=100,
)
LARGE = SizeProfile(
    threat_model=FOUR_LEVELS,
    loud=FOUR_LEVELS,
    faint=ONE_LEVEL,
    deepfool_rivals=1,
    fit_attacks=(
        FGSM(LOUD),
        PGD(FOUR_LEVELS, 3),
        PGD(ONE_LEVEL, 4),
        ShapedPGD(FOUR_LEVELS, 3, grey=True),
        DIMIFGSM(LOUD, 4),
        DeepFool(steps=15, rivals=1),
    ),
    images=50,
    few_images=12,
    steps=5,
    queries=15,
    searched=25,
    requests=500,
    loud_pgd_is_slow=True,
    gpu_part_factor=10,
)


def profile_for(input_size: int) -> SizeProfile:
    return SMALL if input_size <= LARGEST_SMALL_SIZE else LARGE
