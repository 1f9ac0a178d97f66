"""ANL, the attention-based non-local block of the FPAS+ANL paper (its Eq. 8 and 9)."""

from torch import Tensor, nn


class ANL(nn.Module):
    """Self-attention between the cells of a feature map, added to that map. It starts as the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, max(1, width // 8))
        self.key = nn.Linear(width, max(1, width // 8))
        self.value = nn.Linear(width, width)
        nn.init.zeros_(self.value.weight)
        nn.init.zeros_(self.value.bias)

    def attention(self, cells: Tensor) -> Tensor:
        """The attention matrix, (N, cells, cells): the softmax of Eq. 8. Scaling by the key's width is our addition."""
        affinity: Tensor = self.query(cells) @ self.key(cells).transpose(1, 2) * self.key.out_features**-0.5
        return affinity.softmax(-1)

    def forward(self, features: Tensor) -> Tensor:
        cells = features.flatten(2).transpose(1, 2)
        context: Tensor = self.attention(cells) @ self.value(cells)
        return features + context.transpose(1, 2).reshape(-1, *features.shape[1:])
