"""What the API takes and returns."""

from http import HTTPStatus
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field

from steadygaze.errors import SteadygazeError
from steadygaze.manifest import Arrival, DefenceKind, Device, InputRule, Precision, View
from steadygaze.p_values import check_rate

Kind = Literal["none", "attention_shift", "attention_attenuation", "other"]
Reason = Literal["pixels", "attention", "conflict"]
HeatmapDetail = Literal["overlay", "grid", "layers", "none"]


def _absent(value: object) -> bool:
    return value is None


class Prediction(BaseModel):
    label: str = Field(examples=["cat"])
    class_index: int = Field(examples=[3])
    confidence: float = Field(examples=[0.97])


class Flag(BaseModel):
    """Whether the image seems tampered with. It is an alarm, not a proof either way."""

    flagged: bool = Field(description="Whether there are any `reasons`.", examples=[True])
    kind: Kind = Field(description="How attention changed. `none` unless flagged.", examples=["attention_shift"])
    reasons: list[Reason] = Field(description="Which evidence raised it. Empty unless flagged.", examples=[["pixels"]])
    false_alarm_rate: float = Field(description="The rate in force.", examples=[0.01])
    p_value: float = Field(description="The share of clean images that score as high.", examples=[0.002])
    calibration: Arrival = Field(description="The clean images that `p_value` refers to.", examples=["photo"])
    shift: float = Field(description="How far the sentinel's attention moved: 0 to 1.39.", examples=[0.41])
    attenuation: float = Field(description="The share of that attention lost: -1 to 1.", examples=[0.12])


class Probing(BaseModel):
    """What the service remembers of this caller's recent images."""

    near_copies: int = Field(description="How many different images like this one came before it.", examples=[0])
    frozen: bool = Field(description="Whether the scores and maps are an earlier copy's. The label is this image's.")


class Part(Prediction):
    """One tile, frame or page of an upload."""

    region: tuple[int, int, int, int] = Field(description="As `heatmap.region`.", examples=[[300, 0, 300, 300]])
    frame: int | None = Field(description="From 0. Null if the file has only one.", examples=[None])
    share: float = Field(description="Its weight in the upload's label.", examples=[0.3333])
    unsure: bool | None
    flag: Flag


class Views(BaseModel):
    """The undefended sentinel's answer for each view. If there is a purified view, the other two repeat it."""

    raw: Prediction
    smoothed: Prediction
    squeezed: Prediction
    purified: Prediction | None = Field(None, exclude_if=_absent)


class Layers(BaseModel):
    """JPEG data URLs of one size, to lay over each other: the upright upload, the label's map and the sentinel's."""

    picture: str
    answer: str
    raw: str
    smoothed: str
    squeezed: str


class Heatmap(BaseModel):
    grid: list[list[float]] = Field(
        description="Grad-CAM for the label, in rows from the top, 0 to 1. It covers `region`.",
        examples=[[[0.0, 0.3], [0.7, 1.0]]],
    )
    region: tuple[int, int, int, int] = Field(
        description="The part of the upright upload that the model saw: left, top, width, height.",
        examples=[[75, 0, 300, 300]],
    )
    frame: int | None = Field(None, description="The frame or page, if there are several.", exclude_if=_absent)
    image: str | None = Field(
        description="The map on the upload, as a data URL; null unless `heatmap=overlay`.",
        examples=["data:image/jpeg;base64,/9j/4AAQ"],
    )
    layers: Layers | None = Field(None, description="Only with `heatmap=layers`.", exclude_if=_absent)


class ModelIdentity(BaseModel):
    model: str = Field(examples=["cifar10"])
    model_version: str = Field(examples=["3f9a1c2e"])
    defence: DefenceKind


class Classification(ModelIdentity):
    """The whole answer."""

    label: str = Field(examples=["cat"])
    class_index: int = Field(examples=[3])
    confidence: float = Field(examples=[0.97])
    top: list[Prediction]
    unsure: bool | None = Field(
        None, description="The lead is small, or none of the classes seems to be shown. Null if not calibrated."
    )
    seen: float = Field(1, description="The share of the upload, in area and time, that the model saw.")
    parts: list[Part] | None = Field(None, description="Only for a long or animated upload.", exclude_if=_absent)
    flag: Flag
    views: Views
    heatmap: Heatmap | None = Field(description="Null with `heatmap=none`, or if the model has no maps.")
    probing: Probing | None = Field(None, description="Left out if there is no memory.", exclude_if=_absent)


class Withheld(ModelIdentity):
    """The answer for a flagged image under `--on-flag withhold`."""

    label: None
    class_index: None
    flag: Flag


class LabelOnly(ModelIdentity):
    """The answer under `--reveal label`. The label is null if it was withheld."""

    label: str | None = Field(examples=["cat"])
    class_index: int | None = Field(examples=[3])


Answer = Classification | Withheld | LabelOnly


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str = Field(examples=["Unsupported Media Type"])
    status: int = Field(examples=[415])
    detail: str = Field(description="The cause, and how to fix it.", examples=["the file is not an image; send ..."])

    @classmethod
    def of(cls, status: int, detail: str) -> Self:
        return cls(title=HTTPStatus(status).phrase, status=status, detail=detail)


class Failure(BaseModel):
    """One file of a batch that could not be classified."""

    error: Problem

    @classmethod
    def of(cls, error: SteadygazeError) -> Self:
        return cls(error=Problem.of(error.status, str(error)))


class Batch(BaseModel):
    results: list[Answer | Failure] = Field(description="One for each file, in the order sent.")


class ModelInfo(ModelIdentity):
    description: str = Field(examples=["Adversarially trained."])
    labels: list[str] = Field(examples=[["airplane", "automobile", "bird"]])
    input: InputRule
    view: View = Field(description="The view that decides the label.")
    false_alarm_rate: float = Field(description="The rate for requests that give none.", examples=[0.01])
    unsure_rate: float | None = Field(None, description="The share of ordinary images that it calls unsure.")
    maps: bool = Field(description="Whether the model gives heatmaps.")
    device: Device
    precision: Precision
    calibration_images: dict[Arrival, int] = Field(examples=[{"native": 2000, "photo": 500}])

    def check_rate(self, false_alarm_rate: float | None) -> None:
        """Refuse a rate that is too low for any image."""
        if false_alarm_rate is not None:
            check_rate(false_alarm_rate, *max(self.calibration_images.items(), key=lambda item: item[1]))


class Models(BaseModel):
    models: list[ModelInfo] = Field(description="The first is the default.")


class Status(BaseModel):
    status: Literal["ok"] = "ok"


class ImageOptions(BaseModel, frozen=True, extra="forbid"):
    """The query parameters of every route that takes an image."""

    model: str | None = Field(None, description="A name from `/v1/models`; the first by default.")
    false_alarm_rate: Annotated[float, Field(gt=0, lt=1)] | None = Field(
        None,
        description="The share of clean images to flag, for this reply. The default is in `/v1/models`.",
    )


class ClassifyOptions(ImageOptions, frozen=True):
    top_k: int = Field(5, ge=1, description="How many labels `top` lists, at most.")
    heatmap: HeatmapDetail = Field("overlay", description="How much of the map to send.")


class HeatmapOptions(ImageOptions, frozen=True):
    compare: bool = Field(False, description="Show the upload and every map side by side, with labels.")
