"""Validates the ops of a package, in several processes if there are many, and sums up."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from ..errors import GemsgenError
from ..limits import deep_stack
from ..package import manifest
from ..package.importing import import_ops, kernels_only
from ..spec.python.frames import PythonSource
from . import advice, reading
from .case import GRADIENT
from .cases import cases
from .judging import outcomes_of
from .oracle import Oracle
from .shrinking import with_small_shapes
from .trial import Outcome


@dataclass(frozen=True)
class Report:
    op: str
    passed: int
    refused: int  # calls that raised as the spec says they must
    not_compared: dict[str, int]  # the reference's reasons for rejecting a call, and how often
    failures: list[Outcome]  # the smallest first
    warnings: list[Outcome]
    gradients: int  # how many of the cases that passed are of gradients
    elements: int  # of the results that passed

    @property
    def cases(self) -> int:
        return (
            self.passed
            + self.refused
            + sum(self.not_compared.values())
            + len(self.failures)
            + len(self.warnings)
        )

    @property
    def ok(self) -> bool:
        return self.elements > 0 and not self.failures

    def lines(self) -> list[str]:
        counts = {
            f"passed ({self.gradients} of gradients)" if self.gradients else "passed": self.passed,
            "with a warning": len(self.warnings),
            "raised as they should": self.refused,
            "not compared": sum(self.not_compared.values()),
            "failed": len(self.failures),
        }
        summary = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
        lines = [f"  {'ok    ' if self.ok else 'FAILED'} {self.op}: {self.cases} cases: {summary}"]
        if self.failures:
            first = self.failures[0]
            lines += [
                f"    smallest failing input: {first.input}",
                f"    {first.detail}",
                f"    case: {first.case}",
            ]
            if first.matches_formula:
                lines.append(
                    "    The kernel matches its formula there, so it is the formula that differs from the"
                    " reference.\n    If that is only rounding, give the spec a `tolerance` or a"
                    " `domain`, or no reference."
                )
            settling = advice.lines([failure.avoided_by for failure in self.failures])
            lines += [f"    to settle this: {line}" for line in settling]
        elif not self.elements:
            lines += [
                "    nothing could be compared: no input that was tried has an answer, and meets `requires`",
                "    to settle this: say what the op takes in its `signature`, `dtypes`, `domain` or `shapes`"
                " (new-op has a flag for each)",
            ]
        if self.warnings:
            lines.append(f"    warning: {self.warnings[0].detail}")
        if self.not_compared and not self.failures:
            reason = max(self.not_compared, key=self.not_compared.__getitem__)
            lines.append(f"    not compared where the reference has no answer, as in {reason[:100]}")
        return lines


def choose_device(name: str | None) -> torch.device:
    """Returns the named device, or by default a GPU if there is one. The CPU means Triton's interpreter."""
    if importlib.util.find_spec("triton") is None:
        raise GemsgenError(
            "triton is not installed, so no kernel can run; a torch for GPUs brings it, and with a CPU build"
            " on Linux you can install gemsgen's extra `triton`, or run `pip install triton`"
        )
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise GemsgenError(f"unknown device {name}: expected cpu, cuda or cuda:N")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise GemsgenError(f"there is no GPU {name}; --device cpu runs the kernels in the interpreter")
    return device


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return "Triton's interpreter on the CPU (no GPU was used)"
    return f"the GPU ({torch.cuda.get_device_name(device)})"


@contextmanager
def comparing(device: torch.device) -> Iterator[None]:
    """Turns off the ops' fallback to eager, and also oneDNN, whose results depend on the CPU's model."""
    with kernels_only(device.type), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


def validate(
    package: Path,
    names: Sequence[str],
    device: torch.device,
    quick: bool = False,
    jobs: int | None = None,
    source: PythonSource | None = None,
) -> Iterator[Report]:
    """A report for each of the named ops, in order. `source` is for an op that was made from a file."""
    # A process takes seconds to start, and on a GPU it holds half a GiB.
    jobs = jobs or (min(os.cpu_count() or 1, 8) if len(names) > 4 and not quick else 1)
    shards = 1 if jobs == 1 else 4
    work = [(name, shard) for name in names for shard in range(shards)]
    run = partial(_run_shard, package, device, quick, source, shards)
    if jobs == 1:
        yield from (_report(name, run((name, 0))) for name in names)
        return
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(jobs, context, initializer=torch.set_num_threads, initargs=(1,))
    try:
        results = pool.map(run, work)
        for name in names:
            yield _report(name, [outcome for _ in range(shards) for outcome in next(results)])
    finally:
        pool.shutdown(cancel_futures=True)


def _run_shard(
    package: Path,
    device: torch.device,
    quick: bool,
    source: PythonSource | None,
    shards: int,
    work: tuple[str, int],
) -> list[Outcome]:
    name, shard = work
    ops = manifest.read(package).ops
    module = import_ops(package)
    with deep_stack():
        oracle = Oracle(with_small_shapes(ops[name], ops), ops)
        every = cases(oracle, quick)
    # A shard takes neighbouring cases, since neighbours share their compiled kernels.
    mine = every[len(every) * shard // shards : len(every) * (shard + 1) // shards]
    with comparing(device), deep_stack():
        return [*outcomes_of(module, oracle, device, mine), *reading.outcomes_of(oracle, mine, source)]


def _report(name: str, outcomes: list[Outcome]) -> Report:
    counts = Counter(outcome.verdict for outcome in outcomes)
    reasons = Counter(o.detail.partition("\n")[0] for o in outcomes if o.verdict == "not compared")
    failures = sorted((o for o in outcomes if o.verdict == "failed"), key=lambda o: o.size or 2**30)
    warnings = [outcome for outcome in outcomes if outcome.verdict == "warned"]
    gradients = sum(o.verdict == "passed" and o.case.endswith(GRADIENT) for o in outcomes)
    elements = sum(outcome.size for outcome in outcomes if outcome.verdict == "passed")
    return Report(
        name, counts["passed"], counts["refused"], dict(reasons), failures, warnings, gradients, elements
    )
