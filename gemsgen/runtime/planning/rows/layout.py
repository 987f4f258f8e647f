"""Chooses the tiles and the grid for the kernel in `schedules/rows.py`, by rule and with no tuning.

A tile follows from the width of the rows, rounded up to a power of two, and not from their number.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..core.layout import WARP, Device, power_of_two

NARROW = 256  # rows up to this width share a tile of AREA elements
AREA = 2048
WIDEST = 16384  # wider rows do not fit in a program's registers, and are streamed
WIDEST_WITH_TOTALS = 8192  # the running sums take registers too
MOST_WARPS = 16 if torch.version.hip else 32  # a program has at most 1,024 threads
# For rows that lie across memory: the widest that stay in registers, a tile's elements, and a vector's. A
# thread repeats the steps on the statistics of each of its rows, so its vectors are short.
ACROSS_WIDEST, ACROSS_AREA, ACROSS_UNIT = 16 * MOST_WARPS, 4096, 2
ENOUGH_PROGRAMS = 128  # about one for each multiprocessor
MOST_STEPS = 8  # with fewer programs than that, longer rows are split over programs instead
STAGES = 3
# For programs that take several tiles: the elements of the tiles that a multiprocessor has under way. This
# many fit its registers, so that all the programs run at once.
UNDER_WAY, UNDER_WAY_WITH_TOTALS = 16384, 8192
FEWEST_ROWS = 4  # that such a program takes
PADDING = 1024  # the bytes of shared memory that are left for aligning the buffers there


class Work(NamedTuple):
    """What the rules look at in a launch."""

    rows: int
    columns: int  # of its widest space
    across: bool  # neighbours in memory are in different rows, as the channels of an NCHW tensor are
    is_later_pass: bool = False
    reads_statistics: bool = False  # of an earlier launch, as the mean of the losses of rows does
    loads: int = 1  # how many tensors it reads that differ along both the rows and the columns
    passes: int = 1  # over the widest space
    has_weights: bool = False  # it reads a tensor that is the same for all rows
    has_totals: bool = False
    is_heavy: bool = False  # as in `Call`
    itemsize: int = 4  # of the widest dtype in which it has a whole tile
    spills: int = 0  # how many larger tiles have been compiled, and have spilled their registers


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    is_streamed: bool = False
    loops: bool = False  # a program takes several tiles of rows


def tile(work: Work) -> Tile:
    """The tile for the widest space of a launch."""
    width = power_of_two(work.columns)
    if work.rows == 1:
        # One program does it all, and is done soonest if each thread has few elements. The tile is fixed
        # where the width is another launch's number of rows or of programs, as it is in any later pass.
        is_streamed = width > AREA or work.is_later_pass or work.reads_statistics
        columns = AREA if is_streamed else width
        return Tile(1, columns, max(1, columns // (WARP * 4)), is_streamed)
    if work.is_later_pass:
        return Tile(32, 256, 16, is_streamed=True)
    # With much to do for a row, a program should load its next rows meanwhile, and its weights only once.
    loops = work.has_totals or (work.has_weights and (work.passes > 2 or work.loads == 2))
    if work.across:
        columns = 128 if width > ACROSS_WIDEST else width
        rows = max(16, ACROSS_AREA // columns)
        # With no more threads than columns, Triton would give a row of weights a layout of its own.
        warps = max(columns // 16, rows * columns // (WARP * 16))
        return Tile(rows, columns, warps, columns < width, loops and columns == width)
    if width > WIDEST and work.is_heavy:
        return Tile(1, 1024, 16, is_streamed=True)
    if width > WIDEST:
        warps, each = _streamed_shapes(work)[work.spills]
        return Tile(1, warps * WARP * each, warps, is_streamed=True)
    if width <= NARROW:
        return Tile(AREA // width, width, AREA // (WARP * 16), loops=work.has_totals)
    # Each thread repeats the steps on a row's statistics, so it gets as many elements as its registers hold.
    each = 16 if work.loads > 2 else 64 if work.loads == 1 and loops and not work.has_totals else 32
    return Tile(1, width, min(16, max(1, width // (WARP * each))), loops=loops)


def can_shrink(work: Work) -> bool:
    """Whether there is a smaller tile to try, if this one spills."""
    is_wide = (
        work.rows > 1 and work.columns > WIDEST and not (work.is_later_pass or work.across or work.is_heavy)
    )
    return is_wide and work.spills + 1 < len(_streamed_shapes(work))


def _streamed_shapes(work: Work) -> list[tuple[int, int]]:
    """The warps of a program that streams its row, and the elements of each thread, in the order to try."""
    if work.passes == 1:
        return [(8, 16), (8, 8)]
    # Rows that are streamed twice get the largest programs, so that few are under way and stay in the cache.
    # With more passes, a second program on the multiprocessor works while the first one ends a pass.
    largest = [(MOST_WARPS, 16), (MOST_WARPS, 8)] if work.passes == 2 else [(16, 16)]
    return [*largest, (16, 8)]


def suits(rows: int, columns: int, across: bool) -> bool:
    """Whether programs that take whole rows would keep the GPU busy, or be done quickly."""
    chosen = tile(Work(rows, columns, across))
    return rows >= ENOUGH_PROGRAMS * chosen.rows or columns <= MOST_STEPS * max(chosen.columns, 256)


def can_total(columns: int, across: bool) -> bool:
    return columns <= (ACROSS_WIDEST if across else WIDEST_WITH_TOTALS)


def programs(work: Work, batches: int, processors: int) -> int:
    """How many programs share each of the batches of rows."""
    chosen, rows = tile(work), work.rows // batches
    if not chosen.loops:
        return -(-rows // chosen.rows)
    under_way = UNDER_WAY_WITH_TOTALS if work.has_totals else UNDER_WAY
    wanted = processors * max(1, under_way // (chosen.rows * chosen.columns))
    return max(1, min(wanted // batches, -(-rows // max(chosen.rows, FEWEST_ROWS))))


def stages(work: Work, device: Device, tile_bytes: int, buffer_bytes: int) -> int:
    """How many tiles' loads can be in flight at once. All but one wait in shared memory.

    A tile's tensors have `tile_bytes`, and its loads take `buffer_bytes`, as some tensors are loaded twice.
    """
    wanted = device.shared_bytes * 2 // 3 // max(1, tile_bytes)
    possible = max(0, device.shared_bytes - _scratch_bytes(work)) // max(1, buffer_bytes)
    return min(STAGES, 1 + wanted, 1 + possible)


def _scratch_bytes(work: Work) -> int:
    """The most shared memory through which Triton moves a tile's values from some threads to others.

    A tile of several rows can go through it whole, and a single row goes a vector for each thread at a time.
    """
    chosen = tile(work)
    moved = chosen.rows * chosen.columns if chosen.rows > 1 else chosen.warps * WARP * 8
    return moved * work.itemsize + PADDING
