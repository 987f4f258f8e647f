"""The costs around a call: compilations, the first call, the import, and memory."""

from __future__ import annotations

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton

from ..package.importing import import_ops, kernels_only
from .results import Overhead

_IMPORT = """
import time, torch, triton
start = time.perf_counter()
from generated import ops
print(time.perf_counter() - start)
"""


def measure(package: Path) -> list[Overhead]:
    """Measures the overheads. `package` has to hold the built-in ops, be named `generated`, and be unused."""
    ops, found = import_ops(package), []
    x = torch.rand(1024, 1024, device="cuda", dtype=torch.bfloat16)
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, TRITON_CACHE_DIR=cache),
        kernels_only("cuda"),
    ):
        ops.relu(x)  # starts Triton
        firsts: dict[str, Callable[[], Any]] = {
            "sigmoid": lambda: ops.sigmoid(x),
            "pow, float32": lambda: ops.pow(x.float(), x.float()),
            "pow": lambda: ops.pow(x, x),
            "a + b.T": lambda: ops.add(x, x.T),
        }
        found += [Overhead(f"first call of {name}", _seconds(call), "s") for name, call in firsts.items()]
        with _counting("200 shapes of a matrix * a row", found):
            for rows, columns in _shapes():
                ops.mul(x.new_empty(rows, columns), x.new_empty(columns))
        with _counting("200 shapes of a matrix - a transpose", found):
            for rows, columns in _shapes():
                ops.sub(x.new_empty(rows, columns), x.new_empty(columns, rows).T)
        ops.add(x, x)
        with _counting("200 values of add's alpha, after the first", found):
            for step in range(200):
                ops.add(x, x, alpha=step if step % 2 else step / 7)
    run = subprocess.run(
        [sys.executable, "-c", _IMPORT],
        cwd=package.parent,
        capture_output=True,
        text=True,
        check=True,
    )
    found.append(Overhead("from generated import ops", 1e3 * float(run.stdout), "ms"))
    spare = _bytes_beyond_result(lambda: ops.add(x[:, 1::2], x.T[:, :512]))
    return [*found, Overhead("memory beyond the result, strided + transposed", spare, "bytes")]


def _shapes() -> list[tuple[int, int]]:
    """Sizes from 1 to 4096, with small ones as likely as large ones."""
    generator = random.Random(0)
    shapes: dict[tuple[int, int], None] = {}
    while len(shapes) < 200:
        shapes[round(2 ** generator.uniform(0, 12)), round(2 ** generator.uniform(0, 12))] = None
    return list(shapes)


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@contextmanager
def _counting(what: str, found: list[Overhead]) -> Iterator[None]:
    with patch.object(triton, "compile", wraps=triton.compile) as spy:
        yield
    found.append(Overhead(what, spy.call_count, "compilations"))


def _bytes_beyond_result(call: Callable[[], torch.Tensor]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    return torch.cuda.max_memory_allocated() - before - result.nbytes
