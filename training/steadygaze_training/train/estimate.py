"""Say how long a run will take, from a few steps of each stage on this machine."""

import logging

from steadygaze_training.train.context import TrainingContext
from steadygaze_training.train.stages import trial_stages
from steadygaze_training.train.trainer import Trainer

OVERHEAD = 1.07
"""For validation, saving and the guard."""
COMPILING_SECONDS = 45

log = logging.getLogger(__name__)


def announce_time(context: TrainingContext) -> None:
    stages = [Trainer(stage, context, compiles=False).seconds_left() for stage in trial_stages(context)]
    compiling = COMPILING_SECONDS * sum(map(bool, stages)) * (context.processes.device.type == "cuda")
    minutes = max(1, round((OVERHEAD * sum(stages) + compiling) / 60))
    time = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{minutes} minute" + "s" * (minutes > 1)
    if context.processes.leads:
        log.info("training will take about %s here, and the export a few minutes more", time)
