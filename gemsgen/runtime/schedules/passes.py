"""The bodies of the runtime's own launches, which finish sums and overlapping gradients."""

from __future__ import annotations

from ..lang import tl, triton
from .access import At, Operand, load


@triton.jit
def zeros(at: At) -> tl.tensor:
    return tl.full([], 0, tl.float32)


@triton.jit
def copy(at: At, source: Operand) -> tl.tensor:
    return load(source, at)


@triton.jit
def add(at: At, total: Operand, addend: Operand) -> tl.tensor:
    return load(total, at) + load(addend, at)
