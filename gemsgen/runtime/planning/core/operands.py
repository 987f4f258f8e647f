"""Describes the tensors of a launch, both for `layout.py` and as the arguments of a schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...arithmetic import casts
from ...lang import parameter_names, python_function, tl
from ...launch.arguments import TYPES, Number, Pointer, Size, sealed
from ...schedules.access import ABSENT, Operand, Words
from ...shapes import meta, strides
from ...shapes.meta import Meta
from ...shapes.origins import POSITIONS, Noise
from ...shapes.strides import Ints
from ...shapes.unknown import Unknown
from ..call import Call, Load, Scalar
from . import interleaving, layout

_VALUE_TYPES = TYPES | {torch.uint64: "u64"}  # no tensor of a launch has that dtype, but a large int does


class Storage(NamedTuple):
    """What a launch has to know of the memory that holds a tensor."""

    misalignment: int = 0  # the address modulo the size of a vector
    negated: bool = False  # torch's lazy negation bit


class Buffer(NamedTuple):
    """A tensor, or a view of one, that a launch reads or writes."""

    meta: Meta
    storage: Storage | None  # None if there is no memory, as for a 0-dim CPU tensor that is passed by value
    word: interleaving.Word = interleaving.Word()

    @property
    def misalignment(self) -> int:
        return self.storage.misalignment if self.storage else 0


class Output(NamedTuple):
    """A buffer that a launch writes."""

    buffer: Buffer
    dtype: torch.dtype  # values are rounded to this, the result's dtype, before any cast for `out=`
    # The positions of the body's values that are added up to give an element. If the buffer is written in
    # whole words, there is one such entry for each lane of a word.
    values: tuple[tuple[int, ...], ...] = ((0,),)


# How a launch reads a tensor: from memory, or from this position in `At.held`.
Source = tuple[Buffer, layout.Access] | int


def in_words(buffer: Buffer) -> Buffer:
    """The buffer, set to be accessed in the wider words of `interleaving.py` if its strides allow that."""
    return buffer._replace(word=interleaving.word_of(buffer.meta, buffer.misalignment))


def interleaved(outputs: Sequence[Output]) -> dict[int, Output]:
    """Joins the outputs that together fill whole words, such as `y[::2]` and `y[1::2]`, into one output.

    Each of the returned outputs has the position of its first part as its key.
    """
    joined = dict(enumerate(outputs))
    for name, misalignment in {each.buffer.meta.name: each.buffer.misalignment for each in outputs}.items():
        views = {i: each.buffer.meta for i, each in enumerate(outputs) if each.buffer.meta.name == name}
        for first, *others in interleaving.filled_words(views, misalignment):
            lanes = tuple(outputs[index].values[0] for index in (first, *others))
            joined = {index: output for index, output in joined.items() if index not in others}
            joined[first] = outputs[first]._replace(buffer=in_words(outputs[first].buffer), values=lanes)
    return joined


def strided(buffer: Buffer, shape: Ints) -> layout.Strided:
    """The buffer as the layout rules see it, in a launch over `shape`."""
    tensor = buffer.meta
    broadcast = strides.expanded(tensor.shape, tensor.strides, shape)
    if (
        not tensor.takes_memory
    ):  # random numbers and positions move no bytes, and their alignment is in elements
        return layout.Strided(broadcast, 1, tensor.selection.offset % layout.VECTOR_BYTES)
    (lanes, lane), itemsize = buffer.word, tensor.dtype.itemsize
    start = buffer.misalignment + (tensor.selection.offset - lane) * itemsize
    return layout.Strided(
        tuple(stride // lanes for stride in broadcast), lanes * itemsize, start % layout.VECTOR_BYTES
    )


def tensors_of(shape: Ints, inputs: Mapping[str, Buffer], outputs: Sequence[Output]) -> list[layout.Strided]:
    """The tensors of a launch over `shape`: the outputs, and then the inputs that the launch reads."""
    buffers = [*(output.buffer for output in outputs), *_read_by(shape, inputs).values()]
    return [strided(buffer, shape) for buffer in buffers]


def first_arguments(
    call: Call,
    shape: Ints,
    inputs: Mapping[str, Buffer],
    outputs: Sequence[Output],
    accesses: Sequence[layout.Access],
) -> tuple[Any, ...]:
    """A schedule's body, its arguments, and the outputs. `accesses` are in the order of `tensors_of`."""
    pairs = zip(_read_by(shape, inputs).items(), accesses[len(outputs) :], strict=True)
    read = {key: (buffer, access) for (key, buffer), access in pairs}
    return call.body, body_arguments((call, read)), tuple(map(output_operand, outputs, accesses))


