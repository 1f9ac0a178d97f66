import json
import subprocess
import sys
from io import BytesIO

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import own_models
from own_models import PLAIN_PIXELS, to_onnx
from pictures import saved
from serving import in_process, serving
from steadygaze import Classifier
from steadygaze.bundles.bundle import Bundle
from steadygaze_training.batches import to_images
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.importing.opening import open_source
from steadygaze_training.importing.source import Source
from tiny import LABELS, stripes, write_classes

PIXELS, CLASSES = stripes(60, seed=101)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A user's labels from Notepad, loose images, class folders and an ONNX file."""
    folder = tmp_path_factory.mktemp("own")
    (folder / "labels.txt").write_bytes("\r\n".join([*LABELS, ""]).encode("utf-8-sig"))
    (folder / "photos").mkdir()
    for index, image in enumerate(stripes(120, seed=100)[0]):
        (folder / "photos" / f"{index}.png").write_bytes(saved(image))
    write_classes(folder / "sorted", 120, seed=100)
    to_onnx(own_models.trained(), folder / "model.onnx", (1, 3, 16, 16))
    return folder


def protect(own, source, out, *options, data="photos"):
    return ["protect", source, "--labels", own / "labels.txt", "--data", own / data, "--out", out, *options]


def own_labels(model, pixels):
    return [LABELS[index] for index in model(to_images(pixels).contiguous()).argmax(1)]


def test_a_functions_model_serves_without_its_code_and_is_attacked_only_with_it(own, tmp_path, stripes_folder, capsys):
    bundle = tmp_path / "mine"
    assert not in_process(*protect(own, "own_models:trained", bundle, *PLAIN_PIXELS))
    with serving(bundle) as server:
        (info,) = server.http.get("/v1/models").json()["models"]
        answers = server.batch(map(saved, PIXELS)).json()["results"]
    assert (info["defence"], info["view"], info["labels"]) == ("preprocessing_only", "raw", LABELS)
    # Its 80 calibration images are too few for 1%.
    assert info["false_alarm_rate"] == 0.02
    labels = [answer["views"]["raw"]["label"] for answer in answers]
    assert np.mean(np.array(labels) == own_labels(own_models.trained(), PIXELS)) > 0.95
    assert all(
        one["label"] == one["views"]["purified" if one["flag"]["flagged"] else "raw"]["label"] for one in answers
    )
    card = (bundle / "README.md").read_text("utf-8")
    assert all(
        text in card for text in ("not adversarially trained", "model-labelled", "| not measured | not measured |")
    )

    attack = [
        "attack",
        bundle,
        next(stripes_folder.rglob("*.PNG")),
        "--out",
        tmp_path / "attacked",
        "--attack",
        "evader",
    ]
    assert "pass --import own_models:trained" in in_process(*attack)
    assert not in_process(*attack, "--import", "own_models:trained", "--budget", 0.1, "--norm", "linf")
    assert "-> " in capsys.readouterr().out


