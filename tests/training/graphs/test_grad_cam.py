import numpy as np
import onnx_ir as ir
import pytest
import timm
import torch
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from torch import nn
from torch.nn import functional as f

from own_models import to_onnx
from pictures import crops
from steadygaze.manifest import InputRule
from steadygaze.runtime.runners import CpuRunner
from steadygaze_training.batches import to_images
from steadygaze_training.checkpoint import Checkpoint, Description
from steadygaze_training.defence.attention import normalise
from steadygaze_training.graphs.building import Builder, as_proto
from steadygaze_training.graphs.gradients import backpropagate
from steadygaze_training.graphs.network import NetworkGraph
from steadygaze_training.graphs.running import open_session, run
from steadygaze_training.networks.imported import Imported
from steadygaze_training.precision.int8_products import with_int8_products
from steadygaze_training.tracing.networks import Traced, exportable
from tiny import fp32_graph

PIXELS = crops(2, size=64)
SWIN = {"img_size": 64, "window_size": 4, "embed_dim": 16, "depths": (1, 2), "num_heads": (1, 2)}
FAMILIES = {
    "ResNet": ("test_resnet", {}, "layer4", None),
    "ConvNeXt": ("test_convnext", {}, "stages", None),
    "MobileNetV3": ("mobilenetv3_small_050", {}, "blocks", None),
    "ViT": ("test_vit", {"img_size": 64, "depth": 2}, "blocks.1.norm1", lambda x: x[:, 1:].mT.unflatten(2, (4, 4))),
    "Swin": ("swin_tiny_patch4_window7_224", SWIN, "norm", lambda x: x.permute(0, 3, 1, 2)),
}


def imported(model):
    architecture = Imported(library="function", name="a:b", mean=(0.45,) * 3, std=(0.1,) * 3)
    (network := architecture.around(model)).examine(to_images(PIXELS))
    description = Description(architecture=architecture, labels=[*"abc"], input=InputRule(size=64), training="")
    return network, exportable(Checkpoint(description, network))


def random_timm(name, options):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3, **options)
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    # The top class then has evidence for it.
    head = model.get_classifier()
    head.bias.zero_()
    head.weight -= head.weight.mean(0)
    return model.eval()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_exported_map_is_pytorch_grad_cams(family):
    name, options, layer, reshape = FAMILIES[family]
    network, exported = imported(model := random_timm(name, options))
    reading, images = CpuRunner(fp32_graph(exported).SerializeToString())(PIXELS), to_images(PIXELS)
    classes = torch.from_numpy(reading.probabilities.argmax(1))
    twin = normalise(network.look(images).class_map(classes).relu())
    with GradCAM(model.requires_grad_(), [model.get_submodule(layer)], reshape) as cam:
        cam.get_target_width_height = lambda _: None
        cam((images - 0.45) / 0.1, [*map(ClassifierOutputTarget, classes.tolist())])
        stored = cam.activations_and_grads
        raw = cam.get_cam_image(images, None, None, stored.activations[0].numpy(), stored.gradients[0].numpy())
    expected = normalise(torch.from_numpy(raw).relu() * raw[0].size).numpy()
    assert expected.max() == 1
    assert np.abs(reading.heatmap - expected).max() < 1e-3
    assert np.abs(twin.numpy() - expected).max() < 1e-3


def test_a_network_without_a_feature_map_is_served_without_one():
    network, exported = imported(nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 3)))
    reading = CpuRunner(fp32_graph(exported).SerializeToString())(PIXELS)
    assert "no square feature map" in exported.graph.why_no_map()
    assert np.allclose(reading.probabilities, network(to_images(PIXELS)).softmax(1), atol=1e-5)
    assert np.isfinite(reading.score).all()


def test_a_transformers_int8_products_keep_its_answers_whatever_shares_the_batch():
    full = fp32_graph(imported(random_timm(*FAMILIES["ViT"][:2]))[1])
    small = with_int8_products(full, crops(8, size=64, seed=1))
    exact, rounded = (CpuRunner(model.SerializeToString()) for model in (full, small))
    assert sum(node.op_type == "MatMulIntegerToFloat" for node in small.graph.node) == 2 * 4
    assert 0 < np.abs(exact(PIXELS).probabilities - rounded(PIXELS).probabilities).max() < 0.01
    assert np.allclose(rounded(PIXELS).probabilities[:1], rounded(PIXELS[:1]).probabilities, atol=1e-6)


KERNEL = torch.randn(2, 3, 3, 3, generator=torch.Generator().manual_seed(0))
HEADS = {
    "activations": lambda x: f.relu(x) + f.leaky_relu(x, 0.2) + f.elu(x) + f.softplus(x) - f.silu(x) * x.tanh(),
    "hard ones": lambda x: f.hardswish(x) + f.hardsigmoid(x) + f.relu6(2 * x) + f.prelu(x, KERNEL[0, 0, 0]),
    "gelu": lambda x: f.gelu(x) + torch.erf(x),
    "arithmetic": lambda x: (x**2 + 1).sqrt().log() / (x.exp() + 1) + (x**2 + 2).reciprocal() + torch.neg(x),
    "choices": lambda x: (
        torch.where(x > 0.5, x, 2 * x)
        + torch.maximum(x, 0.7 * x.transpose(2, 3)) * torch.minimum(x, 0.3 * x.transpose(2, 3))
    ),
    "pooling": lambda x: f.avg_pool2d(x, 4) + f.adaptive_max_pool2d(x, 1) + f.adaptive_avg_pool2d(x, 1),
    "reductions": lambda x: x.amax(3) + x.mean(2) * x.sum(3) + x.norm(dim=2),
    "broadcasts": lambda x: x * x.mean(1, keepdim=True) + x[:, :1].expand(-1, 3, -1, -1),
    "norms": lambda x: f.layer_norm(x, (4, 4)) + f.batch_norm(x, KERNEL[0, 0, 0], KERNEL[0, 0, 1] ** 2),
    "attention": lambda x: (x @ x.transpose(2, 3) / 9).softmax(-1) @ x,
    "pieces": lambda x: torch.cat([x[:, 1], x.split([1, 2], 1)[1].flatten(1, 2), x[:, 0, 1:-1]], 1),
    "layers": lambda x: f.linear(
        f.conv2d(x, KERNEL, padding=1).flatten(1), KERNEL.flatten()[None, :32], KERNEL[0, 0, 0, :1]
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_gradients_as_onnx_nodes_are_autograds(name, tmp_path):
    pixels = np.random.default_rng(0).permutation(256)[:96].reshape(2, 4, 4, 3).astype(np.uint8)
    path = to_onnx(Traced(lambda images: HEADS[name](9.01 * images - 4.4)), tmp_path / "m.onnx", (2, 3, 4, 4), opset=20)
    graph = (model := NetworkGraph.of(ir.load(path), 4).model).graph
    start = next(node for node in graph if node.op_type == "Sub").outputs[0]
    output = HEADS[name](x := (9.01 * to_images(pixels) - 4.4).requires_grad_())
    seed, add = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)), Builder(graph)
    graph.outputs[:] = [dict(backpropagate(add, graph.outputs[0], add("Identity", seed.numpy()), start))[start]]
    (found,) = run(open_session(as_proto(model)), pixels)
    assert np.allclose(found, torch.autograd.grad(output, x, seed)[0], rtol=1e-3, atol=1e-4)
