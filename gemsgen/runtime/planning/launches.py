"""Turns the `Call` that an op's `bind` function returns into kernel launches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..launch.arguments import Launch, Size
from ..schedules import passes, pointwise, summed
from ..schedules.access import ABSENT
from ..shapes import meta, strides, subdimensions
from ..shapes.meta import Meta
from . import layout, operands, packing, sum_layout
from .call import Call, Load
from .operands import BY_VALUE, Buffer, Output, Place, Shape

Inputs = Mapping[str, Buffer]  # by the names of the body's parameters


class Launches:
    """The launches that compute a call's results, in order, and the temporaries that they need."""

    def __init__(
        self,
        name: str,
        call: Call,
        places: Mapping[str, Place],
        targets: Mapping[int, Buffer],
        addresses: int,
    ) -> None:
        """`places` locates the tensor arguments on the kernel's device, and `targets` the results.

        `addresses` is the length of the call's list of addresses before any temporaries are added.
        """
        self.launches: list[Launch] = []
        self.scratch: list[Meta] = []  # temporaries, allocated for each call; their addresses come last
        self._addresses = addresses
        dtypes = {index: result.dtype for index, result in call.metas().items()}
        targets = dict(targets)

        # Overlapping pieces of a half-precision result are added up in a float32 temporary, so that the sum
        # is rounded once.
        pieces = packing.pieces(call, {index: target.meta for index, target in targets.items()})
        halves = {p.result: targets[p.result] for p in pieces if p.overlaps and p.view.dtype in meta.NARROW}
        for index, half in halves.items():
            targets[index] = self._new_scratch(half.meta.dtype, half.meta.shape, _gapless(half.meta))
            dtypes[index] = targets[index].meta.dtype
            self._pass(f"{name}_clear", passes.zeros, targets[index])
        if halves:
            pieces = packing.pieces(call, {index: target.meta for index, target in targets.items()})

        # Random numbers are indexed as a tensor is, even if their key is passed by value.
        sources = {key: load.source for key, load in call.loads().items() if type(load.source) is Meta}
        sources = {key: source for key, source in sources.items() if source.name in places or source.stream}
        split = subdimensions.Splits([*sources.values(), *(piece.view for piece in pieces)]).applied
        pieces = [piece._replace(view=split(piece.view)) for piece in pieces]
        # The results that the launches do not write in full. These are filled first, with 0 or NaN.
        self.unwritten = [
            index
            for index, target in targets.items()
            if index not in halves and not packing.is_covered(index, target.meta, pieces)
        ]
        call = call._replace(terms=call.terms and split(call.terms._replace(subdimensions=())))
        inputs = {
            key: operands.in_words(Buffer(split(source), places.get(source.name, BY_VALUE)))
            for key, source in sources.items()
        }
        outputs, overlaps = [], []
        for piece in pieces:
            view = piece.view
            buffer = Buffer(view, targets[piece.result].place)
            if piece.overlaps:
                total, buffer = buffer, self._new_scratch(view.dtype, view.shape)
                overlaps.append((total, buffer))
            divisor = packing.term_count(call, view.shape) if call.is_mean else None
            outputs.append(Output(buffer, dtypes[piece.result], (piece.values,), divisor))

        if call.terms is None:
            self._by_shape(name, call, inputs, outputs)
        else:
            self._sums(name, call, inputs, outputs, is_later_pass=False)
        for total, addend in overlaps:
            self._pass(f"{name}_overlap", passes.add, total, total=total, addend=addend)
        for index, half in halves.items():
            self._pass(f"{name}_round", passes.copy, half, source=targets[index])

    def _pass(self, name: str, body: Any, target: Buffer, /, **inputs: Buffer) -> None:
        """Adds a launch of one of the bodies in `schedules/passes.py`."""
        output = Output(target, target.meta.dtype)
        self._pointwise(name, _reading(body, inputs), target.meta.shape, inputs, [output])

    def _by_shape(self, name: str, call: Call, inputs: Inputs, outputs: Sequence[Output]) -> None:
        """Adds pointwise launches. Outputs share one if they broadcast to the largest of them."""
        while outputs:
            largest = max(map(_shape, outputs), key=lambda shape: (math.prod(shape), len(shape)))
            together = [output for output in outputs if strides.broadcasts(_shape(output), largest)]
            self._pointwise(name, call, largest, inputs, together)
            outputs = [output for output in outputs if output not in together]

    def _pointwise(
        self, name: str, call: Call, shape: Shape, inputs: Inputs, outputs: Sequence[Output]
    ) -> None:
        # The launch follows the first buffer's memory order, so that has to be an output of the whole shape.
        outputs = sorted(operands.interleaved(outputs), key=lambda output: _shape(output) != shape)
        tensors = _strided(shape, inputs, outputs)
        chosen = layout.pointwise(shape, tensors, call.votes, long=call.terms is not None)
        schedule = pointwise.tiled if isinstance(chosen.space, pointwise.Tiled) else pointwise.linear
        self._add(name, schedule, _arguments(call, shape, inputs, outputs, chosen.accesses), chosen)

    def _sums(
        self, name: str, call: Call, inputs: Inputs, outputs: Sequence[Output], is_later_pass: bool
    ) -> None:
        """Adds the launches that sum the body's values down to each output's shape, if that is smaller."""
        assert call.terms is not None
        dims = {output: packing.summed_dims(_shape(output), call.terms.shape) for output in outputs}
        whole = [output for output in outputs if not dims[output]]
        pending = [output for output in outputs if dims[output]]
        if whole and not pending:
            self._pointwise(name, call, call.terms.shape, inputs, whole)
        while pending:
            # Sums with no summed dimension in common, such as row sums and column sums, take a launch each.
            common, totals = dims[pending[0]], []
            for output in pending:
                if common & dims[output]:
                    common = common & dims[output]
                    totals.append(output)
            self._summed(name, call, inputs, whole, totals, is_later_pass)
            pending, whole = [output for output in pending if output not in totals], []

    def _summed(
        self,
        name: str,
        call: Call,
        inputs: Inputs,
        whole: Sequence[Output],
        totals: Sequence[Output],
        is_later_pass: bool,
    ) -> None:
        """Adds one launch of `summed`, and a later pass for each of `totals` that gets only partial sums.

        The same launch writes the outputs in `whole`, which need no summing.
        """
        terms = call.terms
        assert terms is not None
        tensors = [
            operands.strided(Buffer(terms, Place(0)), terms.shape),
            *_strided(terms.shape, inputs, whole),
        ]
        # Partial sums are laid out as their output is, but without its gaps.
        dense = [
            total.buffer.meta._replace(strides=_gapless(total.buffer.meta), offset=0) for total in totals
        ]
        dense_tensors = [operands.strided(Buffer(each, Place(0)), terms.shape) for each in dense]
        chosen, sums = sum_layout.summing(
            terms.shape, tensors, dense_tensors, is_later_pass, call.votes, not whole
        )
        targets, unfinished = [], []
        for total, own, each in zip(totals, dense, sums, strict=True):
            accumulator, target = _accumulator(terms.dtype, total.dtype), total
            if each.parts > 1 or not strides.is_dense(own.shape, total.buffer.meta.strides):
                partial_strides = (math.prod(own.shape), *own.strides)
                partial = self._new_scratch(accumulator, (each.parts, *own.shape), partial_strides)
                target = total._replace(buffer=partial, dtype=accumulator)
                unfinished.append((partial, total))
            divisor = ABSENT if total.divisor is None or each.parts > 1 else (Size("i64", total.divisor),)
            operand = operands.output_operand(target, each.access)
            targets.append(
                summed.Total(operand, divisor, operands.triton_dtype(accumulator), each.over_columns)
            )
        arguments = _arguments(call, terms.shape, inputs, whole, chosen.accesses[1:])
        self._add(name, summed.summed, (*arguments, tuple(targets)), chosen)
        for partial, total in unfinished:
            partials = {"source": partial}
            rest = _reading(passes.copy, partials)._replace(terms=partial.meta)
            later = name if is_later_pass else f"{name}_partials"
            self._sums(later, rest, partials, [total._replace(values=((0,),))], is_later_pass=True)

    def _new_scratch(self, dtype: torch.dtype, shape: Shape, order: Shape | None = None) -> Buffer:
        order = strides.dense(shape, reversed(range(len(shape)))) if order is None else order
        self.scratch.append(Meta(meta.compute_dtype(dtype), shape, order, "scratch"))
        return Buffer(self.scratch[-1], Place(self._addresses + len(self.scratch) - 1))

    def _add(self, name: str, schedule: Any, arguments: tuple[Any, ...], chosen: layout.Layout) -> None:
        arguments = (*arguments, chosen.space)
        self.launches.append(
            Launch(f"{name}_{schedule.__name__}", schedule, arguments, chosen.warps, chosen.programs)
        )


