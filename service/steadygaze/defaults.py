"""Defaults that the command line's help names. They stand apart so that help imports no large library."""

SHIPPED = "cifar10"
DEFAULT_FALSE_ALARM_RATE = 0.05
MAX_PIXELS = 80_000_000
FAILED_CHECK = 3
"""The exit status of a command that ran, and whose result fails the check that was asked for."""
