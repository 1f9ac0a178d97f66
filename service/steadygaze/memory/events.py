"""What a memory is told, and what it answers. The same events in the same order give the same memory anywhere."""

from typing import NamedTuple

from steadygaze.memory.sketch import Sketch


class Sighting(NamedTuple):
    """An image has been classified."""

    owner: str
    """Names the API key, the model and its version. Each owner has a memory of its own."""
    radius: float
    time: float
    sketch: Sketch
    label: int
    flagged: bool
    upload: bytes
    """A digest that all the parts of its upload share."""


class Addition(NamedTuple):
    """What a `Recollection` asked for. It is large, and so is sent only then."""

    owner: str
    origin: bytes
    label: int
    scores: bytes
    variants: bytes


class Recollection(NamedTuple):
    near_copies: int = 0
    conflict: bool = False
    frozen: bool = False
    scores: bytes = b""
    """Those to show for a frozen image. If it is empty, this image's own become the ones to show."""
    origin: bytes = b""
    """The digest of the earliest of its near copies, or else its own."""
    wants_variants: bool = False
    new_search: bool = False
    unshared: bool = False
    """Whether the shared store was out of reach."""
