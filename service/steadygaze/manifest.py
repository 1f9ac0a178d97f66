"""The bundle format: what `manifest.json` and `calibration.json` hold. `docs/bundles.md` describes it."""

from typing import Annotated, Any, Final, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, PositiveInt, model_validator

FORMAT_VERSION: Final = 2
MANIFEST_FILE = "manifest.json"
CALIBRATION_FILE = "calibration.json"
REPLAY_FILE = "replay.npz"
FLAG_FILE = "flag.safetensors"
TRAINED_ON_FILE = "trained-on.bin"
RESIDUAL_FILE = "residual.safetensors"
CARD_FILE = "README.md"
FINGERPRINT_BYTES = 6
MAIN: Final = "main"

View = Literal["raw", "smoothed", "squeezed"]
SentinelView = Literal[View, "purified"]
Role = Literal["sentinel", "member", "residual"]
Device = Literal["cpu", "cuda"]
Precision = Literal["int8", "fp16", "fp32"]
DefenceKind = Literal["adversarial_training", "preprocessing_only"]
Arrival = Literal["native", "photo"]
"""An upload's size class: `native` is exactly the model's input size, and a `photo` had to be scaled."""
Resize = Literal[
    "bicubic_centre_crop", "bilinear_centre_crop", "lanczos_centre_crop", "nearest_centre_crop",
    "bicubic_squash", "bilinear_squash", "lanczos_squash", "nearest_squash",
    "bicubic_pad", "bilinear_pad", "lanczos_pad", "nearest_pad",
]  # fmt: skip

VIEW_NAMES: tuple[View, ...] = get_args(View)
DEVICES: tuple[Device, ...] = get_args(Device)
ARRIVALS: tuple[Arrival, ...] = get_args(Arrival)

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


class Record(BaseModel, frozen=True, extra="forbid"):
    pass


def _optional() -> Any:
    """A field that is written only if it is set, so that earlier releases can read a bundle that does not use it."""
    return Field(default=None, exclude_if=lambda value: value is None)


class InputRule(Record, frozen=True):
    """How an upload becomes a network's square input. One of exactly `size` by `size` is used as it is."""

    size: PositiveInt
    resize: Resize = "bicubic_centre_crop"
    """The interpolation, and then how a picture is made square: by cutting its long side, squashing it, or padding."""
    crop_fraction: float = Field(default=1.0, gt=0, le=1)
    """The share of that square's side that the network sees."""
    scaled_side: PositiveInt | None = _optional()
    """If set, the square is scaled to this side and then cut to `size` in whole pixels, as torchvision does it."""
    pad_colour: tuple[int, int, int] | None = _optional()
    """Black unless it is set."""

    @property
    def interpolation(self) -> str:
        return self.resize.partition("_")[0]

    @property
    def fit(self) -> str:
        return self.resize.rpartition("_")[2]

    def __str__(self) -> str:
        how = {"crop": "cut to a centred square", "squash": "squashed to a square", "pad": "padded to a square"}
        side = self.scaled_side or round(self.size / self.crop_fraction)
        cut = f", and cut to its central {self.size} px" * (side != self.size)
        return f"{how[self.fit]}, scaled to {side} px ({self.interpolation}){cut}"


class Comparison(Record, frozen=True):
    """A graph's answers, compared with those of the same networks in fp32."""

    precision: Precision
    factorised: bool = False
    images: PositiveInt
    accuracy: float | None
    pytorch_accuracy: float | None
    """The accuracy in fp32. Both accuracies are None if the images had no labels."""
    same_label: float
    fp32_front: bool = False
    """Whether the sentinel's first layers were kept out of int8."""
    still_flagged: float | None = None
    """The share of DeepFool images flagged in PyTorch that this graph flags too."""

    @property
    def form(self) -> str:
        return self.precision + " factorised" * self.factorised + " after fp32 first layers" * self.fp32_front


class Graph(Record, frozen=True):
    file: FileName
    factors: FileName | None = None
    """The weights that this graph has in place of some of the members' convolutions."""
    comparison: Comparison
    rejected: list[Comparison] = []


class AttackCheck(Record, frozen=True):
    """The result of a short attack on a network that its owner says is robust."""

    attack: str
    images: PositiveInt
    labelled: bool
    """If not, the two shares count agreement with the sentinel's answers for the clean images."""
    before: float
    after: float
    passed: bool
    verdict: str


class StoredNetwork(Record, frozen=True):
    role: Role
    input: InputRule
    file: FileName | None
    """The checkpoint. Serving does not need it, but attacks that take gradients do."""
    architecture: str
    training: str
    vote: PositiveFloat = 1.0
    weights_sha256: str | None = None
    """A hash of the tensors' values, which does not depend on how a file stores them."""
    map_layer: str | None = _optional()
    """The layer of an imported network whose Grad-CAM is served."""
    attack_check: AttackCheck | None = _optional()


