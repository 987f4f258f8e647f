"""Describes the tensors of a launch, both for `layout.py` and as the arguments of a schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..lang import parameter_names, python_function, tl
from ..launch.arguments import TYPES, Number, Pointer, Size, sealed
from ..schedules.access import ABSENT, Operand, Words
from ..shapes import meta, strides
from ..shapes.meta import Meta
from . import interleaving, layout
from .call import Call, Load, Scalar

Shape = tuple[int, ...]


class Place(NamedTuple):
    """Where a tensor's data is."""

    position: int  # of its address in the call's list of addresses
    misalignment: int = 0  # that address modulo the size of a vector
    negated: bool = False  # torch's lazy negation bit


BY_VALUE = Place(-1)  # the place of a 0-dim CPU tensor in a GPU call, which is passed as a number


class Buffer(NamedTuple):
    """A tensor, or a view of one, that a launch reads or writes."""

    meta: Meta
    place: Place
    word: interleaving.Word = interleaving.Word()


class Output(NamedTuple):
    """A buffer that a launch writes."""

    buffer: Buffer
    dtype: torch.dtype  # values are rounded to this, the result's dtype, before any cast for `out=`
    # The positions of the body's values that are added up to give an element. If the buffer is written in
    # whole words, there is one such entry for each lane of a word.
    values: tuple[tuple[int, ...], ...] = ((0,),)


def in_words(buffer: Buffer) -> Buffer:
    """The buffer, set to be accessed in the wider words of `interleaving.py` if its strides allow that."""
    return buffer._replace(word=interleaving.word_of(buffer.meta, buffer.place.misalignment))


def interleaved(outputs: Sequence[Output]) -> list[Output]:
    """Joins the outputs that together fill whole words, such as `y[::2]` and `y[1::2]`, into one output."""
    joined = dict(enumerate(outputs))
    for place in dict.fromkeys(output.buffer.place for output in outputs):
        views = {i: output.buffer.meta for i, output in enumerate(outputs) if output.buffer.place == place}
        for first, *others in interleaving.filled_words(views, place.misalignment):
            lanes = tuple(outputs[index].values[0] for index in (first, *others))
            joined = {index: output for index, output in joined.items() if index not in others}
            joined[first] = outputs[first]._replace(buffer=in_words(outputs[first].buffer), values=lanes)
    return list(joined.values())


def strided(buffer: Buffer, shape: Shape) -> layout.Strided:
    """The buffer as the layout rules see it, in a launch over `shape`."""
    tensor = buffer.meta
    broadcast = strides.expanded(tensor.shape, tensor.strides, shape)
    if tensor.stream:  # random numbers and positions move no bytes, and their alignment is in elements
        return layout.Strided(broadcast, 1, tensor.offset % layout.VECTOR_BYTES)
    (lanes, lane), itemsize = buffer.word, tensor.dtype.itemsize
    start = buffer.place.misalignment + (tensor.offset - lane) * itemsize
    return layout.Strided(
        tuple(stride // lanes for stride in broadcast), lanes * itemsize, start % layout.VECTOR_BYTES
    )


def output_operand(output: Output, access: layout.Access) -> Operand:
    return _operand(output.buffer, access, output.dtype)._replace(positions=output.values)


def input_operand(call: Call, name: str, buffer: Buffer, access: layout.Access) -> Operand:
    return _operand(buffer, access, call.inputs[name].dtype, name)


def body_arguments(
    call: Call, read: Mapping[str, tuple[Buffer, layout.Access]], held: Mapping[str, int] | None = None
) -> tuple[Any, ...]:
    """The body's distinct arguments after its first, `at`, and then the position of each parameter's.

    Two parameters that load the same elements share an argument, so that Triton merges their loads.

    `read` holds the tensors that this launch reads from memory, and `held` the position of each that
    it keeps in registers. Other tensors cannot affect its outputs, so the body gets a zero in their place.
    """

    def argument(name: str) -> Any:
        given = call.inputs[name]
        if name in read:
            return input_operand(call, name, *read[name])
        if type(given) is Load:
            number = _number(name, meta.exact_dtype(given.source))
            operand = Operand(number, (), 0, False, 1, 1, False, triton_dtype(given.dtype), False)
            return operand._replace(held=held[name]) if held and name in held else operand
        if type(given) is Scalar:
            return _number(name, given.dtype)
        if isinstance(given, Meta | torch.dtype):
            return triton_dtype(meta.computed_in(given))
        is_constexpr = name in python_function(call.body).__annotations__
        return (given or False) if is_constexpr else ABSENT

    def identity(name: str) -> Any:
        return (read[name][0], call.inputs[name].dtype) if name in read else name

    names = parameter_names(call.body)[1:]
    distinct = {identity(name): name for name in names}
    order = tuple(list(distinct).index(identity(name)) for name in names)
    return sealed((*map(argument, distinct.values()), order))


def triton_dtype(dtype: torch.dtype) -> Any:
    return tl.str_to_ty(TYPES[dtype], None)


def _operand(buffer: Buffer, access: layout.Access, dtype: torch.dtype, name: str = "") -> Operand:
    tensor, place, (lanes, lane) = buffer
    type = "i64" if tensor.stream else TYPES[tensor.dtype]
    data = Number(type, name) if place is BY_VALUE else Pointer("*" + type, place.position)
    start = Size("i64", tensor.offset - lane) if tensor.offset != lane else 0
    operand = Operand(
        data, access.strides, start, *access[1:], triton_dtype(dtype), place.negated, tensor.stream
    )
    if lanes == 1:
        return operand
    bits = 8 * tensor.dtype.itemsize
    word, element = (tl.str_to_ty(f"u{size}", None) for size in (bits * lanes, bits))
    return operand._replace(words=Words(lane, word, element, bits))


def _number(name: str, dtype: torch.dtype) -> Number:
    return Number("u64" if dtype is torch.uint64 else TYPES[meta.compute_dtype(dtype)], name)
