"""Put flagged uploads into the store, in a thread of its own, so that no reply waits for the disk."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from steadygaze.cpus import give_way
from steadygaze.errors import SteadygazeError
from steadygaze.inference.assessment import Assessment, Original
from steadygaze.metrics import Metrics
from steadygaze.review.evidence import evidence_of, summary_of
from steadygaze.review.store import Store

MOST_WAITING_BYTES, MOST_WAITING = 2**28, 256
TIDY_SECONDS = 60
REST = 9
"""It rests this many times as long as it has computed, so that a flood of flags takes little from the replies."""

log = logging.getLogger(__name__)


def _weight(assessment: Assessment, original: Original) -> int:
    previews = {part.picture.frame: part.picture.preview for part in assessment.whole.parts}
    return len(original.content) + sum(4 * one.width * one.height for one in previews.values())


class Archivist:
    """An observer. If too much is waiting, or the store fails, the upload is not kept, and a metric counts that."""

    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store, self._metrics, self._failing = store, metrics, False
        self._waiting, self._arrived = deque[tuple[Assessment, Original]](), threading.Semaphore(0)
        self._bytes_in = self._bytes_out = 0
        threading.Thread(target=self._work, name="archivist", daemon=True).start()

    def __call__(self, assessment: Assessment) -> None:
        if original := assessment.original:
            if len(self._waiting) >= MOST_WAITING or self._bytes_in - self._bytes_out >= MOST_WAITING_BYTES:
                self._metrics.kept("dropped").inc()
                return
            self._bytes_in += _weight(assessment, original)
            self._waiting.append((assessment, original))
            self._arrived.release()

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def _work(self) -> None:
        give_way()
        while True:
            self._attempt(self._store.tidy)
            until = time.monotonic() + TIDY_SECONDS
            while (left := until - time.monotonic()) > 0 and self._arrived.acquire(timeout=left):
                start = time.thread_time()
                if not self._attempt(self._keep_next):
                    self._metrics.kept("failed").inc()
                    self._attempt(self._store.tidy)
                self._bytes_out += _weight(*self._waiting.popleft())
                time.sleep(REST * (time.thread_time() - start))

    def _keep_next(self) -> None:
        assessment, original = self._waiting[0]
        summary = summary_of(assessment, original)
        kept = self._store.count_again(summary.sha256, summary.model, summary.key) or self._store.add(
            summary, evidence_of(assessment), original.content
        )
        self._metrics.kept("kept" if kept else "dropped").inc()
        self._failing = False

    def _attempt(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except Exception as error:
            if not self._failing:
                unexpected = not isinstance(error, SteadygazeError)
                log.error(
                    "flagged uploads cannot be kept", extra={"fields": {"reason": str(error)}}, exc_info=unexpected
                )
            self._failing = True
            return False
        return True
