"""Shows results as tables, and draws them as a chart."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ..errors import GemsgenError
from .cases import TRAINING
from .results import Results, Row

COLOURS = {
    "eager": "#999999",
    "compile": "#e69f00",
    "compile, dynamic": "#cc79a7",
    "FlagGems": "#009e73",
    "Liger": "#009e73",
    "foreach=True": "#56b4e9",
    "fused=True": "#d55e00",
    "gemsgen": "#0072b2",
}
_FORMATS = (".png", ".svg", ".pdf")


def console_and_style() -> tuple[Console, box.Box]:
    """Tables are in Markdown if the output is not a terminal."""
    console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    return console, box.SIMPLE_HEAD if console.is_terminal else box.MARKDOWN


def show(results: Results) -> None:
    console, style = console_and_style()
    console.print(_setting(results))
    for group in dict.fromkeys(row.group for row in results.rows):
        console.print(_table(group, [row for row in results.rows if row.group == group], style))
    if measured := [row for row in results.rows if row.peaks]:
        console.print(_memory_table(measured, style))
    if results.overheads:
        table = Table("overhead", Column("measured", justify="right"), box=style)
        for each in results.overheads:
            table.add_row(each.what, f"{each.value:.3g} {each.unit}".rstrip())
        console.print(table)
    for row in results.rows:
        for name, reason in row.skipped.items():
            console.print(f"{name} was not timed on {row.case}: {reason}")


def _setting(results: Results) -> str:
    versions = ", ".join(f"{name} {value}".removeprefix("GPU ") for name, value in results.versions.items())
    return f"{versions}; copy_ moves {results.copy_speed:,.0f} GB/s"


def _names(rows: Sequence[Row]) -> list[str]:
    return [name for name in COLOURS if any(name in row.times for row in rows)]


def _table(group: str, rows: Sequence[Row], style: box.Box) -> Table:
    names, floors = _names(rows), any(row.floor for row in rows)
    headers = [*["floor"] * floors, *names, *["/ floor"] * floors, "/ best peer"]
    table = Table(f"{group}, µs", *(Column(header, justify="right") for header in headers), box=style)
    for row in rows:
        ours = row.times.get("gemsgen")
        best = min((time for name, time in row.times.items() if name != "gemsgen"), default=None)
        times = [*[row.floor] * floors, *map(row.times.get, names)]
        ratios = [ours / other if ours and other else None for other in (*[row.floor] * floors, best)]
        table.add_row(row.case, *(_cell(time, 1) for time in times), *(_cell(ratio, 2) for ratio in ratios))
    if floors and len(rows) > 1:
        over = ([r.times[name] / r.floor for r in rows if r.floor and name in r.times] for name in names)
        means = (_cell(geometric_mean(ratios), 3) for ratios in over)
        table.add_row("geometric mean over the floor", "1", *means)
    return table


def _memory_table(rows: Sequence[Row], style: box.Box) -> Table:
    headers = ("compile", "gemsgen", "/ compile")
    table = Table("peak memory, MiB", *(Column(header, justify="right") for header in headers), box=style)
    for row in rows:
        theirs, ours = (row.peaks[name] / 2**20 if name in row.peaks else None for name in headers[:2])
        ratio = ours / theirs if ours is not None and theirs else None
        table.add_row(row.case, _cell(theirs, 1), _cell(ours, 1), _cell(ratio, 3))
    return table


def _cell(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def check_can_plot(file: Path) -> None:
    if file.suffix.lower() not in _FORMATS:
        raise GemsgenError(f"cannot draw {file}: its name must end in {', '.join(_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise GemsgenError("--plot needs matplotlib: pip install matplotlib")


def plot(results: Results, file: Path) -> None:
    """Plots each implementation's time divided by the floor, or by eager's time if no case has a floor."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter

    rows = [(row, row.floor) for row in results.rows if row.floor]
    label = "time over the copy floor" if rows else "time over eager's"
    rows = rows or [(row, row.times["eager"]) for row in results.rows if "eager" in row.times]
    figure = Figure(figsize=(9, 1.6 + 0.25 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name in _names(results.rows):
        points = [(row.times[name] / unit, y) for y, (row, unit) in enumerate(rows) if name in row.times]
        marker = {"marker": "|", "s": 150, "linewidths": 3} if name == "gemsgen" else {"s": 36, "alpha": 0.8}
        axes.scatter(
            [x for x, _ in points],
            [y for _, y in points],
            label=name,
            color=COLOURS[name],
            **marker,
        )
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(xscale="log", xlabel=f"{label} (lower is better)", ylim=(len(rows) - 0.5, -0.5))
    ticks = [tick for tick in (0.5, 0.7, 1, 1.5, 2, 3, 4, 6, 10, 20, 50) if tick <= axes.get_xlim()[1]]
    ticks = [tick for tick in ticks if tick >= axes.get_xlim()[0]]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(
        range(len(rows)),
        [f"{row.group}: " * (row.group == TRAINING) + row.case for row, _ in rows],
        fontsize=8,
    )
    axes.grid(color="#eeeeee")
    axes.set_axisbelow(True)
    axes.legend()
    figure.suptitle(_setting(results), fontsize=9)
    figure.savefig(file, dpi=110)
