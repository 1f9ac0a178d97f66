"""Charts and example pictures, as PNG."""

from collections.abc import Mapping, Sequence
from io import BytesIO

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from numpy.typing import ArrayLike
from PIL import Image

from steadygaze.imaging.decode import Picture, Pixels
from steadygaze.inference.overlay import overlay
from steadygaze.runtime.runners import Floats
from steadygaze_training.report.blocks import Share

SIDE = 128


def figure(width: float = 6.4, height: float = 3.8) -> Figure:
    return Figure((width, height), dpi=130, layout="constrained")


def drawn(chart: Figure) -> bytes:
    file = BytesIO()
    chart.savefig(file, format="png", metadata={"Software": None})
    return file.getvalue()


def share_curves(across: str, ticks: Sequence[str], curves: Mapping[str, Sequence[Share | None]]) -> bytes:
    """Plot each of `curves` over evenly spaced `ticks`, with its confidence intervals as a shaded band."""
    chart = figure()
    axes = chart.subplots()
    for name, shares in curves.items():
        places, known = zip(*((place, one) for place, one in enumerate(shares) if one), strict=True)
        axes.plot(places, [one.share for one in known], marker="o", label=name)
        axes.fill_between(places, [one.low for one in known], [one.high for one in known], alpha=0.15)
    axes.set(xlabel=across, ylim=(-0.02, 1.02), xticks=range(len(ticks)), xticklabels=ticks)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params("x", labelsize=8)
    axes.grid(alpha=0.3)
    axes.legend()
    return drawn(chart)


def roc_curves(panels: Mapping[str, Mapping[str, tuple[ArrayLike, ArrayLike]]]) -> bytes:
    """Plot one panel for each title. Each curve is a detector's false-positive rates and true-positive rates."""
    columns = min(3, len(panels))
    rows = -(-len(panels) // columns)
    names = sorted({name for curves in panels.values() for name in curves})
    chart = figure(3.2 * columns, 3.0 * rows)
    for place, (title, curves) in enumerate(panels.items(), 1):
        axes = chart.add_subplot(rows, columns, place)
        for name, (alarms, caught) in curves.items():
            axes.plot(alarms, caught, label=name, color=f"C{names.index(name)}")
        axes.plot([0, 1], [0, 1], ":", color="grey")
        axes.set(xlabel="False alarms", ylabel="Caught")
        axes.set_title(title, fontsize=10)
        axes.legend(loc="lower right", fontsize=8)
    return drawn(chart)


def _png(image: Image.Image) -> bytes:
    file = BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def thumbnail(pixels: Pixels) -> bytes:
    """A PNG of `SIDE` px. Small images are enlarged without smoothing, so that changes to single pixels show."""
    method = Image.Resampling.NEAREST if len(pixels) < SIDE else Image.Resampling.BICUBIC
    return _png(Image.fromarray(pixels).resize((SIDE, SIDE), method))


def mapped(pixels: Pixels, heatmap: Floats) -> bytes:
    size = len(pixels)
    return _png(overlay([(Picture(pixels, (size, size), (0, 0, size, size), Image.fromarray(pixels)), heatmap)], SIDE))
