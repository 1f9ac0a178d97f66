"""The models being served, by name, and their replacement while the service runs."""

import asyncio
import logging
import weakref
from collections import Counter
from itertools import product
from typing import get_args

from steadygaze.bundles.bundle import Bundle
from steadygaze.errors import BundleError, SteadygazeError, UnavailableError, UnknownModelError
from steadygaze.inference.model import ServedModel, load_model
from steadygaze.metrics import Metrics
from steadygaze.schemas import Kind
from steadygaze.settings import Settings

REPAIR_INTERVAL = 5
MOST_REPAIRS = 3
LOAD_SECONDS = 300

log = logging.getLogger(__name__)


def open_bundles(sources: list[str]) -> list[Bundle]:
    bundles = [Bundle.open(source) for source in sources]
    names = [bundle.name for bundle in bundles]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise BundleError(f"two bundles are called {repeated[0]!r}; a model takes its folder's name, so rename one")
    return bundles


class Registry:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._reload_wanted = asyncio.Event()
        self._models: dict[str, ServedModel] = {}
        for bundle in open_bundles(settings.bundles):
            self._install(bundle.name, load_model(bundle, settings, metrics))

    @property
    def models(self) -> list[ServedModel]:
        return list(self._models.values())

    @property
    def failed(self) -> list[str]:
        return [name for name, model in self._models.items() if model.engine.failed]

    def check_ready(self) -> None:
        if self.failed:
            raise UnavailableError(f"the engine of {', '.join(self.failed)} has failed; the log says why")

    def get(self, name: str | None) -> ServedModel:
        """The model of that name, or the first."""
        if name is None:
            return next(iter(self._models.values()))
        if name not in self._models:
            raise UnknownModelError(f"there is no model {name[:80]!r}; choose from {', '.join(self._models)}")
        return self._models[name]

    def request_reload(self) -> None:
        self._reload_wanted.set()

    async def maintain(self) -> None:
        """Load replaced bundles when asked to, and rebuild engines that have failed.

        It returns only when an engine cannot be rebuilt. After some CUDA errors, only a new process can use the GPU.
        """
        repairs = Counter[str]()
        while max(repairs.values(), default=0) < MOST_REPAIRS:
            try:
                await asyncio.wait_for(self._reload_wanted.wait(), REPAIR_INTERVAL)
                names = list(self._models)
            except TimeoutError:
                names = self.failed
            self._reload_wanted.clear()
            self._give_up_on_failed()
            for name, source in zip(list(self._models), self._settings.bundles, strict=True):
                if name in names:
                    await self._reload(name, source)
                    self._give_up_on_failed()
                    repairs[name] = repairs[name] + 1 if name in self.failed else 0

    def _give_up_on_failed(self) -> None:
        self._metrics.engines_failed.set(len(self.failed))
        for name in self.failed:
            self._models[name].engine.abandon()

    async def _reload(self, name: str, source: str) -> None:
        old = self._models[name]
        try:
            bundle = await asyncio.to_thread(Bundle.open, source)
            if bundle.version == old.info.model_version and not old.engine.failed:
                log.info("model unchanged", extra={"fields": {"model": name}})
                return
            # Keep the device. Falling back to the CPU would hide a failed GPU behind a slow service.
            async with asyncio.timeout(LOAD_SECONDS):
                model = await asyncio.to_thread(ServedModel, bundle, old.info.device, self._settings, self._metrics)
        except Exception as error:
            self._metrics.reloads(name, "failed").inc()
            fields = {"model": name, "version": old.info.model_version, "reason": str(error) or repr(error)}
            log.error("reload failed", extra={"fields": fields}, exc_info=not isinstance(error, SteadygazeError))
            return
        self._metrics.reloads(name, "loaded").inc()
        self._count(old, 0)
        self._install(name, model)

    def _install(self, name: str, model: ServedModel) -> None:
        self._models[name] = model
        # A request keeps the model that it started with, so a replaced engine ends after the last of them.
        weakref.finalize(model, model.engine.close)
        self._count(model, 1)
        # A series that starts at zero lets Prometheus see its first increase.
        for kind in set(get_args(Kind)) - {"none"}:
            self._metrics.flags(name, kind)
        self._metrics.reloads(name, "failed")
        self._metrics.images(name)
        for key, finding in product(
            [key.name for key in self._settings.api_keys or ()] or [""], ("conflict", "frozen")
        ):
            self._metrics.probing(name, key, finding)
            self._metrics.key_images(key)
        self._metrics.false_alarm_rate(name).set(model.info.false_alarm_rate)
        self._metrics.unsure(name)
        self._metrics.parts(name)
        self._metrics.unsure_rate(name).set(model.info.unsure_rate or 0)
        self._metrics.queue_depth(name)
        self._metrics.queue_limit(name).set(self._settings.max_queue)
        fields = model.info.model_dump(include={"model", "model_version", "device", "precision"})
        log.info("model loaded", extra={"fields": fields})

    def _count(self, model: ServedModel, workers: int) -> None:
        info = model.info
        self._metrics.model_info(info.model, info.model_version, info.device, info.precision).set(workers)
