"""Choose the lead above which an ensemble's first member answers alone."""

import logging

import numpy as np

from steadygaze.imaging.decode import Pixels
from steadygaze_training.batches import in_batches, to_images
from steadygaze_training.data.harmless import degraded
from steadygaze_training.defence.squeezers import VIEWS, stretch
from steadygaze_training.devices import accelerated, torch_device
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.networks.ensemble import Ensemble, margin

LEAST_LEAD, HEADROOM = 1.0, 1.25
KEPT_LABELS = 0.999
MOST_ASKED = 0.7

log = logging.getLogger(__name__)


def clear_lead(plan: ExportPlan, pixels: Pixels) -> float | None:
    """A lead that the vote all but never overturns, on these images and on degraded copies. None if few reach it."""
    members = [accelerated(member.checkpoint.network) for member in plan.members if member.checkpoint]
    images = to_images(np.concatenate([pixels, degraded(pixels, np.random.default_rng(plan.seed))])).to(torch_device())
    seen = VIEWS[plan.view](stretch(images) if plan.stretch else images)
    logits = [in_batches(member, seen) for member in members]
    leads, overturned = margin(logits[0]), Ensemble(members, plan.votes).vote(logits).argmax(1) != logits[0].argmax(1)
    lead = round(max(LEAST_LEAD, HEADROOM * float((leads * overturned).quantile(KEPT_LABELS))), 2)
    if (asked := float((leads[: len(pixels)] < lead).float().mean())) > MOST_ASKED:
        return None
    log.info("the first member answers alone if it leads by %g, which leaves the others %.0f%%", lead, 100 * asked)
    return lead
