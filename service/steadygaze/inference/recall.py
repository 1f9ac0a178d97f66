"""Show each finished image to the memory, and turn what it recalls into the image's `probing` and frozen scores."""

import asyncio
import time
from dataclasses import dataclass

import numpy as np

from steadygaze.imaging.decode import Picture
from steadygaze.inference.model import ServedModel
from steadygaze.memory.events import Addition, Recollection, Sighting
from steadygaze.memory.keeper import KeeperLine
from steadygaze.memory.sketch import Sketcher
from steadygaze.runtime.runners import Reading
from steadygaze.schemas import Flag, Probing


@dataclass(frozen=True)
class Recalled:
    found: Recollection
    frozen: Reading | None
    """An earlier copy's scores and maps, with the same label, to show in place of this image's."""

    @property
    def probing(self) -> Probing:
        return Probing(near_copies=self.found.near_copies, frozen=self.found.frozen)


def _packed(reading: Reading) -> bytes:
    return np.concatenate([np.ravel(output) for output in reading]).astype("<f4").tobytes()


def _unpacked(scores: bytes, like: Reading) -> Reading:
    parts = np.split(np.frombuffer(scores, "<f4"), np.cumsum([np.size(output) for output in like])[:-1])
    return Reading(*(part.reshape(np.shape(output)) for part, output in zip(parts, like, strict=True)))


class Recall:
    def __init__(self, line: KeeperLine) -> None:
        self._line, self._sketcher = line, Sketcher(line.secret)
        self._freezing: dict[str, asyncio.Lock] = {}

    async def __call__(
        self, key: str | None, model: ServedModel, picture: Picture, reading: Reading, flag: Flag
    ) -> Recalled | None:
        """`reading` is the one that decides the label. None if the model has no memory."""
        if not (radius := model.memory_radius):
            return None
        owner, label = f"{key or ''}/{model.info.model_version}/{model.info.model}", int(reading.probabilities.argmax())
        sketch = self._sketcher.sketch(picture.pixels)
        # Without the lock, every image of a batch could be the first to be frozen, and would show its own scores.
        async with self._freezing.setdefault(key or "", asyncio.Lock()):
            found: Recollection = await self._line.ask(
                Sighting(owner, radius, time.time(), sketch, label, flag.flagged)
            )
            scores = _packed(reading) if found.frozen and not found.scores else b""
            if scores or found.wants_variants:
                variants = self._sketcher.variants(picture.pixels) if found.wants_variants else b""
                await self._line.ask(Addition(owner, radius, sketch.bits, label, scores, variants))
        return Recalled(found, _unpacked(found.scores or scores, reading) if found.frozen else None)
