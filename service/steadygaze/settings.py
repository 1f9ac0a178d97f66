"""The options of `steadygaze serve`. Each is also a `STEADYGAZE_*` variable."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, SecretStr, ValidationInfo, field_validator

from steadygaze.defaults import MAX_PARTS, MAX_PIXELS, SHIPPED, UNSURE_RATE, DeviceChoice
from steadygaze.keys import ApiKey, named

MEBIBYTE = 2**20


def _split(value: Any) -> Any:
    """Lists are separated by commas, or by line breaks, as they are in a secret that was made from a file."""
    if not isinstance(value, str):
        return value
    return [item for part in re.split(r"[,\r\n]", value.removeprefix("\ufeff")) if (item := part.strip())]


def _store_url(url: SecretStr) -> SecretStr:
    if not re.fullmatch(
        r"rediss?://([^/@\s]*@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\d*)?(\?\S*)?", url.get_secret_value()
    ):
        raise ValueError("it looks like redis://HOST, or rediss://:PASSWORD@HOST:PORT/DATABASE")
    return url


def _one_word(key: SecretStr) -> SecretStr:
    if not (word := key.get_secret_value().strip()) or " " in word or not word.isprintable():
        raise ValueError("it is empty, or holds a space or a control character")
    return SecretStr(word)


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin := text.lower().removesuffix("/")):
        raise ValueError("an origin is a scheme and a host, such as https://app.example.com, or * for any")
    return origin


Separated = BeforeValidator(_split)


class Settings(BaseModel, frozen=True, extra="forbid"):
    bundles: Annotated[list[str], Separated] = Field([SHIPPED], min_length=1)
    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="the port to listen on; 0 picks a free one")
    metrics_port: int | None = Field(None, ge=0, le=65535, description="also serve /metrics on this port, with no key")
    path_prefix: Annotated[str, AfterValidator(lambda path: path.rstrip("/"))] | None = Field(
        None,
        pattern=r"^(/[\w.~-]+)*/?$",
        description="also answer under this path, such as /steadygaze, behind a proxy",
    )
    cors_origins: Annotated[list[Annotated[str, AfterValidator(_origin)]], Separated] | None = Field(
        None, description="web origins whose pages may call the API, separated by commas"
    )
    workers: int = Field(1, ge=1, description="processes; more than one helps when HTTP is the limit")
    threads: int | None = Field(
        None, ge=1, description="CPU threads for a model in a worker (default: its share of the usable CPUs)"
    )
    device: DeviceChoice = Field("auto", description="where the models run")

    false_alarm_rate: float | None = Field(
        None, gt=0, lt=1, description="the share of clean images to flag (default: each bundle's own)"
    )
    unsure_rate: float = Field(UNSURE_RATE, gt=0, lt=1, description="the share of ordinary images to call unsure")
    on_flag: Literal["report", "withhold"] = Field("report", description="withhold gives a flagged image no label")
    reveal: Literal["all", "label"] = Field("all", description="label hides scores, maps and flags from callers")
    api_keys: Annotated[list[ApiKey], Separated, AfterValidator(named)] | None = Field(
        None,
        min_length=1,
        description="keys, each as KEY or 'KEY name=NAME rate=N/s', with commas between; prefer the variable",
    )
    on_probing: Literal["freeze", "refuse", "off"] = Field(
        "freeze", description="what many near copies of an image get; off keeps no memory"
    )
    memory_url: Annotated[SecretStr, AfterValidator(_store_url)] | None = Field(
        None, description="a Redis or Valkey server through which replicas share their memory, as redis://HOST"
    )
    memory_images: int = Field(100_000, ge=100, le=10_000_000, description="images remembered for each key and model")
    memory_hours: float = Field(24, gt=0, le=8760, description="how long an image is remembered")

    keep_flagged: Annotated[Path, BeforeValidator(lambda text: text or None)] | None = Field(
        None, description="a folder in which to keep flagged uploads, for review"
    )
    keep_mib: int = Field(1024, ge=1, description="the most that this folder holds")
    keep_days: float = Field(30, gt=0, le=36_500, description="how long a flagged upload is kept")
    operator_key: Annotated[SecretStr, AfterValidator(_one_word)] | None = Field(
        None, description="the key of the review page and its routes; prefer the variable"
    )

    max_body_mib: int = Field(200, ge=1, description="the largest request body")
    max_pixels: int = Field(MAX_PIXELS, ge=1, le=170_000_000, description="the largest image")
    max_parts: int = Field(MAX_PARTS, ge=1, le=64, description="the most tiles, frames or pages seen of one upload")
    max_files: int = Field(64, ge=1, description="the most files in a batch")
    max_queue: int = Field(128, ge=1, description="the most images in progress for a model in a worker")
    max_wait: float = Field(2, gt=0, description="the longest expected wait for a model, in seconds")
    max_connections: int = Field(2048, ge=1, description="the most open connections in a worker")
    header_timeout: float = Field(10, gt=0, description="seconds in which a request's headers must arrive")
    max_spool_mib: int = Field(512, ge=1, description="the most that a worker holds of large bodies at once")
    body_timeout: float = Field(60, gt=0, description="seconds in which a body must arrive")
    shutdown_timeout: int = Field(75, ge=1, description="seconds that accepted requests get after SIGTERM")
    log_level: Literal["info", "warning", "error"] = Field(
        "info", description="warning keeps only flagged images and faults"
    )

    @field_validator("operator_key")
    @classmethod
    def _is_no_callers(cls, key: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if any(key == one.secret for one in info.data.get("api_keys") or ()):
            raise ValueError("it is also an API key, so that caller could see everyone's uploads")
        return key
