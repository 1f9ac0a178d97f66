"""Bounds on what a worker holds at once. What does not fit is refused at once, and never queued."""

from collections.abc import Iterator
from contextlib import contextmanager

from steadygaze.errors import OverloadedError
from steadygaze.metrics import Metrics
from steadygaze.settings import MEBIBYTE, Settings

LARGE_BODY = MEBIBYTE // 4
"""Bodies up to this size have no share in the spool, so large ones cannot crowd them out."""


class Admission:
    """Used from the event loop alone. A request takes its place in the queue once its body is in."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._metrics = metrics
        self._limit = settings.max_queue
        self._spool_limit = max(settings.max_spool_mib, settings.max_body_mib) * MEBIBYTE
        self._images = self._large = self._spooled = 0
        metrics.queue_limit.set(self._limit)

    def check(self, body_size: int) -> None:
        """Refuse now a request that there is no room for, before its body is read."""
        self._check_queue(large=body_size > LARGE_BODY)
        if body_size > LARGE_BODY:
            self._check_spool(body_size)

    def spool(self, size: int) -> None:
        """Count bytes of a large body as they arrive, so that merely announcing them takes no room."""
        self._check_spool(size)
        self._spooled += size

    def release(self, size: int) -> None:
        self._spooled -= size

    @contextmanager
    def place(self, images: int, body_size: int) -> Iterator[None]:
        """Hold places in the queue for a request whose body has arrived."""
        large = images if body_size > LARGE_BODY else 0
        self._check_queue(large=bool(large))
        self._move(images, large)
        try:
            yield
        finally:
            self._move(-images, -large)

    def _check_queue(self, *, large: bool) -> None:
        # Large bodies are slow to decode. They get half of the queue, so that small ones always find room.
        if self._images >= self._limit or (large and 2 * self._large >= self._limit):
            self._shed("the queue is full")

    def _check_spool(self, size: int) -> None:
        if self._spooled + size > self._spool_limit:
            self._shed("too many large uploads are in progress")

    def _move(self, images: int, large: int) -> None:
        self._images += images
        self._large += large
        self._metrics.queue_depth.set(self._images)

    def _shed(self, cause: str) -> None:
        self._metrics.shed.inc()
        raise OverloadedError(f"{cause}; try again after the time in Retry-After")
