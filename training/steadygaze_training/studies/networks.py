"""The networks that a study compares: a bundle's own, or ones that a recipe trains on demand."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from steadygaze.bundles.bundle import Bundle
from steadygaze.errors import ParameterError
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.devices import accelerated
from steadygaze_training.networks.base import Network
from steadygaze_training.networks.ensemble import Ensemble
from steadygaze_training.train.context import TrainingContext
from steadygaze_training.train.recipe import Role
from steadygaze_training.train.stages import train_lineup, train_undefended

PLAIN, WITH_FPAS, WITH_ANL = (Role(module=module) for module in ("plain", "fpas", "anl"))


class Networks(Protocol):
    description: str

    @property
    def undefended(self) -> Network: ...

    def lineup(self, *roles: Role) -> Ensemble | None:
        """An ensemble with one member for each of `roles`, or None if any of them is not available."""


class Stored:
    """Existing networks: a bundle's sentinel and members, unfactorised and in fp32, and the `plain` checkpoints.

    A plain network is adversarially trained, but has neither FPAS nor ANL.
    """

    def __init__(self, bundle: Bundle, plain: Sequence[Checkpoint]) -> None:
        manifest = bundle.manifest
        if any((one.description.labels, one.description.input) != (manifest.labels, manifest.input) for one in plain):
            raise ParameterError("a --plain network has other labels or another input size than the bundle")
        sentinel, *members = Checkpoint.all_in(bundle)
        self.undefended = accelerated(sentinel.own_network)
        self._by_role: dict[Role, list[Network]] = {}
        for checkpoint in (*members, *plain):
            shape = checkpoint.description.architecture
            role = WITH_FPAS if getattr(shape, "fpas", False) else WITH_ANL if getattr(shape, "anl", False) else PLAIN
            self._by_role.setdefault(role, []).append(accelerated(checkpoint.own_network))
        shapes = ", ".join(str(one.description.architecture) for one in (sentinel, *members, *plain))
        self.description = f"Stored, with equal votes: {shapes}"

    def lineup(self, *roles: Role) -> Ensemble | None:
        spare = {role: iter(networks) for role, networks in self._by_role.items()}
        members = [network for role in roles if (network := next(spare.get(role, iter(())), None))]
        return Ensemble(members, [1.0] * len(members)) if len(members) == len(roles) else None


class Trained:
    """Networks that are trained on demand from a recipe, all with the same data, schedule and seed."""

    def __init__(self, context: TrainingContext, labels: list[str]) -> None:
        self._order = [context.index.labels.index(label) for label in labels]
        self._context, plan = context, context.recipe.members
        clean = f"{plan.pretraining.epochs} epochs clean and " if plan.pretraining else ""
        self.description = (
            f"{plan.network}, trained on {len(context.index.training):,} images for {clean}{plan.epochs} adversarial, "
            f"with {context.recipe.adversary.steps} attack steps and seed {context.seed}"
        )

    @cached_property
    def undefended(self) -> Network:
        return self._in_order(train_undefended(self._context, "undefended", on_views=False))

    def lineup(self, *roles: Role) -> Ensemble | None:
        members, votes = train_lineup(self._context, roles)
        return Ensemble([*map(self._in_order, members)], votes)

    def _in_order(self, checkpoint: Checkpoint) -> Network:
        """Reorder the head's classes to match the bundle. Training sorts them by name, and a bundle may not."""
        head = checkpoint.own_network.head
        head.load_state_dict({name: rows[self._order] for name, rows in head.state_dict().items()})
        return checkpoint.own_network
