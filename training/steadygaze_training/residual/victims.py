"""The published networks that the bank's attacks are made on."""

from typing import Any

import torch
from torch import Tensor

from steadygaze.errors import ParameterError
from steadygaze_training.attacks.base import Model
from steadygaze_training.devices import accelerated, fast_precision
from steadygaze_training.importing.opening import open_network

STAND_IN_CLASSES = 100


def load_victim(name: str) -> Model:
    """A timm name, or a transformers id such as `google/vit-base-patch16-224`."""
    network = _from_transformers(name) if "/" in name else accelerated(open_network(name).network)

    def logits(images: Tensor) -> Tensor:
        with fast_precision(images.device):
            return network(images).float()

    return logits


def _from_transformers(name: str) -> Model:
    """A network without a classifier, such as DINOv2, gets a random linear one, so its features are attacked."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        model: Any = transformers.AutoModelForImageClassification.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ParameterError(f"cannot load the network {name}: {error}") from error
    if not any("Classification" in kind for kind in model.config.architectures):
        model.classifier = torch.nn.Linear(model.classifier.in_features, STAND_IN_CLASSES)
        torch.nn.init.normal_(model.classifier.weight, std=0.04)
    model = accelerated(model.eval().requires_grad_(False))
    mean, std = (
        torch.tensor(one).view(3, 1, 1).to(model.device) for one in (processor.image_mean, processor.image_std)
    )
    return lambda images: model((images - mean) / std).logits
