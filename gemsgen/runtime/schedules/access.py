"""How a kernel reads and writes its operands on the tile that a schedule hands it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..arithmetic import casts, functions as fn
from ..lang import tl, triton
from . import indexing

ABSENT = ()  # stands for None, which Triton 3.6 cannot have in a tuple


class Words(NamedTuple):
    """How an operand's elements lie in the wider words of `planning/core/interleaving.py`."""

    lane: Any  # for an input: which element of each word is the operand's
    word: Any  # the unsigned dtype of a word
    element: Any  # the unsigned dtype of an element
    bits: Any  # the width of an element


class Operand(NamedTuple):
    """A tensor that a kernel reads or writes. The fields after `start` are compile-time constants."""

    data: Any  # a pointer, or the value itself if a call passes a number in the tensor's place
    strides: Any  # one for each of `At.coords`; a stride of 0 or 1 is a compile-time constant
    start: Any  # the offset of a view, or a compile-time 0
    dense: Any  # whether its offsets are simply `At.index`, so that the strides are not needed
    row_align: Any  # the bytes to which each vector along axis 0 of a tile is aligned
    column_align: Any  # the same along axis 1
    evict_first: Any  # it is used once and is too large for the cache, so its lines should be dropped first
    per_vector: Any  # all the elements of a vector along axis 1 are the same, so one load serves the vector
    dtype: Any  # what an input is converted to, or what an output's values are rounded to
    negated: Any  # torch's lazy negation bit
    # If above 0, the operand is that stream of random numbers, and `data` is their key. If below 0, its
    # elements are their own offsets.
    stream: Any = 0
    words: Any = ABSENT  # a `Words` if it is accessed in wider words; its strides then count words
    # For an output: the positions of the body's values that are added up to give an element. There is one
    # such tuple, or one for each lane of a word. An input with such a tuple is a sum of `At.earlier`.
    # (Triton's own tuple class has the attribute `values`, so no field can have that name.)
    positions: Any = ABSENT
    listed: Any = -1  # for `pointwise.listed`: which address in the table row at `At.coords[0]` is its own
    held: Any = -1  # for `rows`: its position in `At.held`, if it is in registers
    halves: Any = ABSENT  # for an input: one dtype or none, which it is rounded to before it becomes `dtype`
    lookups: Any = ABSENT  # a `Lookup` for each dimension along which the body picks its elements
    windows: Any = 0  # for an input: how many masks `At.window` has
    element: Any = ABSENT  # the dtype of the tensor in memory


class At(NamedTuple):
    """The two-dimensional tile of elements that one program works on."""

    index: Any  # each element's place in the order of iteration
    coords: Any  # its coordinates, fastest first; each broadcasts to the tile
    row_mask: Any  # which rows exist
    column_mask: Any  # which columns exist
    held: Any  # for `rows`: the statistics and the inputs that are in registers
    item: Any = 0  # for `pointwise.listed`: the item of the lists that the tile is part of
    vectors: Any = 0  # for `rows`: the tile of the first element of each vector
    # Each run of the body has its own of the last three fields.
    earlier: Any = 0  # the values of the body's earlier runs on the tile
    window: Any = 0  # masks that this run of the body has besides those of the tile
    checks: Any = False  # this run of the body stops the kernel at an index that is out of range


@triton.jit
def load(operand: Operand, at: At, index: tl.tuple = 0) -> tl.tensor:
    """An input's values, in the dtype that `bind` chose for it and in a shape that broadcasts to the tile.

    `index` has a value for each of the operand's lookups. An input that this call lacks gives a zero.
    """
    if isinstance(operand, tl.tensor):  # an earlier arm of the body has read this table
        return operand
    elif len(operand) == 0:
        return tl.full([], 0, tl.float32)
    elif len(operand) == 2:  # an input and its addend
        return load(operand[0], at, index) + load(operand[1], at, index)
    elif operand.held >= 0:
        return at.held[operand.held].to(operand.dtype)
    elif len(operand.positions) > 0:
        return sum_of(at.earlier, operand.positions[0]).to(operand.dtype)
    else:
        jump, inside = looked_up(operand, at, index, at.checks)
        if operand.stream < 0:
            value = tl.full([1, 1], 0, tl.int32) + offsets_of(operand, at) + jump + operand.start
        elif operand.per_vector:
            value = _repeated(_read(operand, at.vectors, jump, inside), at.column_mask.shape[1])
        else:
            value = _read(operand, at, jump, inside) if operand.data.dtype.is_ptr() else operand.data
        if operand.negated:
            value = _negate(value)
        if len(operand.halves) > 0:
            value = casts.cast(value, operand.halves[0])
        if operand.stream < 0 or operand.negated or not operand.data.dtype.is_ptr():  # or `_read` gave zeros
            value = indexing.filled(value, operand.lookups, inside)
        return value.to(operand.dtype)


