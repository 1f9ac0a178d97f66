"""Write the API's answer for an upload."""

from collections.abc import Iterable

from PIL import Image

from steadygaze.bundles.bundle import Bundle
from steadygaze.inference.overlay import data_url, fitted_size, overlay, paint
from steadygaze.inference.whole import Judged, Whole
from steadygaze.manifest import VIEW_NAMES
from steadygaze.runtime.runners import Floats
from steadygaze.schemas import (
    Classification,
    ClassifyOptions,
    Heatmap,
    HeatmapDetail,
    Layers,
    Probing,
)

OVERLAY_SIDE = 256
MOST_ENLARGED = 2
LAYER_SIDE = 512
Fields = dict[str, object]
"""Those of a model inside the answer. One validation builds them all sooner than a constructor for each."""


class Writer:
    def __init__(self, bundle: Bundle) -> None:
        self.identity = {"model": bundle.name, "model_version": bundle.version, "defence": bundle.manifest.defence}
        self._manifest = bundle.manifest

    def describe(self, whole: Whole, options: ClassifyOptions, probing: Probing | None = None) -> Classification:
        reading = whole.reading
        order = (-reading.probabilities).argsort(kind="stable")[: options.top_k].tolist()
        top = [self._prediction(reading.probabilities, index) for index in order]
        fields = {
            "top": top,
            "unsure": whole.unsure,
            "seen": round(whole.seen, 4),
            "parts": list(map(self._part, whole.parts)) if len(whole.parts) > 1 else None,
            "flag": whole.flag,
            "views": self._by_view(map(self._prediction, reading.view_probabilities)),
            "heatmap": self._heatmap(whole, options.heatmap) if self._manifest.maps else None,
            "probing": probing,
        }
        return Classification.model_validate(self.identity | top[0] | fields)

    def _prediction(self, probabilities: Floats, index: int | None = None) -> Fields:
        """The class at `index`, or else the likeliest."""
        index = int(probabilities.argmax()) if index is None else index
        confidence = round(probabilities.item(index), 4)
        return {"label": self._manifest.labels[index], "class_index": index, "confidence": confidence}

    def _part(self, part: Judged) -> Fields:
        picture, prediction = part.picture.deciding, self._prediction(part.reading.probabilities)
        place = {"region": picture.region, "frame": picture.frame, "share": round(picture.share, 4)}
        return prediction | place | {"unsure": part.unsure, "flag": part.flag}

    def _by_view[Value](self, values: Iterable[Value]) -> dict[str, Value]:
        """The purified view is both smoothed and squeezed, so it answers to those names too."""
        named: dict[str, Value] = dict(zip(self._manifest.flag.views, values, strict=True))
        return {view: named.get(view) or named["purified"] for view in VIEW_NAMES} | named

    def _heatmap(self, whole: Whole, detail: HeatmapDetail) -> Heatmap | None:
        if detail == "none":
            return None
        picture = whole.leading.picture.deciding
        side = min(OVERLAY_SIDE, MOST_ENLARGED * max(picture.size))
        return Heatmap(
            grid=whole.reading.heatmap.astype(float).round(4).tolist(),
            region=picture.region,
            frame=picture.frame,
            image=data_url(overlay(whole.maps, side)) if detail == "overlay" else None,
            layers=self._layers(whole) if detail == "layers" else None,
        )

    def _layers(self, whole: Whole) -> Layers:
        size = fitted_size(picture := whole.leading.picture, LAYER_SIDE)
        answer = data_url(paint(whole.maps, size))
        views = [data_url(paint([(picture, one)], size)) for one in whole.reading.view_heatmaps]
        upload = data_url(picture.preview.resize(size, Image.Resampling.BICUBIC))
        return Layers.model_validate({"picture": upload, "answer": answer} | self._by_view(views))
