"""Compiles the kernels of a graph's ops side by side, where its first run would compile them one by one.

Each op is called once, on tensors that are laid out as the graph's examples are. The runtime then notes its
launches and starts none. Nothing waits for the compilers: a call that does not yet find its kernel in the
cache compiles the kernel itself, as any call does.
"""

from __future__ import annotations

import gc
import math
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node

from ...errors import GemsgenError
from ...runtime.launch.compilation import DRY_RUN, Noted
from .. import effects, examples
from . import memory, running

MOST_PROCESSES = 16
LIFETIME = 120  # seconds that a worker may live, in case it has inherited a lock that it needs
CGROUP = Path("/sys/fs/cgroup")
# Where each version of cgroups has a container's CPU time, and the period for which that time is granted.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def compile_kernels(graph: Graph) -> None:
    calls = (node for node in graph.nodes if memory.is_op(node))
    on_gpu = [node for node in calls if next(examples.tensors_in(examples.of(node))).is_cuda]
    if on_gpu and worker_count():
        in_background(list(filter(None, launches_of(on_gpu).values())))


def worker_count() -> int:
    """One less than this process's share of the cores, as the ranks of one machine all compile at once."""
    if (given := os.environ.get("GEMSGEN_COMPILE_WORKERS", "").strip()) and not given.isdecimal():
        raise GemsgenError(f"GEMSGEN_COMPILE_WORKERS must be a number of processes, or 0, not {given!r}")
    cores = len(os.sched_getaffinity(0))
    for files in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # without a quota there is no file, or it says "max" or -1
            quota, period = map(int, " ".join((CGROUP / each).read_text() for each in files).split())
            cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    ranks = max(int(os.environ.get("LOCAL_WORLD_SIZE") or 1), 1)
    return int(given) if given else max(0, min(cores // ranks - 1, MOST_PROCESSES))


def in_background(jobs: Sequence[Callable[[], Any]]) -> None:
    """Shares the jobs out among forked processes, which leave their kernels in Triton's cache on disk.

    Threads would gain nothing, as Triton holds the GIL. A spawned process would take seconds to import torch.
    """
    if len(jobs) < 2 or multiprocessing.current_process().daemon:  # which may have no children
        return
    count = min(worker_count(), len(jobs))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), suppress(OSError):
        for first in range(count):
            multiprocessing.get_context("fork").Process(
                None, _do, args=[jobs[first::count]], daemon=True
            ).start()


def _do(jobs: Iterable[Callable[[], Any]]) -> None:
    gc.disable()  # a collection would copy every page of the parent's, and free its tensors on the GPU
    for number in (signal.SIGALRM, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(LIFETIME)
    for job in jobs:
        with suppress(Exception):  # an error shows when the kernel is needed
            job()


def launches_of(calls: Iterable[Node]) -> Noted:
    """Another thread makes the calls, since a thread's later calls would replay its first ones."""
    known = (
        node for node in calls if not examples.depends_on_data(list(map(examples.of, node.all_input_nodes)))
    )
    distinct = {running.call_key(node): node for node in known}

    def run_dry() -> Noted:
        DRY_RUN.noted = noted = Noted()
        for node in distinct.values():
            # A call that fails here, as for lack of memory, compiles its kernels when it really runs.
            with suppress(RuntimeError, ValueError, TypeError, IndexError), torch.no_grad():
                effects.run(node, lambda each: examples.stand_in(examples.of(each)))
        return noted

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run_dry).result()
