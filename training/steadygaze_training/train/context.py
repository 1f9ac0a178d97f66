"""What all the stages of a training run share."""

import zlib
from dataclasses import dataclass

import torch

from steadygaze_training.data.dataset import Index, Rows
from steadygaze_training.train.distributed import Processes
from steadygaze_training.train.origin import Origin
from steadygaze_training.train.recipe import Recipe
from steadygaze_training.train.workspace import Workspace


@dataclass(frozen=True)
class TrainingContext:
    recipe: Recipe
    index: Index
    rows: Rows
    processes: Processes
    workspace: Workspace
    seed: int
    origin: Origin | None = None

    def reseed(self, *purpose: object) -> None:
        torch.manual_seed(zlib.crc32(repr((self.seed, *purpose)).encode()))
