"""Decode each upload where it delays others least: on the event loop, among light work, or in the heavy lane."""

import asyncio
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from steadygaze.cpus import give_way
from steadygaze.imaging.cost import OverBudgetError
from steadygaze.imaging.decode import Header
from steadygaze.imaging.picture import Parts
from steadygaze.inference.assessment import Original, Upload
from steadygaze.inference.model import worker_threads
from steadygaze.manifest import InputRule
from steadygaze.runtime.pace import Pace
from steadygaze.settings import Settings

# Up to this size, handing the work to a thread would cost more than doing it.
TINY_PIXELS, TINY_BYTES = 64 * 64, 2**13
LIGHT_PIXELS, LIGHT_BYTES = 1_000_000, 2**20


class Lanes:
    def __init__(self, settings: Settings) -> None:
        threads, self._max_pixels, self._max_parts = worker_threads(settings), settings.max_pixels, settings.max_parts
        self._light = ThreadPoolExecutor(min(8, threads + 1), "light", give_way)
        # The heavy lane's width bounds the memory that large images take.
        self._heavy_width = min(4, max(1, threads // 2))
        self._heavy = ThreadPoolExecutor(self._heavy_width, "heavy", give_way)
        self.heavy_pace = Pace()
        """The time that each large image adds to the wait of those behind it."""

    async def in_thread[Result](self, work: Callable[[], Result]) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._light, work)

    async def original(self, upload: Upload) -> Original:
        small = upload.file.seek(0, os.SEEK_END) <= TINY_BYTES
        return Original.of(upload.file) if small else await self.in_thread(lambda: Original.of(upload.file))

    async def decode(self, upload: Upload, rule: InputRule, second: InputRule | None) -> Parts:
        def if_within(most_bytes: float, most_pixels: float) -> Parts | None:
            if upload.file.seek(0, os.SEEK_END) > most_bytes:
                return None
            # Some decoders read a whole file to open it, so a header is not kept while its image waits.
            limits = {"max_pixels": self._max_pixels, "max_parts": self._max_parts}
            try:
                header = Header(upload.file, rule, second, budget=most_pixels, **limits)
            except OverBudgetError:
                return None
            return header.decode() if header.cost <= most_pixels else None

        def heavy() -> Parts | None:
            start = perf_counter()
            try:
                return if_within(math.inf, math.inf)
            finally:
                self.heavy_pace.observe((perf_counter() - start) / self._heavy_width)

        parts = if_within(TINY_BYTES, TINY_PIXELS) or await self.in_thread(lambda: if_within(LIGHT_BYTES, LIGHT_PIXELS))
        if parts is None:
            upload.queue.count_as_large()
            parts = await asyncio.get_running_loop().run_in_executor(self._heavy, heavy)
        assert parts is not None
        return parts
