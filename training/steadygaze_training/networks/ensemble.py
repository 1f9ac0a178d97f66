"""The ensemble of members, the adversarially trained networks that give the label."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from steadygaze_training.networks.base import BaseNetwork, Look


class Ensemble(nn.Module):
    """Averages the members' logits and Grad-CAM maps, weighted by `votes`. Their feature maps must be the same size."""

    def __init__(self, members: Sequence[BaseNetwork], votes: Sequence[float]) -> None:
        super().__init__()
        self.registered = nn.ModuleList(members)
        self.shares = [vote / sum(votes) for vote in votes]

    @property
    def members(self) -> list[BaseNetwork]:
        return [member for member in self.registered if isinstance(member, BaseNetwork)]

    def look(self, images: Tensor) -> Look:
        looks = [member.look(images) for member in self.members]
        logits = self.vote([look.logits for look in looks])
        return Look(logits, lambda classes: self.vote([look.class_map(classes) for look in looks]))

    def forward(self, images: Tensor) -> Tensor:
        return self.vote([member(images) for member in self.members])

    def vote(self, opinions: list[Tensor]) -> Tensor:
        return torch.stack([share * one for share, one in zip(self.shares, opinions, strict=True)]).sum(0)
