"""Turns a bound call into kernel launches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..launch.arguments import Launch, Size, sealed
from ..schedules import pointwise, summed
from ..schedules.access import ABSENT, Operand
from ..shapes import meta, strides, subdimensions
from ..shapes.meta import Meta
from . import layout, packing, sum_layout
from .call import Call
from .operands import (
    BY_VALUE,
    Buffer,
    Buffers,
    Place,
    Shape,
    as_operand,
    as_operands,
    as_view,
    body_arguments,
    in_words,
    side_by_side,
    triton_dtype,
)


class Program:
    """The launches that compute a call's results."""

    def __init__(
        self, name: str, call: Call, places: Mapping[str, Place], outputs: Sequence[Buffer], addresses: int
    ) -> None:
        """`places` holds the tensor arguments on the kernel's device; others are passed by value."""
        self.launches: list[Launch] = []
        self.scratch: list[Meta] = []  # to allocate for each call, as the addresses after `addresses`
        self._addresses = addresses
        self._groups: dict[str, tuple[str, ...]] = {}  # outputs that go to the same elements, by the first
        # Random numbers are laid out as a tensor is, wherever their key may be.
        loaded = {
            k: v for k, v in call.operands.items() if type(v) is Meta and (v.name in places or v.stream)
        }
        targets = dict(zip(call.results, outputs, strict=True))
        pieces = packing.pieces(call, {key: target.meta for key, target in targets.items()})
        # Overlapping pieces of a half are added up in float32, so that the sum is rounded once.
        halves = {p.result: targets[p.result] for p in pieces if p.overlaps and p.view.dtype in meta.NARROW}
        for key, half in halves.items():
            targets[key] = self._new_scratch(half.meta.dtype, half.meta.shape, _gapless(half.meta))
            self._pass(f"{name}_clear", pointwise.cleared, targets[key])
            call = call._replace(results=call.results | {key: targets[key].meta})
        if halves:
            pieces = packing.pieces(call, {key: target.meta for key, target in targets.items()})
        split = subdimensions.Splits([*loaded.values(), *(piece.view for piece in pieces)]).applied
        pieces = [piece._replace(view=split(piece.view)) for piece in pieces]
        inputs = {key: in_words(Buffer(split(v), places.get(v.name, BY_VALUE))) for key, v in loaded.items()}
        call = call._replace(terms=call.terms and split(call.terms._replace(runs=())))
        # The results that the kernels do not write in full, which have to be filled first.
        self.unwritten = [
            position
            for position, (key, target) in enumerate(targets.items())
            if key not in halves and not packing.is_covered(key, target.meta, pieces)
        ]
        results, addends = {}, []
        for piece in pieces:
            key = piece.outputs[0]
            results[key] = buffer = Buffer(piece.view, targets[piece.result].place)
            if piece.overlaps:
                results[key] = self._new_scratch(piece.view.dtype, piece.view.shape)
                addends.append((buffer, results[key]))
        if call.pieces is not None:
            owners = {key: call.results[owner] for key, (owner, _) in call.pieces.items() if owner in targets}
            call = call._replace(results=owners)
        self._groups = {piece.outputs[0]: piece.outputs for piece in pieces if piece.outputs[1:]}
        self._counts = {key: packing.count(call, r.meta.shape) for key, r in results.items() if call.averages}
        self._compute(name, call, inputs, results)
        for total, addend in addends:
            self._pass(f"{name}_overlap", pointwise.added, total, addend=addend)
        for key, half in halves.items():
            self._pass(f"{name}_round", pointwise.copied, half, addend=targets[key])

    def _pass(self, name: str, body: Any, total: Buffer, **inputs: Buffer) -> None:
        call = Call(body, {"total": total.meta}, {}, {}, {})
        self._pointwise(name, call, total.meta.shape, inputs, {"total": total})

    def _compute(self, name: str, call: Call, inputs: Buffers, results: Buffers) -> None:
        if call.terms is not None:
            self._returning(name, call, call.terms, inputs, results, later_pass=False)
            return
        shapes = {key: result.meta.shape for key, result in results.items()}
        while shapes:  # results of unrelated shapes take a launch each
            largest = max(shapes.values(), key=lambda shape: (math.prod(shape), len(shape)))
            together = {key: results[key] for key in shapes if strides.broadcasts(shapes[key], largest)}
            self._pointwise(name, call, largest, inputs, together)
            shapes = {key: shape for key, shape in shapes.items() if key not in together}

    def _pointwise(self, name: str, call: Call, shape: Shape, inputs: Buffers, results: Buffers) -> None:
        # The iteration follows the first buffer, which has to be a result of the whole shape.
        results = side_by_side(results) if call.returned else results
        buffers = dict(sorted(results.items(), key=lambda item: item[1].meta.shape != shape))
        buffers |= _within(inputs, shape)
        views = [as_view(buffer, shape) for buffer in buffers.values()]
        plan = layout.pointwise(shape, views, call.votes, long=call.terms is not None)
        operands = as_operands(call, buffers, plan.accesses)
        body, arguments = self._body(call, operands, inputs)
        if call.returned:
            returned = tuple(operands.get(key, ABSENT) for key in call.returned)
            body, arguments = pointwise.stored, (body, arguments, returned)
        entry = pointwise.tiled if isinstance(plan.space, pointwise.Tiled) else pointwise.linear
        self._add(name, entry, (body, arguments, plan.space), plan)

    def _returning(
        self, name: str, call: Call, terms: Meta, inputs: Buffers, results: Buffers, later_pass: bool
    ) -> None:
        """For a body that returns its values, each of which is summed down to its result's shape."""
        lacking = {key: packing.lacking(result.meta.shape, terms.shape) for key, result in results.items()}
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
        views = [as_view(buffer, shape) for buffer in (Buffer(terms, Place(0)), *buffers.values())]
        # Partial sums are laid out as their result is, but without its gaps.
        dense = {
            key: Buffer(total.meta._replace(strides=_gapless(total.meta), offset=0), Place(0))
            for key, total in totals.items()
        }
        plan, sums = sum_layout.summing(
            shape, views, [as_view(each, shape) for each in dense.values()], later_pass, call.votes, not whole
        )
        operands = as_operands(call, buffers, plan.accesses[1:])
        targets, partials = {}, {}
        for (key, total), each in zip(totals.items(), sums, strict=True):
            dtype = call.results[key].dtype
            wide = _accumulator(terms.dtype, dtype)
            if each.parts > 1 or not strides.is_dense(total.meta.shape, total.meta.strides):
                own = dense[key].meta
                steps = (math.prod(own.shape), *own.strides)
                total = partials[key] = self._new_scratch(wide, (each.parts, *own.shape), steps)
                dtype = wide
            count = (Size("i64", self._counts[key]),) if key in self._counts and each.parts == 1 else ABSENT
            operand = as_operand(key, total, each.access, dtype)
            targets[key] = summed.Total(operand, count, triton_dtype(wide), each.over_columns)
        returned = [tuple(found.get(key, ABSENT) for key in call.returned) for found in (operands, targets)]
        self._add(name, summed.summed, (*self._body(call, operands, inputs), *returned, plan.space), plan)
        for key, partial in partials.items():
            rest = Call(summed.partial_sums, {key: call.results[key]}, {}, {}, {}, partial.meta, (key,))
            later = name if later_pass else f"{name}_partials"
            self._returning(later, rest, partial.meta, {"partial": partial}, {key: totals[key]}, True)

    def _body(self, call: Call, operands: Mapping[str, Operand], inputs: Buffers) -> tuple[Any, ...]:
        """What a schedule runs, and its arguments, which are sealed if it returns its values."""
        arguments = body_arguments(call, operands, unread=inputs)
        if not call.returned:
            return call.body, arguments
        if not self._groups or len(call.returned) < 2:
            return call.body, sealed(arguments)
        groups = (self._groups.get(key, (key,)) for key in call.returned)
        positions = tuple(tuple(map(call.returned.index, group)) for group in groups)
        return pointwise.merged, sealed((call.body, sealed(arguments), positions))

    def _new_scratch(self, dtype: torch.dtype, shape: Shape, steps: Shape | None = None) -> Buffer:
        steps = strides.dense(shape, reversed(range(len(shape)))) if steps is None else steps
        self.scratch.append(Meta(meta.compute_dtype(dtype), shape, steps, "scratch"))
        return Buffer(self.scratch[-1], Place(self._addresses + len(self.scratch) - 1))

    def _add(self, name: str, entry: Any, arguments: tuple[Any, ...], plan: layout.Layout) -> None:
        self.launches.append(Launch(f"{name}_{entry.__name__}", entry, arguments, plan.warps, plan.programs))


def _within(buffers: Buffers, shape: Shape) -> Buffers:
    """The others can have no part in a result of this shape."""
    return {key: each for key, each in buffers.items() if strides.broadcasts(each.meta.shape, shape)}


def _accumulator(terms: torch.dtype, result: torch.dtype) -> torch.dtype:
    if not terms.is_floating_point:
        return torch.int64
    return meta.compute_dtype(terms if terms is torch.float64 or not result.is_floating_point else result)


def _gapless(tensor: Meta) -> Shape:
    return strides.dense_like(tensor.shape, tensor.strides)
