"""Fills Inductor's and Triton's caches on disk from several processes, so that measuring compiles little."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch

from ..package.importing import kernels_only
from .cases import Case
from .measure import all_steps

_MOST_PROCESSES = 16
_BYTES_EACH = 5 * 2**30  # the GPU memory to allow for a process, on average over the cases


@contextmanager
def shared_caches() -> Iterator[None]:
    """Sets the environment for the processes that are started inside."""
    # Unless Triton's cache is named, Inductor moves it in the middle of a process.
    triton_cache = os.environ.get("TRITON_CACHE_DIR") or str(Path.home() / ".triton" / "cache")
    # By default each process would start a compiler of Inductor's for every core.
    with patch.dict(os.environ, TRITON_CACHE_DIR=triton_cache, TORCHINDUCTOR_COMPILE_THREADS="1"):
        yield


@contextmanager
def in_background(todo: Sequence[Case], package: Path) -> Iterator[None]:
    """Runs each case once in other processes, which have all ended when the block has."""
    with ProcessPoolExecutor(_process_count(), multiprocessing.get_context("spawn")) as pool:
        for case in todo:
            pool.submit(run_once, case, package)
        yield


def run_once(case: Case, package: Path) -> None:
    """Runs each implementation. A failure is left for the measurement to find and to report."""
    with suppress(Exception), kernels_only(case.device):
        for name, step in all_steps(case, package).items():
            if name != "FlagGems":  # whose illegal memory accesses would leave the process without a GPU
                with suppress(Exception):
                    step()
                torch.cuda.empty_cache()


def forget_tuning(since: float) -> None:
    """Removes Inductor's choices of tile sizes from after that time, as it timed them on a shared GPU.

    The kernels stay, so choosing again is quick. Inductor names its folder in any process that has used it.
    """
    if folder := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        for file in Path(folder).rglob("*.best_config"):
            if file.stat().st_mtime >= since:
                file.unlink()


def _process_count() -> int:
    fitting = torch.cuda.mem_get_info()[0] // _BYTES_EACH  # of what is free, as others may use the GPU
    return max(1, min(_MOST_PROCESSES, os.cpu_count() or 1, fitting))
