"""The figures of attention's benchmark, as JSON and as tables."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import longfold as lf
from longfold._bench.contest import Result
from longfold._bench.jobs import Timing
from longfold.cli.output import note, print_table

_COLUMNS = {  # A figure's heading and format.
    "microseconds": ("µs", "{:,.1f}"),
    "tflops": ("TFLOP/s", "{:,.3f}"),
    "gb_per_second": ("GB/s", "{:,.1f}"),
    "ceiling_share": ("Ceiling", "{:.0%}"),
    "speed_over_peer": ("Speed", "{:.2f}x"),
    "speed_over_f16": ("Over f16", "{:.2f}x"),
    "error": ("Error", "{:.0e}"),
    "host_microseconds": ("Host µs", "{:,.0f}"),
    "clock_mhz": ("MHz", "{}"),
}
_SWEEP_TITLES = {
    "microseconds": "µs",
    "speed_over_f16": "Speed against Longfold's f16",
    "gb_per_second": "GB/s of the cache's bytes",
}
_SERVING_TITLES = {
    "microseconds": "Longfold's µs",
    "speed_over_peer": "Speed against the best peer",
    "ceiling_share": "Share of the read ceiling",
}

_Row = dict[str, Any]
_Columns = dict[str, Timing | None]


@dataclass(frozen=True)
class Tables:
    work: str
    device: lf.Device
    ceiling: float | None  # In GB/s.
    results: dict[str, Result]  # By label.

    def as_json(self) -> list[dict[str, object]]:
        return [
            {
                "shape": asdict(result.case),
                "longfold": [self._row(result, timing) for timing in result.ours],
                "peers": [self._row(result, timing) for timing in result.peers],
            }
            for result in self.results.values()
        ]

    def print_cases(self) -> None:
        for result in self.results.values():
            rows = [self._row(result, timing) for timing in result.ours + result.peers]
            if not rows:
                continue
            peer = result.best_peer
            rates = ["tflops"] if self.work == "prefill" else ["gb_per_second", "ceiling_share"]
            speed = "speed_over_peer" if peer else "speed_over_f16"
            figures = ["microseconds", *rates, speed, "error", "host_microseconds", "clock_mhz"]
            figures = [figure for figure in figures if any(row[figure] is not None for row in rows)]
            print_table(
                ["Cache", *(_COLUMNS[figure][0] for figure in figures)],
                [[row["name"], *(_cell(row, figure) for figure in figures)] for row in rows],
                title=f"{self.work.capitalize()}, {result.case}: {self.device.name}",
                caption=(f"Speed is against {peer.name}. " if peer else "") + self._ceiling_note(),
            )

    def print_sweep(self) -> None:
        for figure, title in _SWEEP_TITLES.items():
            self._print_figure(figure, title, lambda result: _by_name(result.ours) | {"Best peer": result.best_peer})
        base, *_, appending = (result.case for result in self.results.values())
        where = f"The base is {base}. Appending is to {appending.stored_tokens:,} tokens, {appending.geometry}."
        note(f"{self.device.name}. {where} {self._ceiling_note()}")

    def print_serving(self) -> None:
        self._print_figure("microseconds", "The peers' µs", lambda result: _by_name(result.peers))
        for figure, title in _SERVING_TITLES.items():
            self._print_figure(figure, title, lambda result: _by_name(result.ours))
        geometry = next(iter(self.results.values())).case.geometry
        note(f"{self.device.name}. A shape is rows x tokens, with {geometry}. {self._ceiling_note()}")

    def _print_figure(self, figure: str, title: str, columns_of: Callable[[Result], _Columns]) -> None:
        """One row for each case. A column without any figure is left out, and so is such a table."""
        cells = {
            label: {name: _cell(self._row(result, x), figure) for name, x in columns_of(result).items() if x}
            for label, result in self.results.items()
        }
        if names := list(dict.fromkeys(name for row in cells.values() for name, cell in row.items() if cell)):
            rows = [[label, *(row.get(name, "") for name in names)] for label, row in cells.items()]
            print_table(["Decode", *names], rows, title=title)

    def _row(self, result: Result, timing: Timing) -> _Row:
        def speed_over(other: Timing | None) -> float | None:
            return other.microseconds / timing.microseconds if other else None

        return asdict(timing) | {
            "tflops": None if self.work == "encode" else result.case.flops / timing.microseconds / 1e6,
            "gb_per_second": timing.gb_per_second,
            "ceiling_share": timing.gb_per_second / self.ceiling if self.ceiling else None,
            "speed_over_peer": speed_over(result.best_peer),
            "speed_over_f16": speed_over(result.of_format("f16")),
        }

    def _ceiling_note(self) -> str:
        return f"The device reads at most {self.ceiling:,.1f} GB/s." if self.ceiling else ""


def _by_name(timings: list[Timing]) -> _Columns:
    return {timing.name: timing for timing in timings}


def _cell(row: _Row, figure: str) -> str:
    return "" if row[figure] is None else _COLUMNS[figure][1].format(row[figure])
