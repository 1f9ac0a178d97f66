"""Show each finished image to the memory, and turn what it recalls into the image's `probing` and frozen scores."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from steadygaze.imaging.decode import Picture, Pixels
from steadygaze.inference.cohorts import Cohorts
from steadygaze.inference.model import ServedModel
from steadygaze.memory.events import Addition, Recollection, Sighting
from steadygaze.memory.keeper import KeeperLine
from steadygaze.memory.sketch import Sketch, Sketcher
from steadygaze.runtime.runners import Reading
from steadygaze.schemas import Flag


@dataclass(frozen=True)
class Recalled:
    found: Recollection
    frozen: Reading | None
    """An earlier copy's scores and maps, with the same label, to show in place of this image's."""


def _packed(reading: Reading) -> bytes:
    return np.concatenate([np.ravel(output) for output in reading]).astype("<f4").tobytes()


def _unpacked(scores: bytes, like: Reading) -> Reading:
    parts = np.split(np.frombuffer(scores, "<f4"), np.cumsum([np.size(output) for output in like])[:-1])
    return Reading(*(part.reshape(np.shape(output)) for part, output in zip(parts, like, strict=True)))


class Recall:
    def __init__(self, line: KeeperLine) -> None:
        self._line, self._sketcher = line, Sketcher(line.secret)
        self._freezing = defaultdict[str | None, asyncio.Lock](asyncio.Lock)
        self._by_size = defaultdict[int, Cohorts[Pixels, Sketch]](lambda: Cohorts(self._sketcher.sketches))

    async def __call__(
        self, key: str | None, model: ServedModel, parts: Sequence[tuple[Picture, Reading, Flag]]
    ) -> list[Recalled]:
        """For each part of one upload, with the reading that decides its label."""
        owner, radius = f"{key or ''}/{model.info.model_version}/{model.info.model}", model.memory_radius
        images, recalled = [picture.pixels for picture, _, _ in parts], []
        sketches = await self._by_size[len(images[0])](images)
        upload = sha256(b"".join(sketch.digest for sketch in sketches)).digest()[:8]
        # Without the lock, every image of a batch could be the first to be frozen, and would show its own scores.
        async with self._freezing[key]:
            for (picture, reading, flag), sketch in zip(parts, sketches, strict=True):
                label = int(reading.probabilities.argmax())
                sighting = Sighting(owner, radius, time.time(), sketch, label, flag.flagged, upload)
                found: Recollection = await self._line.ask(sighting)
                scores = _packed(reading) if found.frozen and not found.scores else b""
                if scores or found.wants_variants:
                    variants = self._sketcher.variants(picture.pixels) if found.wants_variants else b""
                    await self._line.ask(Addition(owner, found.origin, label, scores, variants))
                recalled.append(Recalled(found, _unpacked(found.scores or scores, reading) if found.frozen else None))
        return recalled
