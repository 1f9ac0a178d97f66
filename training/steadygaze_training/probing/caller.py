"""The attacker's side of a search: it sends images through the service's own pipeline, and counts them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from steadygaze.imaging.convert import as_file
from steadygaze.imaging.decode import Pixels
from steadygaze.inference.assessment import Caller, Upload
from steadygaze.inference.model import ServedModel
from steadygaze.inference.pipeline import Pipeline
from steadygaze.schemas import ImageOptions

Levels = NDArray[np.floating]
"""An image or a change of one, (H, W, 3), in 8-bit levels."""


class Reply(NamedTuple):
    wrong: bool
    flagged: bool
    lead: float
    """The true class's log-probability minus the best other's, as far as the answer shows it."""
    near_copies: int
    frozen: bool

    @property
    def wins(self) -> bool:
        return self.wrong and not self.flagged


class FinishedError(Exception):
    """The search has won, or has used up its requests."""


@dataclass
class Prober:
    """One search, under an API key of its own. It wins with an upload within the budget that is wrong and unflagged."""

    pipeline: Pipeline
    model: ServedModel
    key: str
    original: Pixels
    label: int
    other: Pixels
    """An image that the model gives another label."""
    transferred: Pixels | None
    """The original after an attack on a surrogate, if there is one."""
    levels: int
    """The L∞ budget."""
    requests: int
    random: Generator
    sent: int = 0
    won: bool = False
    disguise: Callable[[Levels], Levels] = field(default=lambda image: image)
    """Applied to every image before it is sent."""

    @property
    def left(self) -> int:
        return self.requests - self.sent

    def within(self, change: Levels) -> Levels:
        return np.asarray(self.original + change.clip(-self.levels, self.levels))

    def signs(self, cells: int) -> Levels:
        """Random signs on a grid of that many cells each way."""
        places = np.arange(len(self.original)) * cells // len(self.original)
        return self.random.choice([-1.0, 1.0], (cells, cells, 3))[places][:, places]

    async def ask(self, image: Levels | Pixels) -> Reply:
        if not self.left:
            raise FinishedError
        self.sent += 1
        pixels = self.disguise(image.astype(float)).round().clip(0, 255).astype(np.uint8)
        shown = await self.pipeline.examine(Upload(as_file(pixels), Caller(self.key)), self.model, ImageOptions())
        scores, probing = np.log(shown.reading.probabilities.clip(1e-30)), shown.probing
        reply = Reply(
            shown.class_index != self.label,
            bool(shown.flag and shown.flag.flagged),
            float(scores[self.label] - np.delete(scores, self.label).max()),
            probing.near_copies if probing else 0,
            bool(probing and probing.frozen),
        )
        self.won = reply.wins and np.abs(pixels.astype(int) - self.original).max() <= self.levels
        if self.won:
            raise FinishedError
        return reply


Search = Callable[[Prober], Awaitable[None]]
