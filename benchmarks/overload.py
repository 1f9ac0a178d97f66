"""Offer ten times the service's capacity, on a timetable that does not wait for answers."""

import argparse
import asyncio
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.load import Bodies, load
from benchmarks.servers import machine, print_header, print_row, running, steadygaze

IMAGE = (Path(__file__).parent.parent / "examples" / "cat-attacked.png").read_bytes()
POST = b"POST /v1/classify HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s" % (len(IMAGE), IMAGE)
MOST_CONNECTIONS = 900


async def offer(port: int, rate: float, seconds: int) -> dict[tuple[str, int], list[float]]:
    """Milliseconds from when each request was due until its answer, by route and status."""
    idle, outcomes, room = [], defaultdict(list), asyncio.Semaphore(MOST_CONNECTIONS)

    async def send(route: str, request: bytes, due: float) -> None:
        async with room:
            reader, writer = connection = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", port)
            writer.write(request)
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().strip().split("\r\n")
            status, headers = int(first.split()[1]), dict(line.split(": ", 1) for line in lines)
            await reader.readexactly(int(headers["content-length"]))
            assert status != 503 or "retry-after" in headers
            outcomes[route, status].append(1000 * (time.monotonic() - due))
            idle.append(connection)

    start = time.monotonic()
    async with asyncio.TaskGroup() as group:
        for index in range(int(rate * seconds)):
            due = start + index / rate
            if due > time.monotonic():
                await asyncio.sleep(0.002)
            due = min(due, time.monotonic())
            group.create_task(send("/v1/classify", POST, due))
            if index % int(rate / 5) == 0:
                for route in ("/readyz", "/metrics"):
                    group.create_task(send(route, f"GET {route} HTTP/1.1\r\nHost: test\r\n\r\n".encode(), due))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=15)
    seconds = parser.parse_args().seconds
    with running(steadygaze()) as server:
        capacity = load(server.url + "/v1/classify", Bodies([IMAGE]), concurrency=32, seconds=5).rate
        print(f"{machine()}; capacity {capacity:.0f} a second, offered {10 * capacity:.0f} for {seconds} s")
        outcomes = uvloop.run(offer(int(server.url.rpartition(":")[2]), 10 * capacity, seconds))
        print_header("Route", "Status", "Answers", "Median, ms", "99th percentile, ms")
        for (route, status), times in sorted(outcomes.items()):
            print_row(route, status, len(times), *(f"{value:.0f}" for value in np.percentile(times, [50, 99])))
        print(f"\n{server.megabytes():.0f} MB afterwards.")


if __name__ == "__main__":
    main()
