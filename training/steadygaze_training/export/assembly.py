"""Link a plan's networks into the bundle's fp32 graph."""

import logging
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import onnx
import onnx_ir as ir
from safetensors import SafetensorError
from safetensors.numpy import load

from steadygaze.errors import BundleError, ParameterError
from steadygaze.imaging.decode import Pixels
from steadygaze.imaging.framing import inputs_of
from steadygaze.manifest import InputRule
from steadygaze.runtime.runners import INPUTS
from steadygaze_training.export.detector import reference_weights
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.graphs.linking import link
from steadygaze_training.graphs.network import NetworkGraph
from steadygaze_training.graphs.shell import (
    PURIFIED,
    SENTINEL,
    Design,
    Weights,
    member_name,
    purified_size,
    reduction_matrix,
)

TRIAL_IMAGES = 48
GOOD_AGREEMENT, WORTH_ENLARGING = 0.7, 0.15

log = logging.getLogger(__name__)


class Assembly:
    """`pixels` are some ordinary images, which show whether the sentinel copes with the purified view's size."""

    def __init__(self, plan: ExportPlan, pixels: Pixels, clear_lead: float | None = None) -> None:
        size, second = plan.sentinel.input.size, plan.second_input
        self._plan, self.clear_lead = plan, clear_lead
        self._design = Design(
            size, tuple(plan.votes), plan.view, plan.stretch, second.size if second else None, clear_lead
        )
        self.purified_size, self.enlarges = purified_size(size), False
        self._networks = {SENTINEL: plan.sentinel.graph}
        self._networks |= {member_name(index): member.graph for index, member in enumerate(plan.members)}
        if self.purified_size < size:
            self._networks[PURIFIED] = self._for_purified_view(pixels[:TRIAL_IMAGES])
        faults = [fault for network in self._networks.values() if (fault := network.why_no_map())]
        self.maps = not faults
        if faults:
            log.warning("the bundle will have no heatmaps: no true Grad-CAM can be derived, because %s", faults[0])
        elif len({member.graph.grid for member in plan.members}) > 1:
            raise BundleError("the members' last feature maps differ in size, so their heatmaps cannot be added")

    def _for_purified_view(self, pixels: Pixels) -> NetworkGraph:
        """At the view's own size the network needs a third of the time, so it is enlarged only if it must be."""
        sentinel, side = self._plan.sentinel, self.purified_size
        enlarging = sentinel.graph.enlarging(side)
        try:
            direct = sentinel.graph_at(side)
        except ParameterError:
            direct = None
        if direct and (direct.why_no_map() is None or sentinel.graph.why_no_map()):
            labels = sentinel.graph.logits(pixels).argmax(1)
            small = inputs_of(pixels, InputRule(size=side, resize="bilinear_squash"))[1]
            agreement = np.mean(direct.logits(small).argmax(1) == labels)
            if agreement >= GOOD_AGREEMENT:
                return direct
            if np.mean(enlarging.logits(small).argmax(1) == labels) < agreement + WORTH_ENLARGING:
                return direct
        log.info("the network needs its own size, so the purified view is enlarged, and costs a whole pass")
        self.enlarges = True
        return enlarging

    @cached_property
    def _shell(self) -> ir.Model:
        if shipped := self._design.shipped:
            return ir.load(shipped)
        from steadygaze_training.tracing.shell import trace_shell

        return trace_shell(self._design)

    def _weights(self) -> Weights:
        unusable = BundleError(f"{self._plan.residual} is not the output of `steadygaze residual`")
        try:
            residual = load(self._plan.residual.read_bytes())
        except SafetensorError as error:
            raise unusable from error
        weights = {f"residual.{name}": one for name, one in residual.items()}
        weights |= {f"detector.{name}": one for name, one in reference_weights().items()}
        weights["purifier.reduction"] = reduction_matrix(self._design.size, self.purified_size)
        if {value.name for value in self._shell.graph.inputs} - {*INPUTS, *weights}:
            raise unusable
        return weights

    def graph(self, replaced: Mapping[str, NetworkGraph] = {}) -> onnx.ModelProto:
        """Its detector has the reference weights. `replaced` gives other graphs for some of the networks."""
        return link(self._shell.clone(), self._design, {**self._networks, **replaced}, self._weights(), maps=self.maps)
