"""The checkpoint format: one network's weights in a safetensors file, whose metadata says how to rebuild it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal, Self

import torch
from pydantic import Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from steadygaze.bundles.bundle import Bundle
from steadygaze.errors import BundleError, NoGradientsError, first_fault
from steadygaze.manifest import InputRule, Record, StoredNetwork
from steadygaze_training.atomic_write import write_whole
from steadygaze_training.networks.base import BaseNetwork, Network, load_tensors
from steadygaze_training.networks.convnet import ConvNet
from steadygaze_training.networks.grafted import Grafted
from steadygaze_training.networks.imported import Imported
from steadygaze_training.networks.pretrained import Pretrained
from steadygaze_training.networks.wide_resnet import WideResNet

CHECKPOINT_VERSION: Final = 1
METADATA_KEY = "steadygaze"

AnyNetwork = WideResNet | ConvNet | Pretrained | Grafted


class Description(Record, frozen=True):
    format_version: Literal[1] = CHECKPOINT_VERSION
    architecture: AnyNetwork | Imported = Field(discriminator="kind")
    labels: list[str] = Field(min_length=2)
    input: InputRule
    training: str
    """How the weights were trained, in a sentence or two for the model card."""


@dataclass(frozen=True)
class Checkpoint:
    description: Description
    network: BaseNetwork

    @property
    def own_network(self) -> Network:
        """The network, for the uses that need its backbone and its head apart."""
        if not isinstance(self.network, Network):
            raise BundleError(f"this needs a network that steadygaze trained, not {self.description.architecture}")
        return self.network

    @staticmethod
    def is_one(path: Path) -> bool:
        try:
            with safe_open(path, "pt") as file:
                return METADATA_KEY in (file.metadata() or {})
        except (OSError, SafetensorError):
            return False

    @classmethod
    def load(cls, path: Path) -> Self:
        """Rebuild the network in fp32, frozen and in evaluation mode."""
        try:
            with safe_open(path, "pt") as file:
                stored = json.loads((file.metadata() or {})[METADATA_KEY])
            if stored["format_version"] > CHECKPOINT_VERSION:
                raise BundleError(f"{path} is a checkpoint of a newer format; upgrade steadygaze")
            description = Description.model_validate(stored)
            network = description.architecture.build(len(description.labels))
            load_tensors(network, load_file(path))
        except ValidationError as error:
            raise BundleError(f"{path} has a bad description: {first_fault(error)}") from error
        except KeyError as error:
            raise BundleError(f"{path} is not a steadygaze checkpoint; see docs/bundles.md") from error
        except (OSError, SafetensorError, ValueError, RuntimeError) as error:
            raise BundleError(f"cannot read the checkpoint {path}: {error}") from error
        return cls(description, network.eval().requires_grad_(False))

    @classmethod
    def all_in(cls, bundle: Bundle) -> list[Self]:
        """Load a bundle's checkpoints: the sentinel first, and then the members."""
        return [cls.stored_in(bundle, network) for network in (bundle.manifest.sentinel, *bundle.manifest.members)]

    @classmethod
    def stored_in(cls, bundle: Bundle, network: StoredNetwork) -> Self:
        if network.file is None:
            raise NoGradientsError(f"its {network.role} came as an ONNX file")
        return cls.load(bundle.path / network.file)

    @property
    def digest(self) -> str:
        """The SHA-256 of the weights and of the input normalisation's mean and standard deviation."""
        digest = hashlib.sha256()
        for tensor in (*self.network.state_dict().values(), self.network.mean, self.network.std):
            digest.update(tensor.cpu().numpy().tobytes() if tensor.is_floating_point() else b"")
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        """Write the file. A tensor is stored in fp16 only where that loses nothing."""
        tensors = {}
        for name, tensor in self.network.state_dict().items():
            lossless = tensor.is_floating_point() and torch.equal(tensor.half().float(), tensor)
            tensors[name] = (tensor.half() if lossless else tensor.clone()).contiguous()
        write_whole(path, save(tensors, {METADATA_KEY: self.description.model_dump_json()}))
