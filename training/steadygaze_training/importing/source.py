"""What the user has said about a model to import."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from steadygaze.errors import ParameterError
from steadygaze_training.importing.preprocessing import Preprocessing, Settled

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    name: str
    weights: Path | None = None
    labels: list[str] | None = None
    given: Preprocessing = field(default_factory=Preprocessing)
    weights_prefix: str | None = None
    test_size: bool = True
    """Whether timm's published weights run at timm's test size, which can be above the training size."""
    needs_labels: bool = True
    """If not, classes that have no names get numbers."""
    prefix: str = "--"
    """How this model's options start, for messages."""

    def preprocessing(self, known: Preprocessing) -> Settled:
        settled = self.given.over(known).settled(self.name, self.prefix)
        log.info("%s: each image is %s", Path(self.name).name, settled)
        return settled

    def labels_for(self, classes: int, own: list[str] | None = None) -> list[str]:
        if (labels := self.labels or own) is None:
            if not self.needs_labels:
                return [str(index) for index in range(classes)]
            hint = ", or `--labels imagenet`" * (classes == 1000)
            raise ParameterError(f"{self.name} needs --labels: a file that names its {classes:,} classes{hint}")
        if own and labels != own and sorted(labels) == sorted(own):
            place = next(index for index, label in enumerate(labels) if label != own[index])
            raise ParameterError(
                f"{self.name} orders the classes otherwise: output {place} is {own[place]!r}, not {labels[place]!r}"
            )
        if len(labels) != classes:
            raise ParameterError(f"{self.name} has {classes:,} classes, but there are {len(labels):,} labels")
        return labels
