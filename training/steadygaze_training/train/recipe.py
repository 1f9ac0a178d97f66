"""Recipes: all the settings of a training run, read from a small TOML file. `docs/own-model.md` lists the keys."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError, model_validator

from steadygaze.errors import ParameterError, first_fault
from steadygaze.manifest import InputRule, Record, View
from steadygaze_training.attacks.base import Budget
from steadygaze_training.checkpoint import AnyNetwork
from steadygaze_training.choices import BUILT_IN
from steadygaze_training.networks.grafted import Grafted
from steadygaze_training.networks.pretrained import Pretrained
from steadygaze_training.networks.wide_resnet import WideResNet

Proportion = Annotated[float, Field(ge=0, le=1)]
MemberNetwork = WideResNet | Pretrained | Grafted
Method = Literal["pairs", "fast", "gridmask", "alp", "trades", "aad", "adaad", "adaad_iad"]
DDN_KEYS = {"start", "max_norm", "validation_norm"}


class DataRule(Record, frozen=True):
    download: Literal["cifar10"] | None = None
    classes: list[str] | None = None
    most_images: PositiveInt | None = None


class Augmentation(Record, frozen=True):
    flip: bool = True
    shift: Proportion = 0.125
    zoom: Annotated[float, Field(ge=1)] = 1
    cutout: Proportion = 0
    lighting: Proportion = 0
    noise: Proportion = 0.04
    darkness: Proportion = 0
    """The share of the members' images that are darkened, and whose perturbation the stretch then amplifies."""


class Schedule(Record, frozen=True):
    epochs: PositiveInt
    learning_rate: PositiveFloat
    batch_size: Annotated[int, Field(ge=2)] = 128
    weight_decay: NonNegativeFloat = 5e-4
    label_smoothing: Proportion = 0.1
    decay_every: PositiveInt | None = None
    averaging: Proportion = 0.06
    optimiser: Literal["sgd", "adamw"] = "sgd"
    scales: list[Annotated[float, Field(gt=0, le=1)]] = Field([1], min_length=1)
    """The training images' sizes in turn, as shares of the input size. Each lasts for the same number of steps."""
    weight_perturbation: NonNegativeFloat = 0
    validate_every: PositiveInt = 1


class Adversary(Record, frozen=True):
    steps: PositiveInt = 5
    start: PositiveFloat = 0.7
    max_norm: PositiveFloat = 1.0
    validation_norm: PositiveFloat = 0.5
    norm: Literal["linf", "l2"] = "l2"
    budget: PositiveFloat | None = None
    """If set, gradient steps within this budget take the place of DDN, and the three L2 norms above are not used."""
    ramp: Proportion = 0
    """The share of a member's training over which the budget grows from nothing."""

    @property
    def threat_model(self) -> Budget:
        return Budget.of(self.norm, self.budget) if self.budget else Budget("l2", self.validation_norm)


class Continuation(Record, frozen=True):
    """The schedule of a member that starts from the one before it."""

    epochs: PositiveInt
    learning_rate: PositiveFloat


class NetworkPlan(Schedule, frozen=True):
    network: AnyNetwork = Field(discriminator="kind")

    @model_validator(mode="after")
    def _plain(self) -> Self:
        if getattr(self.network, "fpas", False) or getattr(self.network, "anl", False):
            raise ValueError("leave fpas and anl out of a network: members.lineup gives each member its module")
        return self


class Role(Record, frozen=True):
    """One member of the ensemble: which module it has, and which method trains it."""

    module: Literal["plain", "fpas", "anl"] = "plain"
    method: Method = "pairs"
    attention_loss: NonNegativeFloat | None = None

    def __str__(self) -> str:
        beta = "" if self.attention_loss is None else f"-beta-{self.attention_loss:g}"
        return self.module + f"-{self.method}" * (self.method != "pairs") + beta

    @property
    def distils(self) -> bool:
        return self.method in ("adaad", "adaad_iad")


class Members(NetworkPlan, frozen=True):
    network: MemberNetwork = Field(discriminator="kind")
    lineup: list[Role] = Field([Role(module="fpas"), Role(module="anl")], min_length=1)
    attention_loss: NonNegativeFloat = 0.01
    shrinkage: Proportion = 0.1
    pretraining: Schedule | None = None
    continuation: Continuation | None = None
    anchoring: NonNegativeFloat = 0
    """For the method `fast`, the weight of keeping each image's embedding as the first weights gave it."""
    teacher: str | None = None

    @model_validator(mode="after")
    def _has_its_teacher(self) -> Self:
        if not self.teacher and any(role.distils for role in self.lineup):
            raise ValueError("AdaAD needs members.teacher: a bundle with the same classes and size")
        return self

    def architecture(self, role: Role) -> MemberNetwork:
        return self.network.model_copy(update={"fpas": role.module == "fpas", "anl": role.module == "anl"})


class Recipe(Record, frozen=True):
    input: InputRule
    view: View = "raw"
    data: DataRule = DataRule()
    augmentation: Augmentation = Augmentation()
    adversary: Adversary = Adversary()
    sentinel: NetworkPlan
    members: Members

    @classmethod
    def load(cls, source: str, *, epochs: int | None = None) -> Self:
        """Load a built-in recipe by name, or a TOML file.

        `epochs` replaces the members' number of epochs, and caps those of the other stages.
        """
        table = _table(source)
        try:
            recipe = cls.model_validate(table)
            if recipe.adversary.budget and (unused := recipe.adversary.model_fields_set & DDN_KEYS):
                raise ParameterError(f"the recipe {source} has adversary.budget, so leave adversary.{min(unused)} out")
            if epochs is not None:
                members = (table := recipe.model_dump())["members"]
                for stage in filter(None, (table["sentinel"], members["pretraining"], members["continuation"])):
                    stage["epochs"] = min(epochs, stage["epochs"])
                members["epochs"] = epochs
            return cls.model_validate(table)
        except ValidationError as error:
            raise ParameterError(f"the recipe {source} is wrong at {first_fault(error)}") from error

    def against(self, threat_model: Budget) -> Self:
        changes = {"norm": threat_model.norm, "budget": threat_model.radius}
        return self.model_copy(update={"adversary": self.adversary.model_copy(update=changes)})


def _table(source: str) -> dict[str, Any]:
    file = BUILT_IN.get(source, Path(source))
    if not file.is_file():
        raise ParameterError(f"{source} is not a file, nor one of the recipes {', '.join(sorted(BUILT_IN))}")
    try:
        table = tomllib.loads(file.read_text("utf-8-sig"))
    except ValueError as error:
        raise ParameterError(f"the recipe {source} is not TOML in UTF-8: {error}") from error
    if (base := table.pop("extends", None)) is None:
        return table
    if str(base) not in BUILT_IN:
        raise ParameterError(f"the recipe {source} extends {base!r}, which is not one of {', '.join(sorted(BUILT_IN))}")
    return _merged(_table(base), table)


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge `changes` into `base` recursively. A network table that sets `kind` replaces the base's entirely."""
    return base | {
        key: _merged(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict) and "kind" not in value
        else value
        for key, value in changes.items()
    }
