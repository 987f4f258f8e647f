"""Turns a bound call into kernel launches."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from . import layout, meta, schedules, strides
from .access import Operand
from .call import UNUSED, Call, parameter_names
from .lang import tl
from .meta import Meta
from .variant import TYPES, Launch, Number, Pointer, Size


class Place(NamedTuple):
    """Where a tensor's data is."""

    position: int  # of its address in the call's list of addresses
    misalignment: int = 0
    negated: bool = False


class Buffer(NamedTuple):
    meta: Meta
    place: Place


class Program(NamedTuple):
    launches: list[Launch]
    scratch: list[Meta]  # to allocate for each call; the addresses follow the outputs'


def lower(
    name: str, call: Call, places: Mapping[str, Place], outputs: Sequence[Buffer], scratch_at: int
) -> Program:
    """`places` holds the tensor arguments on the kernel's device; others are passed by value."""
    inputs = {
        key: Buffer(value, places[value.name])
        for key, value in call.operands.items()
        if type(value) is Meta and value.name in places
    }
    if call.terms is not None:
        return _sum(name, call, call.terms, inputs, outputs[0], scratch_at)
    results = dict(zip(call.results, outputs, strict=True))
    largest = max((output.meta.shape for output in outputs), key=lambda s: (math.prod(s), len(s)))
    if all(_broadcasts(output.meta.shape, largest) for output in outputs):
        groups = [results]
    else:  # results of unrelated shapes take a launch each
        groups = [{key: output} for key, output in results.items()]
    launches = (_pointwise(name, call, inputs, group) for group in groups)
    return Program([launch for launch in launches if launch], [])


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    fits = all(n == m or (n == 1 and m) for n, m in zip(shape[::-1], to[::-1], strict=False))
    return fits and len(shape) <= len(to) and (0 in shape) == (0 in to)


def _pointwise(name: str, call: Call, inputs: dict[str, Buffer], results: dict[str, Buffer]) -> Launch | None:
    shape = meta.broadcast_shape([result.meta for result in results.values()])
    if 0 in shape:
        return None
    # The iteration follows the first buffer, which has to be a result of the whole shape.
    buffers = dict(sorted(results.items(), key=lambda item: item[1].meta.shape != shape))
    buffers |= {key: each for key, each in inputs.items() if _broadcasts(each.meta.shape, shape)}
    plan = layout.pointwise(shape, [_view(buffer, shape) for buffer in buffers.values()])
    entry = schedules.tiled if isinstance(plan.space, schedules.Tiled) else schedules.linear
    arguments = (call.body, _arguments(call, buffers, plan, unread=inputs), plan.space)
    return Launch(f"{name}_{entry.__name__}", entry, arguments, plan.warps, plan.programs)


def _sum(
    name: str, call: Call, terms: Meta, inputs: dict[str, Buffer], out: Buffer, scratch_at: int
) -> Program:
    (result,) = call.results.values()
    # A sum of constants reads nothing, but the planner needs an order to go by.
    buffers = inputs or {"": Buffer(terms, Place(0))}
    plan = layout.reduction(terms.shape, [_view(each, terms.shape) for each in buffers.values()])
    arguments = (call.body, _arguments(call, buffers, plan), plan.space)
    in_order = layout.Access((), True, 1, 1)
    if plan.programs == 1:
        target = _operand(out, in_order, result.dtype)
        launch = Launch(f"{name}_summed", schedules.summed, (*arguments, target), plan.warps, plan.programs)
        return Program([launch], [])
    wide = meta.compute_dtype(result.dtype)
    partial = Buffer(Meta(wide, (plan.programs,), (1,), "partial"), Place(scratch_at))
    target = _operand(partial, in_order, wide)
    first = Launch(f"{name}_summed", schedules.summed, (*arguments, target), plan.warps, plan.programs)
    rest = Call(schedules.partial_sums, call.results, {}, {}, {})
    (second,) = _sum(f"{name}_partials", rest, partial.meta, {"partial": partial}, out, scratch_at).launches
    return Program([first, second], [partial.meta])


def _view(buffer: Buffer, shape: tuple[int, ...]) -> layout.View:
    tensor = buffer.meta
    steps = strides.expanded(tensor.shape, tensor.strides, shape)
    return layout.View(steps, tensor.dtype.itemsize, buffer.place.misalignment)


def _operand(buffer: Buffer, access: layout.Access, dtype: torch.dtype) -> Operand:
    pointer = Pointer("*" + TYPES[buffer.meta.dtype], buffer.place.position)
    return Operand(pointer, *access, _triton_dtype(dtype), buffer.place.negated)


def _arguments(
    call: Call, buffers: Mapping[str, Buffer], plan: layout.Layout, unread: Container[str] = ()
) -> tuple[Any, ...]:
    """The body's arguments after its first, `at`. An `unread` operand that is no buffer is 0."""
    accesses = dict(zip(buffers, plan.accesses, strict=True))

    def argument(name: str) -> Any:
        if name in buffers:
            dtype = call.results.get(name, buffers[name].meta).dtype
            return _operand(buffers[name], accesses[name], dtype)
        if name in call.results:
            return None
        if name in call.operands:
            value = call.operands[name]
            if value is UNUSED:
                return None
            number = _number(name, meta.exact_dtype(value))
            return Operand(Size(number.type, 0) if name in unread else number, (), False, 1, 1, None, False)
        if name in call.scalars:
            scalar = call.scalars[name]
            return scalar and _number(name, scalar[1])
        if name == "FAST":
            return all(result.dtype in meta.HALVES for result in call.results.values())
        constant = call.constants[name]
        if type(constant) is Meta:
            return _triton_dtype(meta.compute_dtype(constant.dtype))
        return _triton_dtype(constant) if isinstance(constant, torch.dtype) else bool(constant)

    return tuple(argument(name) for name in parameter_names(call.body)[1:])


def _number(name: str, dtype: torch.dtype) -> Number:
    return Number("u64" if dtype is torch.uint64 else TYPES[meta.compute_dtype(dtype)], name)


def _triton_dtype(dtype: torch.dtype) -> Any:
    return tl.str_to_ty(TYPES[dtype], None)
