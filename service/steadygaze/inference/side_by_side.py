"""The picture behind `/v1/heatmap?compare=true`: the upload and each map side by side, with labels."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from steadygaze.inference.overlay import fitted_size, overlay
from steadygaze.inference.whole import Whole
from steadygaze.manifest import VIEW_NAMES
from steadygaze.schemas import Classification, Prediction

PANEL = 224
GAP = 12
LINE = 22
INK, FAINT_INK, ALARM_INK = "#16181d", "#555b66", "#b3261e"


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(15)


class Panel(NamedTuple):
    title: str
    caption: str
    image: Image.Image


def side_by_side(panels: Sequence[Panel], footer: str, ink: str = INK) -> Image.Image:
    top, height = GAP + 2 * LINE, max(panel.image.height for panel in panels)
    sheet = Image.new("RGB", (GAP + len(panels) * (PANEL + GAP), top + height + LINE + 2 * GAP), "white")
    draw = ImageDraw.Draw(sheet)
    for place, panel in enumerate(panels):
        left = GAP + place * (PANEL + GAP)
        draw.text((left, GAP), panel.title, FAINT_INK, _font())
        draw.text((left, GAP + LINE), panel.caption, INK, _font())
        sheet.paste(panel.image, (left, top))
    draw.text((GAP, top + height + GAP), footer, ink, _font())
    return sheet


def comparison(whole: Whole, answer: Classification) -> Image.Image:
    picture, reading = whole.leading.picture, whole.reading
    upload = picture.preview.resize(fitted_size(picture, PANEL), Image.Resampling.BILINEAR)
    views = ("raw", "purified") if answer.views.purified else VIEW_NAMES
    panels = [
        Panel("Upload", "{} x {} px".format(*picture.size), upload),
        Panel("Answer", caption(answer), overlay(whole.maps, PANEL)),
        *(
            Panel(f"Sentinel, {view}", caption(getattr(answer.views, view)), overlay([(picture, heatmap)], PANEL))
            for view, heatmap in zip(views, reading.view_heatmaps, strict=True)
        ),
    ]
    flag = answer.flag
    outcome = f"Flagged: {' and '.join(flag.reasons)}" if flag.flagged else "Not flagged"
    return side_by_side(panels, f"{outcome} (p = {flag.p_value:.2g})", ALARM_INK if flag.flagged else INK)


def caption(prediction: Prediction | Classification) -> str:
    """The label, cut to fit its panel, and the confidence."""
    label = " ".join(prediction.label.split())[:60]
    while _font().getlength(label) > PANEL - 48:
        label = label[:-4] + "..."
    return f"{label}  {prediction.confidence:.0%}"
