"""API keys: each a secret with a name, and optionally a rate limit."""

import re
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, SecretStr, model_validator

PERIODS = {"s": 1, "min": 60, "h": 3600, "day": 86_400}
FORM = "a key is KEY, or KEY name=NAME rate=N/s (or /min, /h, /day); separate keys with commas or line breaks"


class ApiKey(BaseModel, frozen=True, extra="forbid", hide_input_in_errors=True):
    secret: SecretStr
    name: str | None = Field(None, pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")
    rate: str | None = Field(None, pattern=rf"^[1-9][0-9]{{0,8}}/({'|'.join(PERIODS)})$")

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        secret, *words = value.split(" ")
        options = [re.fullmatch(r"(name|rate)=(.+)", word) for word in words if word]
        # The message must not quote a word, which could be another key.
        if not value.isprintable() or not all(options) or re.match(r"(name|rate)=.", secret):
            raise ValueError(f"a key holds a space or a control character: {FORM}")
        return {"secret": secret} | {match[1]: match[2] for match in options if match}


def named(keys: list[ApiKey]) -> list[ApiKey]:
    """A key without a name is called by its place. Keys may share a name, as while one replaces another."""
    return [key.model_copy(update={"name": key.name or f"key-{number}"}) for number, key in enumerate(keys, 1)]


class Spending(NamedTuple):
    key: str
    images: int
    done: bool = False
    """Whether the work has been done. It is then never refused, and the key's next requests wait for it."""


class Allowances:
    """A token bucket for each name that has a rate. It holds one period's images."""

    def __init__(self, keys: Sequence[ApiKey]) -> None:
        rates = {str(key.name): key.rate.split("/") for key in keys if key.rate}
        self._rates = {name: (int(images), PERIODS[period]) for name, (images, period) in rates.items()}
        self._full_at = dict.fromkeys(rates, 0.0)

    def spend(self, spending: Spending) -> float:
        """0, or else the seconds to wait. A batch that is larger than the bucket is let through when it is full."""
        (images, period), now = self._rates[spending.key], time.monotonic()
        owed, cost = max(0, self._full_at[spending.key] - now), spending.images * period / images
        if not spending.done and (wait := owed + min(cost, period) - period) > 1e-9:
            return wait
        self._full_at[spending.key] = now + owed + cost
        return 0