class Provenance(Record, frozen=True):
    created: str
    versions: dict[str, str]
    seed: int
    fit_images: int
    fit_attacks: list[str]
    notes: str = ""


class FlagRule(Record, frozen=True):
    """How the graph's score becomes a flag."""

    method: Literal["fused", "three_views"]
    """`fused` reads the residual network and one purified view. `three_views` reads the raw, smoothed and squeezed."""
    false_alarm_rate: float = Field(gt=0, lt=1)
    """The default."""
    purified_size: PositiveInt | None = None
    enlarges: bool | None = _optional()
    """Whether the purified view is scaled up again, for a sentinel that needs its own size."""
    extrapolates: bool = True
    """Whether p-values keep falling beyond the highest calibration score."""
    cautious: bool | None = _optional()
    """Whether p-values allow for the luck of the calibration's draw."""
    shift_threshold: FiniteFloat
    attenuation_threshold: FiniteFloat | None = 0.0
    """A flag's kind names the measure that is above its threshold. With None, all but a shift is an attenuation."""

    @property
    def views(self) -> tuple[SentinelView, ...]:
        """Those that the sentinel classifies, in the order of the graph's outputs."""
        return ("raw", "purified") if self.method == "fused" else VIEW_NAMES


class Manifest(Record, frozen=True):
    format_version: Literal[2] = FORMAT_VERSION
    labels: list[str] = Field(min_length=2)
    input: InputRule
    """How an upload becomes the main graph's input."""
    stretch: bool
    view: View
    networks: list[StoredNetwork]
    clear_lead: PositiveFloat | None = _optional()
    """If set, the first member answers alone where its top class leads by this many logits."""
    graphs: dict[Device, dict[str, Graph]] = Field(min_length=2)
    """Each device's graphs by name. Every image goes through the one called `main`."""
    maps: bool = True
    """Whether the graphs' heatmaps are real. If not, the service gives none."""
    flag: FlagRule
    memory_radius: float | None = Field(default=None, ge=0, lt=0.5)
    """The share of two sketches' bits up to which their images are near copies. None is the usual one, and 0 is off."""
    lead_per_gain: PositiveFloat | None = _optional()
    """To be sure of a dark image, the model must lead by this many more logits for each unit of the stretch's gain."""
    provenance: Provenance
    files: dict[FileName, str] = {}
    """The SHA-256 of every other file in the bundle."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if [network.role for network in self.networks].count("sentinel") != 1:
            raise ValueError("a bundle has exactly one sentinel")
        if any(MAIN not in graphs for graphs in self.graphs.values()):
            raise ValueError(f"each device needs a graph called {MAIN}")
        return self

    @property
    def sentinel(self) -> StoredNetwork:
        return next(network for network in self.networks if network.role == "sentinel")

    @property
    def members(self) -> list[StoredNetwork]:
        return [network for network in self.networks if network.role == "member"]

    @property
    def defence(self) -> DefenceKind:
        doubted = any(member.attack_check and not member.attack_check.passed for member in self.members)
        return "adversarial_training" if self.members and not doubted else "preprocessing_only"

    @property
    def second_input(self) -> InputRule | None:
        """The members' rule, if it is not the sentinel's. The graphs then take two squares of each upload."""
        return next((member.input for member in self.members if member.input != self.input), None)

    @property
    def flagged_view(self) -> SentinelView | None:
        """The view whose label a flagged image gets. Members are robust, so their label stands either way."""
        return "purified" if self.flag.method == "fused" and not self.members else None

    def graph(self, device: Device) -> Graph:
        return self.graphs[device][MAIN]


Scores = Annotated[list[FiniteFloat], Field(min_length=1)]


class Sureness(NamedTuple):
    lead: FiniteFloat
    agreement: FiniteFloat
    """Minus the entropy of the mean of the answer's and the views' probabilities."""


class Calibration(Record, frozen=True):
    scores: dict[Device, Annotated[dict[Arrival, Scores], Field(min_length=1)]] = Field(min_length=2)
    """The flag's scores for clean images, as each graph computes them."""
    fitted_on: list[str]
    """Fingerprints of the images that set the flag's weights and the int8 ranges."""
    calibrated_on: list[str]
    sureness: dict[Device, Annotated[list[Sureness], Field(min_length=1)]] | None = _optional()
    """Of clean images of the model's classes. Without it, answers do not say whether the model is unsure."""

    @model_validator(mode="after")
    def _graphs_saw_the_same_images(self) -> Self:
        cpu, cuda = ({arrival: len(one) for arrival, one in each.items()} for each in self.scores.values())
        if cpu != cuda:
            raise ValueError("the graphs were calibrated on different images")
        return self

    @property
    def counts(self) -> dict[Arrival, int]:
        return {arrival: len(scores) for arrival, scores in self.scores["cpu"].items()}
