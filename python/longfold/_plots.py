"""What the plots of `longfold eval` and `longfold bench` share."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

_DPI = 144


def log_axes(title: str, x_label: str, y_label: str, size: tuple[float, float]) -> tuple[Figure, Axes]:
    """`size` is in inches, as are the margins."""
    figure = Figure(figsize=size, dpi=_DPI)
    FigureCanvasAgg(figure)
    width, height = size
    axes = figure.add_axes((0.9 / width, 0.7 / height, 1 - 1.2 / width, 1 - 1.12 / height), xscale="log", yscale="log")
    axes.set_title(title, parse_math=False)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(color="0.92")
    return figure, axes


def save(figure: Figure, path: Path) -> None:
    with rc_context({"svg.fonttype": "none"}):  # Text as outlines would make most of the file.
        figure.savefig(path)
