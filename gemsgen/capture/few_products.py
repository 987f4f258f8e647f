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
    return type(rows) is int and rows <= MOST_ROWS and is_matrix and is_inference


def as_sum(dtype: torch.dtype, input: ast.expr, weight: ast.expr, bias: ast.expr | None = None) -> ast.expr:
    """A linear as a formula spells it without a matmul."""
    total = f"(({ast.unparse(input)}).float().unsqueeze(-2) * ({ast.unparse(weight)})).sum(-1)"
    has_bias = bias is not None and ast.unparse(bias) != "None"
    total = f"({total} + ({ast.unparse(bias)}))" if bias and has_bias else total
    return ast.parse(f"{total}.to({dtype})", mode="eval").body
