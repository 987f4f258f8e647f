"""Measures one case: checks each implementation's result, then times those that are right."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..package import manifest
from ..package.importing import import_ops, kernels_only
from ..validate.eager_formula import widen
from ..validate.oracle import Oracle
from . import cases, peers, timing
from .cases import Case
from .results import Row

_TIMERS: dict[str, Callable[[Any], float]] = {
    cases.HOST: timing.host_time,
    cases.HOST_TRAINING: timing.host_time,
    cases.TRAINING: timing.kernel_time,
    cases.LAYERS: timing.kernel_time,
    cases.SURVEY: timing.brief_gpu_time,
}
_WITHOUT_FLOOR = (cases.HOST, cases.HOST_TRAINING, cases.SUMS)


class GpuFault(Exception):
    """The implementation named in `args` left this process unable to use the GPU."""


def measure(case: Case, package: Path, speed: float, left_out: Mapping[str, str]) -> Row:
    """Measures one case. `speed` is from `timing.copy_speed`; `left_out` says what not to run, and why."""
    ops, known = _loaded(package)
    torch.manual_seed(0)
    try:
        with kernels_only("cuda"):
            return _measure(case, ops, Oracle(known[case.op], known), speed, dict(left_out))
    except torch.OutOfMemoryError:
        return Row(case.group, case.name, None, {}, dict.fromkeys(peers.NAMES, "out of memory"))


@cache
def _loaded(package: Path) -> tuple[Any, Mapping[str, manifest.Entry]]:
    return import_ops(package), manifest.read(package).ops


def _measure(case: Case, ops: Any, oracle: Oracle, speed: float, skipped: dict[str, str]) -> Row:
    op = oracle.op
    named = dict(zip((parameter.name for parameter in op.parameters), case.make(), strict=False))
    exact, grads = _exact(case, oracle, named)
    leaves, before = _leaves(case, named), {name: named[name].clone() for name in op.mutates}
    right, moved = {}, 0
    for name, call in peers.implementations(case, ops, oracle, named).items():
        if name in skipped:
            continue
        try:
            call = _with_backward(call, leaves, grads) if leaves else call
            for key, old in before.items():
                named[key].copy_(old)
            result = timing.as_tuple(call())
            if timing.agrees(result, exact, in_distribution=op.random):
                # The backward pass reads the inputs again, and a gradient for each result.
                again = [*named.values(), *result[: len(grads)]] if leaves else []
                unseen = [named[key] for key in before if not any(named[key] is each for each in result)]
                right[name], moved = call, timing.bytes_to_move([*named.values(), *result, *again, *unseen])
            else:
                skipped[name] = "wrong result"
        except Exception as error:
            skipped[name] = f"{type(error).__name__}: {error}".partition("\n")[0]
            if not _gpu_works():
                raise GpuFault(name, skipped[name]) from None
    times = timing.in_turns(_TIMERS.get(case.group, timing.gpu_time), right)
    floor = moved / speed if moved and case.group not in _WITHOUT_FLOOR else None
    return Row(case.group, case.name, floor, times, skipped)


def _exact(
    case: Case, oracle: Oracle, named: Mapping[str, Any]
) -> tuple[tuple[torch.Tensor, ...], list[torch.Tensor]]:
    """Returns the reference results and gradients, with halves widened, and the incoming gradients used."""
    wide = {name: widen(v.detach(), torch.float32) if torch.is_tensor(v) else v for name, v in named.items()}
    dtypes = {name: value.dtype for name, value in named.items() if torch.is_tensor(value)}

    def reference() -> tuple[torch.Tensor, ...]:
        if case.eager:
            return timing.as_tuple(case.eager(*wide.values()))
        return oracle.widened(wide, torch.float32, dtypes)[: oracle.op.outputs]

    results = reference()
    if not (leaves := _leaves(case, wide)):
        return results, []
    # Exact in every float dtype, so that each implementation is given the same gradients.
    grads = [torch.randn(result.shape, device="cuda").mul(8).round().div(8) for result in results]
    return _with_backward(reference, leaves, grads)(), grads


def _leaves(case: Case, named: Mapping[str, Any]) -> list[torch.Tensor]:
    every = case.group in (cases.TRAINING, cases.HOST_TRAINING)
    return [
        value.requires_grad_()
        for name, value in named.items()
        if (every or name in case.trained) and torch.is_tensor(value) and value.is_floating_point()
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
        if not recorded:
            return *results, *map(torch.zeros_like, leaves)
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
