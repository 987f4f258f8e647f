"""Describes the tensors of a launch, both for `layout.py` and as the arguments of a schedule."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...arithmetic import casts
from ...lang import parameter_names, python_function, tl
from ...launch.arguments import TYPES, Number, Pointer, Size
from ...schedules.access import ABSENT, Operand, Words
from ...schedules.indexing import BOUNDARIES, Lookup
from ...shapes import meta, strides
from ...shapes.meta import Meta
from ...shapes.origins import POSITIONS, Noise
from ...shapes.selection import Picked
from ...shapes.strides import Ints
from ...shapes.unknown import Unknown
from ..call import ADDEND, Call, Load, Scalar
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
    jumps = tuple(stride for each in tensor.selection.picked for _, stride in each.dimension.parts)
    # Random numbers and positions move no bytes, and their alignment is in elements.
    if not tensor.takes_memory:
        return layout.Strided(broadcast, 1, tensor.selection.offset % layout.VECTOR_BYTES, jumps)
    (lanes, lane), itemsize = buffer.word, tensor.dtype.itemsize
    start = buffer.misalignment + (tensor.selection.offset - lane) * itemsize
    return layout.Strided(
        tuple(stride // lanes for stride in broadcast), lanes * itemsize, start % layout.VECTOR_BYTES, jumps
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


def position_operand(buffer: Buffer, access: layout.Access) -> Operand:
    return _operand(buffer, access, buffer.meta.dtype)


def input_operand(call: Call, name: str, buffer: Buffer, access: layout.Access) -> Operand:
    load = call.load(name)
    return _operand(buffer, access, _loaded_as(load), name)._replace(halves=_halves(load))


def body_arguments(*calls: tuple[Call, Mapping[str, Source]]) -> tuple[Any, ...]:
    """The distinct arguments of a body after its first, `at`, and then two items for `access.evaluate`.

    The first item has, for each run of the body, the positions of its arguments, each with that of any
    addend, and the positions of its window's. The second item says whether an index has to be checked, and
    seals the tuple: see `launch/arguments.py`.

    Each call comes with the tensors that it reads. The others cannot affect its outputs, so the body gets a
    zero in their place. Two parameters that read the same elements share an argument, so that Triton merges
    their loads.
    """
    distinct: dict[Any, Any] = {}
    orders: list[Any] = []

    def position(key: Any, argument: Any) -> int:
        distinct[key] = argument
        return list(distinct).index(key)

    def of_input(call: Call, read: Mapping[str, Source], name: str, windows: int = 0) -> int:
        if name not in read:
            return position(parameter_of(name), _argument(call, name, None))
        operand = _argument(call, name, read[name])._replace(windows=windows)
        return position((read[name], call.load(name).conversions, windows), operand)

    def of_addends(call: Call, read: Mapping[str, Source], name: str, windows: int) -> tuple[int, ...]:
        names = [name, name + ADDEND] if name + ADDEND in read else [name]
        return tuple(of_input(call, read, each, windows) for each in names)

    def of_sum(call: Call, name: str, values: tuple[int, ...]) -> int:
        return position((name, values), _argument(call, name, -1)._replace(positions=(values,)))

    def of_length(call: Call, name: str, length: int) -> int:
        return position((name, len(orders)), Size(TYPES[call.inputs[name].dtype], length))

    for call, read in calls:
        first = len(orders) * call.run_length
        for run in call.runs:
            sources = ((name, run.sources.get(name, name)) for name in parameter_names(call.body)[1:])
            order = tuple(
                of_addends(call, read, source, len(run.window))
                if isinstance(source, str)
                else (of_sum(call, name, tuple(first + each for each in source)),)
                for name, source in sources
            )
            window = tuple((of_input(call, read, name), of_length(call, name, n)) for name, n in run.window)
            orders.append((order, window))
    lookups = (own for each in distinct.values() if type(each) is Operand for own in each.lookups)
    return (
        *distinct.values(),
        tuple(orders),
        calls[0][0].checks and any(each.BOUNDARY.CHECKS for each in lookups),
    )


def _argument(call: Call, name: str, read: Source | None) -> Any:
    given = call.inputs[name]
    if isinstance(read, tuple):
        return input_operand(call, name, *read)
    if type(given) is Load or read is not None:
        load = call.load(name)
        number = _number(name, meta.exact_dtype(load.source)) if read is None else 0
        operand = Operand(number, (), 0, False, 1, 1, False, False, triton_dtype(_loaded_as(load)), False)
        return operand._replace(halves=_halves(load)) if read is None else operand._replace(held=read)
    if type(given) is Scalar:
        number = _number(name, given.dtype)
        return Number(f"*{number.type}", name) if type(given.value) is Unknown else number
    if isinstance(given, Meta | torch.dtype):
        return triton_dtype(meta.computed_in(given))
    is_constexpr = "constexpr" in str(python_function(call.body).__annotations__.get(parameter_of(name)))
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
    data: Any = Pointer("*" + type, tensor.name) if storage else Number(type, parameter_of(name))
    data = 0 if tensor.origin is POSITIONS else data
    start, negated = Size("i64", offset - lane) if offset != lane else 0, bool(storage and storage.negated)
    stream = tensor.origin.stream if isinstance(tensor.origin, Noise) else -(tensor.origin is POSITIONS)
    operand = Operand(data, access.strides, start, *access[1:], triton_dtype(dtype), negated, stream)
    operand = operand._replace(
        element=triton_dtype(tensor.dtype), lookups=tuple(map(lookup, tensor.selection.picked))
    )
    if lanes == 1:
        return operand
    bits = 8 * tensor.dtype.itemsize
    word, element = (tl.str_to_ty(f"u{size}", None) for size in (bits * lanes, bits))
    return operand._replace(words=Words(lane, word, element, bits))


def lookup(picked: Picked) -> Lookup:
    (parts, stretch), size = picked.dimension, picked.size
    index = "i32" if sum(n * max(abs(stride), 1) for n, stride in parts) < layout.INT32_LIMIT else "i64"
    sizes = tuple(Size(index, n) for n, _ in parts[:-1])
    steps = tuple(1 if stride == 1 else Size(index, stride) for _, stride in parts)
    return Lookup(
        Size(index, size),
        Size(index, stretch[0]) if stretch else 0,
        sizes,
        steps,
        BOUNDARIES[picked.boundary],
    )


def parameter_of(name: str) -> str:
    """The body's parameter that gets one of a call's inputs. `runs.py` puts prefixes before those names."""
    return name.rpartition(":")[2]


def _number(name: str, dtype: torch.dtype) -> Number:
    return Number(_VALUE_TYPES[meta.compute_dtype(dtype)], parameter_of(name))
