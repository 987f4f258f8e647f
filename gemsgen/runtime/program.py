"""Turns a bound call into kernel launches."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from . import layout, meta, schedules, strides, sum_layout, summing
from .access import ABSENT, Operand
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


Buffers = dict[str, Buffer]
Shape = tuple[int, ...]


class Program:
    """The launches that compute a call's results."""

    def __init__(
        self, name: str, call: Call, places: Mapping[str, Place], outputs: Sequence[Buffer], addresses: int
    ) -> None:
        """`places` holds the tensor arguments on the kernel's device; others are passed by value."""
        self.launches: list[Launch] = []
        self.scratch: list[Meta] = []  # to allocate for each call, as the addresses after `addresses`
        self.zeroed: list[int] = []  # the outputs that are sums of nothing, which no kernel writes
        self._addresses = addresses
        inputs = {
            key: Buffer(value, places[value.name])
            for key, value in call.operands.items()
            if type(value) is Meta and value.name in places
        }
        results = dict(zip(call.results, outputs, strict=True))
        if call.terms is not None:
            shape = call.terms.shape
            fed = {
                k: r for k, r in results.items() if 0 not in shape and strides.broadcasts(r.meta.shape, shape)
            }
            self.zeroed = [position for position, key in enumerate(results) if key not in fed]
            self._returning(name, call, call.terms, inputs, fed, later_pass=False)
            return
        largest = max((output.meta.shape for output in outputs), key=lambda s: (math.prod(s), len(s)))
        if 0 not in largest and all(
            0 not in o.meta.shape and strides.broadcasts(o.meta.shape, largest) for o in outputs
        ):
            self._pointwise(name, call, largest, inputs, results)
        else:  # results of unrelated shapes take a launch each
            for key, result in results.items():
                if 0 not in result.meta.shape:
                    self._pointwise(name, call, result.meta.shape, inputs, {key: result})

    def _pointwise(self, name: str, call: Call, shape: Shape, inputs: Buffers, results: Buffers) -> None:
        # The iteration follows the first buffer, which has to be a result of the whole shape.
        buffers = dict(sorted(results.items(), key=lambda item: item[1].meta.shape != shape))
        buffers |= _within(inputs, shape)
        plan = layout.pointwise(shape, [_view(buffer, shape) for buffer in buffers.values()], call.votes)
        operands = _operands(call, buffers, plan.accesses)
        body, arguments = call.body, _arguments(call, operands, unread=inputs)
        if call.terms is not None:
            returned = tuple(operands.get(key, ABSENT) for key in call.returned)
            body, arguments = schedules.stored, (body, arguments, returned)
        entry = schedules.tiled if isinstance(plan.space, schedules.Tiled) else schedules.linear
        self._add(name, entry, (body, arguments, plan.space), plan)

    def _returning(
        self, name: str, call: Call, terms: Meta, inputs: Buffers, results: Buffers, later_pass: bool
    ) -> None:
        """For a body that returns its values, each of which is summed down to its result's shape."""
        lacking = {key: _lacking(result.meta.shape, terms.shape) for key, result in results.items()}
        whole = {key: result for key, result in results.items() if not lacking[key]}
        pending = [key for key in results if lacking[key]]
        if whole and not pending:
            self._pointwise(name, call, terms.shape, inputs, whole)
        while pending:
            # Results that lack no one dimension in common, as a row and a column, take a pass each.
            common, totals = lacking[pending[0]], {}
            for key in pending:
                if common & lacking[key]:
                    common, totals[key] = common & lacking[key], results[key]
            self._summed(name, call, terms, inputs, whole, totals, later_pass)
            pending, whole = [key for key in pending if key not in totals], {}

    def _summed(
        self,
        name: str,
        call: Call,
        terms: Meta,
        inputs: Buffers,
        whole: Buffers,
        totals: Buffers,
        later_pass: bool,
    ) -> None:
        shape, buffers = terms.shape, whole | _within(inputs, terms.shape)
        views = [_view(buffer, shape) for buffer in (Buffer(terms, Place(0)), *buffers.values())]
        plan, sums = sum_layout.summing(
            shape, views, [_view(t, shape) for t in totals.values()], later_pass, call.votes
        )
        operands = _operands(call, buffers, plan.accesses[1:])
        targets, partials = {}, {}
        for (key, total), each in zip(totals.items(), sums, strict=True):
            dtype = call.results[key].dtype
            wide = meta.compute_dtype(dtype)
            if each.parts > 1:
                # The parts lie one after another, each laid out as the result is.
                length = math.prod(total.meta.shape)
                parts = Meta(wide, (each.parts, length), (length, 1), "partial")
                total, dtype = Buffer(parts, Place(self._addresses + len(self.scratch))), wide
                self.scratch.append(parts)
                partials[key] = total
            targets[key] = summing.Total(
                _operand(total, each.access, dtype), _triton_dtype(wide), each.over_columns
            )
        returned = [tuple(found.get(key, ABSENT) for key in call.returned) for found in (operands, targets)]
        arguments = _arguments(call, operands, unread=inputs)
        self._add(name, summing.summed, (call.body, arguments, *returned, plan.space), plan)
        for key, partial in partials.items():
            flat = totals[key].meta._replace(shape=partial.meta.shape[1:], strides=(1,))
            rest = Call(summing.partial_sums, {key: call.results[key]}, {}, {}, {}, partial.meta, (key,))
            result = {key: totals[key]._replace(meta=flat)}
            later = name if later_pass else f"{name}_partials"
            self._returning(later, rest, partial.meta, {"partial": partial}, result, later_pass=True)

    def _add(self, name: str, entry: Any, arguments: tuple[Any, ...], plan: layout.Layout) -> None:
        self.launches.append(Launch(f"{name}_{entry.__name__}", entry, arguments, plan.warps, plan.programs))


