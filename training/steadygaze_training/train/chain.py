"""The whole chain: the sentinel, the FPAS member, the boosted ANL member, and export."""

import hashlib
import logging
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from steadygaze.bundle import check_replaceable
from steadygaze.errors import DataError
from steadygaze_training.attacks.base import Budget, batch_size
from steadygaze_training.attacks.ddn import DDN
from steadygaze_training.checkpoint import Checkpoint, Description
from steadygaze_training.export import ExportPlan, export
from steadygaze_training.networks.base import Network
from steadygaze_training.networks.pretrained import Pretrained
from steadygaze_training.networks.wide_resnet import WideResNet
from steadygaze_training.squeezers import stretch
from steadygaze_training.train.boosting import balanced_weights, boost
from steadygaze_training.train.dataset import Listing, Rows, prepare
from steadygaze_training.train.download import download_cifar10
from steadygaze_training.train.objectives import CleanLoss, PairLoss
from steadygaze_training.train.recipe import Recipe, Schedule
from steadygaze_training.train.trainer import Setting, Stage, Trainer
from steadygaze_training.train.workspace import Run, Workspace
from steadygaze_training.train.world import joined_world

PROBE_IMAGES_PER_CLASS = 50
PROBE_LOGIT_SCALE = 6

log = logging.getLogger(__name__)


def train(recipe: Recipe, data: Path | None, out: Path, *, seed: int = 0, overwrite: bool = False) -> None:
    """Write the bundle `out`. After a kill at any moment, the same call goes on from the last saved step."""
    out = out.resolve()
    workspace = Workspace(out)
    check_replaceable(out, overwrite=overwrite)
    with joined_world() as world:
        world.in_leader(lambda: _start(recipe, data, workspace, seed, world.size))
        index = workspace.index()
        setting = Setting(recipe, Rows(index, recipe.input, workspace.pixels, world.device), world, workspace, seed)
        weights = balanced_weights(setting.rows.classes[setting.rows.training])
        sentinel = _train_sentinel(setting, index.labels, weights)
        members: list[Checkpoint] = []
        votes: list[float] = []
        for module in ("fpas", "anl"):
            member, wrong = _train_member(setting, index.labels, weights, module, boosted=bool(members))
            vote, weights = boost(weights, wrong, classes=len(index.labels), shrinkage=recipe.members.shrinkage)
            members.append(member)
            votes.append(vote)
    if world.leads:
        held_out = {index.paths[row]: index.classes[row] for row in index.held_out}
        export(ExportPlan(sentinel, members, votes, recipe.view, held_out, seed=seed), out, overwrite=overwrite)
        workspace.finish()
        log.info("wrote %s", out)


def _start(recipe: Recipe, data: Path | None, workspace: Workspace, seed: int, processes: int) -> None:
    if data is None:
        if recipe.data.download is None:
            raise DataError("this recipe has no data set of its own; give a folder of class folders as --data")
        data = download_cifar10(workspace.downloads)
    elif workspace.path.is_relative_to(data.resolve()):
        raise DataError("--out is inside --data, where it would be taken for a class; put it elsewhere")
    listing = Listing.of(data.resolve(), recipe.data.classes)
    files = [
        (str(path), path.stat().st_size, index)
        for path, index in (listing.training | listing.validation).items()
        if path.exists()
    ]
    run = Run(recipe=recipe, seed=seed, processes=processes, data=hashlib.sha256(repr(files).encode()).hexdigest())
    if workspace.resumes(run):
        log.info("resuming from %s", workspace.path)
        return
    # A network that cannot be built is refused now, and not after the sentinel has been trained.
    for architecture in (recipe.sentinel.network, recipe.members.network.model_copy(update={"fpas": True})):
        _check_buildable(architecture, len(listing.labels), recipe.input.size)
    workspace.clear()
    index = prepare(listing, recipe.input, workspace.pixels, seed)
    workspace.start(run, index)
    counts = len(index.labels), len(index.training), len(index.validation), len(index.held_out)
    log.info("%d classes; %d images to train on, %d to validate on, and %d held out for export", *counts)
    log.info("for the curves, run: tensorboard --logdir %s", workspace.curves)


