"""One serving process: it loads the models, and answers on a socket until it is told to stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, cast

import uvicorn

from steadygaze.http.app import create_app
from steadygaze.inference.registry import Registry
from steadygaze.manifest import Device
from steadygaze.memory.keeper import Keeper, RemoteKeeper
from steadygaze.metrics import Metrics
from steadygaze.server.connections import KEEP_ALIVE_SECONDS, BoundedProtocol, Connections
from steadygaze.settings import Settings

ARCHIVING_SECONDS = 5

log = logging.getLogger(__name__)


class Worker(uvicorn.Server):
    """`run` does not return: the process ends with it."""

    def __init__(
        self, settings: Settings, metrics: Metrics, keeper: Keeper | RemoteKeeper, on_ready: Callable[[Device], None]
    ) -> None:
        self._registry, self._on_ready = Registry(settings, metrics), on_ready
        self._connections, self._exit_status = Connections(settings), 0
        self._app = create_app(self._registry, settings, metrics, keeper)
        config = uvicorn.Config(
            self._app,
            # uvloop accepts one connection for each turn of the loop, so under load a probe waits behind hundreds.
            loop="asyncio",
            http=cast(Any, partial(BoundedProtocol, self._connections)),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.shutdown_timeout,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._maintenance = asyncio.create_task(self._maintain())
        if hasattr(signal, "SIGHUP"):
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._registry.request_reload)
        # Objects loaded so far are never freed, so the garbage collector need not scan them.
        gc.freeze()
        self._on_ready(self._registry.get(None).info.device)

    async def _maintain(self) -> None:
        await self._registry.maintain()
        log.error("stopping, because an engine cannot be rebuilt", extra={"fields": {"models": self._registry.failed}})
        self.should_exit, self._exit_status = True, 1

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:
            self._connections.close_overdue()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if self.server_state.tasks:
            # These were cancelled at the time limit, and now send their 503.
            await asyncio.wait(self.server_state.tasks, timeout=0.5)
        archivist, deadline = self._app.state.archivist, monotonic() + ARCHIVING_SECONDS
        while archivist and archivist.busy and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        # An ordinary exit would wait for every thread that is still decoding, or stuck in a GPU's driver.
        logging.shutdown()
        os._exit(self._exit_status)
