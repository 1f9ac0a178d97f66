"""Join the answers for an upload's parts into one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, get_args

import numpy as np

from steadygaze.imaging.decode import Picture
from steadygaze.runtime.runners import Floats, Reading
from steadygaze.schemas import Flag, Reason
from steadygaze.sureness import lead_of

SPLIT = 0.2
"""In logits. It is the lead of 55% over 45%."""


class Judged(NamedTuple):
    """One part. Its reading is the one that decides its label."""

    picture: Picture
    reading: Reading
    flag: Flag
    unsure: bool | None
    """None if the bundle has no calibration for it."""

    @property
    def class_index(self) -> int:
        return int(self.reading.probabilities.argmax())

    def support(self, class_index: int) -> tuple[bool, float]:
        return self.class_index == class_index, self.picture.share * float(self.reading.probabilities[class_index])


@dataclass(frozen=True)
class Whole:
    parts: Sequence[Judged]
    seen: float
    leading: Judged
    """The part that does most for the label. The answer has its maps and views."""
    suspect: Judged
    """The most suspicious part."""
    reading: Reading
    """The leading part's, but with the mean of all parts' probabilities, weighted by their shares."""
    flag: Flag
    """The suspect's, but with all parts' reasons."""

    @classmethod
    def of(cls, parts: Sequence[Judged], seen: float = 1, class_index: int | None = None) -> Self:
        """`class_index` is the true label, which frozen scores must not change."""
        if len(parts) == 1:
            return cls(parts, seen, parts[0], parts[0], parts[0].reading, parts[0].flag)
        mean = np.sum([part.picture.share * part.reading.probabilities for part in parts], 0)
        likeliest = int(mean.argmax())
        index = likeliest if class_index is None else class_index
        mean[[index, likeliest]] = mean[[likeliest, index]]
        leading = max(parts, key=lambda part: part.support(index))
        suspect = min(parts, key=lambda part: (not part.flag.flagged, part.flag.p_value))
        reasons = [reason for reason in get_args(Reason) if any(reason in part.flag.reasons for part in parts)]
        flag = suspect.flag.model_copy(update={"reasons": reasons})
        return cls(parts, seen, leading, suspect, leading.reading._replace(probabilities=mean), flag)

    @property
    def class_index(self) -> int:
        return int(self.reading.probabilities.argmax())

    @property
    def unsure(self) -> bool | None:
        """Also if the parts are split, so that no label has clearly more of the upload than the next."""
        if self.leading.unsure is None or len(self.parts) == 1:
            return self.leading.unsure
        return self.leading.unsure or lead_of(self.reading.probabilities) < SPLIT

    @property
    def maps(self) -> list[tuple[Picture, Floats]]:
        """For each tile of the leading part's frame, the label's map, which is empty where another label won."""
        if len(self.parts) == 1:
            return [(self.leading.picture.deciding, self.leading.reading.heatmap)]
        tiles = [part for part in self.parts if part.picture.frame == self.leading.picture.frame]
        return [
            (tile.picture.deciding, tile.reading.heatmap * (tile.class_index == self.leading.class_index))
            for tile in sorted(tiles, key=lambda tile: tile.support(self.leading.class_index))
        ]
