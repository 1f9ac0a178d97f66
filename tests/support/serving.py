"""Real server processes, and other real programs, for the tests."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from steadygaze.cli.main import main

KEY, OPERATORS_KEY = "open-sesame", "operators-own"
OPERATOR = {"X-API-Key": OPERATORS_KEY}
COMMAND = [sys.executable, "-m", "steadygaze"]


def steadygaze(*arguments, **environment):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | environment)


def in_process(*arguments):
    """Run a command without a new interpreter, which would import PyTorch again. Gives its exit status or message."""
    try:
        main([*map(str, arguments)])
    except SystemExit as stop:
        return stop.code
    return 0


def one_line(result):
    """The message of a command that must have failed with nothing but that."""
    lines = [line for line in result.stderr.splitlines() if not line.startswith("{")]
    assert result.returncode != 0
    assert len(lines) == 1, result.stderr
    return lines[0]


def program(name):
    path = shutil.which(name)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        eventually(lambda: self.logged("ready") or process.poll() is not None)
        assert process.poll() is None, self.log
        self.ready = self.logged("ready")[0]
        self.url = self.ready["url"]
        self.http = httpx.Client(base_url=self.url, timeout=60, limits=httpx.Limits(max_connections=None))

    @property
    def log(self):
        return self._log_path.read_text()

    def logged(self, message):
        entries = [json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{")]
        return [entry for entry in entries if entry["message"] == message]

    def classify(self, file, **parameters):
        return self.http.post("/v1/classify", content=file, params=parameters)

    def batch(self, files, **parameters):
        return self.http.post("/v1/classify/batch", files=[("files", file) for file in files], params=parameters)

    def metric(self, name, **labels):
        """The sum of the series of that name which have those labels."""
        text = self.http.get(self.ready.get("metrics_url", "/metrics")).raise_for_status().text
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        named = [sample for sample in samples if sample.name == f"steadygaze_{name}"]
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def begin(self, headers, body=b"", path="/v1/classify"):
        """Send the start of a request by hand, and return its socket."""
        address = httpx.URL(self.url)
        connection = socket.create_connection((address.host, address.port), timeout=60)
        lines = [f"POST {path} HTTP/1.1", "Host: test", *(f"{name}: {value}" for name, value in headers.items())]
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
        return connection


def status_of(connection):
    with connection, connection.makefile("rb") as reply:
        return int(reply.readline().split()[1])


@contextmanager
def serving(*arguments, command=COMMAND, cwd=None, port=0, **environment):
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        words = [*command, "serve", *map(str, arguments), "--port", str(port)]
        process = psutil.Popen(words, stdout=log, stderr=log, cwd=cwd, env=os.environ | environment)
        try:
            server = Server(process, Path(log.name))
            with server.http:
                yield server
        finally:
            if process.poll() is None:
                process.terminate()
            process.communicate(timeout=90)


def reviewing(folder, *arguments, **environment):
    return serving(*arguments, "--keep-flagged", folder, STEADYGAZE_OPERATOR_KEY=OPERATORS_KEY, **environment)
