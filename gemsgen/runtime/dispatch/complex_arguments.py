"""Splits an argument that a formula uses in complex arithmetic, as a kernel can load only real numbers.

Both parts of a complex tensor are views, so nothing is copied, and autograd joins their gradients.
"""

from __future__ import annotations

from typing import Any

import torch


def real(value: Any) -> Any:
    return value.real if isinstance(value, torch.Tensor | complex) else value


def imag(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.imag if value.is_complex() else value.new_zeros(()).expand(value.shape)
    return value.imag if isinstance(value, int | float | complex) else value
