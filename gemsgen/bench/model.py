"""`gemsgen bench --model`: a model's training step in eager, under torch.compile and under gemsgen."""

from __future__ import annotations

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..capture.user_function import model_and_arguments
from ..errors import GemsgenError
from ..models import backend

STEPS = 9
_BACKENDS: dict[str, Any] = {"eager": None, "compile": "inductor", "gemsgen": backend}
_CACHES = ("GEMSGEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class Measured:
    first_step: float  # in seconds, with empty caches
    step: float  # the median, in seconds
    peak: int  # the most bytes that are allocated, with the model's own
    # For gemsgen: the errors of the loss and of all the gradients together, relative to eager's norms.
    errors: tuple[float, float] | None = None
    is_right: bool = True


def measure(target: str) -> dict[str, Measured]:
    """Gives each implementation a process of its own, so that none finds another's kernels or memory."""
    results = {}
    for name in _BACKENDS:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            results[name] = pool.submit(_in_process, target, name, folder).result()
    return results


def _in_process(target: str, name: str, folder: str) -> Measured:
    os.environ.update({key: os.path.join(folder, key) for key in _CACHES})
    return measured(*model_and_arguments(target), _BACKENDS[name], torch.device("cuda"))


def measured(model: Any, args: Any, keywords: Any, compiler: Any, device: torch.device) -> Measured:
    if not isinstance(model, torch.nn.Module):
        raise GemsgenError("bench --model needs an nn.Module, to take the gradients of its parameters")
    model.to(device)
    args, keywords = tree_map_only(torch.Tensor, lambda each: each.to(device), (args, keywords))
    run = torch.compile(model, backend=compiler) if compiler else model

    def step(function: Callable[..., Any]) -> torch.Tensor:
        model.zero_grad()
        loss = loss_in(function(*args, **keywords))
        loss.backward()
        return loss.detach()

    def timed() -> float:
        start = time.perf_counter()
        step(run).item()  # which waits for the backward pass too
        return time.perf_counter() - start

    first, _ = timed(), timed()
    is_gpu = device.type == "cuda"
    if is_gpu:
        torch.cuda.reset_peak_memory_stats()
    median = statistics.median(timed() for _ in range(STEPS))
    peak = torch.cuda.max_memory_allocated() if is_gpu else 0
    if compiler is not backend:
        return Measured(first, median, peak)
    model.eval()  # an op's dropout draws other numbers than eager's
    ours, eager = (
        [step(each), *(p.grad for p in model.parameters() if p.grad is not None)] for each in (run, model)
    )
    errors = _error(ours[:1], eager[:1]), _error(ours[1:], eager[1:])
    allowed = max(0.01, *(8 * torch.finfo(each.dtype).eps for each in eager))
    return Measured(first, median, peak, errors, all(each <= allowed for each in errors))


def loss_in(output: Any) -> torch.Tensor:
    """A model's `loss`, or else its first scalar, or else the mean square of its first tensor."""
    if isinstance(output, Mapping) and output.get("loss") is not None:
        output = output["loss"]
    trained: list[torch.Tensor] = [
        each for each in tree_leaves(output) if torch.is_tensor(each) and each.requires_grad
    ]
    if not trained:
        raise GemsgenError("the model returns no tensor that needs a gradient, so it has no training step")
    scalars = [each for each in trained if not each.ndim]
    return scalars[0] if scalars else trained[0].float().square().mean()


def _error(got: list[torch.Tensor], wanted: list[torch.Tensor]) -> float:
    pairs = ((a.float() - b.float(), b.float()) for a, b in zip(got, wanted, strict=True))
    difference, size = (
        torch.tensor([[each.norm().item() for each in pair] for pair in pairs]).norm(dim=0).tolist()
    )
    return float(difference / size if size else difference)
