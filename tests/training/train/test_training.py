import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pictures import DATA, saved
from serving import in_process, serving, steadygaze
from steadygaze.bundles.bundle import Bundle
from steadygaze.imaging.decode import fingerprint
from steadygaze_training.attacks.base import Budget, craft
from steadygaze_training.attacks.gradient import PGD
from steadygaze_training.batches import to_images, to_pixels
from steadygaze_training.defence.loading import load_defence
from tiny import LABELS, stripes, write_classes

RECIPE = DATA / "toy-recipe.toml"
NETWORKS = ("sentinel.safetensors", "member-1.safetensors", "member-2.safetensors")
SAVING_EVERY_STEP = """
import os, signal, steadygaze.cli.main, steadygaze_training.train.trainer as trainer
trainer.SAVE_SECONDS, write, saves = 0, trainer.write_whole, []

def write_and_perhaps_die(path, content):
    write(path, content)
    saves.append(path.stem.split("-")[0])
    if saves.count(os.environ["STAGE"]) == 7:
        os.kill(os.getpid(), signal.SIGKILL)

trainer.write_whole = write_and_perhaps_die
steadygaze.cli.main.main()
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("data"), 420, seed=0)


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundles") / "toy"
    result = steadygaze("train", RECIPE, "--data", data, "--out", out, OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr
    return Bundle.open(out)


def accuracy(server, pixels, classes, view=None):
    answers = [answer for part in np.split(pixels, 3) for answer in server.batch(map(saved, part)).json()["results"]]
    labels = [(answer["views"][view] if view else answer)["label"] for answer in answers]
    return np.mean([label == LABELS[index] for label, index in zip(labels, classes, strict=True)])


def test_a_model_trained_from_a_folder_serves_and_is_more_robust_than_its_sentinel(trained):
    torch.manual_seed(0)
    (pixels, classes), defence = stripes(150, seed=5), load_defence(trained)
    indices = torch.tensor([trained.manifest.labels.index(LABELS[index]) for index in classes])
    on_members, on_sentinel = (
        to_pixels(craft(PGD(Budget("l2", 0.5), 10), target, to_images(pixels), indices))
        for target in (defence.answer_logits, defence.sentinel_logits)
    )
    with serving(trained.path) as server:
        assert accuracy(server, pixels, classes) > 0.9
        assert accuracy(server, pixels, classes, "raw") > 0.9
        assert accuracy(server, on_members, classes) > accuracy(server, on_sentinel, classes, "raw") + 0.1


def test_a_finished_run_leaves_a_card_and_its_curves_and_nothing_else(trained):
    workspace, card = trained.path.with_name("toy.training"), (trained.path / "README.md").read_text("utf-8")
    assert all(fact in card for fact in ("with FPAS", "with ANL", "DDN-3", "SAMME", "309 images"))
    assert [entry.name for entry in workspace.iterdir()] == ["curves"]
    curves = EventAccumulator(str(workspace / "curves" / "anl-after-fpas")).Reload()
    clean, robust = (curves.Scalars(f"accuracy/{kind}") for kind in ("clean", "robust"))
    assert [point.step for point in clean] == [point.step for point in robust] == [1, 2, 3, 4, 5]
    assert clean[-1].value > 0.8


def test_the_bundle_records_its_training_images_and_no_others(trained):
    marks, calibration = set(map(fingerprint, stripes(420, seed=0)[0])), trained.calibration
    assert len(trained.trained_on()) == 309
    assert trained.trained_on() < marks - {*calibration.fitted_on, *calibration.calibrated_on}


def test_a_finished_bundle_is_not_overwritten_unasked(trained, data):
    assert "--overwrite" in in_process("train", RECIPE, "--data", data, "--out", trained.path)
    assert Bundle.open(trained.path).version == trained.version


def test_a_run_killed_in_mid_epoch_ends_exactly_as_the_unbroken_one(trained, data, tmp_path):
    arguments = ["train", RECIPE, "--data", data, "--out", tmp_path / "toy"]
    for stage in ("fpas", "anl"):
        environment = os.environ | {"OMP_NUM_THREADS": "1", "STAGE": stage}
        assert subprocess.run([sys.executable, "-c", SAVING_EVERY_STEP, *arguments], env=environment).returncode == -9
    assert "unfinished run with other seed" in in_process(*arguments, "--seed", 1)
    result = steadygaze(*arguments, OMP_NUM_THREADS="1")
    assert "resuming" in result.stderr
    assert "\nfpas, epoch" not in result.stderr
    resumed = Bundle.open(tmp_path / "toy")
    assert resumed.manifest.members == trained.manifest.members
    assert resumed.manifest.files == trained.manifest.files


def test_two_processes_train_one_bundle_together_with_the_papers_schedule(tmp_path):
    recipe, data = tmp_path / "recipe.toml", write_classes(tmp_path / "data", 270, seed=0)
    paper = "dropout = 0.3 }\ndecay_every = 2\npretraining = { epochs = 2, learning_rate = 0.05, batch_size = 20 }"
    head, _, tail = RECIPE.read_text().rpartition(" }")
    recipe.write_text(f"{head}, {paper}{tail}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", "-m", "steadygaze", "train", recipe, "--data", data, "--epochs", "3"]
    result = subprocess.run([*command, "--out", tmp_path / "toy"], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("anl-after-fpas, epoch 3 of 3") == result.stderr.count("wrote ") == 1
    assert Bundle.open(tmp_path / "toy").manifest.graph("cpu").comparison.accuracy > 0.85


def test_mistakes_are_refused_before_training_starts(data, tmp_path):
    assert "--data" in in_process("train", "finetune", "--out", tmp_path / "out")
    assert "inside --data" in in_process("train", RECIPE, "--data", data, "--out", data / "model")
    assert not list(tmp_path.iterdir())
