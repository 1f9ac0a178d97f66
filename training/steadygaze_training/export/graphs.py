"""Choose each device's ONNX graph: the fastest precision that keeps the accuracy of the fp32 graph."""

import logging
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import onnx
from numpy.typing import NDArray

from steadygaze.bundles.offline import offline_runner, read_all
from steadygaze.errors import BundleError
from steadygaze.imaging.decode import Pixels
from steadygaze.imaging.framing import inputs_of
from steadygaze.manifest import Comparison, Device, Graph, Precision
from steadygaze.runtime.runners import Runner
from steadygaze_training.data.harmless import degraded
from steadygaze_training.export.assembly import Assembly
from steadygaze_training.export.plan import ExportPlan, Split
from steadygaze_training.graphs.shell import LARGEST_SMALL_SIZE, Weights, member_name
from steadygaze_training.graphs.skipping import skipping
from steadygaze_training.precision.fp16 import to_fp16
from steadygaze_training.precision.int8_convolutions import with_int8_convolutions
from steadygaze_training.precision.int8_products import with_int8_products

MOST_ACCURACY_LOST = 0.01
FACTORISED_SAME_LABEL = 0.98
TUNING_IMAGES = 300
RANGE_IMAGES = 128
ENOUGH_COMPARED = 400

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    precision: Precision
    model: onnx.ModelProto
    factors: Weights = field(default_factory=dict)


class GraphMaker:
    """Builds and checks the graphs. Some images set the int8 ranges and the factors, and the rest test the result."""

    def __init__(self, plan: ExportPlan, split: Split, assembly: Assembly) -> None:
        tuning, self._size = min(TUNING_IMAGES, len(split.fit) // 3), plan.sentinel.input.size
        compared = tuning + np.flatnonzero(split.truth[tuning:] >= 0)
        self._plan, self._assembly, self._tuning = plan, assembly, split.fit.pixels[:tuning]
        self._inputs, self._truth = split.fit.take(compared).inputs, split.truth[compared]
        self._full = assembly.graph()
        self._reference = offline_runner(self._full.SerializeToString(), "cpu", self._size)
        self._expected: list[NDArray[np.int64]] = []
        """The fp32 graph's labels for the images, and then for each set of shifted copies that has been needed."""

    def choose(self, device: Device) -> tuple[Graph, Candidate]:
        rejected: list[Comparison] = []
        for precision, make in self._candidates(device):
            log.info("making the %s graph in %s", device, precision)
            try:
                if (candidate := make()) is None:
                    continue
                if device == "cpu" and self._assembly.clear_lead and self._assembly.maps:
                    later = [member_name(index) for index in range(1, len(self._plan.members))]
                    candidate = replace(candidate, model=skipping(candidate.model, later))
                found, fault = self._compare(candidate, device)
            except (MemoryError, OSError):
                raise
            except Exception as error:
                # The converters and ONNX Runtime raise every kind of exception for a network that they cannot take.
                log.warning("the network cannot take %s (%s)", precision, textwrap.shorten(repr(error), 200))
                continue
            summary = f"{device}, {found.form}: {found.same_label:.1%} of {found.images:,} labels are as in fp32"
            if found.accuracy is not None:
                summary += f"; accuracy {found.accuracy:.1%} against {found.pytorch_accuracy:.1%}"
            if fault:
                log.warning("%s. That %s, so a higher precision is used.", summary, fault)
                rejected.append(found)
                continue
            log.info(summary)
            factors = f"{device}-factors.safetensors" if candidate.factors else None
            return Graph(file=f"{device}.onnx", factors=factors, comparison=found, rejected=rejected), candidate
        raise BundleError(f"no {device} graph gives finite answers; these networks cannot be exported")

    def _candidates(self, device: Device) -> Iterator[tuple[Precision, Callable[[], Candidate | None]]]:
        if device == "cuda":
            yield "fp16", lambda: Candidate("fp16", to_fp16(self._full))
        else:
            plan = self._plan
            # Factorising holds a layer's output for all the tuning images in memory.
            if (
                plan.factorise
                and plan.members
                and len(self._tuning) == TUNING_IMAGES
                and self._size <= LARGEST_SMALL_SIZE
            ):
                yield "int8", self._factorised
            yield "int8", lambda: self._int8(self._full, {})
        yield "fp32", lambda: Candidate("fp32", onnx.load_from_string(self._full.SerializeToString()))

    def _int8(self, full: onnx.ModelProto, factors: Weights) -> Candidate | None:
        clean = self._tuning[:RANGE_IMAGES]
        pixels = np.concatenate([clean, degraded(clean, np.random.default_rng(self._plan.seed))])
        inputs = inputs_of(pixels, self._plan.second_input)
        model = with_int8_convolutions(with_int8_products(full, *inputs), *inputs)
        return None if model is full else Candidate("int8", model, factors)

    def _factorised(self) -> Candidate | None:
        from steadygaze_training.export.factorising import factorised_members

        graphs, factors = factorised_members(self._plan, self._tuning)
        return self._int8(self._assembly.graph(graphs), factors) if factors else None

    def _compare(self, candidate: Candidate, device: Device) -> tuple[Comparison, str | None]:
        """How the candidate did, and why it will not do, if so."""
        exact = candidate.precision == "fp32"
        runner = self._reference if exact else offline_runner(candidate.model.SerializeToString(), device, self._size)
        found: list[NDArray[np.int64]] = []
        expected = self._expected
        for inputs in zip(*map(_with_shifted_copies, self._inputs), strict=True):
            if len(expected) <= len(found):
                expected.append(_labels(self._reference, inputs, "fp32"))
            found.append(expected[len(found)] if exact else _labels(runner, inputs, candidate.precision))
            # With a hundred images, two near ties can exceed the one-point limit by chance. So while any label differs,
            # shifted copies are compared too, until there are enough images to tell chance from a real loss.
            if len(found) * len(self._truth) >= ENOUGH_COMPARED or np.array_equal(found, expected[: len(found)]):
                break
        classes, reference = np.array(found), np.array(expected[: len(found)])
        accuracy, best = (float((one == self._truth).mean()) for one in (classes, reference))
        comparison = Comparison(
            precision=candidate.precision,
            factorised=bool(candidate.factors),
            images=classes.size,
            accuracy=None if self._plan.model_labelled else accuracy,
            pytorch_accuracy=None if self._plan.model_labelled else best,
            same_label=float((classes == reference).mean()),
        )
        faults = {
            "has outputs that are not finite": (classes < 0).any(),
            "loses more than one point": best - accuracy > MOST_ACCURACY_LOST + 1e-9,
            "changes too many labels": comparison.factorised and comparison.same_label < FACTORISED_SAME_LABEL,
        }
        return comparison, next((fault for fault, present in faults.items() if present), None)


def _labels(runner: Runner, inputs: Sequence[Pixels], precision: Precision) -> NDArray[np.int64]:
    """-1 where an output is not finite."""
    reading = read_all(runner, *inputs, title=f"checking the {precision} graph")
    finite = np.all([np.isfinite(output).reshape(len(output), -1).all(1) for output in reading], axis=0)
    return np.where(finite, reading.probabilities.argmax(1), -1)


def _with_shifted_copies(pixels: Pixels) -> Iterator[Pixels]:
    size = pixels.shape[1]
    step = max(1, size // 32)
    padded = np.pad(pixels, ((0, 0), (0, step), (0, step), (0, 0)), mode="reflect")
    for top, left in product((0, step), repeat=2):
        yield np.ascontiguousarray(padded[:, top : top + size, left : left + size])
