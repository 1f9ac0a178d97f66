"""Turn the graph's outputs for one image into the fields of the API's answer."""

from base64 import b64encode
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
from PIL import Image

from steadygaze.bundles.bundle import Bundle
from steadygaze.imaging.decode import Picture
from steadygaze.inference.overlay import fitted_size, jpeg, overlay, paint
from steadygaze.manifest import VIEW_NAMES, Arrival, Device
from steadygaze.p_values import CleanScores
from steadygaze.runtime.runners import Floats, Reading
from steadygaze.schemas import (
    Classification,
    ClassifyOptions,
    Flag,
    Heatmap,
    Kind,
    Layers,
    Prediction,
    Probing,
    Reason,
    Views,
)

OVERLAY_SIDE = 256
MOST_ENLARGED = 2
LAYER_SIDE = 512
REASONS: tuple[Reason, ...] = ("pixels", "attention")
"""In the order of the graph's `reason_scores`."""

Value = TypeVar("Value")


class Judge:
    """Knows a bundle's labels, and the calibration of its graph for one device."""

    def __init__(self, bundle: Bundle, device: Device) -> None:
        self.identity = {
            "model": bundle.name,
            "model_version": bundle.version,
            "defence": bundle.manifest.defence,
        }
        self._manifest = bundle.manifest
        self._rule = rule = bundle.manifest.flag
        self._clean = CleanScores(
            bundle.calibration.scores[device], extrapolates=rule.extrapolates, cautious=bool(rule.cautious)
        )

    def check_rate(self, false_alarm_rate: float, arrival: Arrival) -> None:
        self._clean.check_rate(false_alarm_rate, self._clean.calibration_for(arrival))

    def threshold(self, false_alarm_rate: float, arrival: Arrival) -> float:
        """An image is flagged if its score is above this."""
        return self._clean.threshold(false_alarm_rate, self._clean.calibration_for(arrival))

    def flag(self, reading: Reading, arrival: Arrival, false_alarm_rate: float) -> Flag:
        calibration = self._clean.calibration_for(arrival)
        p_value = self._clean.p_value(float(reading.score), calibration)
        shift, attenuation = round(float(reading.shift), 4), round(float(reading.attenuation), 4)
        flagged = p_value <= false_alarm_rate
        return Flag(
            flagged=flagged,
            kind=self._kind(float(reading.shift), attenuation) if flagged else "none",
            reasons=self._reasons(reading, calibration, false_alarm_rate) if flagged else [],
            false_alarm_rate=false_alarm_rate,
            p_value=p_value,
            calibration=calibration,
            shift=shift,
            attenuation=attenuation,
        )

    def with_reasons(self, flag: Flag, reasons: list[Reason]) -> Flag:
        """The flag's measures, raised for exactly these reasons, or not at all."""
        if reasons == flag.reasons:
            return flag
        kind = self._kind(flag.shift, flag.attenuation) if reasons else "none"
        return flag.model_copy(update={"flagged": bool(reasons), "reasons": reasons, "kind": kind})

    def _kind(self, shift: float, attenuation: float) -> Kind:
        if shift > self._rule.shift_threshold:
            return "attention_shift"
        least = self._rule.attenuation_threshold
        return "attention_attenuation" if least is None or attenuation > least else "other"

    def _reasons(self, reading: Reading, calibration: Arrival, false_alarm_rate: float) -> list[Reason]:
        """Each kind of evidence that would have raised the flag alone; or both, if only their sum did."""
        scores = zip(REASONS, reading.reason_scores.tolist(), strict=True)
        alone = [reason for reason, score in scores if self._clean.p_value(score, calibration) <= false_alarm_rate]
        return alone or list(REASONS)

    def decided(self, reading: Reading, flag: Flag) -> Reading:
        """In a protected bundle, a flagged image gets the purified view's probabilities and map."""
        if not flag.flagged or (view := self._manifest.flagged_view) is None:
            return reading
        place = self._rule.views.index(view)
        return reading._replace(probabilities=reading.view_probabilities[place], heatmap=reading.view_heatmaps[place])

    def prediction(self, probabilities: Floats, index: int | None = None) -> Prediction:
        """The class at `index`, or else the likeliest."""
        index = int(probabilities.argmax()) if index is None else index
        confidence = round(float(probabilities[index]), 4)
        return Prediction(label=self._manifest.labels[index], class_index=index, confidence=confidence)

    def describe(
        self, reading: Reading, picture: Picture, flag: Flag, options: ClassifyOptions, probing: Probing | None = None
    ) -> Classification:
        order = np.argsort(-reading.probabilities, kind="stable").tolist()
        top = [self.prediction(reading.probabilities, index) for index in order[: options.top_k]]
        views = self._by_view(map(self.prediction, reading.view_probabilities))
        heatmap = None
        if options.heatmap != "none" and self._manifest.maps:
            side = min(OVERLAY_SIDE, MOST_ENLARGED * max(picture.size))
            image = (
                _data_url(overlay(picture.deciding, reading.heatmap, side)) if options.heatmap == "overlay" else None
            )
            layers = self._layers(picture, reading) if options.heatmap == "layers" else None
            grid = reading.heatmap.astype(float).round(4).tolist()
            heatmap = Heatmap(grid=grid, region=picture.deciding.region, image=image, layers=layers)
        fields = {
            "top": top,
            "flag": flag,
            "views": Views.model_validate(views),
            "heatmap": heatmap,
            "probing": probing,
        }
        return Classification.model_validate(self.identity | vars(top[0]) | fields)

    def _by_view(self, values: Iterable[Value]) -> dict[str, Value]:
        """The purified view is both smoothed and squeezed, so it answers to those names too."""
        named: dict[str, Value] = dict(zip(self._rule.views, values, strict=True))
        return {view: named.get(view) or named["purified"] for view in VIEW_NAMES} | named

    def _layers(self, picture: Picture, reading: Reading) -> Layers:
        size = fitted_size(picture, LAYER_SIDE)
        answer = _data_url(paint(picture.deciding, reading.heatmap, size))
        views = [_data_url(paint(picture, one, size)) for one in reading.view_heatmaps]
        upload = _data_url(picture.preview.resize(size, Image.Resampling.BICUBIC))
        return Layers.model_validate({"picture": upload, "answer": answer} | self._by_view(views))


def _data_url(image: Image.Image) -> str:
    return "data:image/jpeg;base64," + b64encode(jpeg(image)).decode()
