"""Run each search on many images at once, through the service's pipeline with its memory on or off."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steadygaze.bundles.bundle import Bundle
from steadygaze.defaults import DeviceChoice
from steadygaze.imaging.decode import Pixels, fingerprint
from steadygaze.inference.model import load_model
from steadygaze.inference.pipeline import Pipeline
from steadygaze.inference.recall import Recall
from steadygaze.memory.keeper import Keeper, KeeperLine
from steadygaze.metrics import Metrics
from steadygaze.runtime.runners import Reading
from steadygaze.settings import Settings
from steadygaze_training.probing import adaptive, plain
from steadygaze_training.probing.caller import FinishedError, Prober, Search

PLAIN: dict[str, Search] = {
    "Square": plain.square,
    "SimBA": plain.simba,
    "NES": plain.nes,
    "HopSkipJump": plain.hop_skip_jump,
    "RayS": plain.rays,
}
ADAPTIVE: dict[str, Search] = {
    "OARS on NES": adaptive.oars(1),
    "OARS, with four times the noise": adaptive.oars(4),
    "On a brightened copy": adaptive.on_a_copy(adaptive.brightened),
    "On a mirrored copy": adaptive.on_a_copy(adaptive.mirrored),
    "On a shifted copy": adaptive.on_a_copy(adaptive.shifted),
    "Square with flooding": adaptive.flooding,
    "From the wrong label's side": adaptive.from_the_wrong_side,
}
TRANSFER = "Blind: an attack on a surrogate"
SEARCHES = {"Blind: a random change": adaptive.random_change, TRANSFER: adaptive.transfer, **PLAIN, **ADAPTIVE}


class Goal(NamedTuple):
    """An image that the model gets right."""

    pixels: Pixels
    label: int
    other: Pixels
    """An image that the model gives another label."""
    transferred: Pixels | None = None


class Service:
    def __init__(self, bundle: Bundle, device: DeviceChoice, false_alarm_rate: float | None = None) -> None:
        self._settings, self._metrics = Settings(device=device, false_alarm_rate=false_alarm_rate), Metrics()
        self._model = load_model(bundle, self._settings, self._metrics)
        self._readings: dict[str, Reading] = {}
        self._run_graph, vars(self._model.engine)["read"] = self._model.engine.read, self._read

    async def _read(self, *inputs: Pixels) -> Reading:
        """Searches repeat many of their uploads, above all between the runs with and without the memory."""
        if (mark := fingerprint(inputs[0])) not in self._readings:
            self._readings[mark] = await self._run_graph(*inputs)
        return self._readings[mark]

    def close(self) -> None:
        self._model.engine.close()
        for thread in self._model.engine.threads:
            thread.join()

    def search(self, name: str, goals: Sequence[Goal], *, levels: int, requests: int, seed: int) -> NDArray[np.int64]:
        """(2, goals): without the memory and with it, the request with which each search won, or 0."""
        settings, search = self._settings, SEARCHES[name]
        size = adaptive.JUNK if search is adaptive.flooding else requests
        keeper = Keeper(settings.model_copy(update={"memory_images": size}))
        keeper.secret = str(seed).encode()

        async def one(pipeline: Pipeline, index: int, goal: Goal) -> int:
            random = np.random.default_rng([seed, index])
            prober = Prober(pipeline, self._model, str(index), *goal, levels, requests, random)
            with suppress(FinishedError):
                await search(prober)
            return prober.sent * prober.won

        async def every(recall: Recall | None) -> list[int]:
            pipeline = Pipeline(settings, self._metrics, recall=recall)
            return await asyncio.gather(*(one(pipeline, *numbered) for numbered in enumerate(goals)))

        self._readings.clear()
        return np.array([asyncio.run(every(recall)) for recall in (None, Recall(KeeperLine(keeper)))], np.int64)
