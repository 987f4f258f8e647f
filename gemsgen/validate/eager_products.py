"""Where a formula's matrix product rounds, which is part of the error that the validator allows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

FUNCTIONS = (F.linear, torch.matmul)
_LARGEST_SCALE = 2  # of the incoming gradients that the validator draws


class _RoundedGradient(torch.autograd.Function):
    """An op can round a gradient before it is scaled by that of the loss, so that it underflows sooner."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.dtype = dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        return (grads[0] / _LARGEST_SCALE).to(ctx.dtype).to(grads[0].dtype) * _LARGEST_SCALE, None


def in_dtype(dtype: torch.dtype, product: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """The product of widened operands, with its value and all its gradients rounded to `dtype`."""

    def marked(value: Any) -> Any:
        return _RoundedGradient.apply(value, dtype) if torch.is_tensor(value) else value

    result = product(*map(marked, args), **{name: marked(value) for name, value in keywords.items()})
    return marked(result.to(dtype).to(result.dtype))
