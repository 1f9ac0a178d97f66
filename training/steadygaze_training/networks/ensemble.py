"""The ensemble of members, the adversarially trained networks that give the label."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from steadygaze_training.networks.base import BaseNetwork, Look

FADING_SHARE = 0.4
"""The later members' say fades out over this last share of the clear lead, so that the answer never jumps."""


def margin(logits: Tensor) -> Tensor:
    """How far the top class leads the next."""
    best = logits.topk(2).values
    return best[..., 0] - best[..., 1]


class Ensemble(nn.Module):
    """Averages the members' logits and Grad-CAM maps, weighted by `votes`. Their feature maps must be the same size.

    With a `clear_lead` it is a cascade: where the first member leads by that many logits, it answers alone.
    """

    def __init__(self, members: Sequence[BaseNetwork], votes: Sequence[float], clear_lead: float | None = None) -> None:
        super().__init__()
        self.registered = nn.ModuleList(members)
        self.shares, self.clear_lead = [vote / sum(votes) for vote in votes], clear_lead

    @property
    def members(self) -> list[BaseNetwork]:
        return [member for member in self.registered if isinstance(member, BaseNetwork)]

    def look(self, images: Tensor) -> Look:
        looks = [member.look(images) for member in self.members]
        join = self._joiner(looks[0].logits)
        return Look(
            join([one.logits for one in looks]), lambda classes: join([one.class_map(classes) for one in looks])
        )

    def forward(self, images: Tensor) -> Tensor:
        logits = [member(images) for member in self.members]
        return self._joiner(logits[0])(logits)

    def vote(self, opinions: list[Tensor]) -> Tensor:
        return torch.stack([share * one for share, one in zip(self.shares, opinions, strict=True)]).sum(0)

    def doubt(self, first_logits: Tensor) -> Tensor:
        """For each image, 1 if the vote decides, and 0 if the first member does."""
        assert self.clear_lead
        return ((1 - margin(first_logits) / self.clear_lead) / FADING_SHARE).clamp(0, 1)

    def _joiner(self, first_logits: Tensor) -> Callable[[list[Tensor]], Tensor]:
        if self.clear_lead is None:
            return self.vote
        doubt = self.doubt(first_logits)
        return lambda each: each[0] + doubt.view(-1, *[1] * (each[0].ndim - 1)) * (self.vote(each) - each[0])
