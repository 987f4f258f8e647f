"""Chooses between `linear` and `tiled`, and the shape of a tile, by rule and with no tuning."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...launch.arguments import Size
from ...schedules.pointwise import Linear, Tiled
from ...shapes import strides
from ..call import Call
from ..core import layout
from ..core.layout import FEW, WARP, Access, Layout, Strided

SECTOR_BYTES = 32  # the least that a cache fetches
IDLE = 2**16  # up to this many elements, a thread for each vector leaves much of a large GPU idle
THIN = 12  # up to this many rows count as thin, as the three channels of an image do
FEW_RUNS = 9  # registers hold the values of this many runs of a short body


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    row_unit: int = 1  # the elements of a vector along the rows
    column_unit: int = 1


def chosen(shape: Sequence[int], tensors: Sequence[Strided], call: Call, is_long: bool = False) -> Layout:
    """The layout of a kernel that visits each element once, in the memory order of `tensors[0]`.

    `is_long` says that the body is long, as a backward one is. On a few elements such a kernel spends its
    time fetching its code, so it gets a variant without vectors, whose code is shortest.
    """
    sizes, tensors = layout.merged(shape, tensors)
    if is_long and math.prod(sizes) <= FEW:
        return _linear(sizes, tensors, FEW // WARP, per_thread=1)
    across = _crossing_dim(sizes, tensors)
    if across is not None:
        return _tiled(sizes, tensors, across, _across(sizes, tensors, across, len(call.runs) > 2))
    if call.picks:
        from . import picked

        if tile := picked.tile(sizes, tensors, len(call.runs)):
            return _tiled(sizes, tensors, 1, Tile(*tile, column_unit=layout.vector_width(sizes, tensors)))
    if call.is_heavy:
        most = 8 if call.cost < 2 and len(call.runs) <= FEW_RUNS else 4
        return _linear(sizes, tensors, 4, per_thread=most if math.prod(sizes) > IDLE else 1)
    # Each thread should have 32 bytes in flight, and twice that if some accesses are not vectors.
    # If the body votes, its warps wait for each other, and do best in small programs with more in flight.
    warps, least_bytes = (2, 6) if call.votes else (4, 4)
    usual = _linear(sizes, tensors, warps, per_thread=8)
    large = layout.large(sizes, tensors)
    moved = [(t, a) for t, a in zip(tensors, usual.accesses, strict=True) if t in large]
    narrow = any(access.column_align == 1 and tensor.strides[0] for tensor, access in moved)
    element_bytes = sum(tensor.itemsize for tensor in large)
    if narrow or element_bytes < least_bytes:
        return _linear(sizes, tensors, warps, per_thread=16)
    # Functions such as `exp` need the further elements, to overlap their steps.
    if element_bytes >= 8 and call.cost < 2 and not call.votes:
        return _linear(sizes, tensors, warps, per_thread=4)
    return usual


def _crossing_dim(sizes: Sequence[int], tensors: Sequence[Strided]) -> int | None:
    """The fastest dimension of a tensor that is transposed relative to `tensors[0]`, or None if none is."""
    if sizes[0] < WARP:  # then the consecutive elements of one warp already span the next dimension
        return None
    # Small tensors count too: fetching a whole sector for each element is slow even from the L2 cache.
    for tensor in sorted(tensors, key=lambda tensor: -layout.element_count(sizes, tensor)):
        stride, dim = min((abs(s) or math.inf, dim) for dim, s in enumerate(tensor.strides))
        along = abs(tensor.strides[0]) or min(map(abs, tensor.jumps), default=0)  # an index may move along it
        if stride < along and stride * tensor.itemsize < SECTOR_BYTES:
            return dim
    return None


def _head(sizes: Sequence[int], tensors: Sequence[Strided], width: int) -> int:
    """How many leading elements to set aside so that the most bytes move in aligned vectors."""
    if len(sizes) > 1 or sizes[0] < 2 * width:
        return 0

    def wide_bytes(head: int) -> int:
        return sum(tensor.itemsize for tensor in tensors if layout.alignment(tensor, 0, width, head) > 1)

    return max(range(width), key=wide_bytes) if any(t.misalignment for t in tensors) else 0


def _linear(sizes: list[int], tensors: list[Strided], warps: int, per_thread: int) -> Layout:
    count, index = math.prod(sizes), layout.index_type(sizes, tensors)
    in_order = strides.dense(sizes, range(len(sizes)))
    width = layout.vector_width(sizes, tensors) if per_thread > 1 else 1
    # An output with gaps is written far too slowly by vectors that cross those gaps.
    if sizes[1:] and tensors[0].strides != in_order:
        width = layout.unit_of(width, sizes[0])
    head = _head(sizes, tensors, width)
    whole = len(sizes) == 1 or sizes[0] % width == 0

    def access(tensor: Strided) -> Access:
        if tensor.strides == in_order:
            return Access((), True, 1, layout.alignment(tensor._replace(strides=(1,)), 0, width, head))
        align = layout.alignment(tensor, 0, width, head) if whole else 1
        return Access(layout.stride_slots(tensor, index), False, 1, align)

    accesses = [access(tensor) for tensor in tensors]
    large = layout.large(sizes, tensors)
    if width == 1 or all(a.column_align == 1 for t, a in zip(tensors, accesses, strict=True) if t in large):
        accesses = [each._replace(column_align=1) for each in accesses]
        width, head, whole = 1, 0, True
    vectors = (count - head) // width
    rows = WARP * warps * max(1, per_thread // width)
    grid = Linear(
        count=Size(index, count),
        head=Size(index, head),
        vectors=Size(index, vectors),
        divisors=tuple(layout.divisor(size, index) for size in sizes[:-1]),
        ROWS=rows,
        WIDTH=width,
        WHOLE=whole,
        EDGES=width > 1 and (len(sizes) == 1 or not whole),
    )
    return Layout(grid, accesses, warps, max(1, -(-vectors // rows)))


def _across(sizes: Sequence[int], tensors: Sequence[Strided], across: int, has_many_runs: bool) -> Tile:
    """The tile of a transposition. It is smaller without vectors, as each address takes registers."""
    if sizes[across] <= THIN:
        return Tile(4, 512, 4)
    # Using one vector width for both axes keeps the number of compiled variants small.
    width = layout.vector_width(sizes, tensors)
    if width == 1 or sizes[0] % width or sizes[across] % width:
        return Tile(32, 64, 4)
    return Tile(64, 32, 4, width, width) if has_many_runs else Tile(64, 64, 8, width, width)


def _tiled(sizes: list[int], tensors: list[Strided], across: int, tile: Tile) -> Layout:
    dims = [0, across, *(dim for dim in range(1, len(sizes)) if dim != across)]
    sizes = [sizes[dim] for dim in dims]
    tensors = [tensor._replace(strides=tuple(tensor.strides[dim] for dim in dims)) for tensor in tensors]
    index = layout.index_type(sizes, tensors)
    accesses = [
        Access(
            layout.stride_slots(tensor, index),
            False,
            layout.alignment(tensor, 1, tile.row_unit),
            layout.alignment(tensor, 0, tile.column_unit),
        )
        for tensor in tensors
    ]
    columns, rows, *batch = (Size(index, size) for size in sizes)
    grid = Tiled(columns, rows, tuple(batch[:-1]), tile.columns, tile.rows, tile.column_unit, tile.row_unit)
    programs = -(-sizes[0] // tile.columns) * -(-sizes[1] // tile.rows) * math.prod(sizes[2:])
    return Layout(grid, accesses, tile.warps, programs)
