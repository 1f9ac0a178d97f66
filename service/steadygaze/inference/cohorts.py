"""Take the images that are in progress through each step together (Larus and Parkes's cohort scheduling, 2002).

A request's path is far longer than a processor's caches and branch predictors hold. So a step runs much faster for
several images in a row than it does when each image goes all the way alone. Nothing here waits for an image that is
not ready: a cohort is whatever reaches the step in one turn of the event loop.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence


def in_step() -> Awaitable[None]:
    """Let the others of a cohort finish the last step, before this one starts the next."""
    return asyncio.sleep(0)


class Cohorts[Item, Result]:
    """A step that takes a whole cohort in one call, and gives a result for each item."""

    def __init__(self, step: Callable[[list[Item]], Sequence[Result]]) -> None:
        self._step = step
        self._items: list[Item] = []
        self._results: list[Result] = []

    async def __call__(self, items: Sequence[Item]) -> list[Result]:
        cohort, results, start = self._items, self._results, len(self._items)
        cohort += items
        try:
            await in_step()
        finally:
            if cohort is self._items:
                self._items, self._results = [], []
        # The first to go on does the step for all.
        if not results:
            results += self._step(cohort)
        return results[start : start + len(items)]
