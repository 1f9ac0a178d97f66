"""The state that all of a service's workers share: the memory, and the keys' allowances."""

import asyncio
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import urlsplit

from steadygaze.keys import Allowances, Spending
from steadygaze.memory.events import Addition, Sighting
from steadygaze.memory.rules import Memories
from steadygaze.settings import Settings

SWEEP_SECONDS = 60

Message = Sighting | Addition | Spending


class Keeper:
    """It lives in the only worker, or else in the supervisor, where it outlives any worker."""

    def __init__(self, settings: Settings) -> None:
        limits = settings.memory_images, 3600 * settings.memory_hours
        self._allowances, self._lock = Allowances(settings.api_keys or ()), threading.Lock()
        self.waits = bool(settings.memory_url)
        """Whether a call waits for another process."""
        if settings.memory_url:
            from steadygaze.memory.store import SharedMemories

            url = settings.memory_url.get_secret_value()
            self._memories: Memories = SharedMemories(*limits, url)
            # Replicas must sketch alike, and the secret must not lie in the store beside the sketches.
            self.secret = (urlsplit(url).password or "").encode()
        else:
            self._memories, self.secret = Memories(*limits), secrets.token_bytes()

    def __call__(self, message: Message) -> Any:
        with self._lock:
            return self._allowances.spend(message) if isinstance(message, Spending) else self._memories.tell(message)

    def sweep_for_ever(self) -> None:
        def sweep() -> None:
            while True:
                time.sleep(SWEEP_SECONDS)
                with self._lock:
                    self._memories.forget(time.time())

        threading.Thread(target=sweep, name="sweeper", daemon=True).start()

    def connect(self) -> "RemoteKeeper":
        """For a new worker. Close it here once the worker has started."""
        ours, theirs = Pipe()

        def answer() -> None:
            with ours, suppress(EOFError, OSError):
                while True:
                    ours.send(self(ours.recv()))

        threading.Thread(target=answer, name="keeper", daemon=True).start()
        return RemoteKeeper(theirs, self.secret)


class RemoteKeeper:
    waits = True

    def __init__(self, pipe: "Connection[Any, Any]", secret: bytes) -> None:
        self._pipe, self.secret = pipe, secret

    def __call__(self, message: Message) -> Any:
        self._pipe.send(message)
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.close()


class KeeperLine:
    """A worker's way to its keeper, one message at a time. It never makes the event loop wait for another process."""

    def __init__(self, keeper: Keeper | RemoteKeeper) -> None:
        self._keeper, self.secret = keeper, keeper.secret
        self._thread = ThreadPoolExecutor(1, "keeper") if keeper.waits else None

    async def ask(self, message: Message) -> Any:
        if self._thread is None:
            return self._keeper(message)
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._keeper, message)
