"""Rebuild a bundle's defence in PyTorch, for its gradients."""

from contextlib import suppress

from safetensors.torch import load

from steadygaze.bundles.bundle import Bundle
from steadygaze.errors import NoGradientsError
from steadygaze.manifest import FLAG_FILE, RESIDUAL_FILE, Device
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.defence.model import Defence, FusedDefence, ThreeViewDefence
from steadygaze_training.defence.residual import ResidualNetwork
from steadygaze_training.defence.squeezers import Purifier
from steadygaze_training.networks.ensemble import Ensemble
from steadygaze_training.networks.factors import apply_factors
from steadygaze_training.networks.foreign import ForeignNetwork
from steadygaze_training.networks.hidden_head import HiddenHeadNetwork


def load_members(bundle: Bundle) -> Ensemble | None:
    """The members alone, which can give gradients even if the sentinel does not."""
    members = bundle.manifest.members
    with suppress(NoGradientsError):
        if members:
            networks = [Checkpoint.stored_in(bundle, one).network for one in members]
            return Ensemble(networks, [one.vote for one in members], bundle.manifest.clear_lead)
    return None


def load_defence(bundle: Bundle, graph: Device = "cpu") -> Defence:
    """The networks are in fp32. They are factorised if that device's graph has them so, or attacks would miss it."""
    manifest, size = bundle.manifest, bundle.manifest.input.size
    sentinel, *members = (checkpoint.network for checkpoint in Checkpoint.all_in(bundle))
    parts = sentinel, members, [member.vote for member in manifest.members], manifest.view
    if manifest.flag.method == "fused":
        enlarges = manifest.flag.enlarges or isinstance(sentinel, HiddenHeadNetwork)
        purifier = Purifier(size, manifest.flag.purified_size or size, enlarges=enlarges)
        residual = bundle.read(RESIDUAL_FILE)
        defence: Defence = FusedDefence(
            *parts, stretches=manifest.stretch, purifier=purifier, residual=ResidualNetwork.of(residual)
        )
    else:
        defence = ThreeViewDefence(*parts, stretches=manifest.stretch)
    defence.second = manifest.second_input
    if defence.ensemble:
        defence.ensemble.clear_lead = manifest.clear_lead
    for network in (sentinel, *members):
        if isinstance(network, ForeignNetwork) and not manifest.maps:
            network.layer = None
    defence.detector.load_state_dict(load(bundle.read(FLAG_FILE)))
    if factors := manifest.graph(graph).factors:
        apply_factors(defence, load(bundle.read(factors)))
    return defence
