"""Set a bundle's p-values on trusted images. It only ranks scores, so it needs no labels and no PyTorch."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.card import calibration_line
from steadygaze.bundles.offline import checked_runner, read_all
from steadygaze.bundles.writing import seal, staged
from steadygaze.defaults import CALIBRATED, UNSURE_RATE, Calibrated
from steadygaze.errors import DataError
from steadygaze.imaging.decode import Pixels
from steadygaze.imaging.folders import ImageSet, find_images
from steadygaze.manifest import ARRIVALS, CALIBRATION_FILE, CARD_FILE, Arrival, Calibration, Device, Manifest, Sureness
from steadygaze.memory.radius import describe_radius, radius_for
from steadygaze.p_values import images_needed, rate_spread, usable_rate
from steadygaze.runtime.runners import Reading, Runner
from steadygaze.sureness import excess_gain, is_unsure, least_sure, sureness_of

MOST_FOR_SURENESS = 2000
DARKNESS, UNSURE_OF_DARK = 0.3, 0.25
"""The lead that dark images need is set so that this share of the images, darkened by this factor, is unsure."""
FEWEST_ALONE = 40
"""For `unsure` or the memory without the flag, which has a limit of its own."""

log = logging.getLogger(__name__)


def calibratable(images: ImageSet, wanted_rate: float, *, strict: bool = False) -> tuple[ImageSet, float]:
    """The images to calibrate on, and the false-alarm rate that they allow.

    The native or the photo images are dropped if they are too few. Unless `strict`, the rate can rise to 5%.
    """
    counts = {arrival: int((images.arrivals == arrival).sum()) for arrival in ARRIVALS}
    rate = wanted_rate if strict else usable_rate(wanted_rate, max(counts.values()))
    needed = images_needed(rate)
    if max(counts.values()) < needed:
        raise DataError(
            f"a false-alarm rate of {rate:g} needs at least {needed:,} distinct calibration images, "
            f"all at the model's size or all not; there are {counts['native']:,} and {counts['photo']:,}"
        )
    if rate != wanted_rate:
        log.warning(
            "the default false-alarm rate will be %g, because %g needs %d images",
            rate,
            wanted_rate,
            images_needed(wanted_rate),
        )
    for arrival, count in counts.items():
        if 0 < count < needed:
            log.warning("leaving out %d %s images: that calibration needs %d", count, arrival, needed)
    return images.take(index for index, arrival in enumerate(images.arrivals) if counts[arrival] >= needed), rate


def clean_scores(runners: Mapping[Device, Runner], images: ImageSet) -> dict[Device, dict[Arrival, list[float]]]:
    """The flag's scores, by graph and upload size. Precision changes the scores, so each graph needs its own."""
    scores: dict[Device, dict[Arrival, list[float]]] = {}
    for device, runner in runners.items():
        score = read_all(runner, *images.inputs, title=f"calibrating the {device} graph").score
        if not np.isfinite(score).all():
            raise DataError(f"the {device} graph has no finite score for {images.paths[np.argmin(np.isfinite(score))]}")
        scores[device] = {
            arrival: sorted(score[images.arrivals == arrival].tolist())
            for arrival in ARRIVALS
            if arrival in images.arrivals
        }
    return scores


def _sureness(reading: Reading, lead_per_gain: float | None) -> list[Sureness]:
    rows = zip(reading.probabilities, reading.view_probabilities, reading.gain, strict=True)
    return [sureness_of(*row, lead_per_gain) for row in rows]


def _some(images: ImageSet) -> tuple[Pixels, ...]:
    return images.take(np.random.default_rng(0).permutation(len(images))[:MOST_FOR_SURENESS]).inputs


def clean_sureness(
    runners: Mapping[Device, Runner], images: ImageSet, lead_per_gain: float | None
) -> dict[Device, list[Sureness]]:
    inputs = _some(images)
    return {
        device: _sureness(read_all(runner, *inputs, title=f"measuring how sure the {device} graph is"), lead_per_gain)
        for device, runner in runners.items()
    }


