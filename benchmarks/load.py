"""Closed-loop load from wrk, which leaves nearly all of the processor to the server."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import httpx

BOUNDARY = "steadygazebenchmarkboundary"


@dataclass(frozen=True)
class Bodies:
    contents: Sequence[bytes]
    content_type: str = "application/octet-stream"


@dataclass(frozen=True)
class Result:
    rate: float
    median_ms: float
    p99_ms: float
    answered: int
    failed: int


def as_forms(files: Sequence[bytes], field: str = "file", together: int = 1) -> Bodies:
    headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
    groups = (files[start : start + together] for start in range(0, len(files) - together + 1, together))
    forms = [
        httpx.Request("POST", "/", headers=headers, files=[(field, one) for one in group]).read() for group in groups
    ]
    return Bodies(forms, headers["Content-Type"])


def load(url: str, bodies: Bodies, *, concurrency: int, seconds: int) -> Result:
    """Post the bodies in turn. With none, send GET requests."""
    with tempfile.TemporaryDirectory() as folder:
        for index, content in enumerate(bodies.contents):
            Path(folder, str(index)).write_bytes(content)
        command = ["wrk", "-t1", f"-c{concurrency}", f"-d{seconds}", "--timeout", "60"]
        script = ["-s", Path(__file__).with_suffix(".lua"), url, "--", folder, str(len(bodies.contents))]
        output = subprocess.run([*command, *script, bodies.content_type], capture_output=True, check=True).stdout
    return Result(**json.loads(output.splitlines()[-1]))
