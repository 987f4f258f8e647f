"""Measures one case: checks each implementation's result, then times those that are right."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import manifest
from ..package import import_ops, kernels_only
from ..validate.eager_formula import widen
from ..validate.oracle import Oracle
from . import cases, peers, timing
from .cases import Case
from .results import Row

_TIMERS = {
    cases.HOST: timing.host_time,
    cases.HOST_TRAINING: timing.host_time,
    cases.TRAINING: timing.kernel_time,
}
_WITHOUT_FLOOR = (cases.HOST, cases.HOST_TRAINING, cases.SUMS)


class GpuFault(Exception):
    """The implementation named in `args` left this process unable to use the GPU."""


def measure(case: Case, package: Path, speed: float, left_out: Mapping[str, str]) -> Row:
    """`speed` is the copy's, and `left_out` says which implementations not to run, and why."""
    known = manifest.read(package).ops
    oracle = Oracle(known[case.op], known)
    torch.manual_seed(0)
    try:
        with kernels_only("cuda"):
            return _measure(case, import_ops(package), oracle, speed, dict(left_out))
    except torch.OutOfMemoryError:
        return Row(case.group, case.name, None, {}, dict.fromkeys(peers.NAMES, "out of memory"))


def _measure(case: Case, ops: Any, oracle: Oracle, speed: float, skipped: dict[str, str]) -> Row:
    arguments = case.make()
    trains = case.group in (cases.TRAINING, cases.HOST_TRAINING)
    wide = [widen(value, torch.float32) for value in arguments]
    names = [parameter.name for parameter in oracle.op.parameters]
    dtypes = {
        name: value.dtype for name, value in zip(names, arguments, strict=False) if torch.is_tensor(value)
    }

    def reference() -> Any:
        if case.eager:
            return case.eager(*wide)
        return oracle.widened(dict(zip(names, wide, strict=True)), torch.float32, dtypes)

    # Exact in every float dtype, so that each implementation is given the same gradients.
    grads = [
        torch.randn(r.shape, device="cuda").mul(8).round().div(8)
        for r in timing.as_tuple(reference())
        if trains
    ]
    exact = timing.as_tuple((_with_backward(reference, _leaves(wide), grads) if trains else reference)())
    leaves = _leaves(arguments) if trains else []
    right, moved = {}, 0
    for name, call in peers.implementations(case, ops, oracle, arguments).items():
        if name in skipped:
            continue
        try:
            call = _with_backward(call, leaves, grads) if trains else call
            result = timing.as_tuple(call())
            if timing.agrees(result, exact):
                # The backward pass reads the inputs again, and a gradient for each result.
                again = [*arguments, *result[: len(grads)]] if trains else []
                right[name], moved = call, timing.bytes_to_move([*arguments, *result, *again])
            else:
                skipped[name] = "wrong result"
        except Exception as error:
            skipped[name] = f"{type(error).__name__}: {error}".partition("\n")[0]
            if not _gpu_works():
                raise GpuFault(name, skipped[name]) from None
    times = timing.in_turns(_TIMERS.get(case.group, timing.gpu_time), right)
    floor = moved / speed if moved and case.group not in _WITHOUT_FLOOR else None
    return Row(case.group, case.name, floor, times, skipped)


def _leaves(values: Sequence[Any]) -> list[torch.Tensor]:
    return [
        value.requires_grad_() for value in values if torch.is_tensor(value) and value.is_floating_point()
    ]


def _with_backward(
    forward: Callable[[], Any], leaves: list[torch.Tensor], grads: Sequence[torch.Tensor]
) -> Callable[[], tuple[torch.Tensor, ...]]:
    """A call that gives the results and then the leaves' gradients."""
    first = timing.as_tuple(forward())
    recorded = [index for index, result in enumerate(first) if result.requires_grad]
    given = [grads[index].to(first[index].dtype) for index in recorded]

    def call() -> tuple[torch.Tensor, ...]:
        results = timing.as_tuple(forward())
        return *results, *torch.autograd.grad(
            [results[i] for i in recorded], leaves, given, materialize_grads=True
        )

    return call


def _gpu_works() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