def dark_lead_per_gain(runner: Runner, images: ImageSet) -> float | None:
    """None if enough of the darkened images are unsure as it is."""
    inputs = _some(images)
    least = least_sure(_sureness(read_all(runner, *inputs), None), UNSURE_RATE)
    dark = read_all(runner, *((DARKNESS * pixels).round().astype(np.uint8) for pixels in inputs), title="dark copies")
    spare = [0 if is_unsure(one, least, False) else one.lead - least.lead for one in _sureness(dark, None)]
    return round(float(np.quantile(spare / excess_gain(dark.gain).clip(0.1), UNSURE_OF_DARK)), 3) or None


def describe_rate(arrival: Arrival, images: int, false_alarm_rate: float) -> str:
    margin = 2 * rate_spread(false_alarm_rate, images)
    return (
        f"{arrival}: {images:,} images. A false-alarm rate of {false_alarm_rate:g} needs at least "
        f"{images_needed(false_alarm_rate):,}; with these it holds to about ±{margin:.2g}, "
        f"and the lowest rate is {1 / (images + 1):.2g}."
    )


def _with_flag(
    bundle: Bundle, runners: Mapping[Device, Runner], images: ImageSet, rate: float
) -> tuple[Manifest, Calibration]:
    """An upload size that `images` lack keeps its old scores."""
    manifest, old, usual = bundle.manifest, bundle.calibration, bundle.manifest.flag.false_alarm_rate
    new = clean_scores(runners, images)
    scores = {device: old.scores[device] | new[device] for device in runners}
    calibrated_on = sorted({*old.calibrated_on, *images.fingerprints})
    calibration = old.model_copy(update={"scores": scores, "calibrated_on": calibrated_on})
    for arrival, count in calibration.counts.items():
        unchanged = f"{arrival}: unchanged, on the earlier {count} images."
        log.info(describe_rate(arrival, count, rate) if arrival in new["cpu"] else unchanged)
    flag = manifest.flag.model_copy(update={"false_alarm_rate": max(rate, usual)})
    return manifest.model_copy(update={"flag": flag}), calibration


def calibrate(
    bundle: Bundle,
    data: Path,
    out: Path,
    *,
    false_alarm_rate: float | None,
    overwrite: bool,
    only: Collection[Calibrated] = CALIBRATED,
) -> None:
    """Write a copy of `bundle` calibrated on `data`."""
    manifest, calibration = bundle.manifest, bundle.calibration
    with staged(out, overwrite=overwrite) as folder:
        found = ImageSet.read(find_images([data]), manifest.input, manifest.second_input)
        images = found.distinct(without={*(calibration.fitted_on if "flag" in only else ()), *bundle.trained_on()})
        if len(images) < len(found):
            dropped = len(found) - len(images)
            log.warning("leaving out %d images that repeat, or that the bundle was trained or fitted on", dropped)
        rate = false_alarm_rate or manifest.flag.false_alarm_rate
        if "flag" in only:
            images, rate = calibratable(images, rate, strict=false_alarm_rate is not None)
        elif len(images) < FEWEST_ALONE:
            raise DataError(f"that needs at least {FEWEST_ALONE} distinct images, and there are {len(images)}")
        runners = {device: checked_runner(bundle, device) for device in manifest.graphs}
        if "flag" in only:
            manifest, calibration = _with_flag(bundle, runners, images, rate)
        if "unsure" in only:
            sureness = clean_sureness(runners, images, manifest.lead_per_gain)
            calibration = calibration.model_copy(update={"sureness": sureness})
            log.info("These images now set `unsure`, so they should all show the model's classes.")
        if "memory" in only:
            manifest = manifest.model_copy(update={"memory_radius": (radius := radius_for(images.pixels))})
            log.info(describe_radius(radius))
        for name in manifest.files.keys() - {CALIBRATION_FILE}:
            (folder / name).write_bytes(bundle.read(name))
        seal(folder, manifest, calibration)
        if (bundle.path / CARD_FILE).exists():
            # Its owner may have added to the card, so only the line that changed is replaced.
            lines = (calibration_line(one).encode() for one in (bundle.calibration, calibration))
            (folder / CARD_FILE).write_bytes((bundle.path / CARD_FILE).read_bytes().replace(next(lines), next(lines)))
