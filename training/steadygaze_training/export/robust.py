"""Let a network that its owner says is robust decide the label, after a short attack has tested that claim."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from steadygaze.bundles.card import describe_check
from steadygaze.errors import DataError
from steadygaze.imaging.folders import ImageSet
from steadygaze.manifest import AttackCheck
from steadygaze_training.attacks.autoattack import Square
from steadygaze_training.attacks.base import Attack, Budget, Model, craft
from steadygaze_training.attacks.gradient import PGD
from steadygaze_training.batches import in_batches, to_images, to_pixels
from steadygaze_training.devices import accelerated, torch_device
from steadygaze_training.export.plan import ExportPlan
from steadygaze_training.exportable import Exportable
from steadygaze_training.graphs.building import as_proto
from steadygaze_training.graphs.running import open_session, run_all
from steadygaze_training.size_profiles import profile_for

STEPS, QUERIES = 20, 100
LEAST_KEPT = 0.25
"""Of its correct answers. A network without adversarial training keeps almost none."""
OVERWHELMING = PGD(Budget("linf", 64 / 255), 10)
OVERWHELMED_IMAGES = 12

log = logging.getLogger(__name__)


def _as_model(network: Exportable) -> Model:
    if network.checkpoint:
        return accelerated(network.checkpoint.network)
    session = open_session(as_proto(network.graph.model))

    def logits(images: Tensor) -> Tensor:
        if not len(images):
            return images.new_zeros(0, len(network.labels))
        return torch.from_numpy(run_all(session, to_pixels(images))[0]).to(images)

    return logits


def with_robust_member(plan: ExportPlan, network: Exportable, budget: Budget) -> ExportPlan:
    paths = [path for path, index in plan.images.items() if index >= 0]
    chosen = np.random.default_rng(plan.seed).permutation(len(paths))[: profile_for(network.input.size).images]
    sample, model = ImageSet.read([paths[place] for place in chosen], network.input), _as_model(network)
    images = to_images(sample.pixels).to(torch_device())
    labels = torch.tensor([plan.images[path] for path in sample.paths], device=images.device)
    right = in_batches(model, images).argmax(1) == labels
    before = float(right.float().mean())
    if before < 0.1 + 1 / len(network.labels):
        raise DataError(
            f"the robust network gives the expected class for only {before:.0%} of {len(images)} images; check that "
            "its classes are in the same order, and its --robust-mean and --robust-std"
        )

    def kept(attack: Attack, most: int | None = None) -> float:
        clean, truth = images[right][:most], labels[right][:most]
        return float((in_batches(model, craft(attack, model, clean, truth)).argmax(1) == truth).float().mean())

    attack = PGD(budget, STEPS) if network.checkpoint else Square(budget, QUERIES)
    log.info("attacking the robust network with %s", attack)
    torch.manual_seed(plan.seed)
    share, passed = kept(attack), False
    if share < LEAST_KEPT:
        verdict = "So it is not robust at that budget."
    elif not network.checkpoint:
        verdict = "An ONNX file gives no gradients, and so short a search without them cannot show robustness."
    elif kept(OVERWHELMING, OVERWHELMED_IMAGES) >= LEAST_KEPT:
        verdict = f"But it also survives {OVERWHELMING}, so it hides its gradients, and that figure shows nothing."
    else:
        verdict, passed = "A longer attack would leave less; run `steadygaze evaluate`.", True
    check = AttackCheck(
        attack=str(attack),
        images=len(images),
        labelled=not plan.model_labelled,
        before=before,
        after=before * share,
        passed=passed,
        verdict=verdict,
    )
    log.log(logging.INFO if passed else logging.WARNING, describe_check(check))
    return replace(plan, members=[replace(network, attack_check=check)], votes=[1.0])
