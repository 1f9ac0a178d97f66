"""Import one member of each popular timm and torchvision family, with random weights, and compare it with PyTorch."""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
import torchvision
from onnx import ModelProto
from torch import nn

from benchmarks.servers import machine, print_header, print_row
from steadygaze.imaging.decode import Pixels
from steadygaze.runtime.runners import CpuRunner, Reading
from steadygaze_training.batches import to_images
from steadygaze_training.defence.attention import normalise
from steadygaze_training.export.assembly import Assembly
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.graphs.running import noise
from steadygaze_training.importing.opening import open_source
from steadygaze_training.importing.source import Source
from steadygaze_training.precision.fp16 import to_fp16
from steadygaze_training.precision.int8_convolutions import with_int8_convolutions
from steadygaze_training.precision.int8_products import with_int8_products

TIMM = [
    *("resnet10t", "resnext26ts", "seresnet18", "res2net50_48w_2s", "resnest14d", "resnetv2_18", "densenet121"),
    *(
        "vgg11",
        "inception_v3.tv_in1k",
        "legacy_xception",
        "tf_efficientnet_b0",
        "efficientnetv2_rw_t",
        "mobilenetv2_050",
    ),
    *("mobilenetv3_small_050", "mobilenetv4_conv_small", "regnety_002", "nf_resnet26", "ghostnet_050"),
    *("convnext_atto", "convnextv2_atto", "vit_tiny_patch16_224", "deit3_small_patch16_224", "eva02_tiny_patch14_224"),
    *("swin_tiny_patch4_window7_224", "mobilevit_xxs", "levit_128s", "poolformer_s12", "mixer_s32_224"),
]
TORCHVISION = [
    *("alexnet", "convnext_tiny", "densenet121", "efficientnet_b0", "efficientnet_v2_s", "googlenet.scratch"),
    *("inception_v3.scratch", "maxvit_t", "mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small", "regnet_y_400mf"),
    *("resnet18", "resnext50_32x4d", "shufflenet_v2_x0_5", "squeezenet1_1", "swin_t", "swin_v2_t", "vgg11"),
    *("vit_b_32", "wide_resnet50_2"),
]
LABELS = [f"class {number}" for number in range(10)]


class Result(NamedTuple):
    probability_gap: float
    map_gap: float | None
    layer: str | None
    enlarges: bool
    precisions: list[str]


def random_model(name: str) -> nn.Module:
    """No weight starts at zero, and the batch norms have seen images, so that every layer affects the logits."""
    torch.manual_seed(0)
    if name.startswith("torchvision:"):
        short = name.partition(":")[2].removesuffix(".scratch")
        options = {"init_weights": False, "aux_logits": False} if short in ("googlenet", "inception_v3") else {}
        model = torchvision.models.get_model(short, num_classes=len(LABELS), **options)
    else:
        model = timm.create_model(name, num_classes=len(LABELS))
    for parameter in model.requires_grad_(False).parameters():
        if parameter.abs().max() < 1e-3:
            parameter.normal_(std=0.05)
    norms = [layer for layer in model.eval().modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.train().momentum = 1
    if norms:
        model(4 * to_images(noise(6, getattr(model, "pretrained_cfg", {}).get("input_size", [224])[-1])) - 2)
    return model.eval()


def _read(model: ModelProto, pixels: Pixels) -> Reading:
    return CpuRunner(model.SerializeToString())(pixels[:1])


def compare(name: str) -> Result:
    """From a weights file to the bundle's fp32 graph. The lower precisions only have to run and be finite."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(random_model(name).state_dict(), file := Path(folder, "weights.pth"))
        network = open_source(Source(name, file, LABELS))
    pixels = noise(5, network.input.size)[3:]
    assembly = Assembly(ExportPlan(network, [], [], "raw", {}, stretch=False), pixels)
    full = assembly.graph()
    reading, look = _read(full, pixels), network.checkpoint.network.look(to_images(pixels[:1]))
    expected = normalise(look.class_map(look.logits.argmax(1)).relu()).numpy()
    precisions = []
    for precision, lower in {
        "int8": lambda: with_int8_convolutions(with_int8_products(full, pixels), pixels),
        "fp16": lambda: to_fp16(full),
    }.items():
        try:
            if (model := lower()) is not full and all(np.isfinite(one).all() for one in _read(model, pixels)):
                precisions.append(precision)
        except Exception as error:
            logging.warning("%s in %s: %.300r", name, precision, error)
    return Result(
        float(np.abs(reading.probabilities - look.logits.softmax(1).numpy()).max()),
        float(np.abs(reading.heatmap - expected).max()) if assembly.maps else None,
        network.map_layer,
        assembly.enlarges,
        precisions,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*TIMM, *(f"torchvision:{name}" for name in TORCHVISION)])
    print(machine())
    print_header("Network", "Probabilities differ by", "Maps differ by", "Layer", "Purified view", "Runs in", "Seconds")
    for name in parser.parse_args().names:
        start = time.monotonic()
        try:
            found = compare(name)
        except Exception:
            logging.exception(name)
            print_row(name, "FAILED")
            continue
        gaps = f"{found.probability_gap:.0e}", "no map" if found.map_gap is None else f"{found.map_gap:.0e}"
        view = "enlarged" if found.enlarges else "small"
        print_row(name, *gaps, found.layer, view, ", ".join(found.precisions), round(time.monotonic() - start))


if __name__ == "__main__":
    main()
