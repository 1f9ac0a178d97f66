"""The path of one image, from its file to the answer that the operator's policy allows."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence

from steadygaze.errors import ForbiddenError
from steadygaze.imaging.decode import Picture
from steadygaze.inference.assessment import Assessment, Finding, Upload
from steadygaze.inference.cohorts import in_step
from steadygaze.inference.disclosure import Disclosure, Policy
from steadygaze.inference.lanes import TINY_PIXELS, Lanes
from steadygaze.inference.model import ServedModel
from steadygaze.inference.observers import Observer
from steadygaze.inference.overlay import jpeg, overlay
from steadygaze.inference.recall import Recall
from steadygaze.inference.side_by_side import comparison
from steadygaze.inference.whole import Whole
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
        shown, identity = await self.examine(upload, model, options), model.writer.identity
        if shown.flag is None:
            return LabelOnly.model_validate(identity | {"label": shown.label, "class_index": shown.class_index})
        if shown.label is None:
            return Withheld.model_validate(identity | {"label": None, "class_index": None, "flag": shown.flag})
        small = math.prod(shown.whole.leading.picture.size) <= TINY_PIXELS
        tiny = options.heatmap in ("grid", "none") or (options.heatmap == "overlay" and small)
        return await self._render(lambda: model.writer.describe(shown.whole, options, shown.probing), tiny=tiny)

    async def heatmap(self, upload: Upload, model: ServedModel, options: HeatmapOptions) -> bytes:
        """A JPEG of the upload under its Grad-CAM map."""
        shown = await self.examine(upload, model, options)
        if shown.label is None or shown.flag is None:
            raise ForbiddenError("the image was flagged, so its label and maps are withheld")

        def draw() -> bytes:
            if not options.compare:
                return jpeg(overlay(shown.whole.maps, HEATMAP_SIDE), quality=90)
            answer = model.writer.describe(shown.whole, ClassifyOptions(heatmap="none"))
            return jpeg(comparison(shown.whole, answer), quality=90)

        return await self._render(draw)

    async def examine(self, upload: Upload, model: ServedModel, options: ImageOptions) -> Disclosure:
        """Decode, run, flag and remember one upload, and tell the observers. Every route goes through this."""
        await in_step()
        with self._metrics.timing("decode"):
            pictures, seen = await self.lanes.decode(upload, model.info.input, model.second_input)
        if options.false_alarm_rate is not None:
            for arrival in {picture.arrival for picture in pictures}:
                model.judge.check_rate(options.false_alarm_rate, arrival)
        findings = await self._find(upload, model, pictures)
        await in_step()
        whole, original = Whole.of([finding.judged(model.judge) for finding in findings], seen), None
        if whole.flag.flagged:
            original = await self.lanes.original(upload)
        assessment = Assessment(upload, model, findings, whole, self.policy.withholds(whole.flag), original)
        for observe in self._observers:
            try:
                observe(assessment)
            except Exception:
                log.exception("an image could not be recorded")
        return self.policy.disclose(assessment, options.false_alarm_rate)

    async def _find(self, upload: Upload, model: ServedModel, pictures: list[Picture]) -> list[Finding]:
        if len(pictures) == 1:
            readings = [await model.engine.read(*pictures[0].inputs)]
        else:
            with upload.queue.count_more(len(pictures) - 1):
                readings = await asyncio.gather(*(model.engine.read(*picture.inputs) for picture in pictures))
        judge, rate = model.judge, model.info.false_alarm_rate
        parts = [(one, read, judge.flag(read, one.arrival, rate)) for one, read in zip(pictures, readings, strict=True)]
        if not (self._recall and model.memory_radius):
            return [Finding(*part, None) for part in parts]
        deciding = [(picture, judge.decided(reading, flag), flag) for picture, reading, flag in parts]
        recalled = await self._recall(upload.caller.key, model, deciding)
        return [Finding(*part, one) for part, one in zip(parts, recalled, strict=True)]

    async def _render[Result](self, work: Callable[[], Result], *, tiny: bool = False) -> Result:
        await in_step()
        with self._metrics.timing("render"):
            result = work() if tiny else await self.lanes.in_thread(work)
        await in_step()
        return result
