"""Low-rank factorisation: nearly halve the members' multiplications on the CPU, by splitting 3×3 convolutions.

Each becomes a 3×1 convolution followed by a 1×3. The kernel is reshaped to a matrix that maps a column of inputs to a
row of outputs. That matrix is weighted by the inputs' second moments and by how sensitive the network's output is to
the layer, and its truncated singular value decomposition gives the 3×1 half. The 1×3 half is then fitted by least
squares to the original's output, which also corrects for the error of the layers before it.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import unfold

from steadygaze.imaging.decode import Pixels
from steadygaze_training.attacks.base import Budget, craft
from steadygaze_training.attacks.gradient import FGSM
from steadygaze_training.batches import batch_size, in_batches, to_images, to_pixels
from steadygaze_training.data.harmless import degraded
from steadygaze_training.defence.squeezers import VIEWS, stretch
from steadygaze_training.devices import accelerated
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.graphs.network import NetworkGraph
from steadygaze_training.graphs.shell import Weights, member_name
from steadygaze_training.networks.base import Network
from steadygaze_training.networks.ensemble import Ensemble
from steadygaze_training.networks.factors import FactorisedConv, factors_of
from steadygaze_training.networks.wide_resnet import ResidualBlock
from steadygaze_training.tracing.networks import trace_network

KEPT_SHARE = 0.52
"""The fraction of the multiplications to keep, in the convolutions that can be split."""
RANK_STEP = 16
"""Ranks are multiples of this, because the int8 kernels work on 16 channels at a time."""
MAP_WEIGHT = 1 / 40
"""The weight of an error in one cell of the heatmap, relative to an error in one logit."""


@dataclass(frozen=True)
class Spectrum:
    directions: Tensor
    """The candidate 3×1 kernels, the most useful first."""
    gains: Tensor
    """How much of the squared error in the network's output each direction removes."""
    rank_cost: int
    full_cost: int

    def rank(self, price: float) -> int | None:
        """The best rank if one multiplication costs `price` in squared error, or None if splitting saves little."""
        worthwhile = int((self.gains > price * self.rank_cost).sum())
        rank = max(1, round(worthwhile / RANK_STEP)) * RANK_STEP
        return rank if rank * self.rank_cost < 0.8 * self.full_cost else None

    def cost(self, price: float) -> int:
        rank = self.rank(price)
        return self.full_cost if rank is None else rank * self.rank_cost


def _rows(features: Tensor, like: nn.Conv2d | None = None) -> Tensor:
    """One row for each spatial position: its channels, or the patch that the convolution `like` sees there."""
    if like is not None:
        features = unfold(features, like.kernel_size, padding=like.padding, stride=like.stride)  # type: ignore[arg-type]
    return features.flatten(2).transpose(1, 2).flatten(0, 1)


def _roots(moments: Tensor) -> tuple[Tensor, Tensor]:
    """The square root of a matrix of second moments, and that root's inverse."""
    values, vectors = torch.linalg.eigh(moments.double())
    values = (values.clamp_min(0) + 1e-4 * values.mean() + 1e-30).sqrt()
    return vectors * values @ vectors.T, vectors / values @ vectors.T


def _spectra(network: Network, images: Tensor) -> dict[nn.Conv2d, Spectrum]:
    layers = [
        layer
        for block in network.backbone.children()
        if isinstance(block, ResidualBlock)
        for layer in block.residual
        if isinstance(layer, nn.Conv2d) and layer.in_channels > RANK_STEP
    ]
    if not layers:
        return {}
    passed: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    hooks = [
        layer.register_forward_hook(lambda layer, inputs, output: passed.update({layer: (inputs[0], output)}))
        for layer in layers
    ]
    inputs, gradients = ({layer: images.new_zeros(()) for layer in layers} for _ in range(2))
    for batch in images.split(batch_size(images)):
        features = network.features(batch.clone().requires_grad_())
        logits = network.logits(features)
        heatmap = network.class_map(features, logits.argmax(1))
        probe = (logits * torch.randn_like(logits)).sum() + MAP_WEIGHT * (heatmap * torch.randn_like(heatmap)).sum()
        for layer, gradient in zip(
            layers, torch.autograd.grad(probe, [passed[layer][1] for layer in layers]), strict=True
        ):
            columns = _rows(unfold(passed[layer][0].detach(), (3, 1), padding=(1, 0), stride=(layer.stride[0], 1)))
            rows = _rows(unfold(gradient.flip(3), (1, 3), padding=(0, 1)))
            inputs[layer] = inputs[layer] + columns.T @ columns / len(columns)
            gradients[layer] = gradients[layer] + rows.T @ rows
    for hook in hooks:
        hook.remove()
    spectra = {}
    for layer in layers:
        (colour, whiten), (emphasis, _) = _roots(inputs[layer]), _roots(gradients[layer])
        kernel = layer.weight.permute(0, 3, 1, 2).flatten(0, 1).flatten(1).double()
        _, values, right = torch.linalg.svd(emphasis @ kernel @ colour, full_matrices=False)
        places = passed[layer][1][0, 0].numel()
        rank_cost = 3 * places * (layer.stride[0] * layer.in_channels + layer.out_channels)
        directions = (right @ whiten).float().view(-1, layer.in_channels, 3, 1)
        spectra[layer] = Spectrum(directions, values.square(), rank_cost, places * layer.weight.numel())
    return spectra


