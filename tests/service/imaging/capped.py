"""Decode files under caps on memory and processor time, each in a process of its own, and measure the memory."""

import os
import pickle
import resource
import subprocess
import sys
import warnings
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

from steadygaze.defaults import MAX_PARTS
from steadygaze.errors import SteadygazeError
from steadygaze.imaging.decode import Header
from steadygaze.manifest import InputRule

PROCESSOR_SECONDS = 10
# The libraries' code and threads, and the metadata that any image may carry.
FIXED_BYTES = 10 * 2**20
BYTES_A_PIXEL = 18


class Outcome(NamedTuple):
    status: int
    """0 if the process was killed."""
    cost: int = 0
    peak: int = 0
    message: str = ""

    @property
    def within_cost(self):
        return self.status in (200, 413, 415, 422) and self.peak <= FIXED_BYTES + BYTES_A_PIXEL * self.cost


def decode_capped(files, max_pixels, spare_bytes=2**30):
    request = pickle.dumps((list(files), max_pixels, spare_bytes))
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    reply = subprocess.run([sys.executable, __file__], input=request, capture_output=True, env=environment)
    assert reply.returncode == 0, reply.stderr.decode()
    return [Outcome(*fields) for fields in pickle.loads(reply.stdout)]


def _memory(name):
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0])


def _measure(file, max_pixels, spare_bytes):
    resource.setrlimit(resource.RLIMIT_AS, (_memory("VmSize") + spare_bytes,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (PROCESSOR_SECONDS,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    before, status, cost, message = _memory("VmRSS"), 200, 0, ""
    try:
        header = Header(BytesIO(file), InputRule(size=32), max_pixels=max_pixels, max_parts=MAX_PARTS)
        cost = header.cost
        header.decode()
    except SteadygazeError as error:
        status, message = error.status, str(error)
    return status, cost, _memory("VmHWM") - before, message


def _in_a_fork(*arguments):
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, pickle.dumps(_measure(*arguments)))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        reply = pipe.read()
    ending = os.waitpid(child, 0)[1]
    return pickle.loads(reply) if reply else (0, 0, 0, f"wait status {ending}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    files, *limits = pickle.load(sys.stdin.buffer)
    pickle.dump([_in_a_fork(file, *limits) for file in files], sys.stdout.buffer)
