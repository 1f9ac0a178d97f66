"""Share one memory among replicas, through a stream in Redis or Valkey.

Each replica appends its events and reads the others', and so builds the same memory in its own process. It therefore
still has that memory when the store is down.
"""

import logging
import time
from secrets import token_bytes
from typing import Any

import redis
from pydantic import ConfigDict, TypeAdapter
from redis.backoff import NoBackoff
from redis.retry import Retry

from steadygaze.memory.events import Addition, Recollection, Sighting
from steadygaze.memory.rules import Memories

STREAM = "steadygaze:memory:2"
TIMEOUT_SECONDS, RETRY_SECONDS = 0.25, 5
MOST_READ = 200
"""For one image. A replica that has fallen behind catches up over several."""
EVENT = TypeAdapter[Sighting | Addition](
    Sighting | Addition, config=ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
)

log = logging.getLogger(__name__)


class SharedMemories(Memories):
    def __init__(self, capacity: int, seconds: float, url: str) -> None:
        super().__init__(capacity, seconds)
        timeouts = {"socket_timeout": TIMEOUT_SECONDS, "socket_connect_timeout": TIMEOUT_SECONDS}
        self._store: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), protocol=2, **timeouts)
        self._origin, self._position = token_bytes(8), b"0-0"
        self._retry_at: float | None = None
        try:
            while entries := self._store.xrange(STREAM, b"(" + self._position, count=MOST_READ):
                self._replay(entries)
        except redis.RedisError as error:
            self._lose(error)

    def _lose(self, error: Exception) -> None:
        if self._retry_at is None:
            log.error("the memory's store is out of reach", extra={"fields": {"reason": str(error)}})
        self._retry_at = time.monotonic() + RETRY_SECONDS

    def _replay(self, entries: Any) -> None:
        for self._position, fields in entries:
            if fields.get(b"origin") != self._origin:
                try:
                    super().tell(EVENT.validate_json(fields[b"event"]))
                except (ValueError, LookupError):
                    log.warning("skipping an entry of the memory's store that is not an event")

    def tell(self, event: Sighting | Addition) -> Recollection:
        if self._retry_at is None or time.monotonic() > self._retry_at:
            capacity, seconds = self._limits
            try:
                # In one transaction, so that exactly the events before this one are read.
                steps = self._store.pipeline().xrange(STREAM, b"(" + self._position, count=MOST_READ)
                steps.xadd(STREAM, {"origin": self._origin, "event": EVENT.dump_json(event)}, maxlen=capacity)
                self._replay(steps.expire(STREAM, max(1, round(seconds))).execute()[0])
                if self._retry_at is not None:
                    log.info("the memory's store is back")
                self._retry_at = None
            except redis.RedisError as error:
                self._lose(error)
        return super().tell(event)._replace(unshared=self._retry_at is not None)

    def forget(self, now: float) -> None:
        super().forget(now)
        if self._retry_at is None:
            try:
                self._store.xtrim(STREAM, minid=max(0, round(1000 * (now - self._limits[1]))), approximate=False)
            except redis.RedisError as error:
                self._lose(error)
