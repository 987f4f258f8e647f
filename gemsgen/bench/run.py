"""Runs a list of cases, with progress."""

from __future__ import annotations

import math
import multiprocessing
import tempfile
import time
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
from . import any_op, cases, layers, optimizer, overheads, peers, rows, timing, warming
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
    with built(BUILT_IN_SPECS, Path(__file__).with_name("suite.toml")) as package:
        costs = overheads.measure(package)
        return replace(_run(package, cases.suite()), overheads=costs)


def fused_layers() -> Results:
    with built(layers.SPECS) as package, built(BUILT_IN_SPECS) as built_in:
        results = _run(package, layers.cases(manifest.read(package).ops))
        speed = 1e3 * results.copy_speed
        row, difference = optimizer.measure(built_in, speed)
        loss = measure(layers.huber_loss(), built_in, speed, {})
        return replace(results, rows=[*results.rows, loss, row], overheads=[difference])


def row_wise(names: Sequence[str] = ()) -> Results:
    """Runs the named cases of `bench --rows`, or all if there are no names."""
    todo = [rows.case(name) for name in names] or rows.cases()
    with built(rows.SPECS) as package, warming.shared_caches():
        return _run(package, todo, warm_with=rows.formulas(small=True)[0])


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


def _run(package: Path, todo: Sequence[Case], warm_with: Case | None = None) -> Results:
    """With `warm_with`, other processes compile all cases first, while the worker starts up on that one."""
    worker, console = _Worker(), Console(stderr=True)
    done: list[Row] = []
    try:
        if warm_with:
            console.print("Compiling")
            start = time.time()
            with warming.in_background(todo, package):
                worker.call(warming.run_once, warm_with, package, ("compile", "Liger"))
            worker.call(warming.forget_tuning, start)
            console.print(f"Compiled in {time.time() - start:.0f} s")
        speed = worker.call(timing.copy_speed)
        for case in track(todo, "Timing", console=console, transient=True):
            if not console.is_terminal:
                console.print(f"[{len(done) + 1}/{len(todo)}] {case.group}: {case.name}", markup=False)
            done.append(worker.row(case, package, speed))
        tried = {name for row in done for name in (*row.times, *row.skipped)}
        return Results(worker.call(peers.versions, tried), speed / 1e3, done, [])
    finally:
        worker.stop()
