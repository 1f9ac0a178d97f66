"""`train --from` and `--unlabelled`."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from pictures import DATA, crops
from serving import in_process
from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.offline import checked_runner, read_all
from steadygaze.errors import DataError
from steadygaze.imaging.decode import fingerprint
from steadygaze.manifest import InputRule
from steadygaze_training.batches import to_images
from steadygaze_training.checkpoint import Checkpoint, Description
from steadygaze_training.data.dataset import DataFiles, prepare
from steadygaze_training.importing.preprocessing import Preprocessing
from steadygaze_training.importing.source import Source
from steadygaze_training.networks.pretrained import Pretrained
from steadygaze_training.tracing.networks import trace_network
from steadygaze_training.train.distributed import Processes
from steadygaze_training.train.origin import Origin, take_weights
from steadygaze_training.train.prepare import Material, start
from steadygaze_training.train.recipe import Recipe
from steadygaze_training.train.stages import train_lineup
from steadygaze_training.train.teaching import with_model_labels
from steadygaze_training.train.workspace import Workspace
from tiny import LABELS, stripes, write_checkpoints, write_classes

FAST = """
extends = "finetune"
augmentation = { flip = false, zoom = 1.1 }
sentinel = { epochs = 1, batch_size = 20 }
members = { epochs = 3, batch_size = 20, learning_rate = 0.003, continuation = { epochs = 1 } }
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("own")) / "sentinel.safetensors"


def unlabelled(folder, count):
    folder.mkdir()
    pixels, classes = stripes(count, seed=3)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number:03}.png")
    return sorted(folder.iterdir()), classes


@pytest.mark.parametrize(
    ("name", "size"), [("torchvision:squeezenet1_1", 64), ("test_vit", 160), ("test_convnext", 64)]
)
def test_an_imported_network_keeps_its_features_and_gains_both_modules(name, size, tmp_path):
    from torchvision.models import get_model

    model = get_model(name.partition(":")[2]) if ":" in name else timm.create_model(name)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    origin = Origin.open(Source(name, tmp_path / "weights.pt", given=Preprocessing(size=size), needs_labels=False))
    recipe, donor = origin.adapted(Recipe.load("finetune")), origin.members[0].network
    architecture = recipe.members.network.model_copy(update={"fpas": True, "anl": True})
    take_weights(network := architecture.build(3).eval(), donor, head=False)
    images = to_images(crops(2, size=size))
    theirs, ours = donor.outputs(images)[1], network.features(images)
    assert recipe.input.size == size
    assert torch.allclose(ours, theirs) if theirs.ndim == 4 else torch.allclose(ours.flatten(2).mT, theirs[:, 1:])
    network.requires_grad_()(images).square().sum().backward()
    assert network.backbone.fpas[1].weight.grad.any()
    assert network.neck.value.weight.grad.any()
    description = Description(architecture=architecture, labels=LABELS, input=recipe.input, training="")
    Checkpoint(description, network.requires_grad_(False)).save(tmp_path / "member.safetensors")
    assert torch.equal((loaded := Checkpoint.load(tmp_path / "member.safetensors").network)(images), network(images))
    assert trace_network(loaded, size).why_no_map() is None


def test_a_member_takes_over_a_stem_whether_or_not_it_has_fpas():
    first, second = (Pretrained(name="resnet10t", **{module: True}).build(3).eval() for module in ("fpas", "anl"))
    take_weights(second, first, head=True)
    images = to_images(crops(2, size=64))
    assert torch.equal(second(images), first(images))


def test_a_teacher_labels_photos_as_one_of_the_folders_classes(own, tmp_path):
    photos, classes = unlabelled(tmp_path / "photos", 90)
    teacher, two = Origin.open(Source(str(own))), DataFiles([LABELS[2], LABELS[0]], {}, {})
    taught = with_model_labels(two, photos, teacher).training
    expected = {path: [1, None, 0][index] for path, index in zip(photos, classes, strict=True)}
    assert len(taught) > 45
    assert np.mean([expected[path] == index for path, index in taught.items()]) > 0.9
    with pytest.raises(DataError, match="does not know the class 'dog'"):
        with_model_labels(DataFiles([LABELS[0], "dog"], {}, {}), photos, teacher)


def test_images_that_the_first_weights_saw_are_never_held_out(tmp_path):
    files, marks = DataFiles.of(write_classes(tmp_path / "data", 300, 0), None), [*map(fingerprint, stripes(300, 0)[0])]
    index = prepare(files, InputRule(size=16), tmp_path / "pixels", 0, set(marks[:200]))
    assert min(int(index.paths[row].stem) for row in index.held_out) >= 200
    with pytest.raises(DataError, match="there are 50"):
        prepare(files, InputRule(size=16), tmp_path / "pixels", 0, set(marks[:250]))


def test_a_model_and_unlabelled_photos_give_an_accurate_bundle_with_device_cpu(own, tmp_path, caplog, untouchable_gpu):
    unlabelled(tmp_path / "photos", 330)
    (tmp_path / "fast.toml").write_text(FAST)
    options = "--from", own, "--unlabelled", tmp_path / "photos", "--norm", "l2", "--budget", "0.2"
    assert not in_process("train", tmp_path / "fast.toml", *options, "--out", tmp_path / "out", "--device", "cpu")
    bundle, (pixels, classes) = Bundle.open(tmp_path / "out"), stripes(150, seed=9)
    assert (bundle.manifest.labels, bundle.manifest.input.size) == (LABELS, 16)
    assert np.mean(read_all(checked_runner(bundle, "cpu"), pixels).probabilities.argmax(1) == classes) > 0.9
    first, second = (member.training for member in bundle.manifest.members)
    assert all(fact in first for fact in ("from sentinel.safetensors", "model-labelled", "N-FGSM, L2 0.2"))
    assert second.startswith("Continued from the earlier member")
    assert bundle.manifest.graph("cpu").comparison.accuracy is None
    assert caplog.text.index("training will take about") < caplog.text.index("epoch")


def test_options_for_a_model_are_refused_without_one(tmp_path):
    for options in (["--unlabelled", tmp_path], ["--size", 64]):
        assert "need --from" in in_process("train", DATA / "toy-recipe.toml", *options, "--out", tmp_path / "out")


def test_a_hand_written_network_is_really_trained(tmp_path):
    torch.manual_seed(0)
    source = Source(
        "own_models:trained", given=Preprocessing(16, "squash", mean=(0, 0, 0), std=(1, 1, 1)), labels=LABELS
    )
    (tmp_path / "fast.toml").write_text(FAST)
    material = Material(write_classes(tmp_path / "data", 200, 0), origin := Origin.open(source))
    recipe, workspace = Recipe.load(str(tmp_path / "fast.toml"), epochs=1), Workspace(tmp_path / "out")
    context = start(recipe, material, workspace, Processes(torch.device("cpu")), 0)
    (member,), _ = train_lineup(context, context.recipe.members.lineup[:1])
    before, after = (
        next(one for one in model.modules() if isinstance(one, torch.nn.Conv2d)).weight
        for model in (origin.members[0].network, member.network.backbone.foreign)
    )
    assert (before - after).abs().max() > 0.002


def test_a_bundle_takes_no_other_weights_or_preprocessing(tmp_path):
    assert "is a bundle" in in_process(
        "train", "finetune", "--from", "cifar10", "--size", 64, "--out", tmp_path / "out"
    )
