"""Describes the tensors of a launch: to the planner, and as the arguments of a body."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..lang import tl
from ..launch.arguments import TYPES, Number, Pointer, Size
from ..schedules.access import ABSENT, Operand, Words
from ..shapes import meta, strides
from ..shapes.meta import Meta
from . import interleaving, layout
from .call import UNUSED, Call, parameter_names


class Place(NamedTuple):
    """Where a tensor's data is."""

    position: int  # of its address in the call's list of addresses
    misalignment: int = 0
    negated: bool = False


class Buffer(NamedTuple):
    meta: Meta
    place: Place
    word: interleaving.Word = interleaving.Word()
    mates: tuple[str, ...] = ()  # for an output of whole words: those of the body that fill one


Buffers = dict[str, Buffer]

Shape = tuple[int, ...]

BY_VALUE = Place(-1)


def in_words(buffer: Buffer) -> Buffer:
    return buffer._replace(word=interleaving.of(buffer.meta, buffer.place.misalignment))


def side_by_side(results: Buffers) -> Buffers:
    """Outputs that fill words between them become one, under the first's name."""
    for place in dict.fromkeys(result.place for result in results.values()):
        pieces = {key: result.meta for key, result in results.items() if result.place == place}
        for mates in interleaving.filled(pieces, place.misalignment):
            results = {key: result for key, result in results.items() if key not in mates[1:]}
            results[mates[0]] = in_words(results[mates[0]])._replace(mates=mates)
    return results


def as_view(buffer: Buffer, shape: tuple[int, ...]) -> layout.View:
    tensor = buffer.meta
    steps = strides.expanded(tensor.shape, tensor.strides, shape)
    if tensor.stream:  # it moves no bytes, and its alignment is in elements
        return layout.View(steps, 1, tensor.offset % layout.VECTOR_BYTES)
    (lanes, lane), itemsize = buffer.word, tensor.dtype.itemsize
    start = buffer.place.misalignment + (tensor.offset - lane) * itemsize
    return layout.View(tuple(step // lanes for step in steps), lanes * itemsize, start % layout.VECTOR_BYTES)


def as_operand(key: str, buffer: Buffer, access: layout.Access, dtype: torch.dtype) -> Operand:
    tensor, place, (_, lane), _ = buffer
    type = "i64" if tensor.stream else TYPES[tensor.dtype]
    data = Number(type, key) if place is BY_VALUE else Pointer("*" + type, place.position)
    start = Size("i64", tensor.offset - lane) if tensor.offset != lane else 0
    return Operand(
        data, access.strides, start, *access[1:], triton_dtype(dtype), place.negated, tensor.stream
    )


def as_operands(call: Call, buffers: Buffers, accesses: Sequence[layout.Access]) -> dict[str, Operand]:
    return {
        key: as_operand(key, buffer, access, call.results.get(key, buffer.meta).dtype)._replace(
            words=_words(call, buffer) if buffer.word.lanes > 1 else ABSENT
        )
        for (key, buffer), access in zip(buffers.items(), accesses, strict=True)
    }


def _words(call: Call, buffer: Buffer) -> Words:
    bits = 8 * buffer.meta.dtype.itemsize
    word, element = (tl.str_to_ty(f"u{size}", None) for size in (bits * buffer.word.lanes, bits))
    return Words(tuple(map(call.returned.index, buffer.mates)) or (buffer.word.lane,), word, element, bits)


def body_arguments(call: Call, operands: Mapping[str, Operand], unread: Container[str]) -> tuple[Any, ...]:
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
            data = Size(number.type, 0) if name in unread else number
            return Operand(data, (), 0, False, 1, 1, False, ABSENT, False)
        if name in call.scalars:
            scalar = call.scalars[name]
            return _number(name, meta.computed_in(scalar[1])) if scalar else ABSENT
        if name == "FAST":
            dtypes = [result.dtype for result in call.results.values()]
            return min(8 * d.itemsize for d in dtypes) if all(d in meta.NARROW for d in dtypes) else 0
        constant = call.constants[name]
        if type(constant) is Meta:
            return triton_dtype(meta.computed_in(constant))
        return triton_dtype(constant) if isinstance(constant, torch.dtype) else bool(constant)

    return tuple(argument(name) for name in parameter_names(call.body)[1:])


def _number(name: str, dtype: torch.dtype) -> Number:
    return Number("u64" if dtype is torch.uint64 else TYPES[meta.compute_dtype(dtype)], name)


def triton_dtype(dtype: torch.dtype) -> Any:
    return tl.str_to_ty(TYPES[dtype], None)
