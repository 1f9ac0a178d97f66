import argparse
import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file
from torch import nn

from pictures import crops
from steadygaze.errors import ParameterError
from steadygaze_training.batches import to_images
from steadygaze_training.checkpoint import Checkpoint
from steadygaze_training.importing.preprocessing import Preprocessing
from steadygaze_training.importing.pytorch import import_pytorch
from steadygaze_training.importing.source import Source
from steadygaze_training.importing.weights import read_tensors

LABELS = ["a", "b", "c"]
PLAIN = Preprocessing(size=64, mean=(0, 0, 0), std=(1, 1, 1))
IMAGES = to_images(crops(2, size=64)).contiguous()


class Hyperparameters(dict):
    """As Lightning's AttributeDict."""


def toy(seed=0, classes=3):
    torch.manual_seed(seed)
    return timm.create_model("test_resnet", num_classes=classes).eval()


def under(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def logits(name, path, labels=LABELS, **options):
    return import_pytorch(Source(name, path, labels, PLAIN, **options)).network(IMAGES)


FORMS = {
    "plain.pt": lambda model, path: torch.save(model.state_dict(), path),
    "old.pth": lambda model, path: torch.save(model.state_dict(), path, _use_new_zipfile_serialization=False),
    "ddp.safetensors": lambda model, path: save_file(under("module._orig_mod.", model), path),
    "wrapped.bin": lambda model, path: torch.save(under("model.", model), path),
    "timm.pth.tar": lambda model, path: torch.save(
        {
            "state_dict_ema": toy(1).state_dict(),
            "state_dict": model.state_dict(),
            "args": argparse.Namespace(lr=0.1),
            "optimizer": torch.optim.Adam(model.parameters()).state_dict(),
            "metric": np.float64(0.5),
        },
        path,
    ),
    "lightning.ckpt": lambda model, path: torch.save(
        {
            "state_dict": under("net.", model) | {"criterion.weight": torch.ones(3)},
            "hyper_parameters": Hyperparameters(data=Path("photos"), shape=np.ones(2), loss=nn.CrossEntropyLoss()),
        },
        path,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_of_file_gives_the_models_own_logits(name, tmp_path):
    FORMS[name](model := toy(), tmp_path / name)
    assert torch.equal(logits("test_resnet", tmp_path / name), model(IMAGES))


def test_a_head_of_dropout_and_one_linear_layer_is_found_and_a_deeper_one_is_not_guessed(tmp_path):
    model = toy()
    width = model.fc.in_features
    model.fc = nn.Sequential(nn.Dropout(), nn.Linear(width, 3))
    torch.save(model.state_dict(), tmp_path / "w")
    assert torch.equal(logits("test_resnet", tmp_path / "w"), model.eval()(IMAGES))
    model.fc = nn.Sequential(nn.Linear(width, 5), nn.ReLU(), nn.Linear(5, 3))
    torch.save(model.state_dict(), tmp_path / "w")
    with pytest.raises(ParameterError, match=r"lacks fc.weight, fc.bias; .* no place for fc.0.weight.*module:function"):
        logits("test_resnet", tmp_path / "w")


def test_one_logit_gives_the_sigmoids_probability(tmp_path):
    torch.save((model := toy(classes=1)).state_dict(), tmp_path / "w")
    assert torch.allclose(
        logits("test_resnet", tmp_path / "w", ["no", "yes"]).softmax(1)[:, 1:], model(IMAGES).sigmoid()
    )


@pytest.mark.parametrize("name", ["efficientnet_b0", "torchvision:mnasnet0_5"])
def test_torchvisions_weights_give_its_logits_also_from_a_stored_checkpoint(name, tmp_path):
    model = torchvision.models.get_model(name.rpartition(":")[2], num_classes=3).eval()
    torch.save(model.state_dict(), tmp_path / "w")
    import_pytorch(Source(name, tmp_path / "w", LABELS, PLAIN)).save(tmp_path / "stored")
    assert torch.equal(Checkpoint.load(tmp_path / "stored").network(IMAGES), model(IMAGES))


def test_a_deeper_networks_weights_are_not_cut_down_to_fit(tmp_path):
    torch.save(
        timm.create_model("resnet18", num_classes=3).state_dict() | {"layer1.2.conv1.weight": torch.ones(1)},
        tmp_path / "w",
    )
    with pytest.raises(ParameterError, match=r"no place for layer1\.2\.conv1\.weight"):
        logits("resnet18", tmp_path / "w")


def test_of_two_networks_in_one_file_the_user_chooses(tmp_path):
    torch.save({"teacher": toy(1).state_dict(), "student": toy().state_dict()}, tmp_path / "w")
    with pytest.raises(ParameterError, match=r"teacher\., student\. with --weights-prefix"):
        logits("test_resnet", tmp_path / "w")
    assert torch.equal(logits("test_resnet", tmp_path / "w", weights_prefix="student"), toy()(IMAGES))


@pytest.mark.parametrize("function", [os.mkdir, Path.touch])
@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_file_never_runs(tmp_path, function, zipped):
    class Trap:
        def __reduce__(self):
            return function, (tmp_path / "ran",)

    torch.save({"trap": Trap()}, tmp_path / "w", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ParameterError, match="never run"):
        logits("test_resnet", tmp_path / "w")
    assert not (tmp_path / "ran").exists()


def test_the_legacy_format_gives_views_parameters_and_every_type_beside_other_objects(tmp_path):
    base = torch.arange(24.0).reshape(4, 6)
    tensors = {str(kind): base.to(kind) for kind in (torch.float64, torch.half, torch.bfloat16, torch.long, torch.bool)}
    tensors |= {"view": base.T[2:, ::2], "parameter": nn.Parameter(base), "empty": base.new(0), "one": base.sum()}
    others = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.5), "more": Hyperparameters(data=Path("a"))}
    torch.save(tensors | others, tmp_path / "w", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_tensors(tmp_path / "w"), tensors, rtol=0, atol=0)


def test_a_legacy_file_is_refused_wherever_it_is_cut_and_if_a_view_leaves_its_storage(tmp_path):
    torch.save({"w": torch.ones(77)[:55]}, path := tmp_path / "w", _use_new_zipfile_serialization=False)
    whole = path.read_bytes()
    longer = whole.replace(pickle.BININT1 + bytes([55]), pickle.BININT1 + bytes([78]))
    for content in [longer, *(whole[:end] for end in range(len(whole)))]:
        path.write_bytes(content)
        with pytest.raises(ParameterError):
            read_tensors(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_model_is_refused_with_advice(tmp_path, zipped):
    torch.save(toy(), tmp_path / "w", _use_new_zipfile_serialization=zipped)
    with pytest.raises(ParameterError, match=r"model\.state_dict\(\)"):
        logits("test_resnet", tmp_path / "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_cut_file_is_called_damaged(tmp_path, zipped):
    torch.save(toy().state_dict(), tmp_path / "w", _use_new_zipfile_serialization=zipped)
    (tmp_path / "cut").write_bytes((tmp_path / "w").read_bytes()[:-5000])
    with pytest.raises(ParameterError, match="damaged"):
        logits("test_resnet", tmp_path / "cut")


def test_tensors_that_would_change_the_answers_are_never_dropped(tmp_path):
    torch.save(toy().state_dict() | {"global_pool.p": torch.ones(1)}, tmp_path / "w")
    with pytest.raises(ParameterError, match=r"no place for global_pool\.p"):
        logits("test_resnet", tmp_path / "w")
    torch.save(under("model.", toy()) | {"normalize.mean": torch.full((3, 1, 1), 0.25)}, tmp_path / "w")
    with pytest.raises(ParameterError, match=r"normalize\.mean is 0\.25 0\.25 0\.25\); give --mean"):
        import_pytorch(Source("test_resnet", tmp_path / "w", LABELS))


def test_a_transformers_model_takes_a_fine_tuned_copys_weights(tmp_path):
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    for name, classes in {"base": 5, "tuned": 3}.items():
        model = transformers.ViTForImageClassification(
            transformers.ViTConfig(image_size=64, num_labels=classes, **shape)
        )
        model.save_pretrained(tmp_path / name)
    source = Source(
        str(tmp_path / "base"), tmp_path / "tuned" / "model.safetensors", LABELS, replace(PLAIN, resize="crop")
    )
    assert torch.allclose(import_pytorch(source).network(IMAGES), model.eval()(IMAGES).logits, atol=1e-6)


@pytest.mark.parametrize("tag", ["scratch", "IMAGENET1K_V1"])
def test_googlenets_input_transform_is_asked_for(tag, tmp_path):
    model = torchvision.models.googlenet(num_classes=3, init_weights=False, transform_input=tag != "scratch").eval()
    torch.save(model.state_dict(), tmp_path / "w")
    assert torch.equal(logits(f"torchvision:googlenet.{tag}", tmp_path / "w"), model(IMAGES))
    with pytest.raises(ParameterError, match="transform_input"):
        logits("torchvision:googlenet", tmp_path / "w")
