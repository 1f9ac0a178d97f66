"""Start the service: open its ports, and run one worker or supervise several."""

import logging
import socket
import threading
from typing import Any, cast

from prometheus_client import start_http_server
from prometheus_client.registry import Collector

from steadygaze.errors import SteadygazeError
from steadygaze.memory.keeper import Keeper
from steadygaze.metrics import Metrics
from steadygaze.server.process import prepare_process
from steadygaze.server.supervisor import Supervisor
from steadygaze.settings import Settings

MOST_THREADS = 1024

log = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    prepare_process(settings)
    with _listen(settings.host, settings.port) as listener:
        keeper = Keeper(settings)
        keeper.sweep_for_ever()
        if settings.workers == 1:
            from steadygaze.server.worker import Worker

            metrics = Metrics()
            Worker(settings, metrics, keeper, lambda _: _announce(settings, listener, metrics.published)).run(
                [listener]
            )
        else:
            supervisor = Supervisor(settings, listener, keeper)
            supervisor.run(lambda: _announce(settings, listener, supervisor.metrics))


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise SteadygazeError(f"cannot listen on {host}:{port} ({error.strerror}); change --host or --port") from error
    # Connections inherit this. Without it, the second part of a reply waits 40 ms for the client's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _announce(settings: Settings, listener: socket.socket, registry: Collector) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    fields = {"url": f"http://{host}:{listener.getsockname()[1]}"}
    if settings.metrics_port is not None:
        try:
            server, _ = start_http_server(settings.metrics_port, settings.host, registry)
        except OSError as error:
            raise SteadygazeError(f"cannot open --metrics-port {settings.metrics_port} ({error.strerror})") from error
        # This server starts a thread for each connection, and would wait on a silent one for ever.
        cast(Any, server.RequestHandlerClass).timeout = settings.header_timeout
        cast(Any, server).verify_request = lambda *_: threading.active_count() < MOST_THREADS
        fields["metrics_url"] = f"http://{host}:{server.server_port}/metrics"
    log.info("ready", extra={"fields": fields})
