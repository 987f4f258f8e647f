"""Spreads the pairs of op and dtype over processes."""

from __future__ import annotations

import importlib
import multiprocessing
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..package import manifest
from ..package.importing import import_ops
from ..validate.run import comparing
from ..validate.samples import DTYPES
from . import database
from .checks import Checker
from .results import Pair


def versions(device: torch.device) -> dict[str, str]:
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "Triton's interpreter"
    return {
        "on": where,
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__,
    }


def pairs(
    package: Path, names: Sequence[str], device: torch.device, dtypes: Container[str] = ()
) -> list[Pair]:
    """Lists the pairs to run: the named ops in each dtype that the database has, or only in `dtypes`."""
    found = []
    for entry, (info, op) in _loaded(package)[1].items():
        listed = [str(d).removeprefix("torch.") for d in DTYPES if d in info.supported_dtypes(device.type)]
        if op.name in names:
            found += [Pair(entry, op.name, dtype) for dtype in listed if not dtypes or dtype in dtypes]
            found += [Pair(entry, op.name, "")] if info.error_inputs_func else []
    return found


def check(package: Path, device: torch.device, pair: Pair, share: int = 0) -> Pair:
    ops, entries = _loaded(package)
    checker = Checker(ops, *entries[pair.entry], device, pair, share)
    with comparing(device):
        checker.run(getattr(torch, pair.dtype)) if pair.dtype else checker.error_inputs()
    return pair


def check_all(
    package: Path, device: torch.device, todo: Sequence[Pair], share: int, jobs: int
) -> Iterator[Pair]:
    """Checks the pairs, and yields them in the order in which they finish."""
    if jobs == 1:
        yield from (check(package, device, pair, share) for pair in todo)
        return
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, initializer=torch.set_num_threads, initargs=(1,))
    try:
        for future in as_completed([pool.submit(check, package, device, pair, share) for pair in todo]):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _loaded(package: Path) -> tuple[ModuleType, dict[str, tuple[Any, manifest.Entry]]]:
    return import_ops(package), database.entries(manifest.read(package).ops)