def _reading(body: Any, inputs: Inputs) -> Call:
    """A `Call` for a body that takes just these tensors."""
    return Call(body, {name: Load(buffer.meta) for name, buffer in inputs.items()}, [])


def _read_by(shape: Shape, inputs: Inputs) -> dict[str, Buffer]:
    """The inputs that broadcast to a launch's shape. The others cannot affect its outputs."""
    return {key: each for key, each in inputs.items() if strides.broadcasts(each.meta.shape, shape)}


def _strided(shape: Shape, inputs: Inputs, outputs: Sequence[Output]) -> list[layout.Strided]:
    """The tensors of a launch: its outputs, and then the inputs that it reads."""
    buffers = [*(output.buffer for output in outputs), *_read_by(shape, inputs).values()]
    return [operands.strided(buffer, shape) for buffer in buffers]


def _arguments(
    call: Call, shape: Shape, inputs: Inputs, outputs: Sequence[Output], accesses: Sequence[layout.Access]
) -> tuple[Any, ...]:
    """The three arguments that every schedule starts with. `accesses` are in the order of `_strided`."""
    pairs = zip(_read_by(shape, inputs).items(), accesses[len(outputs) :], strict=True)
    read = {key: (buffer, access) for (key, buffer), access in pairs}
    written = tuple(map(operands.output_operand, outputs, accesses))
    return call.body, operands.body_arguments(call, read, inputs), written


def _shape(output: Output) -> Shape:
    return output.buffer.meta.shape


def _accumulator(terms: torch.dtype, result: torch.dtype) -> torch.dtype:
    if not terms.is_floating_point:
        return torch.int64
    return meta.compute_dtype(terms if terms is torch.float64 or not result.is_floating_point else result)


def _gapless(tensor: Meta) -> Shape:
    return strides.dense_like(tensor.shape, tensor.strides)
