"""The pieces of the training method, each against a worked value or another implementation."""

import math

import numpy as np
import pytest
import timm
import torch
from scipy.stats import kstest
from torch import nn
from torch.nn.functional import cross_entropy

from pictures import crops
from steadygaze.errors import ParameterError
from steadygaze_training.attacks.base import Budget
from steadygaze_training.attacks.ddn import DDN
from steadygaze_training.attacks.gradient import PGD, NoisyFGSM
from steadygaze_training.batches import to_images
from steadygaze_training.networks.pretrained import Pretrained
from steadygaze_training.networks.wide_resnet import WideResNet
from steadygaze_training.train.augment import augment, darken_some, sometimes
from steadygaze_training.train.boosting import balanced_weights, boost
from steadygaze_training.train.distributed import Processes
from steadygaze_training.train.guard import CHECK_EVERY, Guard
from steadygaze_training.train.objectives.standard import PairLoss
from steadygaze_training.train.recipe import Augmentation, Schedule
from steadygaze_training.train.schedule import ramped, training_size
from steadygaze_training.train.weight_perturbation import perturbed


def test_samme_gives_the_worked_vote_and_weights():
    vote, weights = boost(torch.ones(4), torch.tensor([1.0, 0, 0, 0]), classes=10, shrinkage=0.1)
    assert vote == pytest.approx(math.log(27))
    assert (weights / weights[1]).tolist() == pytest.approx([27**0.1, 1, 1, 1])
    assert weights.mean().item() == pytest.approx(1)


@pytest.mark.parametrize("wrong", [0.0, 1.0])
def test_a_perfect_or_a_hopeless_member_still_gets_a_usable_vote(wrong):
    vote, weights = boost(torch.ones(4), torch.full((4,), wrong), classes=2, shrinkage=0.1)
    assert 0 < vote < 10
    assert weights.tolist() == pytest.approx([1] * 4)


def test_a_class_four_times_rarer_weighs_twice_as_much():
    weights = balanced_weights(torch.tensor([0, 0, 0, 0, 1]))
    assert (weights[4] / weights[0]).item() == pytest.approx(2)


@pytest.mark.parametrize(("distance", "reached"), [(0.3, 0.3), (0.8, 0.8), (5.0, 1.0)])
def test_ddn_settles_at_a_linear_models_boundary_or_at_its_budget(distance, reached):
    torch.manual_seed(0)
    image, normal = torch.full((1, 3, 8, 8), 0.5), nn.functional.normalize(torch.randn(192), dim=0)

    def model(images):
        lead = (images - image).flatten(1) @ normal - distance
        return torch.stack([torch.zeros_like(lead), lead], dim=1)

    change = DDN(Budget("l2", 1.0), steps=60, start=0.6, gamma=0.03)(model, image, torch.tensor([0])) - image
    assert change.norm().item() == pytest.approx(reached, rel=0.04)
    assert (change.flatten() @ normal).item() == pytest.approx(change.norm().item(), rel=1e-3)


def test_the_pair_loss_is_the_mean_cross_entropy_plus_beta_times_the_attentions_distance():
    torch.manual_seed(0)
    network = WideResNet(depth=10, widen=1, anl=True).build(3).eval()
    nn.init.normal_(network.neck.query.weight, std=30)
    clean, attacked, labels = to_images(crops(4)), to_images(crops(4, seed=1)), torch.tensor([0, 1, 2, 0])

    def attention(images):
        cells = network.trunk(images).flatten(2).mT
        return (network.neck.query(cells) @ network.neck.key(cells).mT / math.sqrt(8)).softmax(2)

    distance = torch.linalg.matrix_norm(attention(clean) - attention(attacked))
    entropy = sum(cross_entropy(network(images), labels, reduction="none") for images in (clean, attacked)) / 2
    loss, wrong = PairLoss(network, label_smoothing=0, view="raw", noise=0, beta=0.5)(clean, labels, attacked)
    assert distance.min() > 0.01
    assert torch.allclose(loss, entropy + 0.5 * distance, atol=1e-4)
    assert torch.equal(wrong, network(attacked).argmax(1) != labels)


def test_without_a_zoom_augmentation_only_flips_and_shifts_whole_pixels():
    torch.manual_seed(0)
    image = torch.rand(1, 3, 16, 16)
    padded = torch.from_numpy(np.pad(image[0], ((0, 0), (2, 2), (2, 2)), mode="symmetric"))
    shifts = torch.stack([padded[:, top : top + 16, left : left + 16] for top in range(5) for left in range(5)])
    possible = torch.cat([shifts, shifts.flip(3)]).flatten(1)
    gaps, chosen = torch.cdist(
        augment(image.expand(600, -1, -1, -1), Augmentation()).flatten(1), possible, math.inf
    ).min(1)
    assert gaps.max() < 1e-4
    assert len(chosen.unique()) == 50


def test_each_change_reaches_its_share_of_the_images():
    torch.manual_seed(0)
    marks = sometimes(torch.zeros(4000, 1, 1, 1), [lambda images: images + 1, lambda images: images + 2], share=1 / 8)
    assert (marks.flatten().long().bincount() / 4000).tolist() == pytest.approx([0.75, 0.125, 0.125], abs=0.02)


