"""Judge the graph's outputs for one image: whether it is flagged, which reading decides, and whether that is sure."""

from steadygaze.bundles.bundle import Bundle
from steadygaze.defaults import UNSURE_RATE
from steadygaze.imaging.decode import Picture
from steadygaze.inference.whole import Judged
from steadygaze.manifest import Arrival, Device, Sureness
from steadygaze.p_values import CleanScores
from steadygaze.runtime.runners import Reading
from steadygaze.schemas import Flag, Kind, Reason
from steadygaze.sureness import is_unsure, least_sure, sureness_of

REASONS: tuple[Reason, ...] = ("pixels", "attention")
"""In the order of the graph's `reason_scores`."""


class Judge:
    """Knows the calibration of a bundle's graph for one device."""

    def __init__(self, bundle: Bundle, device: Device, unsure_rate: float = UNSURE_RATE) -> None:
        sureness = (bundle.calibration.sureness or {}).get(device)
        self._least_sure = least_sure(sureness, unsure_rate) if sureness else None
        self._manifest = bundle.manifest
        self._rule = rule = bundle.manifest.flag
        self._clean = CleanScores(
            bundle.calibration.scores[device], extrapolates=rule.extrapolates, cautious=bool(rule.cautious)
        )

    def check_rate(self, false_alarm_rate: float, arrival: Arrival) -> None:
        self._clean.check_rate(false_alarm_rate, self._clean.calibration_for(arrival))

    def threshold(self, false_alarm_rate: float, arrival: Arrival) -> float:
        """An image is flagged if its score is above this."""
        return self._clean.threshold(false_alarm_rate, self._clean.calibration_for(arrival))

    def flag(self, reading: Reading, arrival: Arrival, false_alarm_rate: float) -> Flag:
        calibration = self._clean.calibration_for(arrival)
        p_value = self._clean.p_value(float(reading.score), calibration)
        shift, attenuation = round(float(reading.shift), 4), round(float(reading.attenuation), 4)
        flagged = p_value <= false_alarm_rate
        return Flag(
            flagged=flagged,
            kind=self._kind(float(reading.shift), attenuation) if flagged else "none",
            reasons=self._reasons(reading, calibration, false_alarm_rate) if flagged else [],
            false_alarm_rate=false_alarm_rate,
            p_value=p_value,
            calibration=calibration,
            shift=shift,
            attenuation=attenuation,
        )

    def with_reasons(self, flag: Flag, reasons: list[Reason]) -> Flag:
        """The flag's measures, raised for exactly these reasons, or not at all."""
        if reasons == flag.reasons:
            return flag
        kind = self._kind(flag.shift, flag.attenuation) if reasons else "none"
        return flag.model_copy(update={"flagged": bool(reasons), "reasons": reasons, "kind": kind})

    def _kind(self, shift: float, attenuation: float) -> Kind:
        if shift > self._rule.shift_threshold:
            return "attention_shift"
        least = self._rule.attenuation_threshold
        return "attention_attenuation" if least is None or attenuation > least else "other"

    def _reasons(self, reading: Reading, calibration: Arrival, false_alarm_rate: float) -> list[Reason]:
        """Each kind of evidence that would have raised the flag alone; or both, if only their sum did."""
        scores = zip(REASONS, reading.reason_scores.tolist(), strict=True)
        alone = [reason for reason, score in scores if self._clean.p_value(score, calibration) <= false_alarm_rate]
        return alone or list(REASONS)

    def decided(self, reading: Reading, flag: Flag) -> Reading:
        """In a protected bundle, a flagged image gets the purified view's probabilities and map."""
        if not flag.flagged or (view := self._manifest.flagged_view) is None:
            return reading
        place = self._rule.views.index(view)
        return reading._replace(probabilities=reading.view_probabilities[place], heatmap=reading.view_heatmaps[place])

    def sureness(self, deciding: Reading) -> Sureness:
        shares = deciding.probabilities, deciding.view_probabilities
        return sureness_of(*shares, deciding.gain, self._manifest.lead_per_gain)

    def judged(self, picture: Picture, deciding: Reading, flag: Flag) -> Judged:
        unsure = is_unsure(self.sureness(deciding), self._least_sure, flag.flagged) if self._least_sure else None
        return Judged(picture, deciding, flag, unsure)
