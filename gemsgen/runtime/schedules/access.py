"""How a kernel reads and writes its operands at the places that a schedule hands it."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..arithmetic import functions as fn, philox
from ..lang import tl, triton

ABSENT = ()  # in place of an argument. Triton 3.6 cannot have None in a tuple.


class Words(NamedTuple):
    """How an operand's elements lie in the wider words of `words.py`. All is compile-time."""

    lanes: Any  # for an input, a tuple of its own; for an output, the body's value for each
    word: Any  # unsigned dtypes
    element: Any
    bits: Any  # of an element


class Operand(NamedTuple):
    """A tensor or scalar argument of a kernel. The fields after `start` are compile-time."""

    data: Any  # a pointer, or the value itself for a Python scalar
    strides: Any  # one for each of `At.coords`; a stride of 0 or 1 is a compile-time constant
    start: Any  # the offset of a view, or a compile-time 0
    dense: Any  # its offset is `At.index`, so the strides are not needed
    row_align: Any  # bytes to which each vector along axis 0 of a tile is aligned
    column_align: Any  # the same along axis 1
    passing: Any  # the cache is to give up its lines before any others
    dtype: Any  # for an output, the op's result dtype; an `out=` tensor's may differ
    negated: Any  # torch's lazy negation bit
    stream: Any = 0  # from 1 up, it stands for random numbers, and `data` is their key
    words: Any = ABSENT  # or else `Words`, and then its strides count those
    listed: Any = -1  # from 0 up, its address is this entry of the table row in `At.coords`


class At(NamedTuple):
    """The two-dimensional tile of elements that one program works on."""

    index: Any  # each element's place in the order of iteration
    coords: Any  # its coordinates, fastest first; each broadcasts to the tile
    row_mask: Any  # which rows exist
    column_mask: Any  # which columns exist


@triton.jit
def load(operand: Operand, at: At) -> tl.tensor:
    """The operand's values, in a shape that broadcasts to the tile."""
    if operand.stream > 0:
        value = _random(operand, at)
    elif not operand.data.dtype.is_ptr():
        value = operand.data
    else:
        pointers = _pointers(operand, at)
        if len(pointers.shape) == 0:
            value = tl.load(pointers)
        else:
            mask = _mask(pointers, at)
            value = tl.load(pointers, mask, eviction_policy="evict_first" if operand.passing else "")
        if len(operand.words) > 0:
            value = (value >> operand.words.lanes[0] * operand.words.bits).to(operand.words.element)
            value = value.to(operand.data.dtype.element_ty, bitcast=True)
        if value.dtype.is_fp8():  # Triton converts these to few other dtypes
            value = value.to(tl.float32)
    if operand.negated:
        value = _negate(value)
    return value


@triton.jit
def store(operand: Operand, at: At, value: tl.tensor) -> None:
    """Rounds `value` to the op's result dtype and writes it, unless the operand is ABSENT."""
    if len(operand) > 0:
        _write(operand, at, _as_stored(operand, value))


@triton.jit
def store_words(operand: Operand, at: At, values: tl.tuple) -> None:
    """Writes those of `values` that the operand's words hold, side by side."""
    word = tl.full([], 0, operand.words.word)
    for i in tl.static_range(len(operand.words.lanes)):
        element = _as_stored(operand, values[operand.words.lanes[i]]).to(operand.words.element, bitcast=True)
        word = word | element.to(operand.words.word) << i * operand.words.bits
    _write(operand, at, word)


@triton.jit
def _mask(pointers: tl.tensor, at: At) -> tl.tensor:
    if pointers.shape[1] == 1:
        return at.row_mask
    elif pointers.shape[0] == 1:
        return at.column_mask
    else:
        return at.row_mask & at.column_mask


@triton.jit
def _as_stored(operand: Operand, value: tl.tensor) -> tl.tensor:
    value = fn.cast(fn.cast(value, operand.dtype), operand.data.dtype.element_ty)
    return _negate(value) if operand.negated else value


@triton.jit
def _write(operand: Operand, at: At, value: tl.tensor) -> None:
    pointers, mask = tl.broadcast(_pointers(operand, at), at.row_mask & at.column_mask)
    tl.store(pointers, value, mask=mask)


@triton.jit
def _offsets(operand: Operand, at: At) -> tl.tensor:
    if operand.dense:
        offsets = at.index
    else:
        offsets = 0
        for dim in tl.static_range(len(operand.strides)):
            if isinstance(operand.strides[dim], tl.tensor):
                offsets = offsets + at.coords[dim] * operand.strides[dim]
            elif operand.strides[dim] == 1:
                offsets = offsets + at.coords[dim]
    return offsets


@triton.jit
def _random(operand: Operand, at: At) -> tl.tensor:
    key = tl.load(operand.data) if operand.data.dtype.is_ptr() else operand.data
    index = tl.full([1, 1], 0, tl.int32) + _offsets(operand, at)
    if isinstance(operand.start, tl.tensor):
        index = index.to(tl.int64) + operand.start
    return philox.uniform(key, index, operand.stream, operand.column_align >= 4 and index.shape[1] >= 4)


@triton.jit
def _pointers(operand: Operand, at: At) -> tl.tensor:
    if operand.listed >= 0:
        first = tl.load(at.coords[0] + operand.listed).to(operand.data.dtype)
    else:
        first = operand.data + operand.start
    if len(operand.words) > 0:
        first = first.to(tl.pointer_type(operand.words.word))
    pointers = first + _offsets(operand, at)
    # The planner knows the alignment; Triton cannot see it in sizes that arrive at run time.
    if len(pointers.shape) == 2:
        if operand.column_align > 1 and pointers.shape[1] > 1:
            pointers = tl.multiple_of(pointers, [1, operand.column_align])
        elif operand.row_align > 1 and pointers.shape[0] > 1:
            pointers = tl.multiple_of(pointers, [operand.row_align, 1])
    return pointers


@triton.jit
def _negate(value: tl.tensor) -> tl.tensor:
    if value.dtype.is_floating() and value.dtype.primitive_bitwidth < 32:
        return fn.neg(value.to(tl.float32)).to(value.dtype)
    else:
        return fn.neg(value)
