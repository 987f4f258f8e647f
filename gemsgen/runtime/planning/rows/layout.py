"""Chooses the tiles and the grid for the kernel in `schedules/rows.py`, by rule and with no tuning.

A tile follows from the width of the rows, and not from their number.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ...launch.launchers import Usage
from ..core.layout import WARP, Device, power_of_two

NARROW = 256  # rows up to this width share a program
AREA = 2048
WIDEST = 16384  # wider rows do not fit in a program's registers, and are streamed
WIDEST_WITH_TOTALS, MOST_RUNNING_SUMS = 8192, 3 * 8192  # the sums down the rows take registers too
HALF_THE_REGISTERS = 128  # with this many for a thread, two programs of eight warps fit a multiprocessor
VECTOR = 8  # the elements of a vector of halves
MOST_WARPS = 16 if torch.version.hip else 32  # a program has at most 1,024 threads
# For rows that lie across memory: the widest that stay in registers, a tile's elements, and a vector's. A
# thread repeats the steps on the statistics of each of its rows, so its vectors are short.
ACROSS_WIDEST, ACROSS_AREA, ACROSS_UNIT = 16 * MOST_WARPS, 4096, 2
ENOUGH_PROGRAMS = 128  # about one for each multiprocessor
MOST_STEPS = 8  # with fewer programs than that, longer rows are split over programs instead
STAGES = 3
FEWEST_WARPS = 32  # that a multiprocessor should have under way
# For programs that take several tiles: the elements of the tiles that a multiprocessor has under way. This
# many fit its registers, so that all the programs run at once.
UNDER_WAY, UNDER_WAY_WITH_TOTALS = 16384, 8192
FEWEST_ROWS = 4  # that such a program takes, if every multiprocessor then has a program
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
    picks: bool = False  # it reads a tensor by index
    has_totals: bool = False
    stores: bool = False  # it writes whole rows
    is_heavy: bool = False  # as in `Call`
    itemsize: int = 4  # of the widest dtype in which it has a whole tile
    attempt: int = 0  # how many of its `tiles` have been compiled, and have turned out too large


class Tile(NamedTuple):
    rows: int
    columns: int  # rows that stay in registers may take a few such tiles side by side
    warps: int
    is_streamed: bool = False
    loops: bool = False  # a program takes several tiles of rows
    registers: int | None = None  # as in `Launch`


def tile(work: Work) -> Tile:
    return tiles(work)[work.attempt]


def tiles(work: Work) -> list[Tile]:
    """The tile for the widest space of a launch, and then those to try in turn if one is too large."""
    width = power_of_two(work.columns)
    if work.rows == 1:
        # One program does it all, and is done soonest if each thread has few elements. The tile is fixed
        # where the width is another launch's number of rows or of programs, as it is in any later pass.
        is_streamed = width > AREA or work.is_later_pass or work.reads_statistics
        columns = AREA if is_streamed else width
        return [Tile(1, columns, max(1, columns // (WARP * 4)), is_streamed)]
    if work.is_later_pass:  # which has little to read, and is done soonest if many programs share that
        return [Tile(*((8, 512, 8) if work.rows <= 2048 else (32, 128, 16)), is_streamed=True)]
    if width > (ACROSS_WIDEST if work.across else WIDEST):
        return _streamed(work)
    # With much to do for what it loads, a program should load its next rows meanwhile, and its weights once.
    loops = work.has_totals or (work.has_weights and work.passes > 2 and work.loads == 1)
    if work.across:
        found = _across(work, width)
    elif width <= NARROW:
        found, loops = _narrow(work, width), work.has_totals
    else:
        # Each thread repeats the steps on a row's statistics, so it gets all that its registers hold.
        most = 16 if work.loads > 2 else 64 if loops and not work.has_totals else 32
        found = [_wide(work, width, each) for each in (64, 32, 16, 8) if each <= most]
        loops |= work.has_weights and work.loads == 1 and not work.stores and width == WIDEST
    found = [each._replace(loops=loops) for each in dict.fromkeys(found)]
    if loops and found[0].warps == 8 and _at_once(work, found[0]) > 1:
        return [found[0]._replace(registers=HALF_THE_REGISTERS), *found]
    return found


def is_too_large(tried: Tile, usage: Usage) -> bool:
    """Whether its kernel spills, or streams its rows with too few warps to hide the time of its steps."""
    return usage.spills or (tried.is_streamed and usage.resident * tried.warps < FEWEST_WARPS)


def _streamed(work: Work) -> list[Tile]:
    if work.across:
        return [Tile(32, 128, 8, is_streamed=True)]
    if work.is_heavy:
        shapes = [(16, 2)]
    elif work.passes == 1:
        shapes = [(8, 16), (16, 8)]
    elif work.passes == 2 and work.stores:  # few rows are then under way, and so stay in the cache
        shapes = [(MOST_WARPS, 16), (MOST_WARPS, 8), (16, 8)]
    else:  # a second program on the multiprocessor works while the first one ends a pass
        shapes = [(16, 16), (16, 8)]
    return [Tile(1, warps * WARP * each, warps, is_streamed=True) for warps, each in shapes]


def _across(work: Work, width: int) -> list[Tile]:
    rows = max(16, ACROSS_AREA // width)
    # With no more threads than columns, Triton would give a row of weights a layout of its own.
    whole = Tile(rows, width, max(width // 16, rows * width // (WARP * 16)))
    return [Tile(rows, width // 4, rows * width // (WARP * 32)), whole] if width >= 128 else [whole]


def _narrow(work: Work, width: int) -> list[Tile]:
    """Tiles side by side give a thread more of one row, so that fewer threads repeat the row's steps."""
    if work.picks and width < WARP and not work.has_totals:  # each load waits for its index
        return [Tile(8 * WARP // width, width, 4)]
    is_busy = work.passes > 2 and not work.has_totals
    count = 4 if is_busy or work.columns * 4 <= width * 3 else 2 if work.has_totals else 1
    columns = max(width // count, min(width, 32))
    area = 4 * WARP * VECTOR  # a vector for each thread
    rows = area // columns if columns < width else min(AREA // width, area // 2)
    return [Tile(rows, columns, 4), Tile(min(area // width, rows), width, 4)]


def _wide(work: Work, width: int, each: int) -> Tile:
    """The tile of a row in which a thread has about `each` elements.

    Three or five small tiles waste less than one of the next power of two. Rows without weights do not get
    those, as their width can differ in every call, and each new tile has to be compiled.
    """
    warps = min(16, max(1, width // (WARP * each)))
    for count, columns in ((5, width // 8), (3, width // 4)) if work.has_weights else ():
        if work.columns <= count * columns and columns >= WARP * VECTOR and count * VECTOR <= each * 3 // 2:
            return Tile(1, columns, min(warps, columns // (WARP * VECTOR)))
    return Tile(1, width, warps)


def suits(rows: int, columns: int, across: bool) -> bool:
    """Whether programs that take whole rows would keep the GPU busy, or be done quickly."""
    chosen = tile(Work(rows, columns, across))
    is_short = not chosen.is_streamed or columns <= MOST_STEPS * max(chosen.columns, 256)
    return is_short or rows >= ENOUGH_PROGRAMS * chosen.rows


def can_total(columns: int, across: bool, sums: int = 0) -> bool:
    """`sums` counts the columns of all the launch's totals."""
    return columns <= (ACROSS_WIDEST if across else WIDEST_WITH_TOTALS) and sums <= MOST_RUNNING_SUMS


def programs(work: Work, batches: int, processors: int, resident: int | None) -> int:
    """How many programs share each of the batches of rows. `resident` is as in `Usage`, if that is known."""
    chosen, rows = tile(work), work.rows // batches
    if not chosen.loops:
        return -(-rows // chosen.rows)
    at_once = _at_once(work, chosen)
    wanted = processors * min(at_once, resident or at_once)
    most = max(-(-rows // max(chosen.rows, FEWEST_ROWS)), min(-(-rows // chosen.rows), processors // batches))
    return max(1, min(wanted // batches, most))


def _at_once(work: Work, chosen: Tile) -> int:
    """How many programs that loop should share a multiprocessor."""
    area = chosen.rows * -(-work.columns // chosen.columns) * chosen.columns
    return -(-(UNDER_WAY_WITH_TOTALS if work.has_totals else UNDER_WAY) // area)


def stages(work: Work, device: Device, tile_bytes: int, buffer_bytes: int) -> int:
    """How many tiles' loads can be in flight at once. All but one wait in shared memory.

    A tile's tensors have `tile_bytes`, and its loads take `buffer_bytes`, as some tensors are loaded twice.
    """
    if work.is_later_pass and work.rows > 1:  # which takes too few steps to gain from that
        return 1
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
