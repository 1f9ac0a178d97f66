"""What goes into the pipeline, and what the pipeline knows about an image once it has finished."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

from steadygaze.imaging.decode import Picture
from steadygaze.inference.model import ServedModel
from steadygaze.inference.recall import Recalled
from steadygaze.runtime.runners import Reading
from steadygaze.schemas import Flag


class Caller(NamedTuple):
    """Who sent a request. Both fields are None for `Classifier`, which has no requests."""

    key: str | None = None
    """The name of the API key that was used. None if the service has no keys."""
    request_id: str | None = None


class Upload(NamedTuple):
    file: BinaryIO
    caller: Caller = Caller()
    place: int = 0
    """The image's index in its request."""
    count_as_large: Callable[[], None] = lambda: None
    """Tells the queue that the image is a large one, and raises if there is no room for that."""


@dataclass(frozen=True)
class Assessment:
    """The operator's full view of one image. `disclosure` decides how much of it the caller gets."""

    upload: Upload
    model: ServedModel
    picture: Picture
    reading: Reading
    """As the graph gave it, before a flag could change the label."""
    own_flag: Flag
    """From this image alone, at the operator's false-alarm rate. The label follows it, whatever the memory holds."""
    flag: Flag
    """The same, raised too if the memory found a conflict."""
    recalled: Recalled | None
    withheld: bool

    @property
    def class_index(self) -> int:
        return int(self.model.judge.decided(self.reading, self.own_flag).probabilities.argmax())

    @property
    def label(self) -> str:
        return self.model.info.labels[self.class_index]
