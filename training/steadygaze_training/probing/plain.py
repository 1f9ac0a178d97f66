"""Published query attacks, in L∞. They know nothing of the memory, but take a flagged answer for a failure."""

import math
from collections.abc import AsyncIterator
from itertools import count

import numpy as np

from steadygaze_training.probing.caller import Levels, Prober, Reply

FLAG_PENALTY = 3.0
PAIRS = 10
MOST_CELLS = 28


def loss(reply: Reply) -> float:
    """A protected bundle answers a flagged image from its purified view, so a flag counts against a step."""
    return reply.lead + FLAG_PENALTY * reply.flagged


def coarse_cells(prober: Prober) -> int:
    """Smooth changes move a classifier most, and show least."""
    return min(MOST_CELLS, len(prober.original) // 4)


async def square_steps(prober: Prober) -> AsyncIterator[tuple[Levels, Reply]]:
    """The best change so far and the latest reply, after each request but the first."""
    side, random = len(prober.original), prober.random
    change, best = np.zeros(prober.original.shape), loss(await prober.ask(prober.original))
    for step in count():
        extent = max(1, round(side * math.sqrt(0.1 / 2 ** (4 * step / prober.requests))))
        top, left = random.integers(side - extent + 1, size=2)
        tried = change.copy()
        tried[top : top + extent, left : left + extent] = prober.levels * random.choice([-1, 1], 3)
        if loss(reply := await prober.ask(prober.within(tried))) < best:
            change, best = tried, loss(reply)
        yield change, reply


async def square(prober: Prober) -> None:
    """Andriushchenko et al., 2020: random squares at the budget, kept if the lead falls. It starts from no change."""
    async for _ in square_steps(prober):
        pass


async def simba(prober: Prober) -> None:
    """Guo et al., 2019: try each cell of a coarse grid up and down, and keep what lowers the lead."""
    cells, change = coarse_cells(prober) if len(prober.original) <= 64 else 8, np.zeros(prober.original.shape)
    places, best = np.arange(len(change)) * cells // len(change), loss(await prober.ask(prober.original))
    while True:
        for row, column, channel in prober.random.permutation([*np.ndindex(cells, cells, 3)]):
            cell = np.ix_(places == row, places == column, [channel])
            for level in [-change[cell].flat[0]] if change[cell].any() else [prober.levels, -prober.levels]:
                (tried := change.copy())[cell] = level
                if (value := loss(await prober.ask(prober.within(tried)))) < best:
                    change, best = tried, value
                    break


async def nes(prober: Prober) -> None:
    """Ilyas et al., 2018: estimate the gradient from pairs of noisy copies, and step against it."""
    change, momentum = np.zeros(prober.original.shape), np.zeros(prober.original.shape)
    while True:
        await prober.ask(image := prober.within(change))
        for _ in range(PAIRS):
            noise = prober.levels / 3 * prober.signs(coarse_cells(prober))
            momentum += noise * (loss(await prober.ask(image + noise)) - loss(await prober.ask(image - noise)))
        change = (change - prober.levels / 4 * np.sign(momentum)).clip(-prober.levels, prober.levels)
        momentum *= 0.7


async def _bisect(prober: Prober, change: Levels, high: float) -> float:
    """The least L∞ radius, to within a level, to which `change` can be clipped and still give a wrong label."""
    low = 0.0
    while high - low > 1:
        middle = (low + high) / 2
        reply = await prober.ask(prober.original + change.clip(-middle, middle))
        low, high = (low, middle) if reply.wrong else (middle, high)
    return high


async def hop_skip_jump(prober: Prober) -> None:
    """Chen et al., 2020: walk along the boundary, from an image of another class. It reads only the label."""
    change = prober.other - prober.original.astype(float)
    for step in count(1):
        reach = await _bisect(prober, change, np.abs(change).max())
        change = change.clip(-reach, reach)
        await prober.ask(prober.within(change))
        noises = [prober.signs(coarse_cells(prober)) for _ in range(round(20 * math.sqrt(step)))]
        sides = np.array(
            [(await prober.ask(prober.original + change + max(2, reach / 10) * one)).wrong for one in noises]
        )
        direction = np.sign(np.tensordot(sides - (sides.mean() if sides.std() else 0.5), noises, 1))
        for length in reach / math.sqrt(step) / 2 ** np.arange(5):
            if (await prober.ask(prober.original + change + length * direction)).wrong:
                change = change + length * direction
                break


async def ray_steps(prober: Prober) -> AsyncIterator[tuple[Levels, float]]:
    """Each better direction, as a change at the budget, and how far along it the label is wrong."""
    signs, best = np.ones(prober.original.size), 255.0
    shape = (3, *prober.original.shape[:2])
    for stage in count():
        for block in np.array_split(np.arange(len(signs)), min(2**stage, len(signs))):
            (tried := signs.copy())[block] *= -1
            direction = tried.reshape(shape).transpose(1, 2, 0)
            if (await prober.ask(prober.original + max(prober.levels, best - 1) * direction)).wrong:
                signs = tried
                best = await _bisect(prober, 255 * direction, best - 1)
                yield prober.levels * direction, best


async def rays(prober: Prober) -> None:
    """Chen and Gu, 2020: flip ever smaller blocks of a sign vector, if the label is then wrong nearer by."""
    async for _ in ray_steps(prober):
        pass
