"""What changes in the course of a stage: the learning rate, the images' size and the attack's budget."""

import math
from dataclasses import replace

from steadygaze_training.attacks.base import Attack
from steadygaze_training.train.recipe import Schedule

WARM_UP = 0.05
SIZE_STEP = 16


def learning_rate(schedule: Schedule, step: int, steps_per_epoch: int) -> float:
    """A short linear warm-up and cosine decay. With `decay_every`, instead divide by 10 after every so many epochs."""
    if schedule.decay_every:
        return schedule.learning_rate * math.pow(0.1, step // steps_per_epoch // schedule.decay_every)
    steps = schedule.epochs * steps_per_epoch
    return schedule.learning_rate * min((step + 1) / (WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2)


def training_size(schedule: Schedule, input_size: int, progress: float) -> int:
    scale = schedule.scales[int(progress * len(schedule.scales))]
    return input_size if scale == 1 else min(input_size, SIZE_STEP * max(2, round(scale * input_size / SIZE_STEP)))


def ramped(attack: Attack, ramp: float, progress: float) -> Attack:
    if progress >= ramp:
        return attack
    return replace(attack, budget=replace(attack.budget, radius=attack.budget.radius * progress / ramp))  # type: ignore[type-var]
