"""How a call is checked and timed. Times are in microseconds."""

from __future__ import annotations

import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from triton.testing import do_bench

from ..validate.twins import widen

HOST_CALLS = 2000
PROFILED_CALLS = 20
ROUNDS = 3  # the implementations take turns, so that a drift in clocks or load falls on all alike
_CHUNK = 2**24  # results are compared in parts of this many elements, to need little memory


def as_tuple(result: Any) -> tuple[torch.Tensor, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (torch.as_tensor(result),)


def agrees(result: Any, exact: Sequence[torch.Tensor], in_distribution: bool = False) -> bool:
    """Whether a result is right, loosely enough for eager's rounding but far too tightly for a wrong index.

    Random results are compared `in_distribution`, which means by their root mean square.
    """
    for got, wanted in zip(map(torch.detach, as_tuple(result)), map(torch.detach, exact), strict=True):
        if got.shape != wanted.shape:
            return False
        if not got.numel():
            continue
        if in_distribution:
            ours, theirs = (each.float().square().mean().sqrt() for each in (got, wanted))
            if not torch.isclose(ours, theirs, rtol=0.01 + 4 / math.sqrt(got.numel())):
                return False
        elif got.is_floating_point():
            # An element close to a jump in the formula can fall on either side of it.
            if _count_far(got, wanted) > got.numel() // 100_000:
                return False
        elif not torch.equal(got, wanted.to(got.dtype)):
            return False
    return True


def agrees_in_norm(result: Any, exact: Sequence[torch.Tensor]) -> bool:
    """A further test for a formula with no jumps, which notices even one wrong element in each wide row."""
    for got, wanted in zip(as_tuple(result), exact, strict=True):
        squares = [torch.stack([(a - b).square().sum(), b.square().sum()]) for a, b in _chunks(got, wanted)]
        error, size = torch.stack(squares).sum(0).sqrt().tolist()
        if not error <= max(_tolerance(got.dtype) / 4, 1e-4) * size:
            return False
    return True


def _tolerance(dtype: torch.dtype) -> float:
    return min(max(16 * torch.finfo(dtype).eps, 1e-4), 0.26)  # float8 can be one step off


def _count_far(got: torch.Tensor, wanted: torch.Tensor) -> int:
    share, count = _tolerance(got.dtype), 0
    sizes = widen(wanted.flatten()[: 2**20], torch.float32).abs().nan_to_num(0, 0)
    # Most of a top-k's gradient is only the rounding error of terms that cancel.
    typical = max(sizes.quantile(0.9).item(), sizes.quantile(0.99).item() / 1000)
    for ours, theirs in _chunks(got, wanted):
        close = torch.isclose(ours, theirs, share, share * typical, equal_nan=True)
        count += int((~close & (ours.float() != theirs.to(got.dtype).float())).sum())
    return count


def _chunks(got: torch.Tensor, wanted: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields matching parts of the two, in float32 or wider."""
    for ours, theirs in zip(*(each.detach().flatten().split(_CHUNK) for each in (got, wanted)), strict=True):
        theirs = widen(theirs, torch.float32)
        yield ours.to(theirs.dtype), theirs


def gpu_time(call: Callable[[], Any]) -> float:
    """The median of `do_bench`, which empties the L2 cache before each call."""
    return 1e3 * float(do_bench(call, warmup=10, rep=40, return_mode="median"))


def brief_gpu_time(call: Callable[[], Any]) -> float:
    return 1e3 * float(do_bench(call, warmup=2, rep=8, return_mode="median"))


def kernel_time(call: Callable[[], Any], calls: int = PROFILED_CALLS) -> float:
    """Sums the kernels' times with the profiler. CUDA events would count the gaps between them too."""
    for _ in range(3):
        call()
    torch.cuda.synchronize()
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with warnings.catch_warnings(action="ignore"), torch.profiler.profile(activities=activities) as profile:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    return float(sum(event.self_device_time_total for event in profile.key_averages())) / calls


def brief_kernel_time(call: Callable[[], Any]) -> float:
    return kernel_time(call, PROFILED_CALLS // 2)


def peak_memory(call: Callable[[], Any]) -> int:
    """The most bytes that are allocated during a call, with its results, beyond those that were before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def host_time(call: Callable[[], Any], calls: int = HOST_CALLS) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / calls


def in_turns(
    timer: Callable[[Any], float], calls: Mapping[str, Callable[[], Any]], turns: int = ROUNDS
) -> dict[str, float]:
    rounds = [{name: timer(call) for name, call in calls.items()} for _ in range(turns)]
    return {name: statistics.median(each[name] for each in rounds) for name in calls}


def copy_speed() -> float:
    """Bytes read and written in a microsecond by `copy_` of 256 MiB."""
    source = torch.randn(2**27, device="cuda", dtype=torch.bfloat16)
    target = torch.empty_like(source)
    return 2 * source.nbytes / in_turns(gpu_time, {"copy": lambda: target.copy_(source)})["copy"]


def bytes_to_move(values: Sequence[Any]) -> int:
    """Counts the bytes of the tensors, where a broadcast element counts only once."""
    return sum(
        tensor.itemsize * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in filter(torch.is_tensor, values)
    )
