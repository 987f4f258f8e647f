"""Chooses the tiles and the grid for the kernel in `schedules/rows.py`, by rule and with no tuning.

A tile follows from the width of the rows, rounded up to a power of two, and not from their number. `across`
says that neighbours in memory are in different rows, as in a reduction over the channels of an NCHW tensor.
"""

from __future__ import annotations

from typing import NamedTuple

from .sum_layout import power_of_two

AREA = 2048  # the elements of a tile of narrow rows
PER_THREAD = 32  # the elements of a tile that a thread has
HEAVY_PER_THREAD = 16  # the same if a launch loads more than two whole tiles
STREAMED_PER_THREAD = 16
LOOP_PASSES = 3
ACROSS_UNIT = 4
ACROSS_STEADY = True
ACROSS_PER_THREAD = 16
STORE_EVICT = False
FREE_WARPS = 32
MOST_WARPS = 16
WIDEST = 16384  # wider rows do not fit in a program's registers, and are streamed
WIDEST_WITH_TOTALS = 8192  # the running sums take registers too
STREAMED = 4096  # the columns of a streamed tile
ACROSS_AREA = 4096
ACROSS_WIDEST = 512
ACROSS_FEWEST_ROWS = 16  # a sector of halves
ENOUGH_PROGRAMS = 128  # about one for each multiprocessor
MOST_STEPS = 8  # with fewer programs than that, longer rows are split over programs instead
STAGES = 3
SHARED_BYTES = 96 * 1024  # for loads in flight; every GPU that has them has this much shared memory
WARPS_PER_PROCESSOR = 16  # of programs that keep totals; more would only make more partial sums
FEWEST_ROWS = 4  # that such a program takes


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    is_streamed: bool = False


def tile(rows: int, columns: int, across: bool, is_later_pass: bool = False, loads: int = 1) -> Tile:
    """The tile for the widest space of a launch."""
    # The width of these two is another launch's number of rows or of programs, so their tiles are fixed.
    if rows == 1:
        return Tile(1, 2048, 16, is_streamed=True)
    if is_later_pass:
        return Tile(32, 256, 16, is_streamed=True)
    width = power_of_two(columns)

    def _sized(rows: int, columns: int, is_streamed: bool = False) -> Tile:
        each = STREAMED_PER_THREAD if is_streamed else HEAVY_PER_THREAD if loads > 2 else PER_THREAD
        if across:
            return Tile(
                rows,
                columns,
                min(32, max(columns // 16, rows * columns // (32 * ACROSS_PER_THREAD))),
                is_streamed,
            )
        return Tile(rows, columns, max(1, min(MOST_WARPS, rows * columns // (32 * each))), is_streamed)

    if across and width > ACROSS_WIDEST:
        return _sized(32, ACROSS_AREA // 32, is_streamed=True)
    if across:
        return _sized(max(ACROSS_FEWEST_ROWS, ACROSS_AREA // width), width)
    if width > WIDEST:
        return _sized(1, STREAMED, is_streamed=True)
    return _sized(max(1, AREA // width), width)


def suits(rows: int, columns: int, across: bool) -> bool:
    """Whether programs that take whole rows would keep the GPU busy, or be done quickly."""
    chosen = tile(rows, columns, across)
    return rows >= ENOUGH_PROGRAMS * chosen.rows or columns <= MOST_STEPS * max(chosen.columns, 256)


def can_total(columns: int, across: bool) -> bool:
    return columns <= (ACROSS_WIDEST if across else WIDEST_WITH_TOTALS)


def programs_with_totals(chosen: Tile, rows: int, batches: int, processors: int, has_totals: bool) -> int:
    """How many programs share a batch of `rows`."""
    wanted = processors * max(1, (WARPS_PER_PROCESSOR if has_totals else FREE_WARPS) // chosen.warps)
    return max(1, min(wanted // batches, -(-rows // max(chosen.rows, FEWEST_ROWS))))


def stages(tile_bytes: int) -> int:
    """How many tiles' loads can be in flight at once."""
    return min(STAGES, 1 + SHARED_BYTES // max(1, tile_bytes))
