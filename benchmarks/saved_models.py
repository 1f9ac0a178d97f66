"""Published models, saved as users have them, each with its own library's pipeline as the reference."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from steadygaze.imaging.folders import find_labelled_images
from steadygaze_training.tracing.networks import Traced

RESNET = "resnet18.a1_in1k"
TYPED = ["--size", "224", "--crop-fraction", "0.95", "--interpolation", "bicubic"]
TYPED += ["--mean", "0.485", "0.456", "0.406", "--std", "0.229", "0.224", "0.225"]


@dataclass(frozen=True)
class Saved:
    words: list[str]
    """The source and its options, for `protect`."""
    model: Callable[[Tensor], Tensor]
    prepare: Callable[[Image.Image], Tensor]
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    twins: list[Path] = field(default_factory=list)
    """Other weights files, which must give the very same network."""

    def bare(self) -> nn.Module:
        """From images in [0, 1] to logits."""
        mean, std = (torch.tensor(one).view(3, 1, 1) for one in (self.mean, self.std))
        return Traced(lambda images: self.model((images - mean) / std), self.model).eval()


@cache
def resnet() -> nn.Module:
    return timm.create_model(RESNET, pretrained=True).eval().requires_grad_(False)


def wrapped_resnet() -> nn.Module:
    """As a user's own module: it ends in a softmax, and says nothing of its preprocessing."""
    return nn.Sequential(timm.create_model(RESNET, pretrained=True), nn.Softmax(1))


def _resnet(words: list[str], *, test_size: bool = False, **more: list[Path]) -> Saved:
    config = timm.data.resolve_model_data_config(resnet(), use_test_size=test_size)
    return Saved([*words, "--labels", "imagenet"], resnet(), timm.data.create_transform(**config), **more)


def _weights_files(folder: Path) -> Saved:
    state = resnet().state_dict()
    save_file(state, folder / "plain.safetensors")
    stored = {
        "plain.pt": state,
        "ddp.pth": {f"module.{name}": one for name, one in state.items()},
        "pytorch_model.bin": {f"model.{name}": one for name, one in state.items()},
        "best.pth.tar": {"state_dict": state, "epoch": 3, "args": argparse.Namespace(lr=0.1)},
        "last.ckpt": {
            "state_dict": {f"net.{name}": one for name, one in state.items()},
            "hyper_parameters": {"data": folder},
        },
    }
    for name, content in stored.items():
        torch.save(content, folder / name)
    *twins, last = (folder / name for name in ("plain.safetensors", *stored))
    return _resnet(["resnet18", "--weights", str(last)], twins=twins)


def _torchvision(folder: Path) -> Saved:
    model = torchvision.models.resnet18().eval().requires_grad_(False)
    model.load_state_dict(resnet().state_dict())
    torch.save(model.state_dict(), file := folder / "torchvision.pth")
    words = ["torchvision:resnet18", "--weights", str(file), "--labels", "imagenet"]
    return Saved(words, model, torchvision.models.ResNet18_Weights.DEFAULT.transforms())


def _onnx(folder: Path, *, awkward: bool) -> Saved:
    file = folder / f"{'awkward' if awkward else 'plain'}.onnx"
    if awkward:
        module = Traced(lambda images: resnet()(images.permute(0, 3, 1, 2)).softmax(1), resnet()).eval()
        torch.onnx.export(module, (torch.zeros(1, 224, 224, 3),), file, dynamo=False, opset_version=13)
        onnx.save(onnx.load(file), file, save_as_external_data=True, location="awkward.data")
    else:
        torch.onnx.export(resnet(), (torch.zeros(2, 3, 224, 224),), file, dynamic_shapes=({0: "batch"},), verbose=False)
    return _resnet([str(file), *TYPED])


def _transformers(name: str, _: Path) -> Saved:
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval().requires_grad_(False)
    processor = transformers.AutoImageProcessor.from_pretrained(name)

    def prepare(picture: Image.Image) -> Tensor:
        return processor(picture, return_tensors="pt").pixel_values[0]

    logits = Traced(lambda inputs: model(inputs).logits, model)
    return Saved([name], logits, prepare, tuple(processor.image_mean), tuple(processor.image_std))


def fitted_dinov2(folder: Path, photos: Path) -> Saved:
    """With a logistic regression on its features as the head, fitted on the class folders in `photos`."""
    if not (out := folder / "dinov2").exists():
        name, labels = "facebook/dinov2-small", sorted(one.name for one in photos.iterdir())
        model = transformers.AutoModelForImageClassification.from_pretrained(name, id2label=dict(enumerate(labels)))
        processor, head = transformers.AutoImageProcessor.from_pretrained(name), model.classifier
        classes, model.classifier = dict(list(find_labelled_images(photos, labels).items())[::10]), nn.Identity()
        model.eval().requires_grad_(False)
        features = [model(**processor(Image.open(path).convert("RGB"), return_tensors="pt")).logits for path in classes]
        fitted = LogisticRegression(C=0.05, max_iter=500).fit(np.concatenate(features), list(classes.values()))
        head.load_state_dict({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)})
        model.classifier = head
        for part in (model, processor):
            part.save_pretrained(out)
    return _transformers(str(out), folder)


MODELS: dict[str, Callable[[Path], Saved]] = {
    "published": lambda _: _resnet([f"timm/{RESNET}"], test_size=True),
    "weights": _weights_files,
    "torchvision": _torchvision,
    "function": lambda _: _resnet([f"{__name__}:wrapped_resnet", *TYPED]),
    "onnx": partial(_onnx, awkward=False),
    "onnx-nhwc": partial(_onnx, awkward=True),
    "resnet-50": partial(_transformers, "microsoft/resnet-50"),
    "vit": partial(_transformers, "google/vit-base-patch16-224"),
}
