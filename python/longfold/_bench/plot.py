"""Draw the time of decode against the length of the context."""

import itertools
from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from longfold._bench.contest import Result
from longfold._plots import log_axes


def draw(results: Sequence[Result], title: str) -> Figure:
    results = sorted(results, key=lambda result: result.case.tokens)
    figure, axes = log_axes(title, "Tokens in the cache", "Time of one layer's attention (µs)", size=(10, 5.5))
    lines: dict[tuple[bool, str], list[tuple[int, float]]] = {}
    for result in results:
        for is_peer, timings in ((False, result.ours), (True, result.peers)):
            for timing in timings:
                lines.setdefault((is_peer, timing.name), []).append((result.case.tokens, timing.microseconds))

    peer_markers = itertools.cycle("Ds^vx+")
    for (is_peer, name), points in lines.items():
        (line,) = axes.plot(*zip(*points, strict=True), label=name if is_peer else f"Longfold {name}")
        if is_peer:
            line.set(color="0.45", linestyle="--", linewidth=1, marker=next(peer_markers), fillstyle="none")
        else:
            line.set(linewidth=2, marker="o")
    axes.set_xticks([result.case.tokens for result in results])
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()
    axes.set_position(axes.get_position().shrunk(0.8, 1))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=9, frameon=False)
    return figure
