import json

import numpy as np
import pytest

from pictures import DATA
from serving import one_line, steadygaze
from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.card import model_card
from steadygaze.bundles.writing import seal
from steadygaze.runtime.runners import CpuRunner
from steadygaze_training.batches import to_images
from steadygaze_training.defence.loading import load_defence
from tiny import LABELS, stripes


def edit_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def expect_other_answers(folder):
    """Make a sound bundle whose stored answers differ from its graph's, as on a faulty processor."""
    bundle = Bundle.open(folder)
    with np.load(folder / "replay.npz") as stored:
        arrays = dict(stored)
    np.savez(folder / "replay.npz", **arrays | {"cpu_probabilities": 1 - arrays["cpu_probabilities"]})
    for name in ("manifest.json", "README.md"):
        (folder / name).unlink()
    seal(folder, bundle.manifest, bundle.calibration)


DAMAGE = {
    "cpu.onnx does not match its SHA-256": lambda folder: flip_a_bit(folder / "cpu.onnx"),
    "member-1.safetensors cannot be read": lambda folder: (folder / "member-1.safetensors").unlink(),
    "manifest.json is not a manifest": lambda folder: (folder / "manifest.json").write_text('{"format_'),
    "is not a bundle": lambda folder: (folder / "manifest.json").unlink(),
    "has format 3, and this release reads up to 2": lambda folder: edit_manifest(folder, format_version=3, new=1),
    "should match pattern": lambda folder: edit_manifest(folder, files={"../secret": "0"}),
    "not one label for each class": lambda folder: edit_manifest(folder, labels=["one", "two"]),
    "another input size": lambda folder: edit_manifest(folder, input={"size": 224}),
    "answers its stored input differently": expect_other_answers,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_bundle_stops_the_start_with_one_line(toy, cause):
    DAMAGE[cause](toy)
    assert cause in one_line(steadygaze("serve", toy, "--port", 0, "--device", "cpu"))


def test_a_bad_bundle_stops_several_workers_with_one_line(toy):
    flip_a_bit(toy / "cpu.onnx")
    assert "cpu.onnx does not match" in one_line(steadygaze("serve", toy, "--port", 0, "--workers", 2))


def test_a_local_bundle_called_cifar10_is_not_passed_over(toy, monkeypatch):
    monkeypatch.chdir(toy.rename(toy.with_name("cifar10")).parent)
    assert Bundle.open("cifar10").manifest.labels == LABELS


def test_a_stored_bundle_of_format_1_opens_whole():
    """The folder is as the first release wrote it. Never export it again."""
    bundle, (pixels, classes) = Bundle.open(DATA / "format-1"), stripes(60, seed=3)
    assert (bundle.manifest.labels, bundle.calibration.counts) == (LABELS, {"native": 300})
    for device in bundle.manifest.graphs:
        reading, defence = (
            CpuRunner(bundle.read(bundle.manifest.graph(device).file))(pixels),
            load_defence(bundle, device),
        )
        analysis = defence.analyse(to_images(pixels))
        assert np.mean(reading.probabilities.argmax(1) == classes) > 0.85
        assert np.abs(reading.probabilities - analysis.logits.softmax(1).numpy()).mean() < 0.03
        assert np.corrcoef(reading.score, defence.detector(analysis.signals))[0, 1] > 0.95


def test_the_shipped_bundle_is_small_and_its_card_is_current(shipped):
    assert sum(file.stat().st_size for file in shipped.path.iterdir()) < 35e6
    assert sum(file.stat().st_size for file in shipped.path.parent.rglob("*.*") if file.suffix != ".pyc") < 40e6
    assert (shipped.path / "README.md").read_text("utf-8").startswith(model_card(shipped.manifest, shipped.calibration))


def test_class_names_stay_text_in_the_card(shipped):
    manifest = shipped.manifest.model_copy(update={"labels": ["<img src=x>", "[a](b)\n# c"]})
    card = model_card(manifest, shipped.calibration)
    assert not any(markup in card for markup in ("<img", "](", "\n# c"))
