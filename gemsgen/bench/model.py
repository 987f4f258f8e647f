"""`gemsgen bench --model`: times a model's training step with each implementation."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from ..capture.user_function import model_and_arguments
from .timing import ROUNDS
from .training import NAMES, Training

_CACHES = ("GEMSGEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_training: Training  # of a child process


@dataclass(frozen=True)
class Measured:
    first_step: float  # in seconds, with empty caches
    step: float  # the median, in seconds
    peak: int  # the most bytes that are allocated, with the model's own
    new_lengths: float | None = None  # the seconds of all the steps that each have a new sequence length
    # For gemsgen: the errors of the loss and of all the gradients together, relative to eager's norms.
    errors: tuple[float, float] | None = None
    is_right: bool = True


def measure(target: str, new_lengths: bool = False) -> dict[str, Measured]:
    """Gives each implementation a process of its own, so that none finds another's kernels or memory.

    The processes make their models at the same time. After that only one of them works at a time.
    """
    with ExitStack() as stack:
        pools, suits = {}, {}
        for name in NAMES:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            pools[name] = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            suits[name] = pools[name].submit(_start, target, name, folder)
        names = [name for name, each in suits.items() if each.result()]

        def in_turn(method: str, among: list[str] = names) -> dict[str, Any]:
            return {name: pools[name].submit(_call, method).result() for name in among}

        if new_lengths:
            in_turn("lengths", ["eager"])  # which raises at once if the model has no sequences
        firsts, rounds = in_turn("first_step"), [in_turn("steps") for _ in range(ROUNDS)]
        lengths = in_turn("new_lengths") if new_lengths else {}
        checks = in_turn("errors", ["gemsgen"])
    return {
        name: Measured(
            firsts[name],
            statistics.median(time for each in rounds for time in each[name].times),
            max(each[name].peak for each in rounds),
            lengths.get(name),
            *checks.get(name, ()),
        )
        for name in names
    }


def _start(target: str, name: str, folder: str) -> bool:
    global _training
    os.environ.update({key: os.path.join(folder, key) for key in _CACHES})
    _training = Training(*model_and_arguments(target), torch.device("cuda"))
    return _training.use(name)


def _call(method: str) -> Any:
    try:
        return getattr(_training, method)()
    finally:
        _training.model.zero_grad()
        torch.cuda.empty_cache()  # for the process whose turn is next