def _read_by(shape: Ints, inputs: Mapping[str, Buffer]) -> dict[str, Buffer]:
    """The inputs that broadcast to a launch's shape. The others cannot affect the launch's outputs."""
    return {key: each for key, each in inputs.items() if strides.broadcasts(each.meta.shape, shape)}


def output_operand(output: Output, access: layout.Access) -> Operand:
    return _operand(output.buffer, access, output.dtype)._replace(positions=output.values)


def input_operand(call: Call, name: str, buffer: Buffer, access: layout.Access) -> Operand:
    load = call.inputs[name]
    return _operand(buffer, access, _loaded_as(load), name)._replace(halves=_halves(load))


def body_arguments(*runs: tuple[Call, Mapping[str, Source]]) -> tuple[Any, ...]:
    """The distinct arguments of a body after its first, `at`, and then their positions for each run of it.

    A run names the tensors that it reads. The others cannot affect its outputs, so the body gets a zero in
    their place. Two parameters that read the same elements share an argument, so that Triton merges their
    loads.
    """
    distinct: dict[Any, Any] = {}
    orders = []
    for call, read in runs:
        keys = {
            n: (read[n], call.inputs[n].conversions) if n in read else n
            for n in parameter_names(call.body)[1:]
        }
        distinct |= {key: _argument(call, name, read.get(name)) for name, key in keys.items()}
        orders.append(tuple(map(list(distinct).index, keys.values())))
    return sealed((*distinct.values(), tuple(orders)))


def _argument(call: Call, name: str, read: Source | None) -> Any:
    given = call.inputs[name]
    if isinstance(read, tuple):
        return input_operand(call, name, *read)
    if type(given) is Load:
        number = _number(name, meta.exact_dtype(given.source)) if read is None else 0
        operand = Operand(number, (), 0, False, 1, 1, False, False, triton_dtype(_loaded_as(given)), False)
        return operand._replace(halves=_halves(given)) if read is None else operand._replace(held=read)
    if type(given) is Scalar:
        number = _number(name, given.dtype)
        return Number(f"*{number.type}", name) if type(given.value) is Unknown else number
    if isinstance(given, Meta | torch.dtype):
        return triton_dtype(meta.computed_in(given))
    is_constexpr = "constexpr" in str(python_function(call.body).__annotations__.get(name))
    return (given or False) if is_constexpr else ABSENT


def _loaded_as(load: Load) -> torch.dtype:
    """A kernel holds a float8 as a float32, even where `bind` asks for it in its own dtype."""
    return torch.float32 if load.dtype in meta.FLOAT8S else load.dtype


def _halves(load: Load) -> tuple[Any, ...]:
    return tuple(map(triton_dtype, load.conversions[:-1]))


def triton_dtype(dtype: torch.dtype) -> Any:
    return casts.E8M0 if dtype is torch.float8_e8m0fnu else tl.str_to_ty(_VALUE_TYPES[dtype], None)


def _operand(buffer: Buffer, access: layout.Access, dtype: torch.dtype, name: str = "") -> Operand:
    tensor, storage, (lanes, lane) = buffer
    type, offset = TYPES[tensor.dtype] if tensor.takes_memory else "i64", tensor.selection.offset
    data = Pointer("*" + type, tensor.name) if storage else Number(type, name)
    start, negated = Size("i64", offset - lane) if offset != lane else 0, bool(storage and storage.negated)
    stream = tensor.origin.stream if isinstance(tensor.origin, Noise) else -(tensor.origin is POSITIONS)
    operand = Operand(data, access.strides, start, *access[1:], triton_dtype(dtype), negated, stream)
    operand = operand._replace(element=triton_dtype(tensor.dtype))
    if lanes == 1:
        return operand
    bits = 8 * tensor.dtype.itemsize
    word, element = (tl.str_to_ty(f"u{size}", None) for size in (bits * lanes, bits))
    return operand._replace(words=Words(lane, word, element, bits))


def _number(name: str, dtype: torch.dtype) -> Number:
    return Number(_VALUE_TYPES[meta.compute_dtype(dtype)], name)
