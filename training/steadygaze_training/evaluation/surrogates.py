"""Surrogates: separate networks for the same classes, on which transfer attacks are computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from torch import Tensor
from torch.nn.functional import interpolate

from steadygaze.errors import ParameterError
from steadygaze.imaging.folders import class_indices
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.defence.squeezers import stretch
from steadygaze_training.devices import accelerated
from steadygaze_training.importing.labels import folder_aliases
from steadygaze_training.importing.opening import open_network

SHIPPED_SURROGATES = Path(str(files(__package__) / "shipped_surrogates"))


@dataclass(frozen=True)
class Surrogate:
    """A network that takes images of any size, and gives its logits in the order of the bundle's labels."""

    name: str
    checkpoint: Checkpoint
    order: list[int]

    def __call__(self, images: Tensor) -> Tensor:
        size = self.checkpoint.description.input.size
        if size != images.shape[-1]:
            images = interpolate(images, size, mode="bilinear", antialias=True)
        logits: Tensor = self.checkpoint.network(stretch(images))
        return logits[:, self.order]


def load_surrogates(sources: Sequence[str], labels: list[str]) -> list[Surrogate]:
    """Load the checkpoints or published networks in `sources`. If it is empty, load those shipped for these labels."""
    surrogates = []
    indices = class_indices(labels, folder_aliases(labels))
    for source in sources or map(str, sorted(SHIPPED_SURROGATES.glob("*.safetensors"))):
        checkpoint = open_network(source)
        places = {indices.get(label): place for place, label in enumerate(checkpoint.description.labels)}
        missing = [label for index, label in enumerate(labels) if index not in places]
        if missing and sources:
            raise ParameterError(f"the surrogate {source} lacks {len(missing)} of the classes, such as {missing[0]!r}")
        if not missing:
            accelerated(checkpoint.network)
            name = Path(source).name.removesuffix(".safetensors")
            surrogates.append(Surrogate(name, checkpoint, [places[index] for index in range(len(labels))]))
    return surrogates
