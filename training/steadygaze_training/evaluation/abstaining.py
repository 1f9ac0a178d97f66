"""What an operator gains by not acting on unsure answers, and what that costs."""

from collections.abc import Iterator

import numpy as np

from steadygaze.bundles.calibration import DARKNESS
from steadygaze.defaults import UNSURE_RATE
from steadygaze.manifest import Sureness
from steadygaze.sureness import is_unsure
from steadygaze_training.evaluation.plan import darkened
from steadygaze_training.evaluation.summary import Summary
from steadygaze_training.evaluation.target import Mask, Target
from steadygaze_training.evaluation.trials import Outcome
from steadygaze_training.report.blocks import Chart, ReportBlock, Row, Share, Table
from steadygaze_training.report.pictures import share_curves

RATES = (0, UNSURE_RATE, 0.1, 0.15, 0.2, 0.3, 0.4)
ANY = Sureness(-np.inf, -np.inf)


def _sure(outcome: Outcome, least: Sureness) -> Mask:
    return ~np.asarray(is_unsure(outcome.answers, least, outcome.answers.flagged), bool)


def _row(clean: Outcome, attacked: list[Outcome], least: Sureness) -> dict[str, Share | None]:
    images = max(len(outcome.truth) for outcome in attacked)
    passing, leading = np.zeros((2, images), bool)
    for outcome in (clean, *attacked):
        own = slice(min(images, len(outcome.truth)))
        passing[own] |= (outcome.through & _sure(outcome, least))[own]
        leading[own] |= (outcome.wrong & (outcome.answers.lead >= least.lead))[own]
    return {
        "clean_given_up": Share.where(~_sure(clean, least)),
        "clean_right_and_sure": Share.where(~clean.wrong & _sure(clean, least)),
        "wrong_unflagged_and_sure": Share.where(passing),
        "wrong_with_enough_lead": Share.where(leading),
    }


def abstaining(summary: Summary, served: Target) -> Iterator[ReportBlock]:
    if not summary.of("everything") or served.least_sure(UNSURE_RATE) is None:
        return
    limits = {f"{rate:.0%}": (rate and served.least_sure(rate)) or ANY for rate in RATES}
    within = [outcome for trial, outcome in summary.outcomes.items() if summary.keeps_to_budget(trial)]
    points = {rate: _row(summary.clean, within, least) for rate, least in limits.items()}
    note = (
        f"The worst case for each image over all attacks within {summary.budget}. The attacks aim at the default rate, "
        "so above it trust the last column, which ignores the flag and the sentinel's dissent."
    )
    curves = {name.replace("_", " ").capitalize(): [one[name] for one in points.values()] for name in points["0%"]}
    yield Chart("Giving up on unsure answers", note, share_curves("--unsure-rate", list(points), curves))
    rows: list[Row] = [{"unsure_rate": rate, **point} for rate, point in points.items()]
    yield Table("unsure", "The figures against the unsure rate", "", rows)
    clean, *attacked = (outcome for trial, outcome in summary.outcomes.items() if trial.prepare is darkened)
    rows = [{"unsure_rate": rate, **_row(clean, attacked, least)} for rate, least in limits.items()]
    yield Table("dark", f"The same for images darkened ×{DARKNESS}", "The budget is not darkened with them.", rows)
