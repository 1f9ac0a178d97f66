"""What the review routes take and return."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from steadygaze.schemas import Classification, Reason

Verdict = Literal["unreviewed", "harmless", "attack"]


class Sighted(BaseModel):
    """A flagged upload, as the list shows it."""

    time: datetime = Field(description="When it last came.")
    sha256: str
    model: str
    model_version: str
    key: str = Field(description="The name of the caller's API key. Empty if the service has none.")
    request_id: str
    place: int = Field(description="Its index in its request.")
    label: str
    p_value: float
    reasons: list[Reason]
    search: str = Field(description="The same for all near copies that one caller sent to one model.")
    thumbnail: str = Field(description="A JPEG data URL.")


class Entry(Sighted):
    id: int
    times: int = Field(description="How often this very file came.")
    verdict: Verdict


class Entries(BaseModel):
    entries: list[Entry] = Field(description="The most suspicious search first, with its uploads together.")
    total: int = Field(description="How many match the filters.")
    models: list[str] = Field(description="Those that the store has uploads for, whatever the filters.")
    keys: list[str]


class Pictures(BaseModel):
    """Data URLs of the most suspicious part, all encoded afresh. The maps are null if the model has none."""

    picture: str
    answer: str | None
    raw: str | None
    purified: str | None
    residual: str


class Evidence(BaseModel):
    answer: Classification = Field(description="Never frozen. Its `views` are those of the pictures' part.")
    pictures: Pictures


class Judgement(BaseModel, extra="forbid"):
    verdict: Verdict


class Filters(BaseModel, frozen=True, extra="forbid"):
    model: str | None = None
    key: str | None = None
    reason: Reason | None = None
    verdict: Verdict | None = None
    sha256: str | None = Field(None, description="As in the log.")
    limit: int = Field(100, ge=1, le=1000)
    offset: int = Field(0, ge=0, le=2**31)
