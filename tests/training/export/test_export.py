import json
import shutil
from collections import Counter
from io import BytesIO

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from scipy.special import softmax

from pictures import ATTACKED, DATA, ROOT, crops, saved
from serving import in_process, serving, steadygaze
from steadygaze import Classifier
from steadygaze.bundles.bundle import Bundle
from steadygaze.errors import BundleError, DataError
from steadygaze.imaging.decode import decode, fingerprint
from steadygaze.imaging.folders import find_labelled_images
from steadygaze.runtime.runners import CpuRunner, Reading
from steadygaze_training.attacks.base import LOUD, craft
from steadygaze_training.attacks.gradient import PGD
from steadygaze_training.batches import to_images, to_pixels
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.defence.loading import load_defence
from steadygaze_training.defence.residual import LAYERS
from steadygaze_training.defence.squeezers import VIEWS, stretch
from steadygaze_training.export import assembly
from steadygaze_training.export.bundle import export
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.precision import int8_convolutions
from steadygaze_training.precision.editing import backbone_nodes, without_norms
from steadygaze_training.precision.int8_convolutions import measure_activations, to_int8
from steadygaze_training.precision.rounding import corrected_bias, patch_rows, round_weights
from steadygaze_training.tracing.networks import exportable
from tiny import LABELS, fp32_graph, stripes, write_checkpoints, write_classes


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    folder = write_checkpoints(tmp_path_factory.mktemp("workshop"))
    write_classes(folder / "data", 450, seed=0)
    write_classes(folder / "fewer", 90, seed=0)
    (folder / "data" / LABELS[0] / "broken.png").write_bytes(b"not a picture")
    (folder / "data" / LABELS[0] / "Thumbs.db").write_bytes(b"stray")
    return folder


@pytest.fixture(scope="module")
def exported(workshop):
    members = [workshop / "fpas.safetensors", workshop / "anl.safetensors"]
    result = steadygaze(
        *("export", "--sentinel", workshop / "sentinel.safetensors", "--members", *members, "--votes", 3, 1),
        *("--view", "smoothed", "--data", workshop / "data", "--out", workshop / "toy"),
        *("--reviewed", DATA / "review-format-1"),
    )
    assert result.returncode == 0, result.stderr
    assert "broken.png" in result.stderr
    return Bundle.open(workshop / "toy")


def reviewed_alarm(bundle):
    return fingerprint(decode(BytesIO(ATTACKED), bundle.manifest.input).pixels)


def toy_sentinel(workshop):
    return exportable(Checkpoint.load(workshop / "sentinel.safetensors"))


def plan(workshop, data=None, **changes):
    sentinel = toy_sentinel(workshop)
    images = find_labelled_images(data or workshop / "fewer", LABELS)
    return ExportPlan(
        **{"sentinel": sentinel, "members": [], "votes": [], "view": "squeezed", "images": images} | changes
    )


@pytest.mark.parametrize(("device", "precision", "tolerance"), [("cpu", "int8", 0.04), ("cuda", "fp16", 0.003)])
def test_each_graph_computes_what_pytorch_does(exported, device, precision, tolerance):
    pixels, _ = stripes(30, seed=7)
    graph = exported.manifest.graph(device)
    found = CpuRunner(exported.read(graph.file))(pixels)
    expected = Reading(*load_defence(exported, device)(torch.from_numpy(pixels)))
    assert graph.comparison.precision == precision
    for name, ours, theirs in zip(Reading._fields, found, expected, strict=True):
        assert np.abs(ours - theirs.numpy()).mean() < tolerance * (20 if "score" in name else 1), name


def test_the_chosen_view_and_votes_decide_the_label(exported, workshop):
    pixels, _ = stripes(30, seed=7)
    smoothed = VIEWS["smoothed"](stretch(to_images(pixels)))
    fpas, anl = (Checkpoint.load(workshop / f"{name}.safetensors").network(smoothed) for name in ("fpas", "anl"))
    found = CpuRunner(exported.read("cuda.onnx"))(pixels).probabilities
    leads = -fpas.topk(2).values.diff()
    share = 0.25 * np.interp(leads / exported.manifest.clear_lead, [0.6, 1], [1, 0])
    assert np.abs(found - softmax((1 - share) * fpas.numpy() + share * anl.numpy(), axis=1)).max() < 0.02


def test_only_the_backbones_lose_precision(exported):
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(exported.read("cuda.onnx")))
    halves = {
        info.name for info in model.graph.value_info if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    }
    nodes = [node for node in model.graph.node if node.op_type != "Cast"]
    assert all(node.name.startswith("backbone_") for node in nodes if halves & {*node.output})
    assert sum(node.output[0] not in halves for node in nodes if node.op_type == "Conv") == len(LAYERS) + 2


