"""`gemsgen bench --model`: times a model's training step with each implementation."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..capture.user_function import example_of
from .timing import ROUNDS
from .training import NAMES, Steps, Training, outside_matmuls

_CACHES = ("GEMSGEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_training: Training  # of a child process


class Subject(NamedTuple):
    target: str  # FILE.py:FUNCTION
    autocast: str | None = None
    mode: str | None = None
    batches: int | None = None  # how many of the function's batches to take, if not all


@dataclass(frozen=True)
class Measured:
    first_step: float  # in seconds, with empty caches
    step: float  # the mean over the batches of each batch's median, in seconds
    peak: int  # the most bytes that are allocated, with the model's own
    outside_matmuls: float  # the seconds of a step's kernels that are no matmuls, convolutions or attention
    new_lengths: float | None = None  # the seconds of all the steps that each have a new sequence length
    # For gemsgen: the errors of the loss and of all the gradients together, relative to eager's norms.
    errors: tuple[float, float] | None = None
    is_right: bool = True

    @staticmethod
    def of(first_step: float, turns: Sequence[Steps], kernels: dict[str, float], *more: Any) -> Measured:
        times = [pair for each in turns for pair in each.times]
        medians = (statistics.median(t for i, t in times if i == batch) for batch in dict(times))
        peak = max(each.peak for each in turns)
        return Measured(first_step, statistics.mean(medians), peak, outside_matmuls(kernels), *more)


class Worker:
    """A process for one implementation, so that it finds no other's kernels or memory."""

    def __init__(self, stack: ExitStack, subject: Subject, name: str) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        self.suits = self._pool.submit(_start, subject, name, folder)  # whether it can take the model

    def call(self, method: str) -> Future[Any]:
        """Calls a method of its `Training`."""
        return self._pool.submit(_call, method)

    def kill(self) -> None:
        for process in (self._pool._processes or {}).values():
            process.kill()
            process.join(30)  # while the driver frees its memory, it holds up the other processes


def measure(subject: Subject, new_lengths: bool = False) -> dict[str, Measured]:
    """The processes make their models at the same time. After that only one of them works at a time."""
    with ExitStack() as stack:
        workers = {name: Worker(stack, subject, name) for name in NAMES}
        names = [name for name, each in workers.items() if each.suits.result()]

        def in_turn(method: str, among: list[str] = names) -> dict[str, Any]:
            return {name: workers[name].call(method).result() for name in among}

        if new_lengths:
            in_turn("lengths", ["eager"])  # which raises at once if the model has no sequences
        firsts, _ = in_turn("first_step"), in_turn("warm_up")
        rounds, kernels = [in_turn("steps") for _ in range(ROUNDS)], in_turn("kernel_times")
        lengths = in_turn("new_lengths") if new_lengths else {}
        checks = in_turn("errors", ["gemsgen"])
    return {
        name: Measured.of(
            firsts[name],
            [each[name] for each in rounds],
            kernels[name],
            lengths.get(name),
            *checks.get(name, ()),
        )
        for name in names
    }


def _start(subject: Subject, name: str, folder: str) -> bool:
    global _training
    os.environ.update({key: os.path.join(folder, key) for key in _CACHES})
    example = example_of(subject.target, subject.autocast)
    example = example._replace(batches=example.batches[: subject.batches])
    _training = Training(example, torch.device("cuda"), subject.mode)
    torch.cuda.empty_cache()
    return _training.use(name)


def _call(method: str) -> Any:
    try:
        return getattr(_training, method)()
    finally:
        _training.model.zero_grad()
        torch.cuda.empty_cache()  # for the process whose turn is next
