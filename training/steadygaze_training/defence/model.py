"""`Defence`: everything that is computed for one request, from 8-bit pixels to the label and the flag's score.

Attacks run this code, and export traces it to ONNX.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from steadygaze.manifest import VIEW_NAMES, InputRule, View
from steadygaze_training.batches import batches_of, to_images
from steadygaze_training.defence.attention import attention_attenuation, attention_shift, normalise
from steadygaze_training.defence.detector import Detector, FusedDetector
from steadygaze_training.defence.residual import ResidualNetwork
from steadygaze_training.defence.signal_names import THREE_VIEW_SIGNALS
from steadygaze_training.defence.signals import fused_signals, three_view_signals
from steadygaze_training.defence.squeezers import VIEWS, Purifier, reframed, stretch, stretching
from steadygaze_training.networks.base import BaseNetwork
from steadygaze_training.networks.ensemble import Ensemble

FAINT_CONTRAST = 3 / 255


class Analysis(NamedTuple):
    logits: Tensor
    heatmap: Tensor
    view_logits: Tensor
    view_heatmaps: Tensor
    signals: Tensor
    shift: Tensor
    attenuation: Tensor


class Defence(nn.Module, ABC):
    """The members decide the label on `view`. Without members, the sentinel does. Each subclass is one kind of flag."""

    detector: Detector
    second: InputRule | None = None
    """The members' input rule, if it is not the sentinel's."""

    def __init__(
        self,
        sentinel: BaseNetwork,
        members: Sequence[BaseNetwork],
        votes: Sequence[float],
        view: View,
        *,
        stretches: bool,
    ) -> None:
        super().__init__()
        self.sentinel = sentinel
        self.ensemble = Ensemble(members, votes) if members else None
        self.view, self.stretches = view, stretches

    @abstractmethod
    def views(self, images: Tensor) -> dict[str, Tensor]:
        """What the sentinel classifies. The first is the raw view, and the second a cleaned one."""

    def attended_view(self) -> int | None:
        """The view whose label's attention is compared between the views, or None for the answer's label."""
        return None

    @abstractmethod
    def signals(self, images: Tensor, **evidence: Any) -> Tensor:
        """What the detector reads, from the images and from what `analyse` has found."""

    @property
    def device(self) -> torch.device:
        return self.sentinel.mean.device

    def prepared(self, images: Tensor) -> Tensor:
        return stretch(images) if self.stretches else images

    def gain(self, images: Tensor) -> Tensor:
        return 1 + self.stretches * stretching(images)[0][:, 0, 0, 0]

    def sentinel_logits(self, images: Tensor) -> Tensor:
        """The sentinel's logits for the raw view, as served. Attacks on the sentinel use these."""
        logits: Tensor = self.sentinel(self.prepared(images))
        return logits

    def answer_logits(self, images: Tensor, *, network: nn.Module | None = None, view: View | None = None) -> Tensor:
        """The logits that decide an unflagged label. Pass `network` or `view` to use one in place of the served one."""
        seen = self.prepared(reframed(images, self.second))
        logits: Tensor = (network or self.ensemble or self.sentinel)(VIEWS[view or self.view](seen))
        return logits

    def analyse(self, images: Tensor, second: Tensor | None = None) -> Analysis:
        """`second` is the members' own input. Without it, `images` count as whole uploads."""
        prepared = self.prepared(images)
        looks = {name: self.sentinel.look(view) for name, view in self.views(prepared).items()}
        view_logits = [look.logits for look in looks.values()]
        own_maps = [look.class_map(look.logits.argmax(1)).relu() for look in looks.values()]

        def like_raw(maps: Tensor) -> Tensor:
            cells = own_maps[0].shape[1:]
            return maps if maps.shape[1:] == cells else interpolate(maps[:, None], cells, mode="bilinear")[:, 0]

        view_maps = [normalise(like_raw(maps)) for maps in own_maps]
        if self.ensemble is None and self.view in looks:
            logits, heatmap = (each[list(looks).index(self.view)] for each in (view_logits, view_maps))
        else:
            seen = (
                self.prepared(reframed(images, self.second) if second is None else second) if self.second else prepared
            )
            logits, class_map = (self.ensemble or self.sentinel).look(VIEWS[self.view](seen))
            heatmap = normalise(class_map(logits.argmax(1)).relu())
        # The FPAS+ANL paper compares attention with the clean image's, which a service does not have. The cleaned view
        # stands in for that image.
        attended = self.attended_view()
        classes = (logits if attended is None else view_logits[attended]).argmax(1)
        seen, reference = (
            like_raw(own_maps[place] if place == attended else look.class_map(classes).relu())
            for place, look in enumerate(list(looks.values())[:2])
        )
        shift, attenuation = attention_shift(reference, seen), attention_attenuation(reference, seen)
        signals = self.signals(images, answer=logits, sentinel=view_logits, shift=shift, attenuation=attenuation)
        stacked = torch.stack(view_logits, 1), torch.stack(view_maps, 1)
        return Analysis(logits, heatmap, *stacked, signals, shift, attenuation)

    def analyse_all(self, images: Tensor, title: str | None = None) -> Analysis:
        """Analyse any number of images, a batch at a time. With a `title`, show the progress."""
        batches = [self.analyse(batch) for batch in batches_of(images, title)]
        return Analysis(*map(torch.cat, zip(*batches, strict=True)))

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """The outputs of the graph, in the order of `steadygaze.runtime.runners.Reading`."""
        images, *second = map(to_images, inputs)
        return self.reading(images, self.analyse(images, *second))

    def reading(self, images: Tensor, analysis: Analysis) -> tuple[Tensor, ...]:
        detector = self.detector
        # A network is as confident on a blank image as on any other, so the logits are scaled down at low contrast.
        contrast = (images - images.mean((2, 3), keepdim=True)).square().mean((1, 2, 3)).sqrt()
        evidence = (contrast / FAINT_CONTRAST).clamp(1e-2, 1.0)[:, None]
        reasons = [detector.reason_scores(analysis.signals)] if isinstance(detector, FusedDetector) else []
        return (
            (analysis.logits * evidence).softmax(1),
            analysis.heatmap,
            (analysis.view_logits * evidence[:, None]).softmax(2),
            analysis.view_heatmaps,
            detector(analysis.signals),
            analysis.shift,
            analysis.attenuation,
            *reasons,
            *([self.gain(images)] if reasons and self.stretches else []),
        )


