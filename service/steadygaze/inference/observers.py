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
    if assessment.flag.flagged:
        metrics.flags(name, assessment.flag.kind).inc()


def note_probing(metrics: Metrics, assessment: Assessment) -> None:
    name, key = assessment.model.info.model, assessment.upload.caller.key
    metrics.key_images(key or "").inc()
    if assessment.recalled is None:
        return
    found = assessment.recalled.found
    for finding, present in (("conflict", found.conflict), ("frozen", found.frozen)):
        if present:
            metrics.probing(name, key or "", finding).inc()
    if found.unshared:
        metrics.unshared.inc()
    if found.new_search:
        log.warning("many near copies of one image", extra={"fields": {"model": name, "key": key}})


def log_if_flagged(assessment: Assessment) -> None:
    if (flag := assessment.flag).flagged:
        fields = {"model": assessment.model.info.model, "label": assessment.label, "key": assessment.upload.caller.key}
        log.warning(
            "image flagged",
            extra={"fields": fields | {"kind": flag.kind, "reasons": flag.reasons, "p_value": flag.p_value}},
        )
