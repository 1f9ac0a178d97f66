"""The training loop for one network. Each step is seeded by its number, so a resumed run continues exactly."""

import copy
import logging
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from steadygaze.errors import ParameterError
from steadygaze.manifest import View
from steadygaze_training.atomic_write import write_whole
from steadygaze_training.attacks.base import Attack, craft
from steadygaze_training.attacks.gradient import PGD
from steadygaze_training.batches import in_batches
from steadygaze_training.defence.squeezers import VIEWS, stretch
from steadygaze_training.devices import can_compile
from steadygaze_training.networks.base import Network
from steadygaze_training.train.augment import augment, darken_some
from steadygaze_training.train.context import TrainingContext
from steadygaze_training.train.guard import Guard
from steadygaze_training.train.objectives.standard import Objective, mixed_precision
from steadygaze_training.train.recipe import Schedule
from steadygaze_training.train.schedule import learning_rate, ramped, training_size
from steadygaze_training.train.weight_perturbation import perturbed

SAVE_SECONDS = 30
TIMED_STEPS = 3
DARK_EXPONENT = 0.7
"""Training attacks are larger than the threat model's already, so they get a little less than the stretch's gain."""
CPU_VALIDATION_IMAGES = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingStage:
    name: str
    objective: Objective
    schedule: Schedule
    weights: Tensor
    """Each training image's weight in the loss."""
    attack: Attack | None = None
    """Makes the adversarial copies, for an objective that takes them."""
    view: View = "raw"
    ramp: float = 0
    anchors: Tensor | None = None
    """A row for each training image, for an objective that takes them."""


class Viewed(nn.Module):
    """A network with its view's filter applied to the input, run in mixed precision."""

    def __init__(self, network: Network, view: View) -> None:
        super().__init__()
        self.network, self._view = network, VIEWS[view]

    def forward(self, images: Tensor) -> Tensor:
        with mixed_precision(images):
            logits: Tensor = self.network(self._view(images))
        return logits.float()


def _floats(module: nn.Module) -> list[Tensor]:
    return [tensor for tensor in module.state_dict().values() if tensor.is_floating_point()]


def _optimiser(network: Network, schedule: Schedule) -> torch.optim.Optimizer:
    """With its state in place from the start, so that a saved state can be copied into it."""
    weights, decay = list(network.parameters()), schedule.weight_decay
    if schedule.optimiser == "sgd":
        optimiser: torch.optim.Optimizer = torch.optim.SGD(weights, momentum=0.9, nesterov=True, weight_decay=decay)
        optimiser.state.update({one: {"momentum_buffer": torch.zeros_like(one)} for one in weights})
        return optimiser
    optimiser = torch.optim.AdamW(weights, betas=(0.9, 0.99), weight_decay=decay, fused=True)
    for one in weights:
        moments = {name: torch.zeros_like(one) for name in ("exp_avg", "exp_avg_sq")}
        optimiser.state[one] = moments | {"step": one.new_zeros(())}
    return optimiser


