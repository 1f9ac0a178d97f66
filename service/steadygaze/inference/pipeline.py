"""The path of one image, from its file to the answer that the operator's policy allows."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from steadygaze.errors import ForbiddenError
from steadygaze.inference.assessment import Assessment, Upload
from steadygaze.inference.disclosure import Disclosure, Policy, with_conflict
from steadygaze.inference.lanes import TINY_PIXELS, Lanes
from steadygaze.inference.model import ServedModel
from steadygaze.inference.observers import Observer
from steadygaze.inference.overlay import jpeg, overlay
from steadygaze.inference.recall import Recall
from steadygaze.inference.side_by_side import comparison
from steadygaze.metrics import Metrics
from steadygaze.schemas import (
    Answer,
    ClassifyOptions,
    HeatmapOptions,
    ImageOptions,
    LabelOnly,
    Withheld,
)
from steadygaze.settings import Settings

HEATMAP_SIDE = 512

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class Pipeline:
    def __init__(
        self, settings: Settings, metrics: Metrics, observers: Sequence[Observer] = (), recall: Recall | None = None
    ) -> None:
        """Without `recall`, no answer depends on earlier images."""
        self._metrics, self._observers, self._recall = metrics, observers, recall
        self.policy = Policy(settings)
        self.lanes = Lanes(settings)

    async def classify(self, upload: Upload, model: ServedModel, options: ClassifyOptions) -> Answer:
        shown, judge = await self.examine(upload, model, options), model.judge
        picture, flag = shown.picture, shown.flag
        if flag is None:
            return LabelOnly.model_validate(judge.identity | {"label": shown.label, "class_index": shown.class_index})
        if shown.label is None:
            return Withheld.model_validate(judge.identity | {"label": None, "class_index": None, "flag": flag})
        small = math.prod(picture.size) <= TINY_PIXELS
        tiny = options.heatmap in ("grid", "none") or (options.heatmap == "overlay" and small)
        return await self._render(
            lambda: judge.describe(shown.reading, picture, flag, options, shown.probing), tiny=tiny
        )

    async def heatmap(self, upload: Upload, model: ServedModel, options: HeatmapOptions) -> bytes:
        """A JPEG of the upload under its Grad-CAM map."""
        shown = await self.examine(upload, model, options)
        picture, reading, flag = shown.picture, shown.reading, shown.flag
        if shown.label is None or flag is None:
            raise ForbiddenError("the image was flagged, so its label and maps are withheld")

        def draw() -> bytes:
            if not options.compare:
                return jpeg(overlay(picture.deciding, reading.heatmap, HEATMAP_SIDE), quality=90)
            answer = model.judge.describe(reading, picture, flag, ClassifyOptions(heatmap="none"))
            return jpeg(comparison(picture, reading, answer), quality=90)

        return await self._render(draw)

    async def examine(self, upload: Upload, model: ServedModel, options: ImageOptions) -> Disclosure:
        """Decode, run, flag and remember one image, and tell the observers. Every route goes through this."""
        with self._metrics.timing("decode"):
            picture = await self.lanes.decode(upload, model.info.input, model.second_input)
        if options.false_alarm_rate is not None:
            model.judge.check_rate(options.false_alarm_rate, picture.arrival)
        reading = await model.engine.read(*picture.inputs)
        own, recalled = model.judge.flag(reading, picture.arrival, model.info.false_alarm_rate), None
        if self._recall:
            recalled = await self._recall(upload.caller.key, model, picture, model.judge.decided(reading, own), own)
        flag = with_conflict(model.judge, own, recalled)
        assessment = Assessment(upload, model, picture, reading, own, flag, recalled, self.policy.withholds(flag))
        for observe in self._observers:
            try:
                observe(assessment)
            except Exception:
                log.exception("an image could not be recorded")
        return self.policy.disclose(assessment, options.false_alarm_rate)

    async def _render(self, work: Callable[[], Result], *, tiny: bool = False) -> Result:
        with self._metrics.timing("render"):
            return work() if tiny else await self.lanes.in_thread(work)