def _check_buildable(architecture: WideResNet | Pretrained, classes: int, size: int) -> None:
    if isinstance(architecture, Pretrained):
        network = architecture.build(classes, download=True).eval()
        try:
            network(torch.zeros(1, 3, size, size))
        except RuntimeError as error:
            raise DataError(f"{architecture} does not run at {size} px: {error}") from error


def _new_network(setting: Setting, architecture: WideResNet | Pretrained, classes: int) -> Network:
    setting.reseed(str(architecture))
    if isinstance(architecture, WideResNet):
        return architecture.build(classes)
    network = architecture.build(classes, download=True)
    _fit_head(network.to(setting.world.device).eval().requires_grad_(False), setting.rows, classes)
    return network


def _fit_head(network: Network, rows: Rows, classes: int) -> None:
    """Start a new head at its ridge regression. A random one's gradients would wreck the pretrained features."""
    chosen = rows.training[:: max(1, len(rows.training) // (PROBE_IMAGES_PER_CLASS * classes))]
    batches = chosen.split(batch_size(rows.images(chosen[:1])))
    features = torch.cat([network.features(stretch(rows.images(batch))).mean((2, 3)) for batch in batches]).double()
    centred = features - features.mean(0)
    moments = centred.T @ centred
    ridge = (moments.diag().mean() + 1e-6) * torch.eye(len(moments), device=moments.device)
    weight = PROBE_LOGIT_SCALE * torch.linalg.solve(
        moments + ridge, centred.T @ one_hot(rows.classes[chosen], classes).double()
    )
    network.head.load_state_dict({"weight": weight.T, "bias": -features.mean(0) @ weight})


def _train_clean(setting: Setting, name: str, network: Network, schedule: Schedule, weights: Tensor) -> Network:
    trainer = Trainer(
        Stage(name, CleanLoss(network, label_smoothing=schedule.label_smoothing), schedule, weights), setting
    )
    trainer.run()
    return trainer.average


def _train_sentinel(setting: Setting, labels: list[str], weights: Tensor) -> Checkpoint:
    plan = setting.recipe.sentinel
    network = _train_clean(setting, "sentinel", _new_network(setting, plan.network, len(labels)), plan, weights)
    how = f"for {plan.epochs} epochs, with no adversarial training; half of the images were smoothed or squeezed."
    return _checkpoint(setting, plan.network, labels, network, how)


def _train_member(
    setting: Setting, labels: list[str], weights: Tensor, module: str, *, boosted: bool
) -> tuple[Checkpoint, Tensor]:
    """The member, and its errors on the adversarial training images."""
    recipe, plan, adversary = setting.recipe, setting.recipe.members, setting.recipe.adversary
    architecture = plan.network.model_copy(update={module: True})
    network = _new_network(setting, architecture, len(labels))
    if plan.pretraining:
        network = _train_clean(setting, f"{module}-pretraining", network, plan.pretraining, weights)
    attack = DDN(Budget("l2", adversary.max_norm), adversary.steps, adversary.start)
    noise, beta = recipe.augmentation.noise, plan.attention_loss
    objective = PairLoss(network, label_smoothing=plan.label_smoothing, view=recipe.view, noise=noise, beta=beta)
    trainer = Trainer(Stage(module, objective, plan, weights, attack, recipe.view), setting)
    trainer.run()
    how = [f"for {plan.epochs} epochs, on pairs of a clean image and its adversarial copy ({attack})."]
    how += [f"Before that, {plan.pretraining.epochs} epochs on clean images."] if plan.pretraining else []
    how += [f"With ANL's attention loss (β = {beta:g})."] if architecture.anl else []
    how += [f"Boosted on the earlier member's errors, by SAMME with shrinkage {plan.shrinkage:g}."] if boosted else []
    return _checkpoint(setting, architecture, labels, trainer.average, " ".join(how)), trainer.wrong


def _checkpoint(
    setting: Setting, architecture: WideResNet | Pretrained, labels: list[str], network: Network, how: str
) -> Checkpoint:
    origin = "Fine-tuned from timm's weights" if isinstance(architecture, Pretrained) else "Trained from scratch"
    training = f"{origin} on {len(setting.rows.training):,} images with seed {setting.seed}, {how}"
    description = Description(architecture=architecture, labels=labels, input=setting.recipe.input, training=training)
    return Checkpoint(description, network)
