"""Measures one case: checks each implementation's result, then times those that are right."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

from .. import manifest
from ..package import import_ops, kernels_only
from ..validate.eager_formula import widen
from ..validate.oracle import Oracle
from . import cases, peers, timing
from .cases import Case
from .results import Row


class GpuFault(Exception):
    """The implementation named in `args` left this process unable to use the GPU."""


def measure(case: Case, package: Path, speed: float, left_out: Mapping[str, str]) -> Row:
    """`speed` is the copy's, and `left_out` says which implementations not to run, and why."""
    known = manifest.read(package).ops
    oracle = Oracle(known[case.op], known)
    torch.manual_seed(0)
    try:
        arguments = case.make()
        if case.eager:
            exact = timing.as_tuple(case.eager(*(widen(value, torch.float32) for value in arguments)))
        else:
            names = (parameter.name for parameter in oracle.op.parameters)
            exact = oracle.widened(dict(zip(names, arguments, strict=True)), torch.float32)
    except torch.OutOfMemoryError:
        return Row(case.group, case.name, None, {}, dict.fromkeys(peers.NAMES, "out of memory"))
    right, skipped, moved = {}, dict(left_out), None
    with kernels_only("cuda"):
        for name, call in peers.implementations(case, import_ops(package), oracle, arguments).items():
            if name in left_out:
                continue
            try:
                result = timing.as_tuple(call())
                if timing.agrees(result, exact):
                    right[name], moved = call, timing.bytes_to_move([*arguments, *result])
                else:
                    skipped[name] = "wrong result"
            except Exception as error:
                skipped[name] = f"{type(error).__name__}: {error}".partition("\n")[0]
                if not _gpu_works():
                    raise GpuFault(name, skipped[name]) from None
        times = timing.in_turns(timing.host_time if case.group == cases.HOST else timing.gpu_time, right)
    has_floor = case.group not in (cases.HOST, cases.SUMS)
    return Row(case.group, case.name, moved / speed if moved and has_floor else None, times, skipped)


def _gpu_works() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
