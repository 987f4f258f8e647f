"""Chooses a schedule and its block shape from the operands' layouts, by rule and with no tuning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..launch.arguments import Size
from ..schedules.pointwise import Divisor, Linear, Tiled
from ..shapes import strides as geometry
from .call import Call

VECTOR_BYTES = 16  # the widest access that a thread can make
SECTOR_BYTES = 32  # the least that a cache fetches
WARP = 32
FEW = 128  # up to this many elements fit one program that has a thread for each
IDLE = 2**16  # up to this many elements, a thread for each vector leaves much of a large GPU idle
THIN = 12  # up to this many rows count as thin, as the three channels of an image do
# Indices are int32 below this. The margin keeps those of a last, partly masked tile from overflowing.
INT32_LIMIT = 2**31 - 2**16


class Strided(NamedTuple):
    """One tensor of a launch, reduced to what the layout rules look at."""

    strides: tuple[
        int, ...
    ]  # for each dimension of the launch; 0 if it is broadcast, and negative if flipped
    itemsize: int
    misalignment: int  # its address modulo VECTOR_BYTES


class Access(NamedTuple):
    """The fields of an `Operand` (see `schedules/access.py`) that follow from the layout."""

    strides: tuple[Any, ...]
    dense: bool
    row_align: int
    column_align: int
    evict_first: bool = False


class Layout(NamedTuple):
    space: Any  # the schedule's last argument: a `Linear`, `Tiled` or `Summed`
    accesses: list[Access]
    warps: int
    programs: int


def pointwise(shape: Sequence[int], tensors: Sequence[Strided], call: Call, long: bool = False) -> Layout:
    """The layout of a kernel that visits each element once, in the memory order of `tensors[0]`.

    `long` says that the body is long, as a backward one is. On a few elements such a kernel spends its time
    fetching its code, so it gets a variant without vectors, whose code is shortest.
    """
    sizes, tensors = merged(shape, tensors)
    if long and math.prod(sizes) <= FEW:
        return _linear(sizes, tensors, FEW // WARP, per_thread=1)
    across = _crossing_dim(sizes, tensors)
    if across is not None:
        return _tiled(sizes, tensors, across)
    if call.is_heavy:
        return _linear(sizes, tensors, 4, per_thread=4 if math.prod(sizes) > IDLE else 1)
    # Each thread should have 32 bytes in flight, and twice that if some accesses are not vectors.
    # If the body votes, its warps wait for each other, and do best in small programs with more in flight.
    warps, least_bytes = (2, 6) if call.votes else (4, 4)
    layout = _linear(sizes, tensors, warps, per_thread=8)
    large = _streamed(sizes, tensors)
    moved = [(t, a) for t, a in zip(tensors, layout.accesses, strict=True) if t in large]
    narrow = any(access.column_align == 1 and tensor.strides[0] for tensor, access in moved)
    element_bytes = sum(tensor.itemsize for tensor in large)
    if narrow or element_bytes < least_bytes:
        return _linear(sizes, tensors, warps, per_thread=16)
    # Functions such as `exp` need the further elements, to overlap their steps.
    if element_bytes >= 8 and call.cost < 2 and not call.votes:
        return _linear(sizes, tensors, warps, per_thread=4)
    return layout


def merged(shape: Sequence[int], tensors: Sequence[Strided]) -> tuple[list[int], list[Strided]]:
    """Orders dimensions fastest first, and merges neighbours that are contiguous in every tensor."""
    dims = [dim for dim in reversed(range(len(shape))) if shape[dim] > 1]
    dims.sort(key=lambda dim: abs(tensors[0].strides[dim]) or math.inf)
    sizes: list[int] = []
    by_dim: list[list[int]] = []
    for dim in dims:
        strides = [tensor.strides[dim] for tensor in tensors]
        if sizes and all(s == last * sizes[-1] for s, last in zip(strides, by_dim[-1], strict=True)):
            sizes[-1] *= shape[dim]
        else:
            sizes.append(shape[dim])
            by_dim.append(strides)
    if not sizes:
        sizes, by_dim = [1], [[1] * len(tensors)]
    return sizes, [t._replace(strides=tuple(s[i] for s in by_dim)) for i, t in enumerate(tensors)]


def _distinct(sizes: Sequence[int], tensor: Strided) -> int:
    """How many different elements of the tensor the launch touches."""
    return math.prod(size for size, stride in zip(sizes, tensor.strides, strict=True) if stride)


def _streamed(sizes: Sequence[int], tensors: Sequence[Strided]) -> list[Strided]:
    """The tensors that are large enough to make the memory traffic. The others stay in the caches."""
    largest = max(_distinct(sizes, tensor) for tensor in tensors)
    return [tensor for tensor in tensors if _distinct(sizes, tensor) * 2 > largest]


def vector_width(sizes: Sequence[int], tensors: Sequence[Strided]) -> int:
    return VECTOR_BYTES // max(tensor.itemsize for tensor in _streamed(sizes, tensors))


def _crossing_dim(sizes: Sequence[int], tensors: Sequence[Strided]) -> int | None:
    """The fastest dimension of a tensor that is transposed relative to `tensors[0]`, or None if none is."""
    if sizes[0] < WARP:  # then the consecutive elements of one warp already span the next dimension
        return None
    # Small tensors count too: fetching a whole sector for each element is slow even from the L2 cache.
    for tensor in sorted(tensors, key=lambda tensor: -_distinct(sizes, tensor)):
        stride, dim = min((abs(s) or math.inf, dim) for dim, s in enumerate(tensor.strides))
        if stride < abs(tensor.strides[0]) and stride * tensor.itemsize < SECTOR_BYTES:
            return dim
    return None


def index_type(sizes: Sequence[int], tensors: Sequence[Strided]) -> str:
    reach = (sum(abs(s) * (n - 1) for s, n in zip(t.strides, sizes, strict=True)) for t in tensors)
    return "i32" if max([math.prod(sizes), *reach]) < INT32_LIMIT else "i64"


def alignment(tensor: Strided, dim: int, width: int, head: int = 0) -> int:
    """The bytes to which each vector of `width` elements along `dim` is aligned, or 1 if they are not.

    The first vector starts after `head` elements. Elements that run backwards make no vectors.
    """
    wanted = min(VECTOR_BYTES, width * tensor.itemsize)
    others = [stride for other, stride in enumerate(tensor.strides) if other != dim]
    starts = [tensor.misalignment + head * tensor.itemsize, *(s * tensor.itemsize for s in others)]
    return wanted if tensor.strides[dim] == 1 and not any(s % wanted for s in starts) else 1


def stride_slots(tensor: Strided, index: str) -> tuple[Any, ...]:
    """The strides as kernel arguments: 0 and 1 are compile-time constants, and others come at run time."""
    return tuple(stride if stride in (0, 1) else Size(index, stride) for stride in tensor.strides)


def divisor(size: int, index: str) -> Divisor:
    """The constants with which a kernel divides an int32 index by `size` with a multiply and a shift."""
    if index == "i64":
        return Divisor(Size(index, size), 0, 0)
    bits = (size - 1).bit_length()
    multiplier = (1 << (31 + bits)) // size + 1
    return Divisor(Size(index, size), Size("u32", multiplier), Size("u32", bits - 1))


def _head(sizes: Sequence[int], tensors: Sequence[Strided], width: int) -> int:
    """How many leading elements to set aside so that the most bytes move in aligned vectors."""
    if len(sizes) > 1 or sizes[0] < 2 * width:
        return 0

    def wide_bytes(head: int) -> int:
        return sum(tensor.itemsize for tensor in tensors if alignment(tensor, 0, width, head) > 1)

    return max(range(width), key=wide_bytes) if any(t.misalignment for t in tensors) else 0


def _linear(sizes: list[int], tensors: list[Strided], warps: int, per_thread: int) -> Layout:
    count, index = math.prod(sizes), index_type(sizes, tensors)
    in_order = geometry.dense(sizes, range(len(sizes)))
    width = vector_width(sizes, tensors) if per_thread > 1 else 1
    head = _head(sizes, tensors, width)
    whole = len(sizes) == 1 or sizes[0] % width == 0

    def access(tensor: Strided) -> Access:
        if tensor.strides == in_order:
            return Access((), True, 1, alignment(tensor._replace(strides=(1,)), 0, width, head))
        align = alignment(tensor, 0, width, head) if whole else 1
        return Access(stride_slots(tensor, index), False, 1, align)

    accesses = [access(tensor) for tensor in tensors]
    large = _streamed(sizes, tensors)
    if width == 1 or all(a.column_align == 1 for t, a in zip(tensors, accesses, strict=True) if t in large):
        accesses = [each._replace(column_align=1) for each in accesses]
        width, head, whole = 1, 0, True
    vectors = (count - head) // width
    rows = WARP * warps * max(1, per_thread // width)
    space = Linear(
        count=Size(index, count),
        head=Size(index, head),
        vectors=Size(index, vectors),
        divisors=tuple(divisor(size, index) for size in sizes[:-1]),
        ROWS=rows,
        WIDTH=width,
        WHOLE=whole,
        EDGES=width > 1 and (len(sizes) == 1 or not whole),
    )
    return Layout(space, accesses, warps, max(1, -(-vectors // rows)))


def _tiled(sizes: list[int], tensors: list[Strided], across: int) -> Layout:
    dims = [0, across, *(dim for dim in range(1, len(sizes)) if dim != across)]
    sizes = [sizes[dim] for dim in dims]
    tensors = [tensor._replace(strides=tuple(tensor.strides[dim] for dim in dims)) for tensor in tensors]
    index = index_type(sizes, tensors)
    width = vector_width(sizes, tensors)
    # Using one vector width for both axes keeps the number of compiled variants small.
    unit = width if sizes[1] > THIN and sizes[0] % width == sizes[1] % width == 0 else 1
    rows, columns, warps = _tile_shape(sizes[1], unit)
    accesses = [
        Access(stride_slots(tensor, index), False, alignment(tensor, 1, unit), alignment(tensor, 0, unit))
        for tensor in tensors
    ]
    column_count, row_count, *batch = (Size(index, size) for size in sizes)
    space = Tiled(column_count, row_count, tuple(batch[:-1]), columns, rows, unit)
    programs = -(-sizes[0] // columns) * -(-sizes[1] // rows) * math.prod(sizes[2:])
    return Layout(space, accesses, warps, programs)


def _tile_shape(rows: int, unit: int) -> tuple[int, int, int]:
    """A tile's rows, columns and warps. It is smaller without vectors, as each address takes registers."""
    if rows <= THIN:
        return 4, 512, 4
    return (64, 64, 8) if unit > 1 else (32, 64, 4)
