"""The bodies of the runtime's own launches, which finish sums and overlapping gradients."""

from __future__ import annotations

from ..lang import tl, triton
from .access import At, Operand, load


@triton.jit
def copy(at: At, source: Operand) -> tl.tensor:
    return load(source, at)


@triton.jit
def copy_four(at: At, first: Operand, second: Operand, third: Operand, fourth: Operand) -> tl.tuple:
    return load(first, at), load(second, at), load(third, at), load(fourth, at)


@triton.jit
def combine(at: At, total: Operand, addend: Operand, PAIR: tl.constexpr) -> tl.tensor:
    return PAIR(load(total, at), load(addend, at))


@triton.jit
def scale(at: At, source: Operand, factor: Operand) -> tl.tensor:
    return load(source, at) * load(factor, at)
