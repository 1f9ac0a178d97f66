"""The attacks that aim at a sure answer, and the report's curve."""

import json

import pytest
import torch
from PIL import Image

from pictures import crops
from serving import in_process
from steadygaze import Classifier
from steadygaze_training.attacks.base import Budget, lead
from steadygaze_training.attacks.gradient import Convincing


def test_the_largest_wrong_lead_of_a_linear_model_is_found_in_the_class_that_moves_fastest():
    def model(images):
        first, second = (images - 0.5).flatten(1)[:, :2].T
        return torch.stack([1 + 0 * first, 0.9 + first, 10 * second], 1)

    found = Convincing(Budget("l2", 0.3))(model, torch.full((1, 3, 2, 2), 0.5), torch.tensor([0]))
    assert lead(model(found), torch.tensor([2])).item() == pytest.approx(2, abs=0.02)


def test_the_curve_starts_at_the_headline_and_gives_up_what_the_service_does(tmp_path):
    pixels = crops(4)
    with Classifier(device="cpu") as classifier:
        answers = [*classifier.classify_many([*pixels])]
    for number, (image, answer) in enumerate(zip(pixels, answers, strict=True)):
        (folder := tmp_path / "data" / answer.label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    options = "--only", "everything", "--steps", 2, "--norm", "l2", "--budget", 1
    assert not in_process("evaluate", "cifar10", "--data", tmp_path / "data", *options, "--out", tmp_path / "out")
    report = json.loads((tmp_path / "out" / "report.json").read_bytes())
    curve, dark = report["tables"]["unsure"], report["tables"]["dark"]
    passing = [row["wrong_unflagged_and_sure"]["count"] for row in curve]
    assert passing == sorted(passing, reverse=True)
    assert passing[0] == report["headlines"]["wrong_and_unflagged"]["count"] > passing[-1]
    assert [row["clean_given_up"]["count"] for row in curve[:2]] == [0, sum(one.unsure for one in answers)]
    assert dark[0]["wrong_with_enough_lead"]["count"] >= curve[0]["wrong_with_enough_lead"]["count"]
