"""Runs a bound call in eager PyTorch, where no kernel can."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import torch

from ..arithmetic import philox
from ..shapes import meta, strides, subdimensions, view_steps
from ..shapes.meta import Meta
from . import packing
from .call import UNUSED, Call, parameter_names


def compute(
    formula: Callable[..., Any], call: Call, tensors: Mapping[str, torch.Tensor], device: torch.device
) -> list[torch.Tensor]:
    """Tensors with the dtypes and shapes of `call.results`, by torch ops that autograd can follow."""

    def argument(name: str) -> Any:
        if name in call.operands:
            return _operand(call.operands[name], tensors, device)
        if name in call.scalars:
            scalar = call.scalars[name]
            return scalar and const(scalar[0], meta.computed_in(scalar[1]))
        constant = call.constants[name]
        return meta.computed_in(constant) if type(constant) is Meta else constant

    # Some of torch's GPU ops refuse a 0-dim CPU tensor, so the numbers are made on the GPU too.
    with device if device.type == "cuda" else torch.device("cpu"):
        values = formula(*map(argument, parameter_names(formula)))
    named = dict(zip(call.returned or call.pieces or call.results, values, strict=True))
    pieces: dict[str, list[tuple[Any, torch.Tensor]]] = {name: [] for name in call.results}
    for output, (result, steps) in packing.located(call).items():
        shape, value = view_steps.replayed(call.results[result], steps).shape, named[output].to(device)
        if call.terms is not None and strides.broadcasts(shape, call.terms.shape):
            value = value.expand(call.terms.shape).sum_to_size(shape)
            value = value / packing.count(call, shape) if call.averages else value
        elif call.terms is not None:
            continue
        pieces[result].append((steps, value if value.shape == shape else value.expand(shape)))
    adds = call.terms is not None
    return [_assembled(wanted, pieces[name], adds, device) for name, wanted in call.results.items()]


def _assembled(
    wanted: Meta, pieces: Sequence[tuple[Any, torch.Tensor]], adds: bool, device: torch.device
) -> torch.Tensor:
    if len(pieces) == 1 and all(type(step) is view_steps.Regroup for step in pieces[0][0]):
        value = pieces[0][1].to(wanted.dtype)
        return value.reshape(wanted.shape) if pieces[0][0] else value
    count = math.prod(wanted.shape)
    flat = torch.zeros(count, dtype=meta.compute_dtype(wanted.dtype), device=device)
    places = torch.arange(count, device=device).view(wanted.shape)
    for steps, value in pieces:
        put = flat.index_add if adds else flat.index_copy
        flat = put(0, view_steps.in_torch(places, steps).flatten(), value.flatten().to(flat.dtype))
    return flat.view(wanted.shape).to(wanted.dtype)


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
    """A Python scalar as a 0-dim tensor, on the device that `compute` has made the default."""
    return torch.full((), value, dtype=meta.exact_dtype(value)).to(dtype)


def add_scaled(a: torch.Tensor, b: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
    return torch.addcmul(a, b, alpha) if a.is_floating_point() else a + alpha * b


def over_halves(function: Callable[..., torch.Tensor], x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """function(x) + function(x - 1/2) + function(x - 1) + ..., to `count` terms."""
    return reduce(torch.add, (function(x - step / 2) for step in range(int(count))))


def round_to(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return value.to(dtype).to(meta.compute_dtype(dtype))


def view(value: torch.Tensor, own: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    return value.detach().to(own).view(dtype).to(meta.compute_dtype(dtype))


def ldexp(value: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    """In three steps, as the power of two may be out of range by itself."""
    limit = -3 * math.log2(torch.finfo(value.dtype).tiny)
    exponent = exponent.detach().real.clamp(-limit, limit)
    third = (exponent / 3).trunc()
    return value * torch.exp2(third) * torch.exp2(third) * torch.exp2(exponent - 2 * third)


def _operand(value: Any, tensors: Mapping[str, torch.Tensor], device: torch.device) -> torch.Tensor | None:
    if value is UNUSED:
        return None
    if type(value) is not Meta:
        return const(value, meta.exact_dtype(value))
    if not value.stream:
        return view_steps.in_torch(tensors[value.name].to(device), value.views)
    index = torch.full(value.shape, value.offset, device=device)
    for tail, (length, dimension) in enumerate(
        zip(value.shape[::-1], subdimensions.of(value)[::-1], strict=True)
    ):
        place = torch.arange(length, device=device).view(length, *[1] * tail)
        for size, stride in dimension:
            index, place = index + place % size * stride, place // size
    return philox.uniform_in_torch(tensors[value.name], index, value.stream)