@pytest.mark.parametrize("name", ["resnet18", "densenet121", "regnety_002", "efficientnet_b0"])
def test_a_grafted_network_computes_exactly_what_the_original_did_and_can_learn_more(name):
    torch.manual_seed(0)
    original = timm.create_model(name).eval()
    torch.manual_seed(0)
    grafted = Pretrained(name=name, fpas=True, anl=True).build(1000).eval()
    images = to_images(crops(2, size=75)).contiguous()
    features = original.forward_features((images - grafted.mean) / grafted.std)
    assert torch.equal(grafted.features(images), features)
    assert torch.equal(grafted(images), original.forward_head(features))
    grafted.train()(images).square().sum().backward()
    gradients = [
        one.grad for key, one in grafted.named_parameters() if key.endswith(("project.weight", "value.weight"))
    ]
    assert [bool(gradient.any()) for gradient in gradients] == [True, True]


@pytest.mark.parametrize(
    "name", ["vit_tiny_patch16_224", "convnext_atto", "mobilenetv3_small_050", "crossvit_tiny_240", "no_such_network"]
)
def test_a_network_that_fpas_and_anl_cannot_be_added_to_is_refused_by_name(name):
    with pytest.raises(ParameterError, match=name):
        Pretrained(name=name).build(10)


class Misleading(nn.Module):
    """Right where one signed step of 0.1 from grey lands, but wrong where a shorter one does."""

    def __init__(self, misleads):
        super().__init__()
        self.misleads = misleads

    def forward(self, images):
        reach = (images - 0.5).mean((1, 2, 3)).abs() + 1e-3 * images.mean((1, 2, 3))
        lead = 1 - 3 * self.misleads * (reach.clamp(max=0.1) * 10 * math.pi).sin() - 0.01 * reach
        return torch.stack([lead, 0 * lead], 1)


def test_the_guard_takes_more_steps_only_while_one_step_is_misled():
    torch.manual_seed(0)
    guard, usual = Guard(Processes(torch.device("cpu"))), NoisyFGSM(Budget("linf", 0.1))
    batch = torch.full((64, 3, 1, 1), 0.5), torch.zeros(64, dtype=torch.long)
    turns = [(CHECK_EVERY - 1, False), (CHECK_EVERY, True), (2 * CHECK_EVERY - 1, True), (2 * CHECK_EVERY, False)]
    chosen = [guard.attack(usual, step, Misleading(misleads), *batch) for step, misleads in turns]
    assert [type(attack) for attack in chosen] == [NoisyFGSM, NoisyFGSM, PGD, PGD]
    assert guard.attack(usual, 3 * CHECK_EVERY - 1, Misleading(False), *batch) is usual


def test_noisy_fgsm_is_uniform_noise_plus_a_whole_step():
    torch.manual_seed(0)
    images, slopes = torch.full((50, 3, 8, 8), 0.5), torch.randn(192, 2)
    moved = NoisyFGSM(Budget("linf", 0.1))(lambda one: one.flatten(1) @ slopes, images, torch.zeros(50).long())
    noise = (moved - images).flatten(1) - 0.1 * (slopes[:, 1] - slopes[:, 0]).sign()
    assert kstest(noise.flatten(), "uniform", (-0.1, 0.2)).pvalue > 0.01


def test_the_size_and_the_budget_grow_as_the_recipe_says():
    schedule = Schedule(epochs=1, learning_rate=1, scales=[0.45, 0.7, 1])
    assert [training_size(schedule, 150, progress) for progress in (0, 0.33, 0.34, 0.99)] == [64, 64, 112, 150]
    radii = [ramped(PGD(Budget("l2", 2)), 0.2, progress).budget.radius for progress in (0.05, 0.2, 0.9)]
    assert radii == pytest.approx([0.5, 2, 2])


def test_weights_are_perturbed_uphill_by_their_share_and_then_restored():
    torch.manual_seed(0)
    layer, images = nn.Conv2d(3, 4, 3), torch.rand(5, 3, 6, 6)
    before, loss = layer.weight.detach().clone(), layer(images).square().mean()
    with perturbed([layer.weight], loss, 0.05):
        assert ((layer.weight - before).norm() / before.norm()).item() == pytest.approx(0.05)
        assert layer(images).square().mean() > loss
    assert torch.allclose(layer.weight, before, atol=1e-7)


def test_darkened_images_come_back_stretched_with_the_gain_that_a_perturbation_gets():
    torch.manual_seed(0)
    images, gains = darken_some(torch.linspace(0, 1, 1024).view(32, 32).expand(400, 3, 32, 32), 0.25)
    dark = gains.flatten() > 1
    steps = [255 * image.unique().diff().median() for image in images[dark]]
    assert dark.float().mean().item() == pytest.approx(0.25, abs=0.06)
    assert torch.allclose(torch.stack(steps), gains[dark].flatten(), atol=1e-2)
