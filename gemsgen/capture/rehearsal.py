"""Compiles the kernels of a graph's ops side by side, where its first run would compile them one by one.

Each op is called once, forward and backward, on zeros that are laid out as Dynamo's examples are. The runtime
then notes its launches and starts none. Nothing waits for the compilers: a call that does not yet find its
kernel in the cache compiles that itself, as any call does.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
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
LIFETIME = 120  # of such a process, in seconds, in case it has inherited a lock that it needs


def compile_kernels(replacements: Sequence[Replacement]) -> None:
    on_gpu = [each for each in replacements if examples.of(each.region.outputs[0]).is_cuda]
    noted = launches_of(on_gpu) if on_gpu else {}
    forward_first = sorted(noted, key=lambda kernel: "_backward_" in kernel[0])
    in_background([job for kernel in forward_first if (job := noted[kernel])])


def in_background(jobs: Sequence[Callable[[], Any]]) -> None:
    """Shares the jobs out among forked processes, which leave their kernels in Triton's cache on disk.

    Threads would gain nothing, as Triton holds the GIL. A spawned process would take seconds to import torch.
    """
    if len(jobs) < 2 or multiprocessing.current_process().daemon:  # which may have no children
        return
    count = min(len(os.sched_getaffinity(0)) - 1, MOST_PROCESSES, len(jobs))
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
