"""The signals that each kind of flag reads, in the order of its detector's inputs."""

from steadygaze.manifest import VIEW_NAMES

THREE_VIEW_SIGNALS = (
    "shift",
    "attenuation",
    "sentinel_peak",
    "sentinel_margin",
    "answer_margin",
    "answer_doubts_sentinel",
    *(f"{view}_doubts_answer" for view in VIEW_NAMES),
    *(f"{view}_{measure}" for view in VIEW_NAMES[1:] for measure in ("doubts_sentinel", "distance")),
    "grain",
    "colour_grain",
)
PIXEL_SIGNALS = ("residual_mean", "residual_peak")
RISING_SIGNALS = (*PIXEL_SIGNALS, "fall", "rise", "raw_doubts_answer")
"""The fused score may only grow with these, so that no strength of attack can look harmless again."""
FUSED_SIGNALS = (
    *RISING_SIGNALS,
    *("raw_peak", "raw_margin", "raw_confidence", "purified_margin", "purified_confidence", "answer_margin"),
    *("shift", "attenuation"),
)
SMALLEST_SPREAD = 0.05
"""The detector divides each signal by its standard deviation on harmless images, or by this if that is less."""