def _fit(layer: nn.Conv2d, directions: Tensor, inputs: list[Tensor], targets: list[Tensor]) -> FactorisedConv:
    """Fit a pair with these 3×1 kernels to `targets` by least squares. Its weights are rounded to fp16."""
    pair = FactorisedConv(layer, len(directions))
    pair.vertical.weight.copy_(directions)
    # The channels share one int8 range, so each is scaled to fill it.
    peaks = torch.stack([pair.vertical(batch).abs().amax((0, 2, 3)) for batch in inputs]).amax(0)
    pair.vertical.weight.copy_((directions / peaks.clamp_min(1e-3).view(-1, 1, 1, 1)).half())
    moments = products = directions.new_zeros((), dtype=torch.float64)
    for batch, target in zip(inputs, targets, strict=True):
        rows = nn.functional.pad(_rows(pair.vertical(batch), pair.horizontal), (0, 1), value=1.0)
        moments, products = moments + (rows.T @ rows).double(), products + (rows.T @ _rows(target)).double()
    solution = torch.linalg.solve(moments + torch.diag(1e-5 * moments.diag() + 1e-9), products).half()
    pair.horizontal.load_state_dict(
        {"weight": solution[:-1].T.reshape(pair.horizontal.weight.shape), "bias": solution[-1]}
    )
    return pair


def _measured(spectrum: Spectrum, network: Network, layer: nn.Conv2d, images: Tensor) -> Spectrum:
    """Rescale the gains to match the error that is measured when only this layer is split.

    The estimate from `_spectra` treats errors at neighbouring positions as independent, and so underestimates the error
    of the early layers.
    """
    rank = max(1, int(KEPT_SHARE * spectrum.full_cost / spectrum.rank_cost))
    exact = network(images)
    with layer.register_forward_hook(
        lambda _, inputs, output: _fit(layer, spectrum.directions[:rank], [inputs[0]], [output])(inputs[0])
    ):
        error = (network(images) - exact).var(1).mean()
    return replace(spectrum, gains=spectrum.gains * error / spectrum.gains[rank:].sum().clamp_min(1e-30))


def factorise(network: Network, images: Tensor) -> Network:
    """A copy of `network` with about half the multiplications, and nearly the same outputs on images like `images`."""
    spectra = _spectra(network, images[:: max(1, len(images) // 200)])
    sample = images[:: max(1, len(images) // 100)]
    spectra = {layer: _measured(spectrum, network, layer, sample) for layer, spectrum in spectra.items()}
    allowed = KEPT_SHARE * sum(spectrum.full_cost for spectrum in spectra.values())
    prices = torch.logspace(-20, 10, 1500).tolist()
    price = next((p for p in prices if sum(one.cost(p) for one in spectra.values()) <= allowed), prices[0])
    light = copy.deepcopy(network)
    if not spectra:
        return light

    def each(step: Callable[[Tensor], Tensor], batches: list[Tensor]) -> list[Tensor]:
        return [step(batch) for batch in batches]

    exact = rough = list(((images - network.mean) / network.std).split(batch_size(images)))
    for original, block in zip(network.backbone.children(), light.backbone.children(), strict=True):
        wanted = each(original, exact)
        if isinstance(original, ResidualBlock) and isinstance(block, ResidualBlock):
            for place, layer in enumerate(original.residual):
                if not isinstance(layer, nn.Conv2d) or layer not in spectra or not (rank := spectra[layer].rank(price)):
                    continue
                if place == 0:
                    targets = each(layer, each(original.activate, exact))
                else:
                    targets = [
                        out - block.skip(batch, block.activate(batch)) for out, batch in zip(wanted, rough, strict=True)
                    ]
                inputs = each(block.residual[:place], each(block.activate, rough))
                block.residual[place] = _fit(layer, spectra[layer].directions[:rank], inputs, targets)
        exact, rough = wanted, each(block, rough)
    return light


def factorised_members(plan: ExportPlan, pixels: Pixels) -> tuple[dict[str, NetworkGraph], Weights]:
    """The members' graphs and their factors, which are fitted on clean, corrupted and attacked images.

    The sentinel is left whole, because the flag depends on exactly how it responds to small perturbations.
    """
    networks = [member.checkpoint.network for member in plan.members if member.checkpoint]
    members = [accelerated(network) for network in networks if isinstance(network, Network)]
    if len(members) < len(plan.members) or plan.second_input:
        return {}, {}
    torch.manual_seed(plan.seed)
    ensemble, size, device = Ensemble(members, plan.votes), pixels.shape[1], members[0].mean.device

    def seen(images: Tensor) -> Tensor:
        return VIEWS[plan.view](stretch(images) if plan.stretch else images)

    clean = to_images(pixels).to(device)
    mirrored = clean.flip(3)
    classes = in_batches(ensemble, seen(mirrored)).argmax(1)
    attacked = craft(FGSM(Budget("l2", size / 32)), lambda images: ensemble(seen(images)), mirrored, classes)
    corrupted = to_images(degraded(to_pixels(mirrored), np.random.default_rng(plan.seed))).to(device)
    light = [factorise(member, seen(torch.cat([clean, corrupted, attacked]))) for member in members]
    factors = factors_of(nn.ModuleDict({"ensemble": Ensemble(light, plan.votes)}))
    graphs = {member_name(index): trace_network(member, size) for index, member in enumerate(light)}
    return graphs, {name: tensor.numpy() for name, tensor in factors.items()}
