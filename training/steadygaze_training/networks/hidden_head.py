"""A network that ends as AlexNet and VGG do: its flattened feature map goes through two hidden layers."""

from torch import Tensor, nn

from steadygaze_training.networks.base import Colour, Network


class HiddenHeadNetwork(Network):
    def __init__(
        self, backbone: nn.Module, neck: nn.Module, layers: list[nn.Linear], *, mean: Colour, std: Colour
    ) -> None:
        first, second, head = layers
        super().__init__(backbone, neck, head, mean=mean, std=std)
        self.first, self.second = first, second

    def embed(self, features: Tensor) -> Tensor:
        hidden: Tensor = self.second(self.first(features.flatten(1)).relu())
        return hidden.relu()
