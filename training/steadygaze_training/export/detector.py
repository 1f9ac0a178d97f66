"""Give a graph's flag its detector: fitted against attacks on the sentinel, or adopted if it has no gradients."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper
from safetensors.numpy import load_file

from steadygaze.errors import DataError
from steadygaze.imaging.decode import Pixels
from steadygaze.imaging.framing import inputs_of
from steadygaze.manifest import FLAG_FILE, MANIFEST_FILE, Manifest
from steadygaze.runtime.runners import Floats
from steadygaze_training.data.harmless import confusing, degraded
from steadygaze_training.defence.signal_names import FUSED_SIGNALS, PIXEL_SIGNALS, SMALLEST_SPREAD
from steadygaze_training.export.plan import ExportPlan, Split
from steadygaze_training.graphs.running import open_session, run_all
from steadygaze_training.graphs.shell import MODELS, SIGNALS, Weights

REFERENCE = MODELS / "imagenet"
FEWEST_FOOLED = 10
FALSE_ALARM_WEIGHT = 3
SHIFT = FUSED_SIGNALS.index("shift")

log = logging.getLogger(__name__)


class Evidence(NamedTuple):
    signals: Floats
    labels: NDArray[np.int64]
    """The sentinel's, for the raw view."""


@dataclass(frozen=True)
class Detector:
    weights: Weights
    shift_threshold: float
    attacks: list[str]
    """Those that it was fitted on."""

    def put_into(self, model: onnx.ModelProto) -> None:
        for tensor in model.graph.initializer:
            if tensor.name.startswith("detector."):
                tensor.CopyFrom(numpy_helper.from_array(self.weights[tensor.name.partition(".")[2]], tensor.name))


def reference_weights() -> dict[str, NDArray[Any]]:
    return load_file(REFERENCE / FLAG_FILE)


def _adopted(harmless: Floats) -> Detector:
    """The residual network's signals mean the same for any model. The others are rescaled to this one's."""
    weights, own = reference_weights(), np.arange(len(FUSED_SIGNALS)) >= len(PIXEL_SIGNALS)
    weights["mean"] = np.where(own, harmless.mean(0), weights["mean"])
    weights["spread"] = np.where(own, harmless.std(0).clip(SMALLEST_SPREAD), weights["spread"])
    rule = Manifest.model_validate_json((REFERENCE / MANIFEST_FILE).read_bytes()).flag
    return Detector(weights, rule.shift_threshold, [])


def make_detector(plan: ExportPlan, split: Split, cpu: onnx.ModelProto, cuda: onnx.ModelProto) -> Detector:
    """The signals are read from the devices' graphs, so the detector learns them as they are served."""
    outputs, pixels = [SIGNALS, "view_probabilities"], split.fit.pixels
    on_cpu = open_session(cpu, outputs)

    def read(title: str, *inputs: Pixels, session: Any = on_cpu) -> Evidence:
        signals, probabilities = run_all(session, *inputs, title=title)
        return Evidence(signals, probabilities[:, 0].argmax(1))

    log.info("reading the signals of %d images, and of harmless copies", len(pixels))
    random, clean = np.random.default_rng(plan.seed), read("the clean images", *split.fit.inputs)
    copies = np.concatenate([degraded(pixels, random), confusing(pixels[::2], random)])
    harmless = np.concatenate([clean.signals, read("harmless copies", *inputs_of(copies, plan.second_input)).signals])
    if split.harmless:
        log.info("adding %d false alarms to the fit", len(split.harmless))
        alarms = read("false alarms", *split.harmless.inputs).signals
        harmless = np.concatenate([harmless, *[alarms] * FALSE_ALARM_WEIGHT])
    if (right := clean.labels == split.truth).sum() < FEWEST_FOOLED:
        raise DataError(
            f"the sentinel is right on only {right.sum()} of {len(pixels)} images, and the flag needs "
            f"{FEWEST_FOOLED}; check that the class folders match what it was trained on"
        )
    if plan.sentinel.checkpoint is None:
        if split.harmless:
            raise DataError(
                "--reviewed needs a flag that is fitted, and an ONNX file gives no gradients to fit it with"
            )
        return _adopted(harmless)

    from steadygaze_training.export.fitting import attacked_images, fitted_weights

    examples: dict[str, list[Floats]] = {}
    shifts: dict[type, list[Floats]] = {}
    for made in attacked_images(plan, pixels[right], split.truth[right]):
        for session in [on_cpu, open_session(cuda, outputs)] if made.faint else [on_cpu]:
            found = read(str(made.attack), *inputs_of(made.pixels, plan.second_input), session=session)
            fooling = found.signals[found.labels != made.truth]
            examples.setdefault(str(made.attack), []).append(fooling)
            shifts.setdefault(type(made.attack), []).append(
                found.signals[(found.labels != made.truth) & (made.truth >= 0), SHIFT]
            )
    families = [joined for parts in shifts.values() if len(joined := np.concatenate(parts))]
    if sum(map(len, families)) < FEWEST_FOOLED:
        log.warning("hardly any attack fools the sentinel, so the flag keeps the weights that were fitted for imagenet")
        return _adopted(harmless)
    attacked = np.concatenate([part for parts in examples.values() for part in parts])
    # As in the FPAS+ANL paper, the threshold between the kinds is the mean of its Eq. 1. Each family counts once.
    threshold = float(np.mean([family.mean() for family in families]))
    return Detector(fitted_weights(harmless, attacked), threshold, list(examples))