class Trainer:
    def __init__(self, stage: TrainingStage, context: TrainingContext, *, compiles: bool = True) -> None:
        self._stage, self._context, processes = stage, context, context.processes
        self._file: Path = context.workspace.state / f"{stage.name}.safetensors"
        objective = stage.objective.to(processes.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._network: Network = objective.requires_grad_().train().network
        self.average: Network = copy.deepcopy(self._network).requires_grad_(False).eval()
        """The network with a moving average of the weights. This is the result of training."""
        # The attack runs on a frozen twin that shares the weights, so it computes no gradients for them.
        twin = copy.deepcopy(self.average)
        twin.load_state_dict(self._network.state_dict(), assign=True)
        self._target: Any = Viewed(twin, stage.view)
        self._objective: Any = processes.parallel(objective)
        if processes.device.type == "cuda":
            torch.backends.cudnn.benchmark = True
        if compiles and processes.device.type == "cuda" and can_compile(processes.device):
            # An earlier stage's compiled code would be reused, though it lacks the hook that adds this one's FPAS.
            torch.compiler.reset()
            self._target, self._objective = (
                torch.compile(one, dynamic=False) for one in (self._target, self._objective)
            )

        self._live, self._averaged = _floats(self._network), _floats(self.average)
        self._kernels = [one for one in self._network.parameters() if one.ndim == 4]
        self._statistics = [buffer for name, buffer in self._network.named_buffers() if "running_" in name]
        self._optimiser, self._guard = _optimiser(self._network, stage.schedule), Guard(processes)
        images = len(stage.weights)
        self._share = max(2, min(stage.schedule.batch_size, images) // processes.size)
        self._steps_per_epoch = images // (self._share * processes.size)
        self.wrong = torch.zeros(images, device=processes.device)
        """For each training image, 1 if it, or its adversarial copy, was misclassified when last seen."""
        self._done = torch.zeros((), dtype=torch.int64)
        self._steps = stage.schedule.epochs * self._steps_per_epoch
        if self._file.exists():
            stored = load(self._file.read_bytes())
            for name, tensor in self._state().items():
                tensor.copy_(stored.get(name, tensor))

    def seconds_left(self) -> float:
        """Time a few steps at each size. They change the network, so use a `Trainer` that is then thrown away."""
        processes, seconds = self._context.processes, 0.0
        batch = torch.arange(processes.size * self._share, device=processes.device).view(processes.size, -1)
        for _, steps in groupby(range(int(self._done), self._steps), self._size):
            times, own = [], list(steps)
            for _ in range(TIMED_STEPS):
                start = time.monotonic()
                float(self._step(own[0], batch))
                times.append(time.monotonic() - start)
            seconds += len(own) * statistics.median(times)
        return seconds

    def run(self) -> None:
        """Train, from the saved state if there is one."""
        stage, context = self._stage, self._context
        with ExitStack() as stack:
            # One writer for the whole run: TensorBoard orders event files by name, which misorders those created within
            # the same second.
            folder, epoch = context.workspace.curves / stage.name, int(self._done) // self._steps_per_epoch + 1
            leads = context.processes.leads
            self._train(stack.enter_context(SummaryWriter(str(folder), purge_step=epoch)) if leads else None)

    def _train(self, curves: SummaryWriter | None) -> None:
        stage, context, per_epoch = self._stage, self._context, self._steps_per_epoch
        first, steps, saved = int(self._done), self._steps, time.monotonic()
        hidden = None if context.processes.leads else True
        for step in tqdm(range(first, steps), stage.name, steps, initial=first, disable=hidden, unit="step"):
            epoch, place = divmod(step, per_epoch)
            if step == first or not place:
                context.reseed(stage.name, "order", epoch)
                order = torch.randperm(len(self.wrong))[: per_epoch * context.processes.size * self._share]
                batches = order.view(per_epoch, context.processes.size, -1).to(context.processes.device)
            loss = self._step(step, batches[place])
            last = (step + 1) % (per_epoch * stage.schedule.validate_every) == 0 or step + 1 == steps
            if last and not loss.isfinite():
                raise ParameterError(f"training the {stage.name} diverged; lower the recipe's learning_rate")
            if curves and last:
                self._validate(curves, epoch + 1, float(loss))
            if context.processes.leads and (last or time.monotonic() > saved + SAVE_SECONDS):
                write_whole(self._file, save({name: tensor.contiguous() for name, tensor in self._state().items()}))
                saved = time.monotonic()

    def _state(self) -> dict[str, Tensor]:
        """The state needed to resume. These are the live tensors, not copies, so writing to them restores it."""
        momenta = {
            f"{kind.removesuffix('_buffer')}.{name}": tensor
            for name, one in self._network.named_parameters()
            for kind, tensor in self._optimiser.state[one].items()
        }
        weights: dict[str, Tensor] = self._network.state_dict(prefix="network.") | self.average.state_dict(
            prefix="average."
        )
        return weights | momenta | {"wrong": self.wrong, "done": self._done, "collapsed": self._guard.collapsed}

    def _size(self, step: int) -> int:
        return training_size(self._stage.schedule, self._context.recipe.input.size, step / self._steps)

    def _step(self, step: int, batch: Tensor) -> Tensor:
        """Take one optimiser step. `batch` has one row of training-set indices for each process."""
        stage, context, processes = self._stage, self._context, self._context.processes
        context.reseed(stage.name, step, processes.rank)
        rows = context.rows.training[own := batch[processes.rank]]
        images = augment(context.rows.images(rows), context.recipe.augmentation, self._size(step))
        labels, more = context.rows.classes[rows], [] if stage.anchors is None else [stage.anchors[own]]
        inputs = [*self._with_attack(step, images, labels), *more]
        self._optimiser.param_groups[0]["lr"] = learning_rate(stage.schedule, step, self._steps_per_epoch)
        self._optimiser.zero_grad()
        with ExitStack() as stack:
            if size := stage.schedule.weight_perturbation:
                # A quarter of the batch gives the direction well enough.
                trial = stage.objective(*(one[: max(2, len(one) // 4)] for one in inputs))[0].mean()
                stack.enter_context(perturbed(self._kernels, trial, size))
            losses, wrong = self._objective(*inputs)
            loss: Tensor = (losses * stage.weights[own]).mean()
            loss.backward()
        self._optimiser.step()
        # Syncing the BatchNorm statistics and the errors means that only rank 0's state has to be saved.
        processes.average(self._statistics)
        self.wrong[batch.flatten()] = processes.gather(wrong.float())
        torch._foreach_lerp_(self._averaged, self._live, 1 / min(step + 1, 1 + stage.schedule.averaging * self._steps))
        self._done += 1
        return loss.detach()

    def _with_attack(self, step: int, images: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        stage, darkness = self._stage, self._context.recipe.augmentation.darkness
        if stage.attack is None:
            return images, labels
        usual = ramped(stage.attack, stage.ramp, (step + 1) / self._steps)
        attack = self._guard.attack(usual, step, self._target, images, labels)
        if not darkness:
            return images, labels, attack(self._target, images, labels)
        images, gains = darken_some(images, darkness)

        def amplified(moved: Tensor) -> Tensor:
            return torch.lerp(images, moved, gains**DARK_EXPONENT).clamp(0, 1)

        return images, labels, amplified(attack(lambda moved: self._target(amplified(moved)), images, labels))

    def _validate(self, curves: SummaryWriter, epoch: int, loss: float) -> None:
        context, classifier = self._context, Viewed(self.average, self._stage.view)
        rows = context.rows.validation[: None if context.processes.device.type == "cuda" else CPU_VALIDATION_IMAGES]
        images, labels = context.rows.images(rows), context.rows.classes[rows]
        attack = PGD(context.recipe.adversary.threat_model, steps=5)

        def served(batch: Tensor) -> Tensor:
            logits: Tensor = classifier(stretch(batch))
            return logits

        clean, robust = (
            float((in_batches(served, tried).argmax(1) == labels).float().mean())
            for tried in (images, craft(attack, served, images, labels))
        )
        for name, value in {"accuracy/clean": clean, "accuracy/robust": robust, "loss": loss}.items():
            curves.add_scalar(name, value, epoch)
        curves.flush()
        summary = f"{clean:.1%} clean and {robust:.1%} under {attack}, on {len(rows)} validation images"
        log.info("%s, epoch %d of %d: %s", self._stage.name, epoch, self._stage.schedule.epochs, summary)
