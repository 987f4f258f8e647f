"""Shows the results of `bench --model` as a table, and draws them as a chart."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from rich.table import Column, Table

from .model import Measured
from .report import COLOURS, console_and_style

_MEASURES: dict[str, Callable[[Measured], float]] = {
    "step, ms": lambda each: 1e3 * each.step,
    "peak memory, GiB": lambda each: each.peak / 2**30,
    "first step, s": lambda each: each.first_step,
}


def show(title: str, results: Mapping[str, Measured]) -> None:
    console, style = console_and_style()
    table = Table("", *(Column(name, justify="right") for name in (*results, "/ compile")), box=style)
    for label, measure in _MEASURES.items():
        ours, theirs = measure(results["gemsgen"]), measure(results["compile"])
        table.add_row(label, *(f"{measure(each):.2f}" for each in results.values()), f"{ours / theirs:.2f}")
    console.print(title, table)
    if errors := results["gemsgen"].errors:
        console.print(
            "Relative to eager, without dropout: the loss is off by {:.1e}, the gradients by {:.1e}.".format(
                *errors
            )
        )


def plot(title: str, results: Mapping[str, Measured], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2), layout="constrained")
    for axes, (label, measure) in zip(figure.subplots(1, 3, sharey=True), _MEASURES.items(), strict=True):
        bars = axes.barh(
            list(results), list(map(measure, results.values())), color=list(map(COLOURS.get, results))
        )
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set(xlabel=label, ylim=(len(results) - 0.5, -0.5))
        axes.margins(x=0.2)
    figure.suptitle(title, fontsize=9)
    figure.savefig(file, dpi=110)
