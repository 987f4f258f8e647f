"""Which operands a formula's matrix product takes, and where it rounds, for the error that is allowed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode

from .roundoff import Roundoff

FUNCTIONS = (F.linear, torch.matmul)


class _RoundedGradient(torch.autograd.Function):
    """Rounds a gradient to `dtype`. An op can do that before it multiplies by the gradient of the loss."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.dtype = dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        mode = _get_current_dispatch_mode()
        scale = mode.gradient_scale() if isinstance(mode, Roundoff) else 1
        return (grads[0] / scale).to(ctx.dtype).to(grads[0].dtype) * scale, None


def has_projections_shapes(
    product: torch.Tensor, input: Any, weight: Any = None, bias: Any = None, other: Any = None
) -> bool:
    """Torch also takes a vector or a batch for the weight, which `matmul` calls `other`, and any bias."""
    matrix = other if weight is None else weight
    return bool(matrix.ndim == 2 and (bias is None or bias.shape == product.shape[-1:]))


def in_dtype(dtype: torch.dtype, product: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """The product of widened operands, with its value and all its gradients rounded to `dtype`."""

    def marked(value: Any) -> Any:
        return _RoundedGradient.apply(value, dtype) if torch.is_tensor(value) else value

    result = product(*map(marked, args), **{name: marked(value) for name, value in keywords.items()})
    return marked(result.to(dtype).to(result.dtype))
