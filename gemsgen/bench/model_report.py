"""Shows the results of `bench --model` as a table, and draws them as a chart."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from rich.table import Column, Table

from .model import Measured
from .report import COLOURS, console_and_style
from .training import NEW_LENGTHS

_MEASURES: dict[str, Callable[[Measured], float]] = {
    "step, ms": lambda each: 1e3 * each.step,
    "peak memory, GiB": lambda each: each.peak / 2**30,
    "GPU outside matmuls, ms": lambda each: 1e3 * each.outside_matmuls,
    "first step, s": lambda each: each.first_step,
    f"{NEW_LENGTHS} new lengths, s": lambda each: each.new_lengths or 0,
}


def _measured(results: Mapping[str, Measured]) -> dict[str, dict[str, float]]:
    found = {label: {name: of(each) for name, each in results.items()} for label, of in _MEASURES.items()}
    return {label: values for label, values in found.items() if all(values.values())}


def show(title: str, results: Mapping[str, Measured]) -> None:
    console, style = console_and_style()
    peers = [name for name in ("compile", "Liger") if name in results]
    headers = (*results, *(f"/ {name}" for name in peers))
    table = Table("", *(Column(header, justify="right") for header in headers), box=style)
    for label, values in _measured(results).items():
        ratios = (values["gemsgen"] / values[name] for name in peers)
        table.add_row(label, *(f"{each:.2f}" for each in (*values.values(), *ratios)))
    console.print(title, table)
    if errors := results["gemsgen"].errors:
        console.print(
            "Relative to eager, without dropout: the loss is off by {:.1e}, the gradients by {:.1e}.".format(
                *errors
            )
        )


def plot(title: str, results: Mapping[str, Measured], file: Path) -> None:
    from matplotlib.figure import Figure

    figure, measured = Figure(figsize=(9, 2), layout="constrained"), _measured(results)
    panels = figure.subplots(1, len(measured), sharey=True)
    for axes, (label, values) in zip(panels, measured.items(), strict=True):
        bars = axes.barh(list(values), list(values.values()), color=list(map(COLOURS.get, values)))
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set(xlabel=label, ylim=(len(results) - 0.5, -0.5))
        axes.margins(x=0.2)
    figure.suptitle(title, fontsize=9)
    figure.savefig(file, dpi=110)