class FusedDefence(Defence):
    """The flag reads the residual network, and the sentinel on the raw and the purified view."""

    def __init__(
        self,
        sentinel: BaseNetwork,
        members: Sequence[BaseNetwork],
        votes: Sequence[float],
        view: View,
        *,
        stretches: bool,
        purifier: Purifier,
        residual: ResidualNetwork,
    ) -> None:
        super().__init__(sentinel, members, votes, view, stretches=stretches)
        self.purifier, self.residual, self.detector = purifier, residual, FusedDetector().requires_grad_(False)
        self.eval()

    def views(self, images: Tensor) -> dict[str, Tensor]:
        return {"raw": images, "purified": self.purifier(images)}

    def attended_view(self) -> int | None:
        """Whichever label is likeliest to be the true one if the image was attacked."""
        return None if self.ensemble else 1

    def signals(self, images: Tensor, **evidence: Any) -> Tensor:
        return fused_signals(residual=self.residual(images), **evidence)


class ThreeViewDefence(Defence):
    """The flag compares the sentinel on the raw, the smoothed and the squeezed view."""

    def __init__(
        self,
        sentinel: BaseNetwork,
        members: Sequence[BaseNetwork],
        votes: Sequence[float],
        view: View,
        *,
        stretches: bool,
    ) -> None:
        super().__init__(sentinel, members, votes, view, stretches=stretches)
        self.detector = Detector(len(THREE_VIEW_SIGNALS)).requires_grad_(False)
        self.eval()

    def views(self, images: Tensor) -> dict[str, Tensor]:
        return {name: VIEWS[name](images) for name in VIEW_NAMES}

    def signals(self, images: Tensor, **evidence: Any) -> Tensor:
        raw = self.prepared(images)
        return three_view_signals(grain=raw - VIEWS["smoothed"](raw), **evidence)