def test_calibration_images_serve_for_nothing_else(exported):
    fitted, calibrated = set(exported.calibration.fitted_on), set(exported.calibration.calibrated_on)
    assert (len(fitted), len(calibrated)) == (150 + 1, 300)
    assert (fitted | calibrated) - {reviewed_alarm(exported)} == set(map(fingerprint, stripes(450, seed=0)[0]))


def test_a_reviewed_false_alarm_fits_the_flag_and_does_not_calibrate_it(exported):
    alarm = reviewed_alarm(exported)
    assert (alarm in exported.calibration.fitted_on, alarm in exported.calibration.calibrated_on) == (True, False)


def test_an_exported_bundle_serves_at_its_false_alarm_rate(exported):
    pixels, classes = stripes(600, seed=9)
    with serving(exported.path) as server:
        batches = [
            server.batch(map(saved, part), heatmap="none", false_alarm_rate=0.2) for part in np.split(pixels, 10)
        ]
    answers = [answer for batch in batches for answer in batch.json()["results"]]
    assert np.mean([answer["label"] == LABELS[truth] for answer, truth in zip(answers, classes, strict=True)]) > 0.8
    # Three standard deviations, for 300 calibration images and 600 of these.
    assert np.mean([answer["flag"]["flagged"] for answer in answers]) == pytest.approx(0.2, abs=0.085)


def test_a_flags_kind_and_reasons_agree_with_its_numbers(exported):
    pixels, classes = stripes(60, seed=9)
    attacked = craft(PGD(LOUD, 5), load_defence(exported).sentinel_logits, to_images(pixels), torch.from_numpy(classes))
    with Classifier(exported.path) as classifier:
        flags = [one.flag for one in classifier.classify_many([*pixels, *to_pixels(attacked)], false_alarm_rate=0.3)]
        assert classifier.info.false_alarm_rate == 0.01
    for flag in flags:
        shifted = flag.shift > exported.manifest.flag.shift_threshold
        kind = "attention_shift" if shifted else "attention_attenuation" if flag.attenuation > 0 else "other"
        assert (flag.kind, bool(flag.reasons)) == ((kind, True) if flag.p_value <= 0.3 else ("none", False))
    assert len({flag.kind for flag in flags}) > 2


def test_a_bundle_holds_no_path_of_the_machine_that_made_it(exported, shipped, workshop):
    for file in [*exported.path.iterdir(), *shipped.path.iterdir()]:
        content = file.read_bytes()
        assert not any(text.encode() in content for text in (str(workshop), str(ROOT), "site-packages")), file


