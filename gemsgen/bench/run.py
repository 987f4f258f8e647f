"""Runs a list of cases, with progress."""

from __future__ import annotations

import math
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track

from ..errors import GemsgenError
from ..package import build, manifest, render
from ..resources import BUILT_IN_SPECS
from ..spec import library
from ..validate.oracle import Oracle
from . import any_op, cases, layers, optimizer, overheads, peers, timing
from .cases import Case
from .measure import GpuFault, measure
from .results import Results, Row

T = TypeVar("T")


def ops(package: Path, selected: Sequence[manifest.Entry], dtype: str, survey: bool = False) -> Results:
    known, cases_of = manifest.read(package).ops, any_op.surveyed if survey else any_op.on_layouts
    todo = [case for op in selected for case in cases_of(Oracle(op, known), getattr(torch, dtype))]
    if not todo:
        raise GemsgenError(f"none of the standard layouts in {dtype} suits these ops; try --dtype")
    results = _run(package, todo)
    if survey:
        results.rows.sort(key=lambda row: -row.times.get("gemsgen", math.inf) / (row.floor or 1))
    return results


def suite() -> Results:
    with _built(BUILT_IN_SPECS, Path(__file__).with_name("suite.toml")) as package:
        costs = overheads.measure(package)
        return replace(_run(package, cases.suite()), overheads=costs)


def fused_layers() -> Results:
    with _built(layers.SPECS) as package, _built(BUILT_IN_SPECS) as built_in:
        results = _run(package, layers.cases(manifest.read(package).ops))
        speed = 1e3 * results.copy_speed
        row, difference = optimizer.measure(built_in, speed)
        rows = [*results.rows, measure(layers.huber_loss(), built_in, speed, {}), row]
        return replace(results, rows=rows, overheads=[difference])


@contextmanager
def _built(*specs: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        package = Path(folder, "generated")
        build.write(render.render_package(library.load(library.read_files(specs))), package)
        yield package


class _Worker:
    """A process that does the measuring. After an illegal memory access only a new one can go on."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def stop(self) -> None:
        self._pool.shutdown()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self._pool.submit(function, *arguments).result()

    def row(self, case: Case, package: Path, speed: float) -> Row:
        left_out: dict[str, str] = {}
        while True:
            try:
                return self.call(measure, case, package, speed, left_out)
            except GpuFault as fault:
                name, left_out[name] = fault.args
                self.stop()
                self.start()


def _run(package: Path, todo: Sequence[Case]) -> Results:
    worker, console = _Worker(), Console(stderr=True)
    rows: list[Row] = []
    try:
        speed = worker.call(timing.copy_speed)
        for case in track(todo, "Timing", console=console, transient=True):
            if not console.is_terminal:
                console.print(f"[{len(rows) + 1}/{len(todo)}] {case.group}: {case.name}", markup=False)
            rows.append(worker.row(case, package, speed))
        return Results(worker.call(peers.versions), speed / 1e3, rows, [])
    finally:
        worker.stop()
