"""From the graph's score to a p-value, by its rank among the scores of clean images."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence

from steadygaze.errors import ParameterError
from steadygaze.manifest import Arrival

TAIL_SHARE, FEWEST_IN_TAIL = 0.02, 10
SMALLEST_P_VALUE = 1e-30


def images_needed(false_alarm_rate: float) -> int:
    """The fewest clean images whose smallest p-value, 1 / (n + 1), reaches the rate."""
    return math.ceil(1 / max(false_alarm_rate, 1e-18) - 1 - 1e-9)


def usable_rate(wanted: float, images: int) -> float:
    """`wanted` or, if there are too few calibration images for it, the lowest usual rate up to 5% that they allow."""
    rates = [wanted, *(rate for rate in (0.01, 0.02, 0.05) if rate > wanted)]
    return next((rate for rate in rates if images >= images_needed(rate)), rates[-1])


def rate_spread(false_alarm_rate: float, images: int) -> float:
    """The standard deviation of the true false-alarm rate over draws of that many calibration images."""
    return math.sqrt(false_alarm_rate * (1 - false_alarm_rate) / (images + 2))


def check_rate(false_alarm_rate: float, calibration: Arrival, images: int) -> None:
    """Refuse a rate at which nothing could ever be flagged."""
    if images < images_needed(false_alarm_rate):
        raise ParameterError(
            f"a false_alarm_rate of {false_alarm_rate:g} needs {images_needed(false_alarm_rate):,} "
            f"{calibration} calibration images, and the model has {images:,}; use a rate of "
            f"{math.ceil(1e6 / (images + 1)) / 1e6:g} or more, or run `steadygaze calibrate` on more images"
        )


def _tail_scale(ordered: Sequence[float]) -> float:
    """The scale of an exponential distribution fitted to the highest scores: their mean excess over the next one."""
    base, *tail = ordered[-1 - max(FEWEST_IN_TAIL, round(TAIL_SHARE * len(ordered))) :]
    return max(1e-3, sum(score - base for score in tail) / max(1, len(tail)))


class CleanScores:
    """One graph's scores for its calibration images."""

    def __init__(
        self, scores: Mapping[Arrival, Sequence[float]], *, extrapolates: bool = False, cautious: bool = False
    ) -> None:
        self._cautious = cautious
        self._sorted = {arrival: sorted(values) for arrival, values in scores.items()}
        self._tails = {arrival: _tail_scale(values) for arrival, values in self._sorted.items() if extrapolates}

    def calibration_for(self, arrival: Arrival) -> Arrival:
        """The calibration set for uploads of this size or, if the bundle lacks that set, the one that it has."""
        return arrival if arrival in self._sorted else next(iter(self._sorted))

    def p_value(self, score: float, calibration: Arrival) -> float:
        """(1 + clean scores at or above this one) / (n + 1). A NaN or infinite score counts as above them all.

        A cautious count has its standard deviation added. The true rate is then below the stated one for about five
        calibrations in six, instead of half. Beyond the highest clean score, ranks no longer tell images apart, so the
        value can follow a fitted tail.
        """
        clean, score = self._sorted[calibration], score if math.isfinite(score) else math.inf
        above = len(clean) - bisect_left(clean, score)
        by_rank = min(1, (1 + above + self._cautious * math.sqrt(above * (1 - above / len(clean)))) / (len(clean) + 1))
        if score <= clean[-1] or calibration not in self._tails:
            return by_rank
        return max(SMALLEST_P_VALUE, by_rank * math.exp((clean[-1] - score) / self._tails[calibration]))

    def threshold(self, false_alarm_rate: float, calibration: Arrival) -> float:
        """The highest clean score that is not flagged. Any score above it is."""
        passing = (
            score
            for score in reversed(self._sorted[calibration])
            if self.p_value(score, calibration) > false_alarm_rate
        )
        return next(passing)

    def check_rate(self, false_alarm_rate: float, calibration: Arrival) -> None:
        check_rate(false_alarm_rate, calibration, len(self._sorted[calibration]))
