"""The picture behind `/v1/heatmap?compare=true`: the upload and each map side by side, with labels."""

from functools import cache

from PIL import Image, ImageDraw, ImageFont

from steadygaze.images import Picture
from steadygaze.manifest import VIEW_NAMES
from steadygaze.overlay import fitted_size, overlay
from steadygaze.runtime import Reading
from steadygaze.schemas import Classification, Prediction

PANEL = 224
GAP = 12
LINE = 22
INK, FAINT_INK, ALARM_INK = "#16181d", "#555b66", "#b3261e"


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(15)


def comparison(picture: Picture, reading: Reading, answer: Classification) -> Image.Image:
    size = fitted_size(picture, PANEL)
    panels = [
        (
            "Upload",
            "{} x {} px".format(*picture.size),
            picture.preview.resize(size, Image.Resampling.BILINEAR),
        ),
        ("Answer", _caption(answer), overlay(picture, reading.heatmap, PANEL)),
        *(
            (f"Sentinel, {view}", _caption(getattr(answer.views, view)), overlay(picture, heatmap, PANEL))
            for view, heatmap in zip(VIEW_NAMES, reading.view_heatmaps, strict=True)
        ),
    ]
    top = GAP + 2 * LINE
    sheet = Image.new("RGB", (GAP + len(panels) * (PANEL + GAP), top + size[1] + LINE + 2 * GAP), "white")
    draw = ImageDraw.Draw(sheet)
    for place, (title, caption, panel) in enumerate(panels):
        left = GAP + place * (PANEL + GAP)
        draw.text((left, GAP), title, FAINT_INK, _font())
        draw.text((left, GAP + LINE), caption, INK, _font())
        sheet.paste(panel, (left, top))
    flag = answer.flag
    outcome = f"Flagged: {flag.kind.replace('_', ' ')}" if flag.flagged else "Not flagged"
    footer = f"{outcome} (p = {flag.p_value:.2g})"
    draw.text((GAP, top + size[1] + GAP), footer, ALARM_INK if flag.flagged else INK, _font())
    return sheet


def _caption(prediction: Prediction | Classification) -> str:
    """The label, cut to fit its panel, and the confidence."""
    label = " ".join(prediction.label.split())[:60]
    while _font().getlength(label) > PANEL - 48:
        label = label[:-4] + "..."
    return f"{label}  {prediction.confidence:.0%}"
