"""The bodies of the runtime's own launches, which finish sums and overlapping gradients."""

from __future__ import annotations

from ..lang import tl, triton
from .access import At, Operand, load


@triton.jit
def copy(at: At, source: Operand) -> tl.tensor:
    return load(source, at)


@triton.jit
def zeros(at: At) -> tl.tensor:
    return tl.full([], 0, tl.float32)


@triton.jit
def combine(at: At, total: Operand, addend: Operand, PAIR: tl.constexpr) -> tl.tensor:
    return PAIR(load(total, at), load(addend, at))


@triton.jit
def scale(at: At, source: Operand, factor: Operand) -> tl.tensor:
    return load(source, at) * load(factor, at)
