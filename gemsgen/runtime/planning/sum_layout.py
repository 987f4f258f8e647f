"""Lays out a kernel that sums some of its results over the dimensions that they do not have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..launch.arguments import Size
from ..schedules.summed import Summed
from . import layout
from .layout import Access, Layout, Strided

STAGES = 3  # with heavy arithmetic few warps fit, and each has to fetch ahead
FEWEST_TERMS = 32  # in a partial sum, so that they take little memory
LONG = 4096  # columns, for which vectors are worth a separate step for the last few
ENOUGH_PROGRAMS = 4096  # a few waves on the largest GPUs
CACHE_BYTES = 2**26  # about the L2 cache of the largest GPUs


class Sums(NamedTuple):
    """How a kernel writes one summed result."""

    access: Access
    over_columns: bool
    parts: int  # with more than one, it writes that many whole results in a row, for a later pass


def summing(
    shape: Sequence[int],
    tensors: Sequence[Strided],
    totals: Sequence[Strided],
    later_pass: bool,
    votes: bool,
    only_reads: bool,
) -> tuple[Layout, list[Sums]]:
    """`tensors[0]` gives the order. `totals` are dense, and all lack some one dimension of `shape`."""
    sizes, merged = layout.merged(shape, [*tensors, *totals])
    lacking = [dim for dim in range(1, len(sizes)) if not any(v.strides[dim] for v in merged[len(tensors) :])]
    downwards = bool(lacking)
    row_dims = lacking or list(range(1, len(sizes)))
    batch_dims = [dim for dim in range(1, len(sizes)) if dim not in row_dims]
    spare = len(sizes)  # a dimension of size 1, for whichever of the two has none
    dims = [0, *(row_dims or [spare]), *(batch_dims or [spare])]
    sizes = [[*sizes, 1][dim] for dim in dims]
    merged = [tensor._replace(strides=tuple([*tensor.strides, 0][dim] for dim in dims)) for tensor in merged]
    tensors, totals = merged[: len(tensors)], merged[len(tensors) :]
    first_batch = 1 + max(1, len(row_dims))
    columns, rows, batches = sizes[0], math.prod(sizes[1:first_batch]), math.prod(sizes[first_batch:])

    index, width = layout.index_type(sizes, tensors), layout.vector_width(sizes, tensors[1:] or tensors)
    suits = columns * rows * batches > layout.FEW and (
        columns % width == 0 or (not downwards and columns > LONG)
    )
    unit = width if suits and any(layout.alignment(v, 0, width) > 1 for v in tensors[1:]) else 1
    # Inputs too large for the cache pass through it, and leave what is there. Loads ahead cannot do so.
    read_once = [v for v in tensors[1:] if all(s or n == 1 for s, n in zip(v.strides, sizes, strict=True))]
    read = math.prod(sizes) * sum(v.itemsize for v in read_once)
    evict_first = only_reads and read > CACHE_BYTES and unit > 1 and not (later_pass or votes or downwards)
    passed = read_once if evict_first else []
    tile = _tile(rows, columns, batches, unit, downwards, later_pass, votes, evict_first)
    tile_rows, tile_columns, warps = tile
    down, across = -(-rows // tile_rows), -(-columns // tile_columns)
    length = down if downwards else across
    steps = _steps(length, down * across * batches, tile_rows if downwards else tile_columns, later_pass)
    down, across = (-(-down // steps), across) if downwards else (down, -(-across // steps))
    space = Summed(
        columns=Size(index, columns),
        rows=Size(index, rows),
        row_divisors=tuple(layout.divisor(size, index) for size in sizes[1 : first_batch - 1]),
        batch=tuple(Size(index, size) for size in sizes[first_batch:-1]),
        across=Size(index, across),
        down=Size(index, down),
        steps=Size(index, steps),
        COLUMNS=tile_columns,
        ROWS=tile_rows,
        UNIT=unit,
        EDGE=columns % unit > 0,
        STAGES=STAGES if unit > 1 and steps > 1 and not (later_pass or evict_first) else 1,
        DOWNWARDS=downwards,
    )

    if across * down * batches * steps == 1:  # then the time goes to fetching the code, so keep it short
        space = space._replace(across=1, down=1, steps=1)

    def sums(total: Strided) -> Sums:
        """Each coordinate that the result lacks, and that differs between programs, picks a part."""
        length = math.prod(size for size, stride in zip(sizes, total.strides, strict=True) if stride)
        counts = [across, *(1 if downwards else size for size in sizes[1:first_batch]), *sizes[first_batch:]]
        strides, parts = [], 1
        for count, stride in zip([*counts, down if downwards else 1], [*total.strides, 0], strict=True):
            strides.append(stride or (length * parts if count > 1 else 0))
            parts *= 1 if stride else count
        slots = layout.stride_slots(total._replace(strides=tuple(strides)), index)
        return Sums(Access(slots, False, 1, 1), not total.strides[0], parts)

    accesses = [
        Access(layout.stride_slots(v, index), False, 1, layout.alignment(v, 0, unit), v in passed)
        for v in tensors
    ]
    return Layout(space, accesses, warps, across * down * batches), [sums(total) for total in totals]


def _tile(
    rows: int,
    columns: int,
    batches: int,
    unit: int,
    downwards: bool,
    later_pass: bool,
    votes: bool,
    evict_first: bool,
) -> tuple[int, int, int]:
    """Rows, columns and warps."""
    count = rows * columns * batches
    if count <= 4096:  # one program can take it all at once, and then no later pass is needed
        area, warps = (layout.FEW, layout.FEW // layout.WARP) if count <= layout.FEW else (4096, 16)
    elif count <= 2**20 and columns <= 4096 and not (downwards or later_pass):  # the same for each row
        area = min(max(_power_of_two(columns), 512), 4096)
        warps = area // 256
    elif evict_first:
        area, warps = 2048, 8
    elif later_pass:
        area, warps = 4096, 8
    else:
        # Adding up across warps is slow, as is a vote across them, so programs are small and many.
        area, warps = (256, 1) if votes else (512, 2)
        area //= 2 if unit == 4 and not (downwards or votes) else 1  # one vector for each thread
    # A later pass has little to read, and narrow tiles spread it over more programs.
    widest = area if not downwards else 32 if later_pass else 128
    tile_rows = min(area // min(_power_of_two(columns), widest), _power_of_two(rows))
    return tile_rows, area // tile_rows, warps


def _steps(length: int, tiles: int, terms: int, later_pass: bool) -> int:
    """How many of the `length` tiles along the summed axis one program takes. A tile holds `terms`."""
    if length <= (16 if later_pass else 4):
        return length
    return min(length, max(1, FEWEST_TERMS // terms, tiles // ENOUGH_PROGRAMS))


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
