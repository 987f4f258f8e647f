"""Runs a bound call in eager PyTorch, where no kernel can."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch

from . import meta, strides
from .call import UNUSED, Call, parameter_names
from .meta import Meta


def compute(
    formula: Callable[..., Any], call: Call, tensors: Mapping[str, torch.Tensor], device: torch.device
) -> list[torch.Tensor]:
    """Tensors with the dtypes and shapes of `call.results`, by torch ops that autograd can follow."""

    def argument(name: str) -> Any:
        if name in call.operands:
            return _operand(call.operands[name], tensors)
        if name in call.scalars:
            scalar = call.scalars[name]
            return scalar and const(scalar[0], meta.computed_in(scalar[1]))
        constant = call.constants[name]
        return meta.computed_in(constant) if type(constant) is Meta else constant

    values = formula(*map(argument, parameter_names(formula)))
    named = dict(zip(call.returned or call.results, values, strict=True))
    results = []
    for name, wanted in call.results.items():
        value = named[name].to(device)
        if call.terms is not None and strides.broadcasts(wanted.shape, call.terms.shape):
            value = value.expand(call.terms.shape).sum_to_size(wanted.shape)
        elif call.terms is not None:
            value = value.new_zeros(())
        value = value.to(wanted.dtype)
        results.append(value if value.shape == wanted.shape else value.expand(wanted.shape))
    return results


def as_new(results: Sequence[torch.Tensor], call: Call, inputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The results with the strides of `call.results`, and sharing memory with nothing else."""
    taken = list(inputs)
    new: list[torch.Tensor] = []
    for result, wanted in zip(results, call.results.values(), strict=True):
        if result.stride() != wanted.strides or any(map(partial(_shares_memory, result), taken + new)):
            result = result.new_empty_strided(wanted.shape, wanted.strides).copy_(result)
        new.append(result)
    return new


def _shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def const(value: Any, dtype: torch.dtype) -> torch.Tensor:
    """A Python scalar as a 0-dim CPU tensor, which torch accepts beside tensors of any device."""
    return torch.tensor(value, dtype=meta.exact_dtype(value), device="cpu").to(dtype)


def add_scaled(a: torch.Tensor, b: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(a, b, alpha.to(b.device)) if a.is_floating_point() else a + alpha * b


def over_halves(function: Callable[..., torch.Tensor], x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """function(x) + function(x - 1/2) + function(x - 1) + ..., to `count` terms."""
    return reduce(torch.add, (function(x - step / 2) for step in range(int(count))))


def round_to(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return value.to(dtype).to(meta.compute_dtype(dtype))


def _operand(value: Any, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    if value is UNUSED:
        return None
    if type(value) is not Meta:
        return const(value, meta.exact_dtype(value))
    return reduce(lambda tensor, view: getattr(tensor, view)(), value.views, tensors[value.name])