def test_an_onnx_file_is_protected_without_pytorch_and_evaluated_without_gradients(
    own, tmp_path, stripes_folder, capsys
):
    program = "import sys; sys.modules['torch'] = None; from steadygaze.cli.main import main; main()"
    words = protect(own, own / "model.onnx", bundle := tmp_path / "mine", *PLAIN_PIXELS, data="sorted")
    result = subprocess.run([sys.executable, "-c", program, *map(str, words)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    pixels, classes = stripes(120, seed=100)
    accuracy = np.mean(np.array(own_labels(own_models.trained(), pixels)) == np.array(LABELS)[classes])
    assert f"accuracy was {accuracy:.1%} on 120 labelled images" in result.stderr
    with Classifier(bundle) as classifier:
        answers = list(classifier.classify_many(PIXELS))
    assert np.mean(np.array([one.label for one in answers]) == own_labels(own_models.trained(), PIXELS)) > 0.9
    assert max(np.max(one.heatmap.grid) for one in answers) == 1

    assert not in_process("evaluate", bundle, "--data", stripes_folder, "--out", tmp_path / "report", "--limit", 6)
    assert (
        "They hold FGSM, PGD, DeepFool, C&W, DDN, AutoAttack, optimised patches and the adaptive"
        in capsys.readouterr().out
    )
    assert "Square" in json.dumps(json.loads((tmp_path / "report" / "report.json").read_bytes()))
    attack = ["attack", bundle, next(stripes_folder.rglob("*.PNG")), "--out", tmp_path / "attacked"]
    assert "pgd needs gradients" in in_process(*attack)
    assert not in_process(*attack, "--attack", "square", "--steps", 5)


@pytest.mark.parametrize(("budget", "defence"), [("1/255", "adversarial_training"), ("32/255", "preprocessing_only")])
def test_a_robust_network_decides_by_its_own_rule_and_is_called_robust_only_if_it_is(own, tmp_path, budget, defence):
    options = ["--robust", "own_models:robust", "--robust-size", 32, "--robust-resize", "crop", "--norm", "linf"]
    options += ["--robust-mean", 0, 0, 0, "--robust-std", 1, 1, 1, "--budget", budget, *PLAIN_PIXELS]
    assert not in_process(*protect(own, own / "model.onnx", tmp_path / "mine", *options, data="sorted"))
    # The sentinel sees all of such an upload, and the robust network only its middle.
    middles = np.repeat(np.repeat(PIXELS, 2, 1), 2, 2)
    uploads = np.concatenate([sides := np.roll(middles, 1, 0)[:, :, :13], middles, sides], 2)
    with Classifier(tmp_path / "mine") as classifier:
        answers = list(classifier.classify_many(uploads))
    assert np.mean(np.array([one.label for one in answers]) == own_labels(own_models.robust(), middles)) > 0.95
    assert (answers[0].defence, answers[0].heatmap.region) == (defence, (13, 0, 32, 32))
    check = Bundle.open(tmp_path / "mine").manifest.members[0].attack_check
    assert f"to {check.after:.0%} under PGD-20, L∞ {budget}" in (tmp_path / "mine" / "README.md").read_text("utf-8")


def test_a_transformers_folder_gives_its_own_labels_preprocessing_and_logits(tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(image_size=32, patch_size=8, id2label={0: "crane", 1: "cat", 2: "crane"}, **shape)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    network = open_source(Source(str(tmp_path / "model")))
    assert (network.labels, network.input.resize) == (["crane (0)", "cat", "crane (2)"], "bilinear_squash")
    pixels = np.repeat(np.repeat(PIXELS[:1], 2, 1), 2, 2)
    expected = model(**processor(Image.open(BytesIO(saved(pixels[0]))), return_tensors="pt")).logits.detach()
    assert np.allclose(network.graph.logits(pixels), expected, atol=1e-5)
    network.checkpoint.save(tmp_path / "stored")
    assert torch.allclose(Checkpoint.load(tmp_path / "stored").network(to_images(pixels)), expected, atol=1e-5)
    assert str(tmp_path).encode() not in (tmp_path / "stored").read_bytes()
    model.vit.save_pretrained(tmp_path / "model")
    assert "not a trained classifier" in in_process(
        "protect", tmp_path / "model", "--data", __file__, "--out", tmp_path / "out"
    )


def test_mistakes_are_refused_with_the_cause(own, tmp_path):
    def refusal(source, *options, **data):
        return in_process(*protect(own, source, tmp_path / "out", *options, **data))

    onnx, collapsing = own / "model.onnx", [*PLAIN_PIXELS, "--std", 255, 255, 255]
    assert "test_resnet needs --data" in in_process("protect", "test_resnet", "--out", tmp_path / "out")
    assert "--weights FILE" in refusal("mine.safetensors")
    assert "neither timm nor torchvision" in refusal("resnet19")
    assert "No module named 'nowhere'" in refusal("nowhere:build")
    assert "give --size PX; --resize" in refusal("own_models:trained")
    assert "divide both by 255" in refusal(onnx, *PLAIN_PIXELS, "--mean", 123.7, 116.3, 103.5)
    assert "collapsed: it calls 120 of 120" in refusal(onnx, *collapsing)
    assert "collapsed: it calls 120 of 120" in refusal(onnx, *collapsing, data="sorted")
    assert "--robust-size goes with --robust" in refusal(onnx, "--robust-size", 32)
    assert not (tmp_path / "out").exists()
