"""Runs a `Call` in eager PyTorch: where no kernel can run, and for derivatives that no kernel gives."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..arithmetic import in_torch
from ..lang import parameter_names
from ..shapes import meta, strides, view_steps
from ..shapes.meta import Meta
from . import packing
from .call import Call, Load, Scalar


def compute(call: Call, tensors: Mapping[str, torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """The call's results, with their dtypes and shapes, by torch ops that autograd can follow."""
    # Some of torch's GPU ops refuse a CPU tensor as an operand, so constants are made on the GPU too.
    with device if device.type == "cuda" else torch.device("cpu"):
        arguments = (_argument(call.inputs[name], tensors, device) for name in parameter_names(call.body)[1:])
        returned = in_torch.body_in_torch(call.body)(None, *arguments)
    values = returned if isinstance(returned, tuple) else (returned,)
    results = call.metas()
    pieces: dict[int, list[tuple[Any, torch.Tensor]]] = {index: [] for index in results}
    for position, index, steps in call.destinations():
        shape, value = view_steps.replayed(results[index], steps).shape, values[position].to(device)
        if call.terms is None:
            pieces[index].append((steps, _expanded(value, shape)))
        elif strides.broadcasts(shape, call.terms.shape):
            total = _expanded(value, call.terms.shape).sum_to_size(shape)
            pieces[index].append((steps, total / packing.term_count(call, shape) if call.is_mean else total))
    adds = call.terms is not None
    return [_assembled(wanted, pieces[index], adds, device) for index, wanted in results.items()]


def as_new(results: Sequence[torch.Tensor], call: Call, inputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Copies any result that has other strides than `call` gives it, or shares memory with another tensor."""
    taken = list(inputs)
    new: list[torch.Tensor] = []
    for result, wanted in zip(results, call.metas().values(), strict=True):
        if result.stride() != wanted.strides or any(map(partial(_shares_memory, result), taken + new)):
            result = result.new_empty_strided(wanted.shape, wanted.strides).copy_(result)
        new.append(result)
    return new


def _argument(given: Any, tensors: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    """What the body gets for one of `Call.inputs`."""
    if type(given) is Scalar:
        return in_torch.const(given.value, given.dtype)
    if type(given) is not Load:
        return meta.computed_in(given) if type(given) is Meta else given
    source = given.source
    if type(source) is not Meta:
        return in_torch.const(source, given.dtype)
    if source.stream:
        return tensors[source.name], source, given.dtype
    viewed = view_steps.in_torch(tensors[source.name].to(device), source.steps)
    return (viewed if viewed.ndim else viewed[None]).to(given.dtype)


def _expanded(value: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if value.shape == shape:
        return value
    return value.expand(shape) if shape else value[0].clone()  # a result should not be a view


def _assembled(
    wanted: Meta, pieces: Sequence[tuple[Any, torch.Tensor]], adds: bool, device: torch.device
) -> torch.Tensor:
    """Builds a result from pairs of view steps and values. `adds` says that the pieces may overlap."""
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


def _shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
