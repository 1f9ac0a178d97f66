"""The flag's detector: a small network that turns an image's signals into one score."""

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from steadygaze_training.defence.signal_names import FUSED_SIGNALS, PIXEL_SIGNALS, RISING_SIGNALS, SMALLEST_SPREAD

HIDDEN = 16
STEPS = 1500
CLEAN_WEIGHT = 2.0
"""How much more a false alarm costs in the fit than a miss, because the flag works at low false-alarm rates."""


class Detector(nn.Module):
    """One hidden layer, because a signal's meaning depends on the others."""

    mean: Tensor
    spread: Tensor

    def __init__(self, signals: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(signals))
        self.register_buffer("spread", torch.ones(signals))
        self.layers = nn.Sequential(nn.Linear(signals, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, 1))

    def forward(self, signals: Tensor) -> Tensor:
        score: Tensor = self.layers((signals - self.mean) / self.spread)
        return score[:, 0]

    def constrain(self) -> None:
        """Called after each step of the fit."""

    def fit(self, clean: Tensor, attacked: Tensor) -> None:
        """Learn afresh to score the signals of `attacked` images above those of `clean` ones."""
        signals = torch.cat([clean, attacked])
        truth = (torch.arange(len(signals), device=signals.device) >= len(clean)).float()
        weights = torch.where(truth > 0, 1, CLEAN_WEIGHT)
        self.mean, self.spread = clean.mean(0), clean.std(0).clamp_min(SMALLEST_SPREAD)
        for layer in self.layers:
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()
        optimiser = torch.optim.Adam(self.requires_grad_().parameters(), lr=0.03, weight_decay=1 / len(signals))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
        for _ in range(STEPS):
            optimiser.zero_grad()
            binary_cross_entropy_with_logits(self(signals), truth, weights).backward()
            optimiser.step()
            schedule.step()
            self.constrain()
        self.requires_grad_(False)


class FusedDetector(Detector):
    """With a linear term beside the hidden layer, so that the score keeps ranking attacks after the layer saturates."""

    def __init__(self) -> None:
        super().__init__(len(FUSED_SIGNALS))
        self.slopes = nn.Parameter(torch.full((len(RISING_SIGNALS),), 0.1))

    def forward(self, signals: Tensor) -> Tensor:
        rising = ((signals - self.mean) / self.spread)[:, : len(RISING_SIGNALS)]
        return super().forward(signals) + (rising * self.slopes).sum(1)

    def reason_scores(self, signals: Tensor) -> Tensor:
        """(N, 2): the score with only the residual network's signals unusual, and with only the others."""
        pixels = (torch.arange(len(FUSED_SIGNALS), device=signals.device) < len(PIXEL_SIGNALS)).to(signals.dtype)
        return torch.stack([self(self.mean + kept * (signals - self.mean)) for kept in (pixels, 1 - pixels)], 1)

    def constrain(self) -> None:
        hidden, output = (layer.weight for layer in self.layers if isinstance(layer, nn.Linear))
        hidden.data[:, : len(RISING_SIGNALS)].clamp_(min=0)
        output.data.clamp_(min=0)
        self.slopes.data.clamp_(min=0.02)
