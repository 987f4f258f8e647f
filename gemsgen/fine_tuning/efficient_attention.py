"""Torch's memory-efficient attention over variable lengths, which unlike flash attention takes float32.

This kernel needs ops of its own here: torch cannot trace its backward pass, and does not give that pass the
window. Each tensor has the shape (1, tokens, heads, size).
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_CAUSAL = 1  # the kernel's number for that mask
_ALIGNMENT = 32  # of the rows of its log-sum-exp


@torch.library.custom_op("gemsgen::efficient_attention", mutates_args=())
def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    result, log_sum_exp, *_ = aten._efficient_attention_forward(
        query,
        key,
        value,
        None,
        bounds,
        bounds,
        longest,
        longest,
        0.0,
        _CAUSAL,
        True,
        scale=scale,
        window_size=window,
    )
    return result, log_sum_exp


@torch.library.custom_op("gemsgen::efficient_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    result: Tensor,
    log_sum_exp: Tensor,
    longest: int,
    window: int | None,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    seed = torch.empty((), dtype=torch.long, device="cpu")  # which only dropout would read
    found: tuple[Tensor, Tensor, Tensor] = aten._efficient_attention_backward(
        *(grad.contiguous(), query, key, value, None, result, bounds, bounds, longest, longest, log_sum_exp),
        *(0.0, seed, seed, _CAUSAL, False),
        scale=scale,
        window_size=window,
    )[:3]
    return found


@forward.register_fake
def _forward_shapes(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, *_: Any) -> Any:
    rows = (bounds.shape[0] - 1, query.shape[2], (longest + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT)
    return query.new_empty(*query.shape[:3], value.shape[3]), query.new_empty(rows, dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Any:
    return tuple(each.new_empty(each.shape) for each in (query, key, value))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.options = inputs[4:]


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None


forward.register_autograd(_gradients, setup_context=_save)
