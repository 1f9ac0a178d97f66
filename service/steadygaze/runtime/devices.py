"""Turn the choice of `auto`, `cpu` or `cuda` into a device that works."""

import logging
from collections.abc import Callable
from contextvars import ContextVar

from steadygaze.defaults import DeviceChoice
from steadygaze.errors import DeviceError
from steadygaze.manifest import Device

DEVICE_CHOICE: ContextVar[DeviceChoice] = ContextVar("device", default="auto")
"""The running command's `--device`. Calibration, export and training all follow it."""


log = logging.getLogger(__name__)


def _log_fallback(error: DeviceError) -> None:
    log.info("device auto chose cpu", extra={"fields": {"reason": str(error)}})


def open_on[Opened](
    choice: DeviceChoice,
    open_on_device: Callable[[Device], Opened],
    on_fallback: Callable[[DeviceError], None] = _log_fallback,
) -> Opened:
    """Call `open_on_device` for the chosen device. `auto` tries CUDA, and reports why if it has to use the CPU."""
    if choice != "auto":
        return open_on_device(choice)
    try:
        return open_on_device("cuda")
    except DeviceError as error:
        on_fallback(error)
    return open_on_device("cpu")
