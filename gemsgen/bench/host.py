"""The host's time for a small call in each of its forms, beside eager running the same formula."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..package.importing import import_ops, kernels_only
from . import timing
from .results import Row

GROUP = "host time by the form of a call"
TURNS, CALLS = 7, 300
ROWS, WIDTH, MOST_ROWS = 8, 512, 4001


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    re, im = x.chunk(2, dim=-1)
    return torch.cat((re * cos - im * sin, re * sin + im * cos), dim=-1)


_EAGER = SimpleNamespace(
    add=torch.add,
    add_=Tensor.add_,
    dropout=F.dropout,
    rms_norm=F.rms_norm,
    rotary=_rotary,
    swiglu=lambda gate, up: F.silu(gate) * up,
    bias_gelu=lambda x, bias: F.gelu(x + bias),
)
Form = Callable[[Any, Tensor], Any]  # takes the ops, and a matrix of WIDTH columns


def measure(package: Path) -> list[Row]:
    """`package` has to hold the built-in ops."""
    with kernels_only("cuda"):
        both = {"eager": _EAGER, "gemsgen": import_ops(package)}
        return [_row(name, form, matrices, both) for name, form, matrices in _cases()]


def _cases() -> Iterator[tuple[str, Form, list[Tensor]]]:
    """Each case has a matrix for each call, with a turn that is not timed at the start."""
    whole = torch.randn(MOST_ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)
    y, out, weight = whole[:ROWS].clone(), whole[:ROWS].clone(), whole[0].clone()
    cos, sin = (each.contiguous() for each in y.chunk(2, -1))
    up, bias, alphas = y.clone().requires_grad_(), weight.clone().requires_grad_(), itertools.count(2)
    count = (TURNS + 1) * CALLS
    same = [whole[:ROWS]] * count
    new = [whole[:rows] for rows in random.Random(0).sample(range(2, MOST_ROWS + 1), count)]
    leaves, new_leaves = ([each.detach().requires_grad_() for each in own] for own in (same, new))

    def trained(result: Tensor, *inputs: Tensor) -> Any:
        return torch.autograd.grad(result, inputs, result)

    yield "add", lambda ops, x: ops.add(x, y), same
    yield "add, out=", lambda ops, x: ops.add(x, y, out=out), same
    yield "add in place", lambda ops, x: ops.add_(out, x), same
    yield "add, a new alpha", lambda ops, x: ops.add(x, y, alpha=next(alphas)), same
    yield "dropout", lambda ops, x: ops.dropout(x, 0.1), same
    yield "rms_norm", lambda ops, x: ops.rms_norm(x, (WIDTH,), weight), same
    yield "rms_norm, new rows", lambda ops, x: ops.rms_norm(x, (WIDTH,), weight), new
    yield "bias_gelu, new rows", lambda ops, x: ops.bias_gelu(x, weight), new
    yield "swiglu, trained", lambda ops, x: trained(ops.swiglu(x, up), x, up), leaves
    yield "bias_gelu, trained", lambda ops, x: trained(ops.bias_gelu(x, bias), x, bias), leaves
    yield "rotary, trained", lambda ops, x: trained(ops.rotary(x, cos, sin), x), leaves
    yield "bias_gelu, trained, new rows", lambda ops, x: trained(ops.bias_gelu(x, bias), x, bias), new_leaves


def _row(name: str, form: Form, matrices: Sequence[Tensor], both: dict[str, Any]) -> Row:
    def with_next_matrix(ops: Any) -> Callable[[], Any]:
        rest = iter(matrices)
        return lambda: form(ops, next(rest))

    calls, timer = (
        {key: with_next_matrix(ops) for key, ops in both.items()},
        partial(timing.host_time, calls=CALLS),
    )
    timing.in_turns(timer, calls, turns=1)
    return Row(GROUP, name, None, timing.in_turns(timer, calls, TURNS), {})
