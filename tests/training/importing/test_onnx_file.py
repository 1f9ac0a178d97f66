import numpy as np
import onnx
import pytest
import timm
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

from own_models import to_onnx
from pictures import crops
from steadygaze.errors import ParameterError
from steadygaze.runtime.runners import CpuRunner, PaddedRunner
from steadygaze_training.batches import to_images
from steadygaze_training.importing.onnx_file import import_onnx
from steadygaze_training.importing.preprocessing import Preprocessing
from steadygaze_training.importing.source import Source
from steadygaze_training.tracing.networks import Traced
from tiny import fp32_graph

GIVEN = Preprocessing(resize="squash", mean=(0.4, 0.5, 0.6), std=(0.2, 0.25, 0.3))
PIXELS = crops(3, size=96)
INPUTS = (to_images(PIXELS) - torch.tensor(GIVEN.mean).view(3, 1, 1)) / torch.tensor(GIVEN.std).view(3, 1, 1)


def small(outputs=3):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8, outputs)).eval().requires_grad_(False)


def served(path, labels="abc", given=GIVEN):
    network = import_onnx(Source(str(path), labels=list(labels), given=given))
    graph = fp32_graph(network).SerializeToString()
    runner = CpuRunner(graph)
    found = [runner(PIXELS[start : start + runner.max_batch]) for start in range(0, 3, runner.max_batch)]
    return network, graph, np.concatenate([one.probabilities for one in found])


@pytest.mark.parametrize(
    ("wrap", "shape", "free_batch"),
    [
        (lambda model, x: model(x), (1, 3, 96, 96), True),
        (lambda model, x: model(x.permute(0, 3, 1, 2)).softmax(1), (1, 96, 96, 3), True),
        (lambda model, x: model[-1](model[:-2](x).view(4, 8)).log_softmax(1), (4, 3, 96, 96), False),
        (lambda model, x: (model[:3](x), model(x).exp() / model(x).exp().sum(1, True)), (1, 3, 96, 96), False),
    ],
    ids=["logits", "NHWC softmax", "batch of four", "two outputs, probabilities by hand"],
)
def test_each_kind_of_file_gives_the_models_probabilities_and_a_map(tmp_path, wrap, shape, free_batch):
    model = small()
    path = to_onnx(Traced(lambda x: wrap(model, x), model), tmp_path / "m.onnx", shape, free_batch=free_batch)
    network, _, probabilities = served(path)
    assert np.allclose(probabilities, model(INPUTS).softmax(1), atol=1e-5)
    assert (network.graph.batch, network.graph.grid.side, network.graph.why_no_map()) == (None, 12, None)


def test_one_sigmoid_and_an_input_of_bytes(tmp_path):
    model = small(1)
    wrapped = Traced(lambda x: model(x.permute(0, 3, 1, 2).float() / 50)[:, 0].sigmoid(), model)
    path = to_onnx(wrapped, tmp_path / "m.onnx", (1, 96, 96, 3), dtype=torch.uint8)
    probabilities = served(path, "ab", Preprocessing(resize="crop"))[2]
    assert np.allclose(probabilities[:, 1:], model(255 * to_images(PIXELS) / 50).sigmoid(), atol=1e-5)


def test_a_transformer_that_takes_only_two_images_at_a_time_serves_any_number(tmp_path):
    torch.manual_seed(0)
    model = timm.create_model("test_vit", num_classes=3, img_size=96, depth=2).eval().requires_grad_(False)
    wrapped = Traced(lambda x: model(x) + torch.zeros(2, 3), model)
    network, graph, probabilities = served(
        to_onnx(wrapped, tmp_path / "m.onnx", (2, 3, 96, 96), free_batch=False, opset=14)
    )
    assert np.allclose(probabilities, model(INPUTS).softmax(1), atol=1e-5)
    assert np.allclose(PaddedRunner(graph, "cpu", 96)(PIXELS[:1]).probabilities, probabilities[:1], atol=1e-5)
    assert (network.graph.batch, network.graph.grid.extra_tokens, network.graph.why_no_map()) == (2, 1, None)


def test_external_data_is_read_and_its_absence_is_named(tmp_path):
    path = to_onnx(model := small(), tmp_path / "m.onnx", (1, 3, 96, 96))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert np.allclose(served(path)[2], model(INPUTS).softmax(1), atol=1e-5)
    (tmp_path / "m.data").unlink()
    with pytest.raises(ParameterError, match=r"m\.data"):
        served(path)


def test_what_a_file_does_not_say_or_cannot_do_is_named(tmp_path):
    path = to_onnx(small(), tmp_path / "m.onnx", (1, 3, 96, 96))
    with pytest.raises(ParameterError, match=r"give --resize .*; --mean R G B and --std"):
        served(path, given=Preprocessing())
    with pytest.raises(ParameterError, match="has 3 classes, but there are 2 labels"):
        served(path, "ab")
    with pytest.raises(ParameterError, match="one score for each class"):
        served(to_onnx(small()[:3], path, (1, 3, 96, 96)))
    with pytest.raises(ParameterError, match="64 × 96 px"):
        served(to_onnx(small(), path, (1, 3, 96, 64)))
    path.write_text("version https://git-lfs.example/spec/v1")
    with pytest.raises(ParameterError, match="not a readable ONNX model"):
        served(path)


def test_a_half_precision_file_and_one_probability_picked_from_two(tmp_path):
    model = small(2)
    wrapped = Traced(lambda x: model(x).softmax(1)[:, 1], model)
    half = convert_float_to_float16(onnx.load(to_onnx(wrapped, tmp_path / "m.onnx", (1, 3, 96, 96))))
    onnx.save(half, tmp_path / "m.onnx")
    assert np.allclose(served(tmp_path / "m.onnx", "ab")[2], model(INPUTS).softmax(1), atol=2e-3)


def test_labels_in_another_order_than_the_files_own_are_refused(tmp_path):
    model = onnx.load(to_onnx(small(), tmp_path / "m.onnx", (1, 3, 96, 96)))
    onnx.helper.set_model_props(model, {"names": "{0: 'a', 1: 'c', 2: 'b'}"})
    onnx.save(model, tmp_path / "m.onnx")
    assert import_onnx(Source(str(tmp_path / "m.onnx"), given=GIVEN)).labels == [*"acb"]
    with pytest.raises(ParameterError, match="output 1 is 'c', not 'b'"):
        served(tmp_path / "m.onnx")
