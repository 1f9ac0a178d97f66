"""The operator's `--on-flag`, `--on-probing` and `--reveal`. Replies are built only from a `Disclosure`."""

from dataclasses import dataclass

import numpy as np

from steadygaze.errors import ForbiddenError, ParameterError, ProbingError
from steadygaze.imaging.decode import Picture
from steadygaze.inference.assessment import Assessment
from steadygaze.inference.recall import Recalled
from steadygaze.inference.verdict import Judge
from steadygaze.runtime.runners import Reading
from steadygaze.schemas import Flag, ModelInfo, Probing
from steadygaze.settings import Settings


@dataclass(frozen=True)
class Disclosure:
    """What a caller may learn about one image."""

    picture: Picture
    label: str | None
    class_index: int | None
    """Both are None if the label is withheld."""
    flag: Flag | None
    """None if the service reveals labels only."""
    reading: Reading
    """All zeros if the label is withheld, or if the service reveals labels only."""
    probing: Probing | None
    """None if there is no memory, or if the service reveals labels only."""


def with_conflict(judge: Judge, flag: Flag, recalled: Recalled | None) -> Flag:
    return judge.with_reasons(flag, [*flag.reasons, "conflict"]) if recalled and recalled.found.conflict else flag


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
        picture, model, flag, recalled = assessment.picture, assessment.model, assessment.own_flag, assessment.recalled
        hidden, judge = assessment.withheld or self.label_only, model.judge
        if recalled and recalled.frozen:
            if self._refuses_probing:
                raise ProbingError(
                    f"this is one of {recalled.found.near_copies + 1} near copies of an image; send others"
                )
            reading = recalled.frozen
            flag = judge.with_reasons(
                judge.flag(reading, picture.arrival, flag.false_alarm_rate), assessment.flag.reasons
            )
        else:
            if callers_rate is not None and not hidden:
                flag = judge.flag(assessment.reading, picture.arrival, callers_rate)
            reading, flag = judge.decided(assessment.reading, flag), with_conflict(judge, flag, recalled)
        index = None if assessment.withheld else int(reading.probabilities.argmax())
        return Disclosure(
            picture,
            None if index is None else model.info.labels[index],
            index,
            None if self.label_only else flag,
            Reading(*map(np.zeros_like, reading)) if hidden else reading,
            recalled.probing if recalled and not self.label_only else None,
        )
