"""The errors that a user can cause or fix. Each message is one line that gives the cause and the fix."""

import math
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from pydantic import ValidationError


class SteadygazeError(Exception):
    """Shown as one line by the command line, and as a problem document with `status` by the service."""

    status: int = 500
    headers: ClassVar[dict[str, str]] = {}


class BundleError(SteadygazeError):
    """A bundle or checkpoint is missing, damaged or too new, or its output path is taken."""


class NoGradientsError(BundleError):
    """A bundle's networks cannot be rebuilt in PyTorch."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the bundle gives no gradients, because {cause}")


class DataError(SteadygazeError):
    """A folder of images cannot serve the purpose that it was given for."""


class DeviceError(SteadygazeError):
    """The device that was asked for does not work."""


class BadRequestError(SteadygazeError):
    status = 400


class UnreadableFileError(SteadygazeError):
    status = 400


class UnauthorisedError(SteadygazeError):
    status = 401
    headers: ClassVar[dict[str, str]] = {"WWW-Authenticate": "Bearer"}


class ForbiddenError(SteadygazeError):
    status = 403


class UnknownModelError(SteadygazeError):
    status = 404


class SlowBodyError(SteadygazeError):
    status = 408
    headers: ClassVar[dict[str, str]] = {"Connection": "close"}


class TooLargeError(SteadygazeError):
    status = 413


class NotAnImageError(SteadygazeError):
    status = 415


class DamagedImageError(SteadygazeError):
    status = 422


class ParameterError(SteadygazeError):
    status = 422


class NotKeptError(SteadygazeError):
    status = 404

    def __init__(self, number: int) -> None:
        super().__init__(f"the store has no upload {number}; it was deleted, or has expired")


class ProbingError(SteadygazeError):
    """It has no `Retry-After`, because the same image would be refused again."""

    status = 429


class RateLimitError(SteadygazeError):
    status = 429

    def __init__(self, key: str, seconds: float) -> None:
        super().__init__(f"the key {key} is over its rate limit; try again after the time in Retry-After")
        vars(self)["headers"] = {"Retry-After": str(math.ceil(seconds))}


class UnavailableError(SteadygazeError):
    status = 503
    headers: ClassVar[dict[str, str]] = {"Retry-After": "1"}


class OverloadedError(UnavailableError):
    """The request was shed for lack of room."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}; try again after the time in Retry-After")


class ServiceError(SteadygazeError):
    """A running service refused a request, with its own `status`; or it could not be reached."""

    def __init__(self, message: str, status: int = 503) -> None:
        super().__init__(message)
        self.status = status


def first_fault(error: "ValidationError") -> str:
    """The first thing wrong in a document, as `where: what`."""
    fault = error.errors(include_input=False)[0]
    return ": ".join(filter(None, [".".join(map(str, fault["loc"])), fault["msg"]]))
