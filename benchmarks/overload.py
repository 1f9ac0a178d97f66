"""Offer far more than the service's capacity, and probe it on new connections, as Kubernetes does."""

import argparse
import asyncio
import time
from collections import defaultdict
from itertools import cycle

import numpy as np
import uvloop

from benchmarks.load import Bodies, load
from benchmarks.routes import uploads
from benchmarks.servers import machine, print_header, print_row, running, steadygaze

POST = b"POST /v1/classify HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s"


Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Traffic:
    def __init__(self, port: int, seconds: int, files: list[bytes]) -> None:
        self._port, self._end = port, time.monotonic() + seconds
        self._posts = cycle([POST % (len(file), file) for file in files])
        self.milliseconds: dict[tuple[str, int], list[float]] = defaultdict(list)
        """From when each request was due until its answer, by route and status."""

    async def _connect(self) -> Connection:
        return await asyncio.open_connection("127.0.0.1", self._port)

    async def _send(self, connection: Connection, route: str, request: bytes, due: float) -> None:
        reader, writer = connection
        writer.write(request)
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
        status, headers = int(first.split()[1]), dict(line.split(": ", 1) for line in lines)
        await reader.readexactly(int(headers["content-length"]))
        assert status != 503 or "retry-after" in headers
        self.milliseconds[route, status].append(1000 * (time.monotonic() - due))

    async def _retry_at_once(self) -> None:
        connection = await self._connect()
        while (now := time.monotonic()) < self._end:
            await self._send(connection, "/v1/classify", next(self._posts), now)
        connection[1].close()

    async def _probe(self, route: str) -> None:
        due, connection = time.monotonic(), await self._connect()
        await self._send(connection, route, f"GET {route} HTTP/1.1\r\nHost: test\r\n\r\n".encode(), due)
        connection[1].close()

    async def run(self, clients: int) -> None:
        """All clients connect at the same moment, and the probes start with them."""
        async with asyncio.TaskGroup() as group:
            for _ in range(clients):
                group.create_task(self._retry_at_once())
            while time.monotonic() < self._end:
                for route in ("/healthz", "/readyz", "/metrics"):
                    group.create_task(self._probe(route))
                await asyncio.sleep(0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=15)
    parser.add_argument("--clients", type=int, default=900, help="each sends again as soon as it has any answer")
    parser.add_argument("--workers", default="1")
    given = parser.parse_args()
    files = uploads((32, 32), "PNG", 18_000)
    with running(steadygaze("--workers", given.workers)) as server:
        capacity = load(server.url + "/v1/classify", Bodies(files[:3000]), concurrency=32, seconds=5).rate
        print(f"{machine()}; capacity {capacity:.0f} a second; {given.clients} clients for {given.seconds} s")
        traffic = Traffic(int(server.url.rpartition(":")[2]), given.seconds, files[3000:])
        uvloop.run(traffic.run(given.clients))
        print_header("Route", "Status", "Answers", "Median, ms", "99th percentile, ms", "Slowest, ms")
        for (route, status), times in sorted(traffic.milliseconds.items()):
            print_row(route, status, len(times), *(f"{value:.0f}" for value in np.percentile(times, [50, 99, 100])))
        print(f"\n{server.megabytes():.0f} MB afterwards.")


if __name__ == "__main__":
    main()
