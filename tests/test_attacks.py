import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pictures import ROOT, crops
from serving import one_line, steadygaze
from steadygaze_training.attacks.base import Budget, craft
from steadygaze_training.attacks.deepfool import DeepFool
from steadygaze_training.attacks.gradient import FGSM, PGD
from steadygaze_training.defence import to_images

ATTACKS = [FGSM(Budget("linf", 8 / 255)), PGD(Budget("linf", 4 / 255), 10), PGD(Budget("l2", 0.7), 10), DeepFool()]


@pytest.fixture
def linear():
    """A two-class linear model, whose best attacks are known exactly; and an image that it puts in class 1."""
    torch.manual_seed(0)
    model, image = nn.Sequential(nn.Flatten(), nn.Linear(192, 2)).requires_grad_(False), torch.full((1, 3, 8, 8), 0.6)
    normal = (model[1].weight[0] - model[1].weight[1]).view(image.shape)
    # The boundary is 0.5 away, and every logit is negative.
    model[1].bias += torch.tensor([-9 - 0.5 * normal.norm(), -9]) - model(image)[0]
    return model, image, normal


@pytest.mark.parametrize("attack", ATTACKS, ids=str)
def test_accuracy_falls_within_the_budget_and_in_8_bits(defence, attack):
    torch.manual_seed(0)
    images = to_images(crops(12))
    labels = defence.sentinel_logits(images).argmax(1)
    attacked = craft(attack, defence.sentinel_logits, images, labels)
    assert (defence.sentinel_logits(attacked).argmax(1) != labels).float().mean() >= 0.5
    assert torch.equal(attacked, (attacked.clamp(0, 1) * 255).round() / 255)
    order = {"linf": torch.inf, "l2": 2}[attack.budget.norm]
    assert (attacked - images).flatten(1).norm(order, dim=1).max() <= attack.budget.radius + 1e-5


@pytest.mark.parametrize("kind", [FGSM, PGD])
def test_gradient_attacks_find_the_optimum_of_a_linear_model(linear, kind):
    model, image, normal = linear
    in_linf = craft(kind(Budget("linf", 4 / 255)), model, image, torch.tensor([1]))
    in_l2 = kind(Budget("l2", 1.0))(model, image, torch.tensor([1]))
    assert torch.allclose(in_linf, image + 4 / 255 * normal.sign(), atol=1e-6)
    assert torch.cosine_similarity((in_l2 - image).flatten(), normal.flatten(), dim=0) > 0.97
    assert (in_l2 - image).norm() == pytest.approx(1.0, abs=1e-4)


def test_deepfool_stops_just_past_the_nearest_boundary_from_the_last_class(linear):
    model, image, _ = linear
    attacked = craft(DeepFool(margin=0), model, image, torch.tensor([1]))
    assert model(attacked).argmax() == 0
    assert 0.5 <= (attacked - image).norm() < 0.53


def test_deepfool_keeps_its_margin_after_rounding(linear):
    model, image, _ = linear
    wrong, right = model(craft(DeepFool(), model, image, torch.tensor([1])))[0]
    assert 0.2 < wrong - right < 0.25


def test_deepfool_leaves_images_that_are_already_wrong(linear):
    model, image, _ = linear
    assert torch.allclose(craft(DeepFool(), model, image, torch.tensor([0])), image)


@given(norm=st.sampled_from(["linf", "l2"]), radius=st.floats(0.001, 2), seed=st.integers(0, 99))
def test_rounding_never_breaks_a_budget(norm, radius, seed):
    random = torch.Generator().manual_seed(seed)
    images = torch.randint(256, (3, 3, 8, 8), generator=random) / 255
    rounded = Budget(norm, radius).round_within(images, torch.rand(images.shape, generator=random))
    assert (rounded - images).flatten(1).norm(2 if norm == "l2" else torch.inf, dim=1).max() <= radius + 1e-5


def test_the_attack_command_raises_the_flag_and_overwrites_nothing(server, tmp_path):
    (tmp_path / "cat.png").write_bytes(b"somebody's own file")
    result = steadygaze("attack", "cifar10", ROOT / "examples" / "cat.jpg", "--out", tmp_path)
    answer = server.classify((tmp_path / "cat-2.png").read_bytes()).json()
    assert (tmp_path / "cat.png").read_bytes() == b"somebody's own file"
    assert (answer["label"], answer["flag"]["flagged"]) == ("cat", True)
    assert answer["views"]["raw"]["label"] != "cat"
    assert f"flagged as {answer['flag']['kind']}" in result.stdout


def test_a_budget_in_levels_is_not_taken_for_one_in_pixel_units(tmp_path):
    result = steadygaze("attack", "cifar10", ROOT / "examples", "--out", tmp_path, "--budget", "8")
    assert "8/255" in one_line(result)