def test_a_precision_that_the_network_cannot_take_gives_way_to_a_higher_one(workshop, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(int8_convolutions, "to_int8", lambda *_: {}["kernel"])
    export(plan(workshop, view="raw", stretch=False), tmp_path / "out")
    assert Bundle.open(tmp_path / "out").manifest.graph("cpu").comparison.precision == "fp32"
    assert "cannot take int8 (KeyError('kernel'))" in caplog.text


def test_a_graph_that_loses_accuracy_gives_way_to_a_higher_precision(workshop, tmp_path, monkeypatch, caplog):
    def ruinous_int8(model, activations):
        ruined = to_int8(model, activations)
        for weight in ruined.graph.initializer:
            if weight.data_type == onnx.TensorProto.INT8:
                weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.int8(0), weight.name))
        return ruined

    monkeypatch.setattr(int8_convolutions, "to_int8", ruinous_int8)
    export(plan(workshop), tmp_path / "out")
    bundle = Bundle.open(tmp_path / "out")
    graph, card = bundle.manifest.graph("cpu"), (bundle.path / "README.md").read_text()
    assert (graph.comparison.precision, [one.precision for one in graph.rejected]) == ("fp32", ["int8"])
    assert "loses more than one point" in caplog.text
    assert "rejected" in card
    assert bundle.manifest.defence == "preprocessing_only"
    assert "not adversarially trained" in card


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_rounded_weights_lie_on_the_grid_and_keep_the_mean_output(groups):
    random = np.random.default_rng(0)
    weights, bias, means = (random.normal(size=shape).astype(np.float32) for shape in ((8, 8 // groups, 3, 3), 8, 8))
    rounded = round_weights(weights)
    corrected = corrected_bias(weights, rounded, bias, means)
    steps = np.abs(weights).max((1, 2, 3), keepdims=True) / 64
    assert np.allclose(rounded / steps, (rounded / steps).round(), atol=1e-3)
    assert np.abs((rounded - weights) / steps).max() < 1
    assert np.abs(((rounded - weights) / steps).sum((2, 3))).max() <= 0.501
    flat = torch.tensor(means).view(1, 8, 1, 1).expand(1, 8, 3, 3)
    before, after = (
        torch.nn.functional.conv2d(flat, torch.tensor(kernel), torch.tensor(offset), groups=groups)
        for kernel, offset in ((weights, bias), (rounded, corrected))
    )
    assert torch.allclose(before, after, atol=1e-4)


def test_error_compensation_beats_plain_rounding_on_correlated_inputs():
    random, features = np.random.default_rng(0), to_images(crops(1, size=64))[0].numpy()
    weights = random.normal(size=(8, 3, 3, 3)).astype(np.float32)
    rounded = round_weights(weights, np.cov(patch_rows(features, (3, 3), 4000).T))
    steps = np.abs(weights).max((1, 2, 3), keepdims=True) / 64
    assert np.allclose(rounded / steps, (rounded / steps).round(), atol=1e-3)
    assert np.allclose(np.abs(rounded).max((1, 2, 3), keepdims=True), 64 * steps)
    ours, plain = (
        torch.nn.functional.conv2d(torch.tensor(features), torch.tensor(one - weights)).std((1, 2)).mean()
        for one in (rounded, (weights / steps).round() * steps)
    )
    assert ours < plain / 2


def test_norms_are_folded_in_both_of_the_sentinels_passes(workshop):
    full, pixels = fp32_graph(toy_sentinel(workshop)), stripes(4, seed=7)[0]
    folded = without_norms(full)
    count = [Counter(node.op_type for node in backbone_nodes(model)) for model in (full, folded)]
    # Of each pass's seven norms, only the four whose input is also used elsewhere need a convolution of their own.
    assert (count[1]["BatchNormalization"], count[1]["Conv"] - count[0]["Conv"]) == (0, 2 * 4)
    before, after = (CpuRunner(model.SerializeToString())(pixels).view_probabilities for model in (full, folded))
    assert np.allclose(before, after, atol=1e-5)


def test_networks_that_share_their_weights_can_be_quantised(workshop):
    pixels, classes = stripes(30, seed=7)
    full = fp32_graph(*[toy_sentinel(workshop)] * 2)
    graph = to_int8(full, measure_activations(full, pixels))
    assert np.mean(CpuRunner(graph.SerializeToString())(pixels).probabilities.argmax(1) == classes) > 0.8


def test_a_failed_export_leaves_the_old_bundle_whole(workshop, toy, monkeypatch):
    def crash(*_, **__):
        raise MemoryError

    before = Bundle.open(toy).version
    monkeypatch.setattr(assembly, "link", crash)
    with pytest.raises(MemoryError):
        export(plan(workshop), toy, overwrite=True)
    assert Bundle.open(toy).version == before
    assert list(toy.parent.iterdir()) == [toy]


def test_unusable_inputs_are_refused_with_the_cause(workshop, shipped, tmp_path):
    few = write_classes(tmp_path / "few", 12, seed=0)
    with pytest.raises(DataError, match=r"needs 60 distinct images, and has 12"):
        export(plan(workshop, data=few), tmp_path / "out")
    shutil.move(few / LABELS[0], few / "tea")
    with pytest.raises(DataError, match="not classes of the model: tea"):
        export(plan(workshop, data=few), tmp_path / "out")
    stranger = exportable(Checkpoint.load(shipped.path / "sentinel.safetensors"))
    with pytest.raises(BundleError, match="member 1 has other labels"):
        export(plan(workshop, members=[stranger], votes=[1]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_file_that_is_no_checkpoint_is_one_line(workshop, tmp_path):
    (tmp_path / "notes.json").write_text(json.dumps({"not": "weights"}))
    result = in_process("export", "--sentinel", tmp_path / "notes.json", "--data", workshop, "--out", tmp_path / "out")
    assert "cannot read the checkpoint" in result


def test_a_quarter_of_darkened_images_is_unsure_and_ordinary_ones_keep_their_rate(exported):
    pixels = stripes(400, seed=11)[0]
    with Classifier(exported.path, device="cpu") as classifier:
        ordinary, dark = (
            np.mean([answer.unsure for answer in classifier.classify_many([*one], heatmap="none")])
            for one in (pixels, (0.3 * pixels).round().astype(np.uint8))
        )
    assert ordinary < 0.1
    assert dark > 0.17
