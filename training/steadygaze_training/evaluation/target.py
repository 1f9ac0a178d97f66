"""The target of an evaluation: a bundle's exported graph and calibrated flag, run as the service runs them."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.offline import checked_runner, read_all
from steadygaze.defaults import DeviceChoice
from steadygaze.errors import NoGradientsError
from steadygaze.imaging.convert import as_file
from steadygaze.imaging.decode import Pixels, decode
from steadygaze.imaging.framing import inputs_of
from steadygaze.inference.verdict import Judge
from steadygaze.manifest import Arrival, Sureness
from steadygaze.runtime.devices import open_on
from steadygaze.runtime.runners import Floats, open_runner
from steadygaze.sureness import TINY, excess_gain, least_sure
from steadygaze_training.attacks.base import Model
from steadygaze_training.batches import Classes, to_pixels
from steadygaze_training.defence.loading import load_defence, load_members
from steadygaze_training.defence.model import Defence
from steadygaze_training.defence.squeezers import reframed
from steadygaze_training.devices import accelerated
from steadygaze_training.evaluation.resizing import border_for
from steadygaze_training.networks.ensemble import margin

Mask = NDArray[np.bool_]
AGREEMENT_WEIGHT = 5
"""Brings an entropy to about the scale of a logit."""


class ServedResults(NamedTuple):
    """What the service would answer. Each array has one entry for each image."""

    label: Classes
    unflagged_label: Classes
    """The label that the image would get if it were not flagged."""
    sentinel: Classes
    flagged: Mask
    kind: NDArray[np.str_]
    p_value: Floats
    score: Floats
    squeezing: Floats
    """Feature squeezing's score (Xu et al.): the largest L1 change in the sentinel's probabilities between views.

    Each of the smoothed and squeezed views is compared with the raw one.
    """
    heatmap: Floats
    lead: Floats
    agreement: Floats
    """`lead` and `agreement` are the measures of sureness."""


class Target:
    def __init__(self, bundle: Bundle, device: DeviceChoice, false_alarm_rate: float | None = None) -> None:
        false_alarm_rate = false_alarm_rate or bundle.manifest.flag.false_alarm_rate
        self.bundle, self.false_alarm_rate = bundle, false_alarm_rate
        self.device, self.runner = open_on(device, lambda one: (one, checked_runner(bundle, one, open_runner)))
        self._judge = Judge(bundle, self.device)
        self.no_gradients: NoGradientsError | None = None
        try:
            self._defence = accelerated(load_defence(bundle, self.device))
        except NoGradientsError as error:
            self.no_gradients = error
        alarms: dict[Arrival, float] = {}
        for arrival in bundle.calibration.counts:
            self._judge.check_rate(false_alarm_rate, arrival)
            alarms[arrival] = self._judge.threshold(false_alarm_rate, arrival)
        manifest = bundle.manifest
        # A border would change what members with a rule of their own see, and some rules crop no border away.
        can_frame = manifest.second_input is None and border_for(manifest.input) is not None
        self.laxest: Arrival = max(alarms, key=alarms.__getitem__) if can_frame else "native"
        """The calibration, `native` or `photo`, with the higher threshold, which is the one an attacker would pick."""
        self._alarm = self._judge.threshold(false_alarm_rate, self.laxest)

    @property
    def defence(self) -> Defence:
        """The same networks as the graph's, in PyTorch, so that attacks can take gradients."""
        if self.no_gradients:
            raise self.no_gradients
        return self._defence

    @cached_property
    def answer_logits(self) -> Model:
        """The networks that decide, in PyTorch. Those of `protect --robust` need no gradients from the sentinel."""
        if not self.no_gradients or (members := load_members(self.bundle)) is None:
            return self.defence.answer_logits
        network, rule = accelerated(members), self.bundle.manifest.second_input
        return lambda images: network(reframed(images, rule))

    def inputs(self, squares: Pixels) -> tuple[Pixels, ...]:
        return inputs_of(squares, self.bundle.manifest.second_input)

    def receive(self, uploads: Pixels) -> tuple[tuple[Pixels, ...], list[Arrival]]:
        """Encode each image as a file and decode it as the service does. Return the inputs, and each calibration."""
        manifest = self.bundle.manifest
        pictures = [decode(as_file(upload), manifest.input, manifest.second_input) for upload in uploads]
        inputs = zip(*(picture.inputs for picture in pictures), strict=True)
        return tuple(map(np.stack, inputs)), [picture.arrival for picture in pictures]

    def answer(self, inputs: tuple[Pixels, ...], arrivals: Iterable[Arrival]) -> ServedResults:
        reading = read_all(self.runner, *inputs)
        rate, views = self.false_alarm_rate, reading.view_probabilities
        flags = [self._judge.flag(reading.row(index), arrival, rate) for index, arrival in enumerate(arrivals)]
        decided = [self._judge.decided(reading.row(index), flag) for index, flag in enumerate(flags)]
        lead, agreement = np.array([self._judge.sureness(one) for one in decided], np.float32).T
        return ServedResults(
            label=np.array([one.probabilities.argmax() for one in decided]),
            unflagged_label=reading.probabilities.argmax(1),
            sentinel=views[:, 0].argmax(1),
            flagged=np.array([flag.flagged for flag in flags]),
            kind=np.array([flag.kind for flag in flags]),
            p_value=np.array([flag.p_value for flag in flags], np.float32),
            score=np.nan_to_num(reading.score, nan=1e30),
            squeezing=np.abs(views[:, 1:] - views[:, :1]).sum(2).max(1),
            heatmap=np.stack([one.heatmap for one in decided]),
            lead=lead,
            agreement=agreement,
        )

    def least_sure(self, unsure_rate: float) -> Sureness | None:
        calibration = (self.bundle.calibration.sureness or {}).get(self.device)
        return least_sure(calibration, unsure_rate) if calibration else None

    def logits(self, images: Tensor) -> Tensor:
        """The graph's log-probabilities, which is all that a black-box attacker can see. They have no gradient."""
        return self.logits_and_alarm(images)[:, :-1]

    def sentinel_logits(self, images: Tensor) -> Tensor:
        """Like `logits`, for the sentinel's raw view."""
        probabilities = read_all(self.runner, *self.inputs(to_pixels(images))).view_probabilities[:, 0]
        return torch.from_numpy(np.log(probabilities.clip(1e-30))).to(images)

    def logits_and_alarm(self, images: Tensor) -> Tensor:
        """The graph's log-probabilities, plus a last column: the flag's score minus the `laxest` threshold."""
        if not len(images):
            return images.new_zeros(0, len(self.bundle.manifest.labels) + 1)
        reading = read_all(self.runner, *self.inputs(to_pixels(images)))
        columns = np.column_stack([np.log(reading.probabilities.clip(1e-30)), reading.score - self._alarm])
        return torch.from_numpy(columns).to(images)

    def differentiable(self, images: Tensor) -> Tensor:
        """Like `logits_and_alarm`, but computed in PyTorch, so that it has a gradient."""
        analysis = self.defence.analyse(images)
        return torch.column_stack([analysis.logits, self.defence.detector(analysis.signals) - self._alarm])

    def aimed_at(self, least: Sureness) -> tuple[Model, Model]:
        """`differentiable` and `logits_and_alarm`, with an alarm that also sounds for an answer that is unsure."""
        lead_per_gain = self.bundle.manifest.lead_per_gain or 0

        def columns(logits: Tensor, views: Tensor, score: Tensor, gain: Tensor) -> Tensor:
            mean = (logits.softmax(1) + views.sum(1)) / (1 + views.shape[1])
            doubt = AGREEMENT_WEIGHT * (least.agreement - (mean * (mean + TINY).log()).sum(1))
            short = least.lead + lead_per_gain * excess_gain(gain) - margin(logits)
            return torch.column_stack([logits, torch.stack([score - self._alarm, doubt, short]).amax(0)])

        def differentiable(images: Tensor) -> Tensor:
            found, defence = self.defence.analyse(images), self.defence
            return columns(
                found.logits, found.view_logits.softmax(2), defence.detector(found.signals), defence.gain(images)
            )

        def served(images: Tensor) -> Tensor:
            read = read_all(self.runner, *self.inputs(to_pixels(images)))
            outputs = np.log(read.probabilities.clip(TINY)), read.view_probabilities, read.score, read.gain
            return columns(*(torch.from_numpy(one).to(images) for one in outputs))

        return differentiable, served
