"""The operator's `--on-flag`, `--on-probing` and `--reveal`. Replies are built only from a `Disclosure`."""

from dataclasses import dataclass

import numpy as np

from steadygaze.errors import ForbiddenError, ParameterError, ProbingError
from steadygaze.inference.assessment import Assessment, Finding
from steadygaze.inference.verdict import Judge
from steadygaze.inference.whole import Judged, Whole
from steadygaze.runtime.runners import Reading
from steadygaze.schemas import Flag, ModelInfo, Probing
from steadygaze.settings import Settings


@dataclass(frozen=True)
class Disclosure:
    """What a caller may learn about one image."""

    whole: Whole
    label: str | None
    class_index: int | None
    """Both are None if the label is withheld."""
    flag: Flag | None
    """None if the service reveals labels only."""
    reading: Reading
    """All zeros if the label is withheld, or if the service reveals labels only. Then `whole` must not be shown."""
    probing: Probing | None
    """None if there is no memory, or if the service reveals labels only."""


def _as_shown(judge: Judge, finding: Finding, true: Judged) -> Judged:
    """A frozen part has an earlier copy's scores. Its own reasons would be something to climb."""
    if not (reading := finding.recalled and finding.recalled.frozen):
        return true
    flag = judge.flag(reading, finding.picture.arrival, finding.own_flag.false_alarm_rate)
    return judge.judged(finding.picture, reading, judge.with_reasons(flag, ["conflict"] if true.flag.flagged else []))


class Policy:
    def __init__(self, settings: Settings) -> None:
        self._withholds_flagged = settings.on_flag == "withhold"
        self._refuses_probing = settings.on_probing == "refuse"
        self.label_only = settings.reveal == "label"

    def withholds(self, flag: Flag) -> bool:
        return flag.flagged and self._withholds_flagged

    def check_maps_allowed(self, info: ModelInfo) -> None:
        if self.label_only:
            raise ForbiddenError("this service gives labels only; use /v1/classify")
        if not info.maps:
            raise ParameterError("this model has no heatmaps; use /v1/classify")

    def disclose(self, assessment: Assessment, callers_rate: float | None) -> Disclosure:
        """A caller's own false-alarm rate changes its flag, and so can change its label.

        It is ignored for a withheld or frozen image and under `--reveal label`: trying rates would reveal the p-value.
        """
        model, whole, findings, probing = assessment.model, assessment.whole, assessment.findings, assessment.probing
        hidden, judge = assessment.withheld or self.label_only, model.judge
        if probing and probing.frozen:
            if self._refuses_probing:
                raise ProbingError(f"this is one of {probing.near_copies + 1} near copies of an image; send others")
            parts = [_as_shown(judge, *pair) for pair in zip(findings, whole.parts, strict=True)]
            whole = Whole.of(parts, whole.seen, whole.class_index)
        elif callers_rate is not None and not hidden:
            whole = Whole.of([finding.judged(judge, callers_rate) for finding in findings], whole.seen)
        flag = whole.flag
        if assessment.withheld:
            # Beside another reason, a conflict would show whether the withheld label is that of an earlier copy.
            flag = judge.with_reasons(flag, [one for one in flag.reasons if one != "conflict"] or flag.reasons)
        index = None if assessment.withheld else whole.class_index
        return Disclosure(
            whole,
            None if index is None else model.info.labels[index],
            index,
            None if self.label_only else flag,
            Reading(*map(np.zeros_like, whole.reading)) if hidden else whole.reading,
            None if self.label_only else probing,
        )