def _within(buffers: Buffers, shape: Shape) -> Buffers:
    """The others can have no part in a result of this shape."""
    return {key: each for key, each in buffers.items() if strides.broadcasts(each.meta.shape, shape)}


def _lacking(shape: Shape, of: Shape) -> set[int]:
    padded = (1,) * (len(of) - len(shape)) + shape
    return {dim for dim, size in enumerate(of) if padded[dim] != size}


def _view(buffer: Buffer, shape: tuple[int, ...]) -> layout.View:
    tensor = buffer.meta
    steps = strides.expanded(tensor.shape, tensor.strides, shape)
    return layout.View(steps, tensor.dtype.itemsize, buffer.place.misalignment)


def _operand(buffer: Buffer, access: layout.Access, dtype: torch.dtype) -> Operand:
    pointer = Pointer("*" + TYPES[buffer.meta.dtype], buffer.place.position)
    return Operand(pointer, *access, _triton_dtype(dtype), buffer.place.negated)


def _operands(call: Call, buffers: Buffers, accesses: Sequence[layout.Access]) -> dict[str, Operand]:
    return {
        key: _operand(buffer, access, call.results.get(key, buffer.meta).dtype)
        for (key, buffer), access in zip(buffers.items(), accesses, strict=True)
    }


def _arguments(call: Call, operands: Mapping[str, Operand], unread: Container[str]) -> tuple[Any, ...]:
    """The body's arguments after its first, `at`. An `unread` one that is not in `operands` is 0."""

    def argument(name: str) -> Any:
        if name in operands:
            return operands[name]
        if name in call.results:
            return ABSENT
        if name in call.operands:
            value = call.operands[name]
            if value is UNUSED:
                return ABSENT
            number = _number(name, meta.exact_dtype(value))
            return Operand(Size(number.type, 0) if name in unread else number, (), False, 1, 1, ABSENT, False)
        if name in call.scalars:
            scalar = call.scalars[name]
            return _number(name, meta.computed_in(scalar[1])) if scalar else ABSENT
        if name == "FAST":
            return all(result.dtype in meta.HALVES for result in call.results.values())
        constant = call.constants[name]
        if type(constant) is Meta:
            return _triton_dtype(meta.computed_in(constant))
        return _triton_dtype(constant) if isinstance(constant, torch.dtype) else bool(constant)

    return tuple(argument(name) for name in parameter_names(call.body)[1:])


def _number(name: str, dtype: torch.dtype) -> Number:
    return Number("u64" if dtype is torch.uint64 else TYPES[meta.compute_dtype(dtype)], name)


def _triton_dtype(dtype: torch.dtype) -> Any:
    return tl.str_to_ty(TYPES[dtype], None)
