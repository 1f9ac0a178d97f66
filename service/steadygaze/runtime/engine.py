"""Dynamic batching: threads run one graph on whatever images are waiting, and never wait to fill a batch."""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from time import perf_counter

import numpy as np

from steadygaze.cpus import give_way
from steadygaze.errors import UnavailableError
from steadygaze.imaging.decode import Pixels
from steadygaze.metrics import Metrics
from steadygaze.runtime.pace import Pace
from steadygaze.runtime.runners import Reading, Runner

log = logging.getLogger(__name__)


@dataclass
class Job:
    inputs: tuple[Pixels, ...]
    result: asyncio.Future[Reading]
    queued: float = field(default_factory=perf_counter)


class Engine:
    """`open_runner` is called once, in the first thread: a GPU's runner must stay in the thread that made it.

    `check` raises if a runner gives wrong answers. It runs at the start, and after any batch that fails.
    """

    def __init__(
        self,
        name: str,
        open_runner: Callable[[], Runner],
        check: Callable[[Runner], None],
        metrics: Metrics,
        *,
        threads: int,
        patience: float = 60,
    ) -> None:
        self._name, self._check, self._metrics, self._patience = name, check, metrics, patience
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._awaited: set[asyncio.Future[Reading]] = set()
        self._busy_since: dict[int, float] = {}
        self._broken, self._thread_count = False, threads
        self.pace = Pace()
        """The time that each image adds to the wait of those behind it."""
        self.threads: list[threading.Thread] = []
        opened: Future[int] = Future()
        self._spawn(lambda: self._open(open_runner, opened))
        self.width = threads * opened.result()
        """How many images it can work on at once."""

    @property
    def failed(self) -> bool:
        """Whether the graph has stopped giving right answers, or a batch has hung."""
        return self._broken or any(perf_counter() - start > self._patience for start in [*self._busy_since.values()])

    async def read(self, *inputs: Pixels) -> Reading:
        """Read one image. Cancelling the call drops the image, unless it is already running."""
        if self.failed:
            raise self._failure()
        job = Job(inputs, asyncio.get_running_loop().create_future())
        self._jobs.put(job)
        self._awaited.add(job.result)
        try:
            return await job.result
        finally:
            self._awaited.discard(job.result)

    def abandon(self) -> None:
        """Fail every image in progress, which a hung batch would keep waiting for ever."""
        for result in self._awaited:
            if not result.done():
                result.set_exception(self._failure())

    def close(self) -> None:
        """Let the threads end, after the images that are waiting."""
        self._jobs.put(None)

    def _spawn(self, work: Callable[[], None]) -> None:
        self.threads.append(threading.Thread(target=work, name=f"engine-{self._name}", daemon=True))
        self.threads[-1].start()

    def _open(self, open_runner: Callable[[], Runner], opened: Future[int]) -> None:
        # The other threads, ONNX Runtime's too, inherit this.
        give_way()
        try:
            runner = open_runner()
            self._check(runner)
        except Exception as error:
            opened.set_exception(error)
            return
        for _ in range(self._thread_count - 1):
            self._spawn(lambda: self._work(runner))
        opened.set_result(runner.max_batch)
        self._work(runner)

    def _work(self, runner: Runner) -> None:
        while (batch := self._take(runner.max_batch)) is not None:
            self._run(runner, batch)

    def _take(self, limit: int) -> list[Job] | None:
        """Wait for one job, and add this thread's share of those waiting. None once the engine is closed."""
        batch: list[Job] = []
        with suppress(Empty):
            while not batch or len(batch) < min(limit, (len(batch) + self._jobs.qsize()) / self._thread_count):
                job = self._jobs.get(block=not batch)
                if job is None:
                    self._jobs.put(None)
                    return batch or None
                if not job.result.done():
                    batch.append(job)
        return batch

    def _run(self, runner: Runner, batch: list[Job]) -> None:
        start = self._busy_since[threading.get_ident()] = perf_counter()
        reading = None
        try:
            reading = runner(*map(np.stack, zip(*(job.inputs for job in batch), strict=True)))
            seconds = perf_counter() - start
            self.pace.observe(seconds / len(batch) / self._thread_count)
            self._metrics.stage_seconds("inference").observe(seconds)
            self._metrics.batch_size(self._name).observe(len(batch))
        except Exception:
            log.exception("a batch failed", extra={"fields": {"model": self._name}})
            self._diagnose(runner)
        del self._busy_since[threading.get_ident()]
        # At shutdown the loop can close under a batch whose clients have all gone.
        with suppress(RuntimeError):
            batch[0].result.get_loop().call_soon_threadsafe(self._deliver, batch, reading, start)

    def _deliver(self, batch: list[Job], reading: Reading | None, start: float) -> None:
        for index, job in enumerate(batch):
            self._metrics.stage_seconds("queue").observe(start - job.queued)
            if job.result.done():
                continue
            if reading is None:
                job.result.set_exception(self._failure())
            else:
                job.result.set_result(reading.row(index))

    def _diagnose(self, runner: Runner) -> None:
        """One failed batch can be transient. The engine counts as broken only if the replay check fails too."""
        try:
            self._check(runner)
        except Exception:
            self._broken = True

    def _failure(self) -> UnavailableError:
        return UnavailableError(f"the engine of the model {self._name!r} failed; try again shortly")
