"""The service's Prometheus metrics. Each worker counts in its own memory."""

from functools import cache
from time import perf_counter
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.registry import Collector

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)

RequestStage = Literal["receive", "decode", "queue", "inference", "render"]


class Timing:
    """Observes how long its block takes, unless that raises."""

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram

    def __enter__(self) -> None:
        self._start = perf_counter()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self._histogram.observe(perf_counter() - self._start)


class Metrics:
    def __init__(self, all_workers: Collector | None = None) -> None:
        own = self.own = CollectorRegistry()
        self.published = all_workers or own
        """What `/metrics` shows."""
        if all_workers is None:
            ProcessCollector(registry=own)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "steadygaze", registry=own)

        def histogram(name: str, meaning: str, label: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
            return Histogram(name, meaning, [label], "steadygaze", registry=own, buckets=buckets)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "steadygaze", registry=own)

        # Looking a series up by its labels takes longer than incrementing it, so the lookups are cached.
        self.requests = cache(counter("requests", "Requests, by outcome.", "route", "status").labels)
        self.request_seconds = cache(histogram("request_seconds", "Time to answer.", "route").labels)
        self.stage_seconds = cache(histogram("stage_seconds", "Time in each stage.", "stage").labels)
        self.batch_size = cache(
            histogram("batch_size", "Images in one run of a graph.", "model", (1, 2, 4, 8, 16, 32, 64)).labels
        )
        self.images = cache(counter("images", "Images classified.", "model").labels)
        self.predictions = cache(counter("predictions", "Images classified, by label.", "model", "label").labels)
        self.flags = cache(counter("flags", "Images flagged at the operator's rate.", "model", "kind").labels)
        self.unsure = cache(counter("unsure", "Images that the model was unsure of.", "model").labels)
        self.parts = cache(
            counter("parts", "Tiles, frames and pages classified. Most images have one.", "model").labels
        )
        self.probing = cache(
            counter("probing", "Images that are near copies of earlier ones.", "model", "key", "finding").labels
        )
        self.key_images = cache(counter("key_images", "Images classified, by API key.", "key").labels)
        self.limited = counter("limited", "Requests refused by their key's rate limit.", "key").labels
        self.unshared = counter("memory_unshared", "Images remembered while the shared store was out of reach.")
        self.kept = counter("flagged_uploads", "Flagged uploads for the review store, by outcome.", "outcome").labels
        for outcome in ("kept", "dropped", "failed"):
            self.kept(outcome)
        self.shed = counter("shed", "Requests refused because a queue was full.")
        self.reloads = counter("reloads", "Attempts to replace a model.", "model", "outcome").labels
        self.queue_depth = cache(gauge("queue_depth", "Places in use in a model's queue.", "model").labels)
        self.queue_limit = gauge("queue_limit", "The depth at which requests are shed.", "model").labels
        self.false_alarm_rate = gauge("false_alarm_rate", "The operator's false-alarm rate.", "model").labels
        self.unsure_rate = gauge("unsure_rate", "The share of ordinary images that are unsure.", "model").labels
        self.model_info = gauge(
            "model_info", "Workers serving a model.", "model", "version", "device", "precision"
        ).labels
        self.engines_failed = gauge("engines_failed", "Engines that have stopped working.")

    def timing(self, stage: RequestStage) -> Timing:
        return Timing(self.stage_seconds(stage))
