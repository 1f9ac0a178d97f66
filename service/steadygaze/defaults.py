"""Defaults and choices that `--help` shows. They have their own module so that help imports no large library."""

from typing import Literal, get_args

DeviceChoice = Literal["auto", "cpu", "cuda"]
DEVICE_CHOICES: tuple[DeviceChoice, ...] = get_args(DeviceChoice)

Calibrated = Literal["flag", "unsure", "memory"]
CALIBRATED: tuple[Calibrated, ...] = get_args(Calibrated)

SHIPPED = "cifar10"
BUILT_IN = (SHIPPED, "imagenet")
DEFAULT_FALSE_ALARM_RATE = 0.01
"""Of a new bundle."""
MAX_PARTS = 12
UNSURE_RATE = 0.05
MAX_PIXELS = 80_000_000
FAILED_CHECK = 3
"""The exit status of a command that ran, and whose result fails the check that was asked for."""
