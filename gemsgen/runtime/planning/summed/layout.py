"""Chooses the tiles and the grid for the kernel in `schedules/summed.py`, which sums over dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...launch.arguments import Size
from ...schedules.summed import Summed
from ..call import Call
from ..core import layout
from ..core.layout import Access, Layout, Strided, power_of_two

STAGES = 3  # loads are pipelined, as with heavy arithmetic too few warps fit to hide their latency
FEWEST_TERMS = 32  # the least that a partial sum adds up, so that partial sums take little memory
LONG = 4096  # above this many columns, vectors are worth a separate step for the columns left over
LONG_ROW = 512  # a row of this many columns fills a tile
ENOUGH_PROGRAMS = 4096  # enough to fill the largest GPUs a few times over
CACHE_BYTES = 2**26  # about the L2 cache of the largest GPUs


class Sums(NamedTuple):
    """How a kernel writes one summed result."""

    access: Access
    over_columns: bool  # whether the result is summed along the columns
    parts: int  # if above 1, the kernel writes this many partial results in a row, for a later pass to sum


def chosen(
    shape: Sequence[int],
    tensors: Sequence[Strided],
    totals: Sequence[Strided],
    later_pass: bool,
    call: Call,
    only_reads: bool,
    is_read_again: bool,
) -> tuple[Layout, list[Sums]]:
    """The layout of a launch that sums terms of `shape`, and how it writes each of `totals`.

    `tensors[0]` only gives the order of iteration. The rest are read or written element by element. All the
    totals are summed over some one dimension, or else none is summed over any, and a total that gets partial
    sums has to be dense. `later_pass` says that the terms are an earlier launch's partial sums, and
    `only_reads` that only totals are written.
    `is_read_again` says that a later launch has the same inputs, so they should stay in the cache.
    """
    sizes, merged = layout.merged(shape, [*tensors, *totals])
    row_dims, downwards = _rows(sizes, merged[: len(tensors)], merged[len(tensors) :])
    batch_dims = [dim for dim in range(1, len(sizes)) if dim not in row_dims]
    spare = len(sizes)  # an extra dimension of size 1, for the rows or the batch if it has no other
    dims = [0, *(row_dims or [spare]), *(batch_dims or [spare])]
    sizes = [[*sizes, 1][dim] for dim in dims]
    merged = [tensor._replace(strides=tuple([*tensor.strides, 0][dim] for dim in dims)) for tensor in merged]
    tensors, totals = merged[: len(tensors)], merged[len(tensors) :]
    first_batch = 1 + max(1, len(row_dims))
    columns, rows, batches = sizes[0], math.prod(sizes[1:first_batch]), math.prod(sizes[first_batch:])

    index, width = layout.index_type(sizes, tensors), layout.vector_width(sizes, tensors[1:] or tensors)
    unit = width if not downwards and columns > LONG else layout.unit_of(width, columns)
    if columns * rows * batches <= layout.FEW or all(layout.alignment(t, 0, unit) == 1 for t in tensors[1:]):
        unit = 1
    # Inputs too large for the cache are loaded with evict_first, so that they do not push out what is there.
    # Pipelined loads cannot take that hint, so STAGES is then 1.
    read_once = [t for t in tensors[1:] if all(s or n == 1 for s, n in zip(t.strides, sizes, strict=True))]
    read = math.prod(sizes) * sum(t.itemsize for t in read_once)
    is_plain = not (later_pass or call.votes or call.cost > 1 or downwards)
    evict_first = only_reads and read > CACHE_BYTES and unit > 1 and is_plain
    evicted = read_once if evict_first and not is_read_again else []
    tile = _tile(rows, columns, batches, unit, downwards, later_pass, call, evict_first)
    tile_rows, tile_columns, warps = tile
    down, across = -(-rows // tile_rows), -(-columns // tile_columns)
    length = down if downwards else across
    is_short = length <= (16 if later_pass else 4 if downwards else 8)  # quicker whole than in two passes
    is_short |= down * across * batches // length >= ENOUGH_PROGRAMS // 2  # which fill the GPU as they are
    terms = tile_rows if downwards else tile_columns
    steps = length if is_short else _steps(length, down * across * batches, terms)
    down, across = (-(-down // steps), across) if downwards else (down, -(-across // steps))
    grid = Summed(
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
        STAGES=STAGES if unit > 1 and steps > 1 and not (later_pass or evict_first or call.is_heavy) else 1,
        DOWNWARDS=downwards,
    )

    # One program with one step spends its time fetching its code, and constants make that shorter.
    if across * down * batches * steps == 1:
        grid = grid._replace(across=1, down=1, steps=1)

    def sums(total: Strided) -> Sums:
        """Programs that differ in a coordinate that is summed over write to different partial results."""
        length = math.prod(size for size, stride in zip(sizes, total.strides, strict=True) if stride)
        counts = [across, *(1 if downwards else size for size in sizes[1:first_batch]), *sizes[first_batch:]]
        strides, parts = [], 1
        for count, stride in zip([*counts, down if downwards else 1], [*total.strides, 0], strict=True):
            strides.append(stride or (length * parts if count > 1 else 0))
            parts *= 1 if stride else count
        slots = layout.stride_slots(total._replace(strides=tuple(strides)), index)
        return Sums(Access(slots, False, 1, 1), not total.strides[0], parts)

    # With a row of weights in a layout of its own, each thread would load the statistics of all the rows.
    own_rows = range(1, first_batch)
    row_slots = own_rows if _has_statistics(tensors, own_rows) and unit > 1 and tile_rows > 1 else ()
    accesses = [
        Access(layout.stride_slots(t, index, row_slots), False, 1, layout.alignment(t, 0, unit), t in evicted)
        for t in tensors
    ]
    return Layout(grid, accesses, warps, across * down * batches), [sums(total) for total in totals]


def _rows(
    sizes: Sequence[int], tensors: Sequence[Strided], totals: Sequence[Strided]
) -> tuple[list[int], bool]:
    """The dimensions of the rows, and whether the steps go down those."""
    others = list(range(1, len(sizes)))
    lacking = [dim for dim in others if not any(total.strides[dim] for total in totals)]
    keeps_columns = any(total.strides[0] for total in totals)
    # A program that stays in one long row takes the steps on that row's statistics only once.
    stays = _has_statistics(tensors, lacking) and sizes[0] >= LONG_ROW
    downwards = keeps_columns or (bool(lacking) and not stays)
    return lacking if downwards else others, downwards


def _has_statistics(tensors: Sequence[Strided], dims: Sequence[int]) -> bool:
    """Whether a tensor is the same along the columns, and differs along one of `dims`."""
    return any(not t.strides[0] and any(t.strides[dim] for dim in dims) for t in tensors)


def _tile(
    rows: int,
    columns: int,
    batches: int,
    unit: int,
    downwards: bool,
    later_pass: bool,
    call: Call,
    evict_first: bool,
) -> tuple[int, int, int]:
    """A tile's rows, columns and warps."""
    count = rows * columns * batches
    # A later pass has little to read, and narrow tiles spread it over more programs.
    widest = 128 if not later_pass else 8 if columns <= 2048 else 32
    if count <= 4096:  # one program can take it all at once, and then no later pass is needed
        area, warps = (layout.FEW, layout.FEW // layout.WARP) if count <= layout.FEW else (4096, 16)
    elif count <= 2**22 and columns <= 8192 and not (downwards or later_pass):  # likewise, one per row
        area = max(power_of_two(columns), 512) if columns <= 4096 else 1024
        warps = area // 256
    elif count <= 2**18 and rows <= 256 and downwards and not later_pass:  # or one for every few columns
        area, warps, widest = 128 * unit, 4, 2 * unit
    elif columns <= LONG_ROW and not (downwards or later_pass or call.is_heavy or call.votes):
        # A program takes one step, and a GPU starts only about one in a nanosecond. Its warps would wait for
        # each other at the check of an index.
        area, warps = (512, 1) if call.picks else (2048, 4)
    elif call.is_heavy:  # a few runs of a short body leave room for more loads in flight
        is_short = call.cost < 2 and len(call.runs) <= 5 and unit >= 4 and downwards and not later_pass
        area, warps = (1024, 2) if is_short else (128 * max(unit, 2), 4)
    elif evict_first:
        area, warps = 2048, 8
    elif later_pass and downwards and columns <= 512 and rows >= 1024:  # as for the channels of a batch norm
        area, warps, widest = 8192, 16, 4
    elif later_pass:
        area, warps = 4096, 8
    else:
        # Adding up across warps is slow, as is a vote across them, so programs are small and many.
        area, warps = (256, 1) if call.votes else (512, 2)
        area //= 2 if unit == 4 and not (downwards or call.votes) else 1  # one vector for each thread
        area *= 2 if unit == 8 and downwards and not call.votes else 1
    tile_rows = min(area // min(power_of_two(columns), widest if downwards else area), power_of_two(rows))
    # A load takes a tile of one row for that of a broadcast operand, and would not mask steps past the end.
    assert tile_rows > 1 or rows == 1 or not downwards
    return tile_rows, area // tile_rows, warps


def _steps(length: int, tiles: int, terms: int) -> int:
    """How many of the `length` tiles along the summed axis one program takes.

    `tiles` counts all the tiles of the launch, and each adds `terms` terms to a sum.
    """
    return min(length, max(1, FEWEST_TERMS // terms, tiles // ENOUGH_PROGRAMS))
