"""A step of AdamW over the parameters of GPT-2, beside torch's own optimizers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..package.importing import import_ops, kernels_only
from . import timing
from .cases import OPTIMIZERS
from .results import Overhead, Row

STEPS = 20  # the parameters are compared after this many steps
_WIDTH = 768
_BLOCK = [(_WIDTH,)] * 4 + [
    shape for rows, columns in ((1, 3), (1, 1), (1, 4), (4, 1))
    for shape in ((rows * _WIDTH, columns * _WIDTH), (columns * _WIDTH,))
]  # fmt: skip
GPT2 = [(50257, _WIDTH), (1024, _WIDTH), *_BLOCK * 12, (_WIDTH,), (_WIDTH,)]


def measure(package: Path, speed: float) -> tuple[Row, Overhead]:
    torch.manual_seed(0)
    first = [0.02 * torch.randn(shape, device="cuda") for shape in GPT2]
    grads = [torch.empty_like(tensor) for tensor in first]
    params = {name: [t.clone() for t in first] for name in ("foreach=True", "fused=True", "gemsgen")}
    steps = {
        "foreach=True": _torchs(params["foreach=True"], grads, foreach=True),
        "fused=True": _torchs(params["fused=True"], grads, fused=True),
        "gemsgen": _ours(import_ops(package), params["gemsgen"], grads),
    }
    with kernels_only("cuda"):
        for _ in range(STEPS):
            for grad in grads:
                grad.normal_(std=0.01)
            for step in steps.values():
                step()
        pairs = list(zip(params["gemsgen"], params["fused=True"], strict=True))
        gap = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
        right = all(torch.allclose(ours, theirs, rtol=1.3e-6, atol=1e-7) for ours, theirs in pairs)
        skipped = {} if right else {"gemsgen": "wrong result"}
        timed = {name: step for name, step in steps.items() if name not in skipped}
        times = timing.in_turns(partial(timing.host_time, calls=100), timed)
    floor = 7 * timing.bytes_to_move(first) / speed  # four tensors are read, and three written
    return (
        Row(OPTIMIZERS, f"AdamW, GPT-2's {len(GPT2)} float32 tensors", floor, times, skipped),
        Overhead(f"largest difference from fused=True's parameters after {STEPS} steps", gap, ""),
    )


def _torchs(params: list[torch.Tensor], grads: list[torch.Tensor], **how: Any) -> Callable[[], Any]:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return torch.optim.AdamW(params, **how).step


def _ours(ops: Any, params: list[torch.Tensor], grads: list[torch.Tensor]) -> Callable[[], Any]:
    means, squares = ([torch.zeros_like(param) for param in params] for _ in range(2))
    count = itertools.count(1)
    return lambda: ops.adamw_foreach(params, grads, means, squares, next(count))
