"""Each model's queue. A request that would wait too long is refused before any work is done on it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from steadygaze.errors import OverloadedError
from steadygaze.inference.assessment import Place
from steadygaze.inference.model import ServedModel
from steadygaze.metrics import Metrics
from steadygaze.runtime.pace import Pace
from steadygaze.settings import Settings

BATCH_WINDOW = 8
"""How many of a batch's images are in progress at once, which is also the places that it takes in the queue."""
LARGE_WAIT_FACTOR = 5
"""Large images may wait this many times `max_wait` to be decoded, because a single one can take seconds."""

Requests = Counter[int]
"""How many requests of each number of images there are."""


def places(requests: Requests) -> int:
    return sum(min(size, BATCH_WINDOW) * count for size, count in requests.items())


def images_ahead(requests: Requests, images: int) -> int:
    """The images of other requests that run before a new request of `images` ends.

    Requests take turns, a window at a time, so a single image does not wait for the whole of a batch.
    """
    most = BATCH_WINDOW * math.ceil(images / BATCH_WINDOW)
    return sum(min(size, most) * count for size, count in requests.items())


class Admission:
    """Used only from the event loop. A request enters the queue once its body has arrived."""

    def __init__(self, settings: Settings, metrics: Metrics, heavy_pace: Pace) -> None:
        self._settings, self._metrics, self._heavy_pace = settings, metrics, heavy_pace
        self._all: defaultdict[str, Requests] = defaultdict(Counter)
        self._large: defaultdict[str, Requests] = defaultdict(Counter)
        self._overflowing: defaultdict[str, Requests] = defaultdict(Counter)
        """Batches that turned out to be large when there was no room for that."""

    def check(self, model: ServedModel, images: int, *, large: bool) -> None:
        self._check_all(model, self._all[model.info.model], images)
        # Any batch could be another of those, and together they would take the small images' half of the queue.
        if large or (images > 1 and places(self._overflowing[model.info.model])):
            self._check_large(model.info.model, images)

    def _check_all(self, model: ServedModel, requests: Requests, images: int) -> None:
        if places(requests) >= self._settings.max_queue:
            raise OverloadedError("the model's queue is full")
        if (wait := images_ahead(requests, images) * model.engine.pace.seconds) > self._settings.max_wait:
            raise OverloadedError(f"the model's queue is {wait:.1f} s long")

    def _check_large(self, name: str, images: int) -> None:
        # Large images get half of the queue, so that small ones always find room.
        wait = images_ahead(self._large[name], images) * self._heavy_pace.seconds
        if (
            2 * places(self._large[name]) >= self._settings.max_queue
            or wait > LARGE_WAIT_FACTOR * self._settings.max_wait
        ):
            raise OverloadedError("the queue for large images is full")

    @contextmanager
    def place(self, model: ServedModel, images: int, *, large: bool) -> Iterator[Place]:
        """Hold places in the queue. A small file can turn out to hold a large image, or several parts.

        A lone upload can still be refused then, since the model has done nothing for it. A batch always goes on.
        """
        self.check(model, images, large=large)
        name, depth = model.info.model, self._metrics.queue_depth(model.info.model)
        joined: list[Requests] = []

        def join(requests: Requests) -> None:
            requests[images] += 1
            joined.append(requests)

        def count_as_large() -> None:
            if len(joined) > 1:
                return
            try:
                self._check_large(name, images)
            except OverloadedError:
                if images == 1:
                    raise
                join(self._overflowing[name])
            join(self._large[name])

        @contextmanager
        def count_more(parts: int) -> Iterator[None]:
            if images == 1:
                # A request does not wait behind itself, or a slow model could never take it.
                self._check_all(model, self._all[name] - Counter([1]), 1)
            adjust(parts)
            try:
                yield
            finally:
                adjust(-parts)

        def adjust(parts: int) -> None:
            # They all go to the engine at once, as that many single images would.
            self._all[name][1] += parts
            depth.set(places(self._all[name]))

        join(self._all[name])
        if large:
            join(self._large[name])
        depth.set(places(self._all[name]))
        try:
            yield Place(count_as_large, count_more)
        finally:
            for requests in joined:
                requests[images] -= 1
            depth.set(places(self._all[name]))
