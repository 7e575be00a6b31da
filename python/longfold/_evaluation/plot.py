"""Draw KL divergence against bytes a token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.ticker import LogLocator
from matplotlib.transforms import Bbox

from longfold._plots import log_axes

_MARKER_PIXELS = 16
_OURS, _PEERS = "#0b5cad", "#b8480a"

# Where a label may go, in pixels from its point: nearest first, and level with the point before above or below it.
_OFFSETS = [
    (distance * math.cos(angle), distance * math.sin(angle))
    for distance in range(_MARKER_PIXELS, 400, 14)
    for angle in sorted((math.tau * step / 16 for step in range(16)), key=lambda angle: round(abs(math.sin(angle)), 3))
]


@dataclass(frozen=True)
class Point:
    name: str
    bytes_per_token: float
    kl_divergence: float
    is_peer: bool


def draw(points: Sequence[Point], title: str) -> Figure:
    """A cache that changes no prediction has no place on a log scale, so it is named below the axes."""
    labels = "Bytes a token, every overhead counted", "KL divergence from Transformers' own cache (nats)"
    figure, axes = log_axes(title, *labels, size=(10, 7))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 4, 5, 6, 7, 8)))
    axes.margins(0.12, 0.08)

    if exact := [point.name for point in points if point.kl_divergence <= 0]:
        figure.text(0.08, 0.01, f"No divergence: {', '.join(exact)}", fontsize=9)
    shown = sorted((point for point in points if point.kl_divergence > 0), key=_coordinates)
    ours, peers = ([point for point in shown if point.is_peer == is_peer] for is_peer in (False, True))
    best = [point for i, point in enumerate(ours) if all(point.kl_divergence < p.kl_divergence for p in ours[:i])]
    for group, label, style in (
        (best, "Longfold's best for the bytes", {"color": _OURS, "alpha": 0.25}),
        (ours, "Longfold", {"color": _OURS, "marker": "o", "linestyle": ""}),
        (peers, "Peers", {"color": _PEERS, "marker": "D", "linestyle": "", "fillstyle": "none"}),
    ):
        if group:
            axes.plot(*zip(*map(_coordinates, group), strict=True), label=label)[0].set(**style)
    if shown:
        _label(axes, shown, axes.legend(loc="upper right").get_window_extent())
    return figure


def _label(axes: Axes, points: Sequence[Point], legend: Bbox) -> None:
    """Put each name at the nearest place where neither it nor the line to its point meets anything else."""
    axes.autoscale_view()
    centres = [tuple(axes.transData.transform(_coordinates(point))) for point in points]
    markers = [Bbox([centre, centre]).padded(_MARKER_PIXELS / 2) for centre in centres]
    labels, lines = [legend], list[Path]()

    def crowding(index: int) -> float:
        return sum(1 / (1 + math.dist(centres[index], other)) for other in centres)

    for index in sorted(range(len(points)), key=crowding, reverse=True):
        point, (x, y) = points[index], centres[index]
        color = _PEERS if point.is_peer else _OURS
        text = axes.text(0, 0, point.name, color=color, fontsize=9, ha="center", va="center", transform=axes.transAxes)
        width, height = text.get_window_extent().size
        others = [marker for marker in markers if not marker.overlaps(markers[index])]

        places = []
        for dx, dy in _OFFSETS:
            left = x + dx - width * (0.5 if abs(dx) < 1 else dx < 0)
            bottom = y + dy - height * (0.5 if abs(dx) >= 1 else dy < 0)
            box, line = Bbox.from_bounds(left, bottom, width, height).padded(2), Path([(x, y), (x + dx, y + dy)])
            overlaps = box.count_overlaps(markers + labels) + 2 - axes.bbox.count_contains(box.get_points())
            crossings = sum(map(line.intersects_bbox, others + labels)) + sum(p.intersects_bbox(box) for p in lines)
            places.append(((overlaps, crossings), box, line))
            if not overlaps and not crossings:
                break
        _, box, line = min(places, key=lambda place: place[0])

        text.set_position(tuple(axes.transAxes.inverted().transform(box.get_points().mean(axis=0))))
        ends = axes.transAxes.inverted().transform(line.vertices)
        axes.plot(*ends.T, color=color, linewidth=0.5, transform=axes.transAxes, scalex=False, scaley=False)
        labels.append(box)
        lines.append(line)


def _coordinates(point: Point) -> tuple[float, float]:
    return point.bytes_per_token, point.kl_divergence
