"""A bundle that is loaded on a device and ready to classify."""

from steadygaze.bundles.bundle import Bundle
from steadygaze.bundles.replay import Replay
from steadygaze.cpus import usable_cpus
from steadygaze.inference.answers import Writer
from steadygaze.inference.verdict import Judge
from steadygaze.manifest import ARRIVALS, Device
from steadygaze.memory.radius import DEFAULT_RADIUS
from steadygaze.metrics import Metrics
from steadygaze.runtime.devices import open_on
from steadygaze.runtime.engine import Engine
from steadygaze.runtime.runners import open_runner
from steadygaze.schemas import ModelInfo
from steadygaze.settings import Settings

DESCRIPTIONS = {
    "adversarial_training": "Adversarially trained. Small changes are hard to fool it with, but not impossible.",
    "preprocessing_only": "Not adversarially trained. An attacker who takes gradients through the flag defeats it.",
}


def worker_threads(settings: Settings) -> int:
    return settings.threads or max(1, usable_cpus() // settings.workers)


class ServedModel:
    def __init__(self, bundle: Bundle, device: Device, settings: Settings, metrics: Metrics) -> None:
        manifest = bundle.manifest
        graph = manifest.graph(device)
        self.judge, self.second_input = Judge(bundle, device, settings.unsure_rate), manifest.second_input
        self.writer = Writer(bundle)
        self.memory_radius = DEFAULT_RADIUS if manifest.memory_radius is None else manifest.memory_radius
        rate = settings.false_alarm_rate or manifest.flag.false_alarm_rate
        for arrival in ARRIVALS:
            self.judge.check_rate(rate, arrival)
        self.info = ModelInfo(
            model=bundle.name,
            model_version=bundle.version,
            defence=manifest.defence,
            description=DESCRIPTIONS[manifest.defence],
            labels=manifest.labels,
            input=manifest.input,
            view=manifest.view,
            false_alarm_rate=rate,
            unsure_rate=settings.unsure_rate if bundle.calibration.sureness else None,
            maps=manifest.maps,
            device=device,
            precision=graph.comparison.precision,
            calibration_images=bundle.calibration.counts,
        )
        threads = worker_threads(settings) if device == "cpu" else 1
        self.engine = Engine(
            bundle.name,
            lambda: open_runner(bundle.read(graph.file), device, manifest.input.size, threads=threads),
            Replay(bundle, device).check,
            metrics,
            threads=threads,
        )


def load_model(bundle: Bundle, settings: Settings, metrics: Metrics) -> ServedModel:
    return open_on(settings.device, lambda device: ServedModel(bundle, device, settings, metrics))
