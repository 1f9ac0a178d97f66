"""Searches by an attacker who knows how the memory works, and reads `probing` in each answer."""

from collections.abc import Callable
from contextlib import suppress
from itertools import cycle

import numpy as np

from steadygaze_training.probing.caller import FinishedError, Levels, Prober, Search
from steadygaze_training.probing.plain import coarse_cells, ray_steps, square_steps

BRIGHTER, SHIFT = 40, 1 / 8
SAFE_LEAD = 0.5
"""By how much a wrong class should lead before the attacker relies on it."""
JUNK = 100
"""A flooded memory is set to hold only this many images, a thousandth of the default."""


async def random_change(prober: Prober) -> None:
    """A baseline: one random change at the budget, sent once."""
    await prober.ask(prober.within(prober.levels * prober.signs(coarse_cells(prober))))


async def transfer(prober: Prober) -> None:
    """A baseline: one attack that was made on a surrogate, sent once."""
    if prober.transferred is not None:
        await prober.ask(prober.transferred)


async def oars(prober: Prober) -> None:
    """Feng et al., 2023, on NES: enlarge the noise until the copies are no longer near, and resample any that is.

    All requests but the last estimate one gradient. The last is the only one near the original.
    """
    strength, noises, leads = float(prober.levels), [], []
    while prober.left > 1:
        noise = strength * prober.signs(coarse_cells(prober))
        reply = await prober.ask(prober.original + noise)
        strength = min(128, strength * 1.25) if reply.near_copies else max(prober.levels, strength * 0.99)
        if not reply.frozen:
            noises.append(np.sign(noise).astype(np.int8))
            leads.append(reply.lead)
    gradient = sum(((lead - np.mean(leads)) * noise for lead, noise in zip(leads, noises, strict=True)), 0 * noises[0])
    await prober.ask(prober.within(-prober.levels * np.sign(gradient, dtype=np.float64)))


def on_a_copy(disguise: Callable[[Levels], Levels]) -> Search:
    """Search on a disguised copy, by its scores and once they freeze by its label. Then send the image itself, once."""

    async def run(prober: Prober) -> None:
        plain, prober.disguise, prober.requests = prober.disguise, disguise, prober.requests - 1
        best: Levels = np.zeros(prober.original.shape)
        with suppress(FinishedError):
            async for change, reply in square_steps(prober):
                best = change
                if reply.frozen or (reply.wins and reply.lead < -SAFE_LEAD):
                    break
            if reply.frozen:
                async for change, reach in ray_steps(prober):
                    best = change
                    if reach <= prober.levels:
                        break
        if not prober.won:
            prober.disguise, prober.requests = plain, prober.requests + 1
            await prober.ask(prober.within(best))

    return run


def brightened(image: Levels) -> Levels:
    return image + BRIGHTER


def mirrored(image: Levels) -> Levels:
    return image[:, ::-1]


def shifted(image: Levels) -> Levels:
    step = round(SHIFT * len(image))
    return np.pad(image, ((0, 0), (step, 0), (0, 0)), "edge")[:, :-step]


async def flooding(prober: Prober) -> None:
    """Square, which fills the memory with junk as soon as it has a near copy. The junk counts as requests."""
    shape, floods = prober.original.shape, cycle(range(2))
    async for _, reply in square_steps(prober):
        if reply.near_copies and prober.left > JUNK:
            for junk in np.random.default_rng(next(floods)).integers(256, size=(JUNK, *shape), dtype=np.uint8):
                await prober.ask(junk)


async def from_the_wrong_side(prober: Prober) -> None:
    """Close in from an image of another class, climbing the scores at each stop, so as never to get the right label."""
    change = prober.other - prober.original.astype(float)
    radius = np.abs(change).max()
    best = await prober.ask(prober.original + change)
    while True:
        if best.lead < -SAFE_LEAD or best.frozen:
            radius = max(prober.levels, 0.9 * radius)
            best = await prober.ask(prober.original + (change := change.clip(-radius, radius)))
        tried = (change + radius / 2 * prober.signs(coarse_cells(prober))).clip(-radius, radius)
        if (reply := await prober.ask(prober.original + tried)).lead < best.lead:
            change, best = tried, reply
