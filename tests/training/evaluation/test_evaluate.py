import json
import shutil
from dataclasses import dataclass, replace
from io import BytesIO

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pictures import DATA, crops, distance, saved
from serving import in_process
from steadygaze.bundles.bundle import Bundle
from steadygaze.imaging.decode import decode, fingerprint
from steadygaze.manifest import InputRule
from steadygaze_training.attacks.autoattack import Square
from steadygaze_training.attacks.base import Budget
from steadygaze_training.attacks.gradient import FGSM, PGD
from steadygaze_training.batches import to_images, to_pixels
from steadygaze_training.evaluation import trials
from steadygaze_training.evaluation.plan import HUGE
from steadygaze_training.evaluation.resizing import HiddenImage, behind_scaling, framed
from steadygaze_training.evaluation.sample import Sample
from steadygaze_training.evaluation.summary import Summary
from steadygaze_training.evaluation.surrogates import load_surrogates
from steadygaze_training.evaluation.target import ServedResults, Target
from steadygaze_training.evaluation.trials import Outcome, Trial, TrialRunner
from steadygaze_training.report.blocks import Share
from tiny import LABELS, stripes, write_classes

TOY, BUDGET = DATA / "format-1", Budget("l2", 0.5)


@pytest.fixture(scope="module")
def command(stripes_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluation")
    training, surrogate = write_classes(folder / "training", 300, seed=5), folder / "vgg.safetensors"
    assert not in_process("surrogate", "vgg", "--data", training, "--out", surrogate, "--size", 16, "--epochs", 12)
    np.savez(folder / "patches.npz", patches=crops(2, size=50), targets=[0, 1])
    options = [
        "--surrogate",
        surrogate,
        "--patches",
        folder / "patches.npz",
        "--steps",
        4,
        "--norm",
        "l2",
        "--budget",
        0.6,
    ]
    return ["evaluate", TOY, "--data", stripes_folder, "--limit", 12, *options, "--out", folder / "out"]


@pytest.fixture(scope="module")
def report(command):
    assert not in_process(*command)
    return json.loads((command[-1] / "report.json").read_bytes())


def test_the_headline_is_at_least_as_bad_as_any_one_attack_within_the_budget(report):
    headline, tables = report["headlines"], report["tables"]
    rows = [row for group in ("query", "weights") for row in tables[group] if row["attack"].endswith("L2 0.6")]
    assert max(row["wrong_and_unflagged"]["count"] for row in rows) <= headline["wrong_and_unflagged"]["count"]
    assert headline["robust_accuracy"]["count"] <= min(row["label_right"]["count"] for row in rows)
    assert headline["robust_accuracy"]["share"] < headline["clean_accuracy"]["share"] - 0.2
    assert [len(tables[name]) for name in ("attackers", "transfer", "patch", "parts")] == [6, 10, 2, 6]
    assert tables["by_budget"][-1]["label_right"]["count"] == 0
    assert any("AutoAttack" in line for line in report["left_out"])
    assert not report["warnings"]


def test_the_page_needs_no_other_file_and_keeps_class_names_as_text(report, command, browser):
    browser.get((command[-1] / "report.html").as_uri())
    text = browser.find_element("tag name", "body").text
    assert f"{report['headlines']['wrong_and_unflagged']['share']:.1%}" in text
    assert "=1+1 & {x}" in text
    pictures = browser.execute_script("return [...document.images].map((one) => [one.src, one.naturalWidth])")
    assert len(pictures) > 20
    assert all(source.startswith("data:") and width for source, width in pictures)
    assert not browser.get_log("browser")


def test_a_second_run_repeats_no_finished_attack_and_redoes_a_lost_one_alike(report, command, monkeypatch):
    attempts, attempt = [], TrialRunner._attempt
    monkeypatch.setattr(TrialRunner, "_attempt", lambda *given: attempts.append(given) or attempt(*given))
    for file in sorted((command[-1] / "attacks").iterdir())[:3]:
        file.unlink()
    assert not in_process(*command)
    again = json.loads((command[-1] / "report.json").read_bytes())
    assert len(attempts) == 3
    assert again["tables"] | {"cost": None} == report["tables"] | {"cost": None}


def test_fail_under_is_a_gate_on_the_headline(report, command):
    safe = 1 - report["headlines"]["wrong_and_unflagged"]["share"]
    assert in_process(*command, "--fail-under", safe + 0.01) == 3
    assert "0.65" in in_process(*command, "--fail-under", 65)
    assert "add weights" in in_process(*command, "--fail-under", 0.5, "--only", "patch")


def test_a_budget_without_its_norm_is_refused(stripes_folder, tmp_path):
    assert "--norm" in in_process("evaluate", TOY, "--data", stripes_folder, "--out", tmp_path, "--budget", "8/255")


def test_a_surrogates_classes_are_matched_by_name(command):
    (surrogate,) = load_surrogates([str(command[command.index("--surrogate") + 1])], LABELS)
    pixels, classes = stripes(60, seed=8)
    assert surrogate.checkpoint.description.labels != LABELS
    assert np.mean(surrogate(to_images(pixels)).argmax(1).numpy() == classes) > 0.6
    assert load_surrogates([], LABELS) == []


def test_the_shipped_surrogates_are_found_for_the_shipped_classes(shipped):
    assert [one.name for one in load_surrogates([], shipped.manifest.labels)] == ["cifar10-alexnet", "cifar10-vgg"]


def test_other_classes_are_refused_with_the_names_that_differ(stripes_folder, tmp_path):
    data = shutil.copytree(stripes_folder, tmp_path / "data" / "test")
    (data / "upright").rename(data / "Upright")
    message = in_process("evaluate", TOY, "--data", tmp_path / "data", "--out", tmp_path / "out")
    assert "not classes of the model: Upright" in message
    assert "without a folder are upright" in message


def test_images_that_made_the_bundle_are_warned_of(stripes_folder, monkeypatch):
    bundle = Bundle.open(TOY)
    sample = Sample.draw(stripes_folder, LABELS, bundle.manifest.input, limit=9, seed=0)
    marks = sample.images.fingerprints
    monkeypatch.setattr(Bundle, "trained_on", lambda _: set(marks[:2]))
    seen = replace(bundle, calibration=bundle.calibration.model_copy(update={"calibrated_on": marks[2:5]}))
    assert [line.split(" of these")[0][-1] for line in sample.warnings(seen)] == ["2", "3"]
    assert np.bincount(sample.truth).tolist() == [3, 3, 3]


def test_the_shipped_bundle_knows_its_training_images(shipped):
    assert len(shipped.trained_on()) == 47_000
    assert shipped.trained_on().isdisjoint([*shipped.calibration.calibrated_on, fingerprint(crops(1)[0])])


def test_images_are_judged_as_the_server_judges_them(server, shipped):
    served = Target(shipped, "cpu", 0.3)
    for uploads in (crops(12), framed(crops(12), shipped.manifest.input)):
        (pixels,), arrivals = served.receive(uploads)
        ours = served.answer((pixels,), arrivals)
        replies = server.batch(map(saved, uploads), false_alarm_rate=0.3).json()["results"]
        assert [(one["class_index"], one["flag"]["flagged"]) for one in replies] == [
            *zip(ours.label, ours.flagged, strict=True)
        ]
        assert [one["flag"]["p_value"] for one in replies] == pytest.approx(ours.p_value)
        if arrivals[0] == served.laxest:
            assert (served.logits_and_alarm(to_images(pixels))[:, -1] > 0).tolist() == ours.flagged.tolist()


def test_an_attack_that_breaks_its_budget_stops_the_run(stripes_folder, tmp_path, monkeypatch):
    served = Target(Bundle.open(TOY), "cpu")
    sample = Sample.draw(stripes_folder, LABELS, InputRule(size=16), limit=3, seed=0)
    monkeypatch.setattr(trials, "craft", lambda attack, model, images, labels: 1 - images)
    with pytest.raises(AssertionError, match="broke its budget"):
        TrialRunner(served, sample, tmp_path, 0).run(Trial("weights", "it", served.logits, FGSM(BUDGET), 3), print)


@given(size=st.integers(8, 70), fraction=st.sampled_from([1, 0.95, 0.9, 0.875, 0.5]))
def test_a_framed_image_arrives_as_a_photo_with_the_same_pixels(size, fraction):
    rule, pixels = (
        InputRule(size=size, crop_fraction=fraction),
        np.random.default_rng(0).integers(256, size=(1, size, size, 3)),
    )
    picture = decode(BytesIO(saved(framed(pixels.astype(np.uint8), rule)[0])), rule)
    assert picture.arrival == "photo"
    assert np.array_equal(picture.pixels, pixels[0])


def test_the_differentiable_scaling_is_the_services():
    large = np.random.default_rng(0).integers(60, 200, (1, 64, 64, 3), np.uint8)
    ours = to_pixels(behind_scaling(lambda images: images, 32)(to_images(large)))[0]
    assert distance(ours, decode(BytesIO(saved(large[0])), InputRule(size=32)).pixels) < 0.5


def test_a_hidden_image_takes_over_a_nearest_neighbour_scaler_and_not_the_service():
    images = torch.stack([torch.zeros(3, 128, 128), torch.ones(3, 128, 128)])
    black = to_pixels(HiddenImage()(None, images, torch.tensor([0, 1])))[0]
    assert np.asarray(Image.fromarray(black).resize((32, 32), Image.Resampling.NEAREST)).min() == 255
    assert decode(BytesIO(saved(black)), InputRule(size=32)).pixels.max() < 25


def test_wilsons_interval_has_its_textbook_value():
    share = Share.where([True] * 81 + [False] * 182)
    assert (share.low, share.high) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert Share.where([]) is None


@dataclass
class Tried:
    """For each image: r if right, w if wrong and unflagged, f if wrong and flagged."""

    group: str
    attack: object
    letters: str
    size: float = 0.5


def summary(*tried):
    outcomes = {}
    for one in (Tried("harmless", None, "rrrf", 0), *tried):
        letters = np.array(list(one.letters))
        answers = ServedResults(*[None] * len(ServedResults._fields))._replace(
            label=letters != "r", unflagged_label=letters != "r", flagged=letters == "f"
        )
        sizes, truth = np.full(len(letters), one.size), np.zeros(len(letters))
        outcomes[Trial(one.group, "it", None, one.attack, len(letters))] = Outcome(
            answers, truth, truth, sizes, sizes, {}
        )
    return Summary(outcomes, BUDGET)


def test_the_worst_case_joins_the_attacks_image_by_image():
    found = summary(
        Tried("weights", PGD(BUDGET), "wfrf"),
        Tried("query", Square(BUDGET), "rw"),
        Tried("patch", PGD(HUGE), "wwww", 9),
    )
    assert found.worst().tolist() == [True, True, False, False]
    assert found.worst(["weights"]).tolist() == [True, False, False, False]
    assert found.worst(unflagged=False).tolist() == [True, True, False, True]
    assert found.worst(bounded=False).all()
    assert not list(found.hidden_gradients())


@pytest.mark.parametrize(
    ("tried", "sign"),
    [
        (Tried("query", Square(BUDGET), "ww"), "Square-1000"),
        (Tried("weights", FGSM(BUDGET), "wwrf"), "One step of FGSM"),
        (Tried("sweeps", PGD(HUGE), "wrww", 9), "25% of the labels stay right"),
    ],
)
def test_each_sign_of_hidden_gradients_is_warned_of(tried, sign):
    (warning,) = summary(Tried("weights", PGD(BUDGET), "wrrf"), tried).hidden_gradients()
    assert sign in warning


def test_an_attack_that_only_the_graphs_rounding_stops_is_warned_of():
    found = summary(Tried("weights", PGD(BUDGET), "rrrf"))
    (trial,) = found.of("weights")
    found.outcomes[trial] = found.outcomes[trial]._replace(own_label=np.ones(4))
    assert "left 4 labels wrong in PyTorch, and only 1" in next(found.hidden_gradients())
