"""What the service records about each finished image. The pipeline calls every observer, whatever the route."""

import logging
from collections.abc import Callable
from functools import partial

from steadygaze.inference.assessment import Assessment
from steadygaze.metrics import Metrics

Observer = Callable[[Assessment], None]
"""Runs on the event loop before the reply is sent, so it must not block."""

log = logging.getLogger(__name__)


def service_observers(metrics: Metrics) -> list[Observer]:
    return [partial(count, metrics), log_if_flagged, partial(note_probing, metrics)]


def count(metrics: Metrics, assessment: Assessment) -> None:
    name = assessment.model.info.model
    metrics.images(name).inc()
    # A caller who can read the metrics must not find a withheld label there.
    metrics.predictions(name, "(withheld)" if assessment.withheld else assessment.label).inc()
    if assessment.whole.flag.flagged:
        metrics.flags(name, assessment.whole.flag.kind).inc()
    if assessment.whole.unsure and not (assessment.withheld or any(one.frozen for one in assessment.recollections)):
        metrics.unsure(name).inc()
    metrics.parts(name).inc(len(assessment.findings))


def note_probing(metrics: Metrics, assessment: Assessment) -> None:
    name, key, found = assessment.model.info.model, assessment.upload.caller.key, assessment.recollections
    metrics.key_images(key or "").inc()
    for finding in ("conflict", "frozen"):
        if any(getattr(one, finding) for one in found):
            metrics.probing(name, key or "", finding).inc()
    if any(one.unshared for one in found):
        metrics.unshared.inc()
    if any(one.new_search for one in found):
        log.warning("many near copies of one image", extra={"fields": {"model": name, "key": key}})


def log_if_flagged(assessment: Assessment) -> None:
    if assessment.original:
        info, upload, flag = assessment.model.info, assessment.upload, assessment.whole.flag
        fields = {"model": info.model, "model_version": info.model_version, "label": assessment.label}
        source = {"sha256": assessment.original.sha256, "place": upload.place, "key": upload.caller.key}
        findings = flag.model_dump(include={"kind", "reasons", "p_value"})
        log.warning("image flagged", extra={"fields": fields | source | findings})