@triton.jit
def reread(value: tl.tensor, written: Operand, at: At) -> tl.tensor:
    """Loads a value if an earlier launch has written it. Triton then drops the steps that compute it."""
    if len(written) == 0:
        return value
    else:
        return load(written, at).to(value.dtype)


@triton.jit
def compute(
    BODY: tl.constexpr, arguments: tl.tuple, outputs: tl.tuple, at: At, CHECKS: tl.constexpr = True
) -> tl.tuple:
    """Runs an op's body on one tile, stores those of its values that have an output, and returns them all."""
    values = evaluate(BODY, arguments, at)
    store_all(outputs, at, values)
    if CHECKS:
        check(BODY, arguments, at)
    return values


@triton.jit
def check(BODY: tl.constexpr, arguments: tl.tuple, at: At) -> None:
    """Checks the body's indices in a run of its own, as Triton merges no loads across an assertion."""
    if arguments[-1]:
        evaluate(BODY, arguments, at, True)


@triton.jit
def evaluate(BODY: tl.constexpr, arguments: tl.tuple, at: At, CHECKS: tl.constexpr = False) -> tl.tuple:
    """The values of all the body's runs. `body_arguments` in `planning/core/operands.py` lists the runs."""
    values = ()  # type: tl.tuple
    for run in tl.static_range(len(arguments[-2])):
        window = _window(arguments, arguments[-2][run][1], at)
        # An argument that is a pointer is to a number that only the GPU knows.
        returned = BODY(
            At(*at[:-3], values, window, CHECKS),
            *[
                (arguments[i[0]], arguments[i[1]])
                if len(i) == 2
                else tl.load(arguments[i[0]] + at.item)
                if isinstance(arguments[i[0]], tl.tensor) and arguments[i[0]].dtype.is_ptr()
                else arguments[i[0]]
                for i in arguments[-2][run][0]
            ],
        )
        values = values + _within((returned,) if isinstance(returned, tl.tensor) else returned, window)
    return values


@triton.jit
def store_all(outputs: tl.tuple, at: At, values: tl.tuple) -> None:
    for i in tl.static_range(len(outputs)):
        if len(outputs[i].words) > 0:
            _store_words(outputs[i], at, values)
        elif len(outputs[i].lookups) > 0:
            store(
                outputs[i], at, sum_of(values, outputs[i].positions[0]), values[outputs[i].positions[0][0]][1]
            )
        else:
            store(outputs[i], at, sum_of(values, outputs[i].positions[0]))


@triton.jit
def store(operand: Operand, at: At, value: tl.tensor, index: tl.tuple = 0) -> None:
    """Rounds `value` to the result's dtype, and writes it. `index` is as for `load`."""
    _write(operand, at, _as_stored(operand, value), *looked_up(operand, at, index, True))


@triton.jit
def sum_of(values: tl.tuple, positions: tl.tuple) -> tl.tensor:
    total = _plain(values[positions[0]])
    for i in tl.static_range(1, len(positions)):
        total = total + _plain(values[positions[i]])
    return total


@triton.jit
def _plain(value: tl.tuple) -> tl.tensor:
    """One of a body's values, without any index that it is `placed` at."""
    return value if isinstance(value, tl.tensor) else value[0]


@triton.jit
def _window(arguments: tl.tuple, bounds: tl.tuple, at: At) -> tl.tuple:
    """For each pair of arguments in `bounds`, the mask of the positions that are from 0 up to a length."""
    masks = ()  # type: tl.tuple
    for i in tl.static_range(len(bounds)):
        position = load(arguments[bounds[i][0]], at)
        masks = masks + ((position >= 0) & (position < arguments[bounds[i][1]]),)
    return masks


@triton.jit
def _within(values: tl.tuple, window: tl.tuple) -> tl.tuple:
    """The values, with zeros outside the window."""
    for i in tl.static_range(len(window)):
        masked = ()  # type: tl.tuple
        for j in tl.static_range(len(values)):
            if isinstance(values[j], tl.tensor) or len(values[j]) > 0:
                masked = masked + (tl.where(window[i], _plain(values[j]), 0),)
            else:
                masked = masked + (values[j],)
        values = masked
    return values


@triton.jit
def looked_up(operand: Operand, at: At, index: tl.tuple, CHECKS: tl.constexpr) -> tl.tuple:
    """What the indices add to an operand's offsets, and whether each element is inside the tensor."""
    jump, inside = tl.full([], 0, tl.int32), tl.full([], 1, tl.int1)
    if len(operand.lookups) > 0:
        exists = at.row_mask & at.column_mask
        for i in tl.static_range(operand.windows):
            exists = exists & at.window[i]
        jump, inside = indexing.located(operand.lookups, index, exists, CHECKS)
    return jump, inside


