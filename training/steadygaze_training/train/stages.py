"""Train a recipe's sentinel and members. A stage that has finished in the workspace is loaded, not trained again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from steadygaze_training.checkpoint import AnyNetwork, Checkpoint, Description
from steadygaze_training.networks.base import Network
from steadygaze_training.train.boosting import balanced_weights, boost
from steadygaze_training.train.context import TrainingContext
from steadygaze_training.train.objectives.rivals import METHODS, load_teacher
from steadygaze_training.train.objectives.standard import CleanLoss
from steadygaze_training.train.origin import take_weights
from steadygaze_training.train.recipe import Role, Schedule
from steadygaze_training.train.schedule import training_size
from steadygaze_training.train.starting import embeddings, new_network
from steadygaze_training.train.trainer import Trainer, TrainingStage


def train_undefended(context: TrainingContext, name: str, *, on_views: bool) -> Checkpoint:
    """Train the recipe's sentinel. With `on_views`, half of its training images are smoothed or squeezed."""
    plan = context.recipe.sentinel
    network, origin = new_network(context, plan.network, None)
    network = _trained(context, _clean_stage(context, name, network, plan, on_views=on_views)).average
    views = "; half of the images were smoothed or squeezed" * on_views
    how = f"for {plan.epochs} epochs, with no adversarial training{views}."
    return _checkpoint(context, plan.network, network, origin, how)


def train_lineup(context: TrainingContext, lineup: Sequence[Role]) -> tuple[list[Checkpoint], list[float]]:
    """Train the members in turn, each boosted on the errors of those before it. Return them and their votes."""
    plan, weights, anchors = context.recipe.members, _first_weights(context), None
    members: list[Checkpoint] = []
    votes = []
    for place, role in enumerate(lineup):
        architecture, earlier = plan.architecture(role), lineup[:place]
        network, origin = new_network(context, architecture, place, _twins(role, earlier))
        if continues := bool(plan.continuation and earlier):
            take_weights(network, members[-1].network, head=True)
            origin = "Continued from the earlier member"
        elif plan.pretraining:
            network = _trained(context, _pretraining_stage(context, role, earlier, network, plan.pretraining)).average
        stage = replace(_member_stage(context, role, earlier, network), weights=weights)
        if plan.anchoring and role.method == "fast":
            anchors = _anchors(context, network) if anchors is None else anchors
            stage = replace(stage, anchors=anchors)
        trainer = _trained(context, stage)
        copies = "adversarial copies" if role.method == "fast" else "pairs of a clean image and its adversarial copy"
        how = [f"for {stage.schedule.epochs} epochs, on {copies} ({stage.attack})."]
        how += [f"By the method {role.method}."] if role.method != "pairs" else []
        if plan.pretraining and not continues:
            how += [f"Before that, {plan.pretraining.epochs} epochs on clean images."]
        if architecture.anl and role.method != "fast":
            how += [f"With ANL's attention loss (β = {_beta(context, role):g})."]
        if plan.weight_perturbation:
            how += ["With adversarial weight perturbation."]
        if darkness := context.recipe.augmentation.darkness:
            how += [f"{darkness:.0%} of the images were darkened."]
        if earlier:
            how += [f"Boosted on the earlier member's errors, by SAMME with shrinkage {plan.shrinkage:g}."]
        members.append(_checkpoint(context, architecture, trainer.average, origin, " ".join(how)))
        vote, weights = boost(weights, trainer.wrong, classes=len(context.index.labels), shrinkage=plan.shrinkage)
        votes.append(vote)
    return members, votes


def trial_stages(context: TrainingContext) -> Iterator[TrainingStage]:
    """The stages of a whole run, on networks with random weights."""
    sentinel, plan, classes = context.recipe.sentinel, context.recipe.members, len(context.index.labels)
    yield _clean_stage(context, "sentinel", sentinel.network.build(classes), sentinel)
    for place, role in enumerate(plan.lineup):
        network, earlier = plan.architecture(role).build(classes), plan.lineup[:place]
        if plan.pretraining and not (plan.continuation and earlier):
            yield _pretraining_stage(context, role, earlier, network, plan.pretraining)
        yield _member_stage(context, role, earlier, network)


def _trained(context: TrainingContext, stage: TrainingStage) -> Trainer:
    trainer = Trainer(stage, context)
    trainer.run()
    return trainer


def _first_weights(context: TrainingContext) -> Tensor:
    return balanced_weights(context.rows.classes[context.rows.training])


def _twins(role: Role, earlier: Sequence[Role]) -> int:
    return sum(one.module == role.module for one in earlier)


def _beta(context: TrainingContext, role: Role) -> float:
    return context.recipe.members.attention_loss if role.attention_loss is None else role.attention_loss


def _anchors(context: TrainingContext, network: Network) -> Tensor:
    own = embeddings(network.to(context.processes.device).eval(), context.rows, context.rows.training)
    return torch.stack([own.mean(0).expand_as(own), own], 1)


def _usable(context: TrainingContext, network: Network, schedule: Schedule) -> Schedule:
    """A network that takes only its own input size is trained at that."""
    try:
        side = training_size(schedule, context.recipe.input.size, 0)
        network.eval()(torch.zeros(1, 3, side, side, device=network.mean.device))
    except Exception:
        return schedule.model_copy(update={"scales": [1]})
    return schedule


def _clean_stage(
    context: TrainingContext, name: str, network: Network, plan: Schedule, *, on_views: bool = True
) -> TrainingStage:
    objective = CleanLoss(network, label_smoothing=plan.label_smoothing, on_views=on_views)
    return TrainingStage(name, objective, _usable(context, network, plan), _first_weights(context))


def _pretraining_stage(
    context: TrainingContext, role: Role, earlier: Sequence[Role], network: Network, plan: Schedule
) -> TrainingStage:
    return _clean_stage(context, f"{role.module}{_twins(role, earlier) or ''}-pretraining", network, plan)


def _member_stage(context: TrainingContext, role: Role, earlier: Sequence[Role], network: Network) -> TrainingStage:
    recipe, plan = context.recipe, context.recipe.members
    objective = METHODS[role.method](
        network,
        label_smoothing=plan.label_smoothing,
        view=recipe.view,
        noise=recipe.augmentation.noise,
        beta=_beta(context, role),
    )
    objective.anchoring, ramp = plan.anchoring, recipe.adversary.ramp
    if role.distils and plan.teacher:
        objective.teacher = load_teacher(plan.teacher, context.index.labels, recipe.input.size)
    if plan.continuation and earlier:
        plan, ramp = plan.model_copy(update=plan.continuation.model_dump() | {"scales": plan.scales[-1:]}), 0
    name, attack = "-after-".join(map(str, [role, *reversed(earlier)])), objective.attack(recipe.adversary)
    schedule = _usable(context, network, plan)
    return TrainingStage(name, objective, schedule, _first_weights(context), attack, recipe.view, ramp)


def _checkpoint(
    context: TrainingContext, architecture: AnyNetwork, network: Network, origin: str, how: str
) -> Checkpoint:
    index = context.index
    # Weights that fp16 holds exactly are stored in half the space.
    for weight in network.parameters():
        weight.data.copy_(weight.half())
    taught = len({*index.model_labelled} & {*index.training})
    images = f"{len(index.training):,} images" + f" ({taught:,} of them model-labelled)" * bool(taught)
    training = f"{origin} on {images} with seed {context.seed}, {how}"
    description = Description(
        architecture=architecture, labels=index.labels, input=context.recipe.input, training=training
    )
    return Checkpoint(description, network)
