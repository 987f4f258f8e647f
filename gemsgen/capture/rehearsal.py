"""Compiles the kernels of a graph's ops side by side, where its first run would compile them one by one.

Each op is called once, forward and backward, on zeros that are laid out as Dynamo's examples are. The runtime
then notes its launches and starts none. A kernel that this misses is compiled when a call needs it.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import torch

from ..runtime.launch.compilation import REHEARSAL, Noted
from . import examples
from .rewriting import Replacement

MOST_PROCESSES = 16
PATIENCE = 60  # the seconds to wait for them, in case one has inherited a lock that it needs


def compile_kernels(replacements: Sequence[Replacement]) -> None:
    on_gpu = [each for each in replacements if examples.of(each.region.outputs[0]).is_cuda]
    in_processes([job for job in launches_of(on_gpu).values() if job] if on_gpu else [])


def in_processes(jobs: Sequence[Callable[[], Any]]) -> None:
    """Shares the jobs out among forked processes, which leave their kernels in Triton's cache on disk.

    Threads would gain nothing, as Triton holds the GIL. A spawned process would take seconds to import torch.
    """
    count = min(len(os.sched_getaffinity(0)), MOST_PROCESSES, len(jobs))
    if count < 2 or multiprocessing.current_process().daemon:  # which may have no children
        return
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + PATIENCE
    children = [context.Process(target=_do, args=(jobs[first::count], True)) for first in range(1, count)]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), suppress(OSError):
        for child in children:
            child.start()
    _do(jobs[::count], is_child=False)
    for child in filter(lambda each: each.pid, children):
        child.join(deadline - time.monotonic())
        child.kill()


def _do(jobs: Iterable[Callable[[], Any]], is_child: bool) -> None:
    if is_child:
        gc.disable()  # a collection would copy every page of the parent's, and free its tensors on the GPU
    for job in jobs:
        with suppress(Exception):  # an error shows when the kernel is needed
            job()


def launches_of(replacements: Iterable[Replacement]) -> Noted:
    """Another thread makes the calls, since a thread's later calls would replay its first ones."""
    distinct = {(each.op, *map(_looks, each.arguments)): each for each in replacements}
    gpus = {examples.of(each.region.outputs[0]).device.index for each in distinct.values()} - {None}

    def rehearse() -> Noted:
        REHEARSAL.noted = noted = Noted()
        with torch.random.fork_rng(gpus), torch.autograd.set_multithreading_enabled(False):
            for each in distinct.values():
                with suppress(RuntimeError, ValueError, TypeError, IndexError):  # such as too little memory
                    _call(each)
        return noted

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(rehearse).result()


def _call(replacement: Replacement) -> None:
    region, op, arguments = replacement
    with ExitStack() as stack:
        for device, dtype in region.steps.autocast[region.computing[0]].items():
            stack.enter_context(torch.autocast(device, dtype))
        stack.enter_context(torch.set_grad_enabled(any(map(examples.needs_gradient, region.outputs))))
        results = op(*map(_stand_in, arguments))
    pairs = zip(results if isinstance(results, tuple) else (results,), region.outputs, strict=True)
    if trained := [result for result, node in pairs if examples.needs_gradient(node)]:
        torch.autograd.backward(trained, [each.detach() for each in trained])


def _looks(argument: Any) -> Any:
    value = examples.of(argument)
    if not isinstance(value, torch.Tensor):
        return examples.seen(value)
    layout = examples.seen((value.shape, value.stride(), value.storage_offset() % 16))
    return *layout, value.dtype, value.device, value.requires_grad


def _stand_in(argument: Any) -> Any:
    if not isinstance(examples.of(argument), torch.Tensor):
        return _looks(argument)
    shape, strides, offset, dtype, device, requires_grad = _looks(argument)
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.zeros(last + 1, dtype=dtype, device=device)
    return memory.as_strided(shape, strides, offset).requires_grad_(requires_grad)
