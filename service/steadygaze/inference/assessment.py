"""What goes into the pipeline, and what the pipeline knows about an image once it has finished."""

import hashlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from steadygaze.imaging.decode import Picture
from steadygaze.inference.model import ServedModel
from steadygaze.inference.recall import Recalled
from steadygaze.inference.verdict import Judge
from steadygaze.inference.whole import Judged, Whole
from steadygaze.memory.events import Recollection
from steadygaze.runtime.runners import Reading
from steadygaze.schemas import Flag, Probing, Reason


class Caller(NamedTuple):
    """Who sent a request. Both fields are None for `Classifier`, which has no requests."""

    key: str | None = None
    """The name of the API key that was used. None if the service has no keys."""
    request_id: str | None = None


class Place(NamedTuple):
    """A request's place in its model's queue. For a lone upload, each of these raises if there is no room."""

    count_as_large: Callable[[], None] = lambda: None
    count_more: Callable[[int], AbstractContextManager[object]] = nullcontext
    """For an upload's parts after the first."""


class Upload(NamedTuple):
    file: BinaryIO
    caller: Caller = Caller()
    place: int = 0
    """The image's index in its request."""
    queue: Place = Place()


class Finding(NamedTuple):
    """What is known of one part."""

    picture: Picture
    reading: Reading
    """As the graph gave it, before a flag could change the label."""
    own_flag: Flag
    """From this part alone, at the operator's false-alarm rate. The label follows it, whatever the memory holds."""
    recalled: Recalled | None

    def judged(self, judge: Judge, rate: float | None = None) -> Judged:
        """At another false-alarm rate, if one is given."""
        flag = self.own_flag if rate is None else judge.flag(self.reading, self.picture.arrival, rate)
        reasons: list[Reason] = (
            [*flag.reasons, "conflict"] if self.recalled and self.recalled.found.conflict else flag.reasons
        )
        return judge.judged(self.picture, judge.decided(self.reading, flag), judge.with_reasons(flag, reasons))


class Original(NamedTuple):
    content: bytes
    sha256: str

    @classmethod
    def of(cls, file: BinaryIO) -> "Original":
        file.seek(0)
        return cls(content := file.read(), hashlib.sha256(content).hexdigest())


@dataclass(frozen=True)
class Assessment:
    """The operator's full view of one upload. `disclosure` decides how much of it the caller gets."""

    upload: Upload
    model: ServedModel
    findings: list[Finding]
    whole: Whole
    withheld: bool
    original: Original | None
    """Only if it is flagged."""

    @property
    def label(self) -> str:
        return self.model.info.labels[self.whole.class_index]

    @property
    def recollections(self) -> list[Recollection]:
        return [finding.recalled.found for finding in self.findings if finding.recalled]

    @property
    def probing(self) -> Probing | None:
        if not (found := self.recollections):
            return None
        return Probing(near_copies=max(one.near_copies for one in found), frozen=any(one.frozen for one in found))
