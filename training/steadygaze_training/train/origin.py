"""The model that a run starts from (`train --from`). It gives the first weights, and labels the unlabelled photos."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch

from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.offline import checked_runner, read_all
from steadygaze.defaults import BUILT_IN
from steadygaze.errors import ParameterError
from steadygaze.imaging.decode import Pixels
from steadygaze.imaging.framing import inputs_of
from steadygaze.manifest import MANIFEST_FILE, InputRule
from steadygaze.runtime.runners import Floats
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.graphs.running import noise
from steadygaze_training.importing.opening import open_source
from steadygaze_training.importing.preprocessing import Preprocessing
from steadygaze_training.importing.source import Source
from steadygaze_training.networks.base import BaseNetwork, Network
from steadygaze_training.networks.convnet import ConvNet
from steadygaze_training.networks.grafted import Grafted
from steadygaze_training.networks.imported import Imported
from steadygaze_training.train.recipe import MemberNetwork, Recipe

log = logging.getLogger(__name__)


def _trainable(checkpoint: Checkpoint) -> MemberNetwork | None:
    """Its architecture with neither module, if they can be added to it."""
    architecture = checkpoint.description.architecture
    if isinstance(architecture, Imported):
        return Grafted(source=architecture, size=checkpoint.description.input.size) if architecture.layer else None
    return None if isinstance(architecture, ConvNet) else architecture.model_copy(update={"fpas": False, "anl": False})


def take_weights(network: Network, donor: BaseNetwork, *, head: bool) -> None:
    """Copy each tensor that the two have in common. They may differ in their modules, and in their classes."""

    def plain(name: str) -> str:
        return name.replace(".original.", ".").removeprefix("backbone.foreign.")

    given = {plain(name): tensor for name, tensor in donor.state_dict().items() if head or name[:5] != "head."}
    with torch.no_grad():
        for name, tensor in network.state_dict().items():
            if (same := given.get(plain(name))) is not None and same.shape == tensor.shape:
                tensor.copy_(same)


def _served_logits(bundle: Bundle, pixels: Pixels) -> Floats:
    reading = read_all(checked_runner(bundle, "cpu"), *inputs_of(pixels, bundle.manifest.second_input))
    return np.log(reading.probabilities.clip(1e-30))


@dataclass(frozen=True)
class Origin:
    name: str
    labels: list[str]
    input: InputRule
    logits: Callable[[Pixels], Floats]
    members: Sequence[Checkpoint]
    """What the members start from, in turn. It is empty if the model cannot be trained."""
    sentinel: Checkpoint | None
    trained_on: set[str] = field(default_factory=set)

    @classmethod
    def open(cls, source: Source) -> Self:
        if source.name not in BUILT_IN and not Path(source.name, MANIFEST_FILE).is_file():
            model = open_source(source)
            own = model.checkpoint if model.checkpoint and _trainable(model.checkpoint) else None
            name, members = Path(source.name).name, [own] if own else []
            return cls(name, model.labels, model.input, lambda pixels: model.graph.logits(pixels), members, own)
        if source.weights or source.labels or source.given != Preprocessing():
            raise ParameterError(f"{source.name} is a bundle, which has its own weights, labels and preprocessing")
        bundle = Bundle.open(source.name)
        manifest = bundle.manifest
        stored = [Checkpoint.stored_in(bundle, one) for one in manifest.members or [manifest.sentinel] if one.file]
        sentinel = Checkpoint.stored_in(bundle, manifest.sentinel) if manifest.sentinel.file else None
        return cls(
            f"the bundle {bundle.name} ({bundle.version})",
            manifest.labels,
            manifest.input,
            partial(_served_logits, bundle),
            [one for one in stored if _trainable(one) == _trainable(stored[0]) is not None],
            sentinel,
            bundle.trained_on(),
        )

    @property
    def digest(self) -> str:
        """Tells this model from another, for a run that resumes."""
        weights = [one.digest for one in self.members] or self.logits(noise(2, self.input.size)).round(1).tolist()
        return hashlib.sha256(repr((self.labels, weights)).encode()).hexdigest()

    def adapted(self, recipe: Recipe) -> Recipe:
        """The recipe with this model's architecture and input. A trained bundle leaves it its own sentinel."""
        if not self.members:
            log.warning(
                "%s gives no weights that can be trained, so the recipe's own networks learn from it", self.name
            )
            return recipe
        first = self.members[0]
        changes: dict[str, object] = {"input": first.description.input}
        for name in ["members", "sentinel"] if self.sentinel and self.sentinel.digest == first.digest else ["members"]:
            changes[name] = getattr(recipe, name).model_copy(update={"network": _trainable(first)})
        return recipe.model_copy(update=changes)

    def start_for(self, architecture: object, place: int | None) -> Checkpoint | None:
        """For the member at that place in the lineup, or with None for the sentinel."""
        offered = [self.sentinel] if place is None else self.members[: place + 1]
        return next((one for one in reversed(offered) if one and _trainable(one) == architecture), None)
