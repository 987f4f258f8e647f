"""Measures one case: checks each implementation's result, then times those that are right."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ..package import manifest
from ..package.importing import import_ops, kernels_only
from ..validate.oracle import Oracle
from ..validate.twins import widen
from . import cases, peers, steps, timing
from .cases import Case
from .results import Row
from .steps import Step

_TIMERS: dict[str, Callable[[Any], float]] = {
    cases.HOST: timing.host_time,
    cases.HOST_TRAINING: timing.host_time,
    cases.TRAINING: timing.kernel_time,
    cases.LAYERS: timing.kernel_time,
    cases.SURVEY: timing.brief_gpu_time,
    cases.ROWS: timing.brief_kernel_time,
    cases.INDEXED: timing.brief_kernel_time,
    cases.WIDTHS: timing.brief_kernel_time,
    cases.UNTUNED: timing.brief_kernel_time,
}
_WITHOUT_FLOOR = (cases.HOST, cases.HOST_TRAINING, cases.SUMS)


class GpuFault(Exception):
    """The implementation named in `args` left this process unable to use the GPU."""


def measure(case: Case, package: Path, speed: float, left_out: Mapping[str, str]) -> Row:
    """Measures one case. `speed` is from `timing.copy_speed`; `left_out` says what not to run, and why."""
    try:
        with kernels_only(case.device):
            return _measure(case, *_prepared(case, package), speed, dict(left_out))
    except torch.OutOfMemoryError:
        return Row(case.group, case.name, None, {}, dict.fromkeys(peers.NAMES, "out of memory"))


def our_step(case: Case, package: Path) -> tuple[Step, int]:
    """Returns gemsgen's step, which has run once but is not checked, and the bytes of the case's floor."""
    ops, oracle, named = _prepared(case, package)
    step = steps.with_backward(peers.our_call(ops, oracle.op, named), steps.leaves(case, named))
    return step, steps.floor_bytes(named, timing.as_tuple(step()), oracle.op.mutates)


def all_steps(case: Case, package: Path) -> dict[str, Step]:
    """Returns each implementation's step, none of which has run yet."""
    return _steps(case, *_prepared(case, package))


@cache
def _loaded(package: Path) -> tuple[Any, Mapping[str, manifest.Entry]]:
    return import_ops(package), manifest.read(package).ops


def _prepared(case: Case, package: Path) -> tuple[Any, Oracle, dict[str, Any]]:
    """Returns the package's ops, the oracle of the case's op, and the arguments by name."""
    ops, known = _loaded(package)
    torch.manual_seed(0)
    names = (parameter.name for parameter in known[case.op].parameters)
    return ops, Oracle(known[case.op], known), dict(zip(names, case.make(), strict=False))


def _steps(case: Case, ops: Any, oracle: Oracle, named: dict[str, Any]) -> dict[str, Step]:
    leaves = steps.leaves(case, named)
    calls = peers.implementations(case, ops, oracle, named)
    return {name: steps.with_backward(call, leaves) for name, call in calls.items()}


def _measure(
    case: Case, ops: Any, oracle: Oracle, named: dict[str, Any], speed: float, skipped: dict[str, str]
) -> Row:
    op, references = oracle.op, [_exact(case, oracle, named)]
    before = {name: named[name].clone() for name in op.mutates}
    right, peaks, moved = {}, {}, 0
    for name, step in _steps(case, ops, oracle, named).items():
        if name in skipped:
            continue
        try:
            for key, old in before.items():
                named[key].copy_(old)
            result = timing.as_tuple(step())
            if not any(_is_right(case, result, each, op.random) for each in references):
                if name != "eager":
                    skipped[name] = "wrong result"
                    continue
                # Eager's own roundings can take it far from the wide result. It runs first, so that the
                # others can be like either of the two.
                references.append(tuple(each.detach().clone() for each in result))
            if case.group in (cases.ROWS, cases.INDEXED):
                peaks[name] = timing.peak_memory(step)
            right[name], moved = step, steps.floor_bytes(named, result, op.mutates)
        except Exception as error:
            skipped[name] = f"{type(error).__name__}: {error}".partition("\n")[0]
            if not _gpu_works():
                raise GpuFault(name, skipped[name]) from None
    if case.group == cases.UNTUNED:  # there are many of these, and eager is far behind
        right.pop("eager", None)
    times = timing.in_turns(_TIMERS.get(case.group, timing.gpu_time), right)
    floor = moved / speed if moved and case.group not in _WITHOUT_FLOOR else None
    return Row(case.group, case.name, floor, times, skipped, peaks)


def _is_right(case: Case, result: Any, exact: tuple[torch.Tensor, ...], random: bool) -> bool:
    if not timing.agrees(result, exact, in_distribution=random):
        return False
    return case.group not in (cases.ROWS, cases.WIDTHS) or timing.agrees_in_norm(result, exact)


def _exact(case: Case, oracle: Oracle, named: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
    """Returns the reference results and gradients, with halves widened."""
    wide = {name: widen(v.detach(), torch.float32) if torch.is_tensor(v) else v for name, v in named.items()}
    dtypes = {name: value.dtype for name, value in named.items() if torch.is_tensor(value)}

    def reference() -> tuple[torch.Tensor, ...]:
        if case.eager:
            return timing.as_tuple(case.eager(*wide.values()))
        return oracle.widened(wide, torch.float32, dtypes)[: oracle.op.outputs]

    return tuple(each.detach() for each in steps.with_backward(reference, steps.leaves(case, wide))())


def _gpu_works() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
