"""Runs a list of cases, with progress."""

from __future__ import annotations

import math
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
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
from . import any_op, cases, host, layers, optimizer, overheads, peers, rows, timing, warming
from .cases import Case
from .measure import GpuFault, measure
from .results import Results, Row

T = TypeVar("T")


def ops(
    results: Results, package: Path, selected: Sequence[manifest.Entry], dtype: str, survey: bool = False
) -> None:
    known, cases_of = manifest.read(package).ops, any_op.surveyed if survey else any_op.on_layouts
    todo = [case for op in selected for case in cases_of(Oracle(op, known), getattr(torch, dtype))]
    if not todo:
        raise GemsgenError(f"none of the standard layouts in {dtype} suits these ops; try --dtype")
    timed(results, package, todo)
    if survey:
        results.rows.sort(key=lambda row: -row.times.get("gemsgen", math.inf) / (row.floor or 1))


def suite(results: Results) -> None:
    with built(BUILT_IN_SPECS, Path(__file__).with_name("suite.toml")) as package:
        results.overheads += overheads.measure(package)
        results.rows += host.measure(package)
        timed(results, package, cases.suite())


def fused_layers(results: Results) -> None:
    with built(layers.SPECS) as package, built(BUILT_IN_SPECS) as built_in:
        timed(results, package, layers.cases(manifest.read(package).ops))
        speed = 1e3 * results.copy_speed
        results.rows.append(measure(layers.huber_loss(), built_in, speed, {}))
        row, difference = optimizer.measure(built_in, speed)
        results.rows.append(row)
        results.overheads.append(difference)


def row_wise(results: Results) -> None:
    with built(rows.SPECS) as package:
        timed(results, package, rows.cases())


def indexed(results: Results) -> None:
    with built(rows.INDEXED_SPECS) as package:
        timed(results, package, rows.formulas(group=cases.INDEXED))


@contextmanager
def built(*specs: Path) -> Iterator[Path]:
    """Builds the specs into a package that lasts as long as the block."""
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


@warming.shared_caches()
def timed(results: Results, package: Path, todo: Sequence[Case]) -> None:
    """Other processes compile all the cases first, while the worker starts up on one of them."""
    worker, console = _Worker(), Console(stderr=True)
    try:
        console.print("Compiling")
        start = time.time()
        with warming.in_background(todo[1:], package):
            worker.call(warming.run_once, todo[0], package)
        worker.call(warming.forget_tuning, start)
        console.print(f"Compiled in {time.time() - start:.0f} s")
        speed = worker.call(timing.copy_speed)
        results.copy_speed = speed / 1e3
        for number, case in enumerate(track(todo, "Timing", console=console, transient=True), 1):
            if not console.is_terminal:
                console.print(f"[{number}/{len(todo)}] {case.group}: {case.name}", markup=False)
            results.rows.append(row := worker.row(case, package, speed))
            results.versions |= worker.call(peers.versions, {*row.times, *row.skipped})
    finally:
        worker.stop()
