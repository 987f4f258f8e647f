"""Runs a bound call in eager PyTorch, where no kernel can."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from . import meta
from .call import UNUSED, Call, parameter_names
from .meta import Meta


def run(
    formula: Callable[..., Any],
    call: Call,
    tensors: Mapping[str, torch.Tensor],
    device: torch.device,
) -> list[torch.Tensor]:
    """New tensors with the dtypes, shapes and strides of `call.results`."""

    def argument(name: str) -> Any:
        if name in call.operands:
            return _operand(call.operands[name], tensors)
        if name in call.scalars:
            scalar = call.scalars[name]
            return scalar and const(scalar[0], meta.compute_dtype(scalar[1]))
        constant = call.constants[name]
        return meta.compute_dtype(constant.dtype) if type(constant) is Meta else constant

    values = formula(*map(argument, parameter_names(formula)))
    if call.terms is not None:
        values = values.expand(call.terms.shape).sum()
    values = values if isinstance(values, tuple) else (values,)
    taken = list(tensors.values())
    results = []
    for value, wanted in zip(values, call.results.values(), strict=True):
        result = value.to(device, wanted.dtype)
        if result.shape != wanted.shape:
            result = result.expand(wanted.shape)
        if result.stride() != wanted.strides or result._is_view() or any(result is t for t in taken):
            result = result.new_empty_strided(wanted.shape, wanted.strides).copy_(result)
        taken.append(result)
        results.append(result)
    return results


def const(value: Any, dtype: torch.dtype) -> torch.Tensor:
    """A Python scalar as a 0-dim CPU tensor, which torch accepts beside tensors of any device."""
    return torch.tensor(value, dtype=meta.exact_dtype(value), device="cpu").to(dtype)


def add_scaled(a: torch.Tensor, b: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(a, b, alpha.to(b.device)) if a.is_floating_point() else a + alpha * b


def round_to(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return value.to(dtype).to(meta.compute_dtype(dtype))


def _operand(value: Any, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    if value is UNUSED:
        return None
    if type(value) is not Meta:
        return const(value, meta.exact_dtype(value))
    tensor = tensors[value.name]
    is_view = meta.describe(tensor, value.name) != value
    return tensor.as_strided(value.shape, value.strides) if is_view else tensor
