"""Run a server as a process on loopback, and weigh it."""

import os
import platform
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from steadygaze.cpus import usable_cpus
from steadygaze.imaging.folders import find_images


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    seconds_to_ready: float

    def megabytes(self) -> float:
        """The proportional set size of all its processes, which counts a shared page once."""
        family = [self.process, *self.process.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in family) / 1e6


def steadygaze(*arguments: str) -> list[str]:
    return ["steadygaze", "serve", *arguments]


def without_memory(bundle: str, *arguments: str) -> list[str]:
    """To measure the flag alone, on many copies of the same images."""
    return steadygaze(bundle, "--device", "cpu", "--on-probing", "off", *arguments)


@contextmanager
def running(module: Sequence[str], probe: str = "/readyz") -> Iterator[Server]:
    """Run `python -m MODULE... --port N` until the block ends. Its log goes to a file, as a service's would."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, client = f"http://127.0.0.1:{port}", httpx.Client()
    with tempfile.TemporaryFile("w+") as log, client:
        start = time.monotonic()
        process = psutil.Popen([sys.executable, "-m", *module, "--port", str(port)], stdout=log, stderr=log)
        try:
            while True:
                with suppress(httpx.TransportError):
                    if client.get(url + probe).is_success:
                        break
                if process.poll() is not None or time.monotonic() > start + 120:
                    log.seek(0)
                    raise RuntimeError(f"{module} did not start:\n{log.read()}")
                time.sleep(0.05)
            yield Server(url, process, time.monotonic() - start)
        finally:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                process.terminate()
                for survivor in psutil.wait_procs(family, timeout=5)[1]:
                    survivor.kill()


def machine() -> str:
    details = subprocess.run(["lscpu"], capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"}).stdout
    name = re.search(r"Model name:\s*(.*)", details)
    units = [unit for unit in ("avx2", "avx512f", "avx512_vnni", "avx_vnni") if unit in details.split()]
    return f"{name[1] if name else platform.machine()}, {usable_cpus()} cores, {' '.join(units)}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))


def image_files(folder: Path, count: int) -> list[bytes]:
    """The first images below a folder, by file name."""
    return [path.read_bytes() for path in sorted(find_images([folder]), key=lambda path: path.name)[:count]]
