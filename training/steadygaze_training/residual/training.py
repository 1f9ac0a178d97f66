"""Train the residual network. Each step is seeded by its number, so a stopped run resumes exactly."""

import logging
import math
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from tqdm import trange

from steadygaze_training.atomic_write import write_whole
from steadygaze_training.batches import to_images
from steadygaze_training.defence.residual import ResidualNetwork
from steadygaze_training.devices import accelerated, fast_precision, torch_device
from steadygaze_training.residual.bank import Entry
from steadygaze_training.residual.examples import make_lookalike, make_pair
from steadygaze_training.residual.scenes import Scenes

PAIRS, LOOKALIKES = 18, 12
HARMLESS_WEIGHT = 2.0
"""The flag works at low false-alarm rates, so a false alarm costs more than a miss."""
HARD_FAMILIES = ("transfer", "grey")
"""These are drawn twice as often."""
LEARNING_RATE = 4e-3
WARM_UP = 0.03
SAVE_EVERY = 500

log = logging.getLogger(__name__)


def _as_matrix(kernel: Tensor) -> Tensor:
    """A view, because the kernels are stored channels last."""
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)


def train_residual(scenes: Scenes, bank: Sequence[Entry], state: Path, *, steps: int, seed: int) -> ResidualNetwork:
    """`state` is the file in which the run keeps its progress."""
    torch.manual_seed(seed)
    network, device, done, losses = accelerated(ResidualNetwork()), torch_device(), 0, []
    # Muon learns convolutions much faster than Adam does, but takes only matrices. These share the kernels' memory.
    kernels = [layer.weight for layer in network.layers[:-1] if isinstance(layer, nn.Conv2d)]
    matrices = [_as_matrix(kernel.data) for kernel in kernels]
    others = [parameter for parameter in network.parameters() if not any(parameter is kernel for kernel in kernels)]
    optimisers = [
        torch.optim.Muon(matrices, weight_decay=0.03, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, weight_decay=0),
    ]
    if state.exists():
        stored = torch.load(state, device, weights_only=True)
        network.load_state_dict(stored["network"])
        for optimiser, its_state in zip(optimisers, stored["optimisers"], strict=True):
            optimiser.load_state_dict(its_state)
        done = stored["done"]
    truth = torch.tensor([0.0, 1.0] * PAIRS + [0.0] * LOOKALIKES, device=device)
    weights = torch.where(truth > 0, 1, HARMLESS_WEIGHT)
    bank = [*bank, *(entry for entry in bank if entry.family in HARD_FAMILIES)]
    for step in trange(done, steps, desc="training", initial=done, total=steps, disable=None):
        random = np.random.default_rng([seed, step])
        pairs = [piece for _ in range(PAIRS) for piece in make_pair(scenes, bank, random)]
        pixels = np.stack([*pairs, *(make_lookalike(scenes, random) for _ in range(LOOKALIKES))])
        residual = network.residual(to_images(pixels).to(device))
        with fast_precision(device):
            logits = network.layers(residual)
        loss = binary_cross_entropy_with_logits(logits.float().mean((1, 2, 3)), truth, weights)
        share = min((step + 1) / (WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2)
        network.zero_grad()
        loss.backward()
        for matrix, kernel in zip(matrices, kernels, strict=True):
            assert kernel.grad is not None
            matrix.grad = _as_matrix(kernel.grad)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * share
            optimiser.step()
        losses.append(loss.item())
        if (step + 1) % SAVE_EVERY == 0:
            states = [optimiser.state_dict() for optimiser in optimisers]
            progress = {"network": network.state_dict(), "optimisers": states, "done": step + 1}
            torch.save(progress, content := BytesIO())
            write_whole(state, content.getvalue())
            log.info("step %d of %d: loss %.3f", step + 1, steps, np.mean(losses[-SAVE_EVERY:]))
    return network.eval().requires_grad_(False)
