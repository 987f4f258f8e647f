"""The matmuls and convolutions that use each element so few times that the memory decides their time.

A region can hold such a step, as it holds any other reduction.
"""

from __future__ import annotations

import ast
import math

import torch
from torch.fx import Node

from ..runtime.planning.core.few_terms import MOST_TERMS
from . import examples
from .calls import Call

MOST_ROWS = 4  # of a linear's input, as in decoding
# Each further row costs a kernel about a third more, and costs cuBLAS nothing, which only starts later.
MOST_BYTES_OF_FURTHER_ROWS = 2**23


def accepts(node: Node, call: Call) -> bool:
    if call.name not in ("conv1d", "linear") or len(call.args) < 2 or examples.BY_DYNAMO not in node.meta:
        return False
    input, weight = map(examples.of, call.args[:2])
    if call.name == "conv1d":  # each channel has its own taps
        channels, inputs, taps = examples.seen(weight.shape)
        return bool(inputs == 1 and taps <= MOST_TERMS and channels == examples.seen(input.shape[-2]))
    rows = math.prod(input.shape[:-1])  # a symbol could stand for many rows in another call
    is_matrix = weight.ndim == 2 and weight.dtype is not torch.float64 and examples.is_dense(weight, (0, 1))
    is_inference = weight.is_floating_point() and not examples.needs_gradient(node)
    if not (type(rows) is int and rows <= MOST_ROWS and is_matrix and is_inference):
        return False
    return (rows - 1) * examples.byte_count(call.args[1]) <= MOST_BYTES_OF_FURTHER_ROWS


def as_sums(
    result: torch.Tensor, input: ast.expr, weight: ast.expr, bias: ast.expr | None = None
) -> ast.expr:
    """A linear without a matmul. Each row has a sum of its own, and those share the weight's loads."""
    x, w, b = (f"({ast.unparse(each)})" if each else "(None)" for each in (input, weight, bias))
    if (rows := math.prod(result.shape[:-1])) == 1:
        total = f"({x}.float().unsqueeze(-2) * {w}).sum(-1)"
    else:
        sums = ", ".join(f"({x}.flatten(0, -2)[{row}].float() * {w}).sum(-1)" for row in range(rows))
        total = f"torch.stack([{sums}]).unflatten(0, {tuple(result.shape[:-1])})"
    total = total if b == "(None)" else f"({total} + {b})"
    return ast.parse(f"{total}.to({result.dtype})", mode="eval").body
