"""Keep several workers alive on one socket. It never waits for a worker, so it always obeys a signal."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from steadygaze.errors import SteadygazeError
from steadygaze.manifest import DEVICES
from steadygaze.memory.keeper import Keeper, RemoteKeeper
from steadygaze.metrics import Metrics
from steadygaze.server.process import prepare_process
from steadygaze.server.shared_metrics import AllWorkers, WorkerEnd
from steadygaze.settings import Settings

RETRY_SECONDS = 5
START_SECONDS = 300
STOP_MARGIN_SECONDS = 2

log = logging.getLogger(__name__)


def _work(
    settings: Settings, listener: socket.socket, status: "Connection[Any, Any]", keeper: RemoteKeeper, *pipes: Any
) -> None:
    """A worker process. It sends the supervisor its device once it is ready, or else why it cannot start."""
    # Ctrl-C reaches the whole process group. Until this worker serves, stopping it is the supervisor's job.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    prepare_process(settings)
    from steadygaze.server.worker import Worker

    metrics = Metrics(all_workers := WorkerEnd(*pipes))
    try:
        worker = Worker(settings, metrics, keeper, status.send)
    except SteadygazeError as error:
        status.send(str(error))
        sys.exit(1)

    def report_until_orphaned() -> None:
        all_workers.report(metrics.own)
        worker.should_exit = True

    threading.Thread(target=report_until_orphaned, daemon=True).start()
    worker.run([listener])


@dataclass
class Child:
    process: BaseProcess
    status: "Connection[Any, Any]"
    deadline: float
    ready: bool = False

    def start_report(self) -> str | None:
        """Its device, or why it did not start. None while it is still starting."""
        try:
            if self.status.poll():
                return str(self.status.recv())
        except (EOFError, ConnectionError):
            return "a worker died while it was starting"
        return f"a worker did not start within {START_SECONDS} s" if time.monotonic() > self.deadline else None


class Supervisor:
    """Passes SIGHUP on, and on SIGTERM gives the workers `shutdown_timeout` to finish their requests."""

    def __init__(self, settings: Settings, listener: socket.socket, keeper: Keeper) -> None:
        self._settings, self._listener, self._keeper = settings, listener, keeper
        self._children: list[Child] = []
        self._signals: set[int] = set()
        self._announced, self._retry_at = False, 0.0
        self.metrics = AllWorkers()

    def run(self, on_ready: Callable[[], None]) -> None:
        for name in ("SIGTERM", "SIGINT", "SIGHUP"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda number, _: self._signals.add(number))
        try:
            while not self._signals & {signal.SIGTERM, signal.SIGINT}:
                self._tend()
                if not self._announced and len(self._ready()) == self._settings.workers:
                    self._announced = True
                    on_ready()
                time.sleep(0.05)
        finally:
            self._stop()

    def _ready(self) -> list[Child]:
        return [child for child in self._children if child.ready]

    def _tend(self) -> None:
        for child in list(self._children):
            if not child.ready:
                self._check_start(child)
            elif not child.process.is_alive():
                log.error("replacing a worker that died", extra={"fields": {"worker": child.process.pid}})
                self._children.remove(child)
        if hasattr(signal, "SIGHUP") and signal.SIGHUP in self._signals:
            self._signals.remove(signal.SIGHUP)
            for child in self._ready():
                if child.process.pid and child.process.is_alive():
                    os.kill(child.process.pid, signal.SIGHUP)
        # The first worker starts alone, because it settles what `auto` means for all later ones.
        wanted = 1 if self._settings.device == "auto" else self._settings.workers
        while len(self._children) < wanted and time.monotonic() > self._retry_at:
            self._spawn()

    def _spawn(self) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        pipes: tuple[Any, ...] = (theirs, self._keeper.connect(), *self.metrics.connect())
        process = context.Process(target=_work, args=(self._settings, self._listener, *pipes))
        process.start()
        for pipe in pipes:
            pipe.close()
        self._children.append(Child(process, ours, time.monotonic() + START_SECONDS))

    def _check_start(self, child: Child) -> None:
        if (report := child.start_report()) is None:
            return
        if report in DEVICES:
            child.ready, self._settings = True, self._settings.model_copy(update={"device": report})
            if self._announced and hasattr(signal, "SIGHUP"):
                # A bundle may have changed on disk, and all workers must serve the same one.
                self._signals.add(signal.SIGHUP)
            return
        child.process.kill()
        self._children.remove(child)
        if not self._announced or not self._ready():
            raise SteadygazeError(report)
        # The others still hold the bundle that was there before, so they keep serving.
        log.error("a worker cannot start", extra={"fields": {"reason": report}})
        self._retry_at = time.monotonic() + RETRY_SECONDS

    def _stop(self) -> None:
        self._listener.close()
        deadline = time.monotonic() + self._settings.shutdown_timeout + STOP_MARGIN_SECONDS
        for child in self._children:
            serving = child.ready or child.start_report() in DEVICES
            (child.process.terminate if serving else child.process.kill)()
        for child in self._children:
            child.process.join(max(0, deadline - time.monotonic()))
            child.process.kill()