@triton.jit
def _read(operand: Operand, at: At, jump: tl.tensor, inside: tl.tensor) -> tl.tensor:
    pointers = _pointers(operand, at, jump)
    if len(pointers.shape) == 0:
        value = tl.load(pointers)
    else:
        mask, other = _mask(operand, pointers, at) & inside, 0.0 if len(operand.lookups) > 0 else None
        value = tl.load(pointers, mask, other, eviction_policy="evict_first" if operand.evict_first else "")
    if len(operand.words) > 0:
        value = (value >> operand.words.lane * operand.words.bits).to(operand.words.element)
        value = value.to(operand.data.dtype.element_ty, bitcast=True)
    return casts.from_memory(value, operand.element)


@triton.jit
def _repeated(value: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Repeats each column of a tile, so that the tile has COLUMNS."""
    wide = tl.broadcast_to(value[:, :, None], [value.shape[0], value.shape[1], COLUMNS // value.shape[1]])
    return tl.reshape(wide, [value.shape[0], COLUMNS])


@triton.jit
def _store_words(operand: Operand, at: At, values: tl.tuple) -> None:
    """Packs one value for each lane into a word, and writes whole words."""
    word = tl.full([], 0, operand.words.word)
    for lane in tl.static_range(len(operand.positions)):
        element = _as_stored(operand, sum_of(values, operand.positions[lane]))
        bits = element.to(operand.words.element, bitcast=True).to(operand.words.word)
        word = word | bits << lane * operand.words.bits
    _write(operand, at, word, *looked_up(operand, at, 0, False))


@triton.jit
def _mask(operand: Operand, pointers: tl.tensor, at: At) -> tl.tensor:
    """The mask in the shape of `pointers`, which has one row or one column if the operand is broadcast."""
    if pointers.shape[1] == 1:
        mask = at.row_mask
    elif pointers.shape[0] == 1:
        mask = at.column_mask
    else:
        mask = at.row_mask & at.column_mask
    for i in tl.static_range(operand.windows):
        if at.window[i].shape[0] <= pointers.shape[0] and at.window[i].shape[1] <= pointers.shape[1]:
            mask = mask & at.window[i]
    # An aligned vector lies in one page of memory, so it can be read whole if a window has any of it.
    BITS: tl.constexpr = pointers.shape[1] * pointers.dtype.element_ty.primitive_bitwidth
    if operand.windows > 0 and pointers.shape[1] > 1 and BITS <= 8 * operand.column_align:
        mask = tl.reduce(mask.to(tl.int32), 1, fn.maximum, keep_dims=True) > 0
    return mask


@triton.jit
def _as_stored(operand: Operand, value: tl.tensor) -> tl.tensor:
    if operand.dtype != operand.element:
        value = casts.cast(value, operand.dtype)
    value = casts.to_memory(value, operand.element)
    return _negate(value) if operand.negated else value


@triton.jit
def _write(operand: Operand, at: At, value: tl.tensor, jump: tl.tensor, inside: tl.tensor) -> None:
    pointers, mask = tl.broadcast(_pointers(operand, at, jump), at.row_mask & at.column_mask & inside)
    tl.store(pointers, value, mask=mask, eviction_policy="evict_first" if operand.evict_first else "")


@triton.jit
def offsets_of(operand: Operand, at: At) -> tl.tensor:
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
def _pointers(operand: Operand, at: At, jump: tl.tensor) -> tl.tensor:
    if operand.listed >= 0:
        first = tl.load(at.coords[0] + operand.listed).to(operand.data.dtype)
    else:
        first = operand.data + operand.start
    if len(operand.words) > 0:
        first = first.to(tl.pointer_type(operand.words.word))
    pointers = first + offsets_of(operand, at)
    if len(operand.lookups) > 0:
        pointers = pointers + jump
    # The planner knows where the vectors are; Triton cannot see that in sizes that arrive at run time.
    SIZE: tl.constexpr = (pointers.dtype.element_ty.primitive_bitwidth + 7) // 8
    # One element is no vector. Saying that it is would hide from Triton which axis is contiguous.
    # Nor is there a vector along an axis along which an index differs.
    if len(pointers.shape) == 2:
        JUMPS: tl.constexpr = len(jump.shape) > 0
        if operand.column_align > SIZE and pointers.shape[1] > 1 and (not JUMPS or jump.shape[1] == 1):
            pointers = tl.multiple_of(pointers, [1, operand.column_align])
            pointers = tl.max_contiguous(pointers, [1, operand.column_align // SIZE])
        elif operand.row_align > SIZE and pointers.shape[0] > 1 and (not JUMPS or jump.shape[0] == 1):
            pointers = tl.multiple_of(pointers, [operand.row_align, 1])
            pointers = tl.max_contiguous(pointers, [operand.row_align // SIZE, 1])
    return pointers


@triton.jit
def _negate(value: tl.tensor) -> tl.tensor:
    if value.dtype.is_floating() and value.dtype.primitive_bitwidth < 32:
        return fn.neg(value.to(tl.float32)).to(value.dtype)
    else:
        return fn.neg(value)


class Unfinished(NamedTuple):
    """What the eager fallback passes for a statistic. Given the terms, `finish` gives what a body loads."""

    finish: Callable[[tuple[Any, ...]], Any]
