"""The signals: the features of an image that the flag's detector scores. Each is bounded and differentiable."""

import torch
from torch import Tensor

from steadygaze.manifest import VIEW_NAMES
from steadygaze_training.defence.signal_names import FUSED_SIGNALS, PIXEL_SIGNALS, THREE_VIEW_SIGNALS
from steadygaze_training.networks.ensemble import margin

BOUND = 30.0


def _doubt(logits: Tensor, classes: Tensor) -> Tensor:
    return -logits.log_softmax(1).gather(1, classes[:, None])[:, 0]


def three_view_signals(
    *, answer: Tensor, sentinel: list[Tensor], grain: Tensor, shift: Tensor, attenuation: Tensor
) -> Tensor:
    """Compute the signals, (N, len(THREE_VIEW_SIGNALS)).

    `answer` holds the logits that decide the label, and `sentinel` the sentinel's logits for each view. `grain` is the
    raw view minus the smoothed one. Camera noise is nearly grey there, while an adversarial perturbation differs
    between the colour channels.
    """
    raw = sentinel[0]
    label, sentinel_label = answer.argmax(1), raw.argmax(1)
    signals = {
        "shift": shift,
        "attenuation": attenuation,
        "sentinel_peak": raw.amax(1),
        # A minimum-norm attack stops just past the decision boundary, so the log spreads out the small margins.
        "sentinel_margin": (margin(raw) + 0.1).log(),
        "answer_margin": margin(answer),
        "answer_doubts_sentinel": _doubt(answer, sentinel_label),
        "grain": (grain.abs().mean((1, 2, 3)) + 1e-3).log(),
        "colour_grain": ((grain - grain.mean(1, keepdim=True)).abs().mean((1, 2, 3)) + 1e-3).log(),
    }
    for view, logits in zip(VIEW_NAMES, sentinel, strict=True):
        signals[f"{view}_doubts_answer"] = _doubt(logits, label)
    for view, logits in zip(VIEW_NAMES[1:], sentinel[1:], strict=True):
        signals[f"{view}_doubts_sentinel"] = _doubt(logits, sentinel_label)
        signals[f"{view}_distance"] = (logits.softmax(1) - raw.softmax(1)).abs().sum(1)
    return torch.stack([signals[name] for name in THREE_VIEW_SIGNALS], dim=1).clamp(-BOUND, BOUND)


def fused_signals(
    *, answer: Tensor, sentinel: list[Tensor], residual: Tensor, shift: Tensor, attenuation: Tensor
) -> Tensor:
    """The signals, (N, len(FUSED_SIGNALS)), from the sentinel's logits for the raw and the purified view.

    An image that the model is merely unsure of changes its label easily too. But its logits move little, and neither
    view is confident. So the signals are movements of logits, with each view's confidence beside them.
    """
    raw, purified = sentinel
    moved = purified.log_softmax(1) - raw.log_softmax(1)
    signals = {
        **dict(zip(PIXEL_SIGNALS, residual.unbind(1), strict=True)),
        "fall": -moved.gather(1, raw.argmax(1, keepdim=True))[:, 0],
        "rise": moved.gather(1, purified.argmax(1, keepdim=True))[:, 0],
        "raw_doubts_answer": _doubt(raw, answer.argmax(1)) - _doubt(raw, raw.argmax(1)),
        "raw_peak": raw.amax(1) - raw.mean(1),
        "answer_margin": margin(answer),
        "shift": shift,
        "attenuation": attenuation,
    }
    for view, logits in {"raw": raw, "purified": purified}.items():
        signals[f"{view}_margin"] = (margin(logits) + 0.3).log()
        signals[f"{view}_confidence"] = logits.softmax(1).amax(1)
    return torch.stack([signals[name] for name in FUSED_SIGNALS], dim=1).clamp(-4 * BOUND, 4 * BOUND)
