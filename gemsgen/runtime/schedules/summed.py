"""The schedule that spreads a reduction over programs: for losses, and the gradients of broadcast inputs.

A program steps through tiles along one axis and keeps a running total for each element of the tile.
The order of additions depends on the layout alone, so every run gives the same bits. Sums are the usual case,
but a total can be any reduction of `combining.py`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..lang import tl, triton
from . import combining
from .access import At, compute, store, sum_of
from .pointwise import coordinates


class Summed(NamedTuple):
    """The terms to sum: the fastest dimension as columns, some others as rows, and the rest as a batch."""

    columns: Any
    rows: Any
    row_divisors: Any  # a `Divisor` for each dimension that makes up the rows, except the slowest
    batch: Any  # the size of each batch dimension, except the slowest
    across: Any  # the number of programs across the columns
    down: Any  # the number of programs down the rows
    steps: Any  # how many tiles each program steps through
    COLUMNS: Any
    ROWS: Any
    UNIT: Any  # the steps cover a multiple of this many columns
    EDGE: Any  # there are columns left over after those, which the first program across takes
    STAGES: Any  # how many steps' loads are in flight at once
    DOWNWARDS: Any  # the steps go down the rows, which are summed; or else across the columns
    REVERSED: Any = False  # the first programs take the last tiles


class Total(NamedTuple):
    """Where the sums of one of a body's values go."""

    # The `Operand` to store to. Its last coordinate is the program's position down the rows. If columns are
    # summed, its first coordinate is the program's position across them.
    operand: Any
    COMBINER: Any
    accumulator: Any  # the dtype of the running totals
    over_columns: Any


@triton.jit
def summed(
    BODY: tl.constexpr, arguments: tl.tuple, outputs: tl.tuple, totals: tl.tuple, grid: Summed
) -> None:
    """`outputs` take values of the body element by element, and `totals` take sums of them."""
    program = (tl.num_programs(0) - 1 - tl.program_id(0) if grid.REVERSED else tl.program_id(0)).to(
        grid.columns.dtype
    )
    rest = program // grid.across
    right = program - rest * grid.across
    below = rest % grid.down
    rest = rest // grid.down
    batch = ()  # type: tl.tuple
    for dim in tl.static_range(len(grid.batch)):
        batch = batch + (rest % grid.batch[dim],)
        rest = rest // grid.batch[dim]
    batch = batch + (rest,)

    sums = ()  # type: tl.tuple
    for i in tl.static_range(len(totals)):
        sums = sums + (
            combining.identity(grid.ROWS, grid.COLUMNS, totals[i].accumulator, totals[i].COMBINER),
        )
    for step in tl.range(grid.steps, num_stages=grid.STAGES):
        at = _tile(grid, right, below, batch, step)
        sums = _add(sums, compute(BODY, arguments, outputs, at), at, totals, False)
    if grid.EDGE:
        at = _edge(grid, right, below, batch)
        sums = _add(sums, compute(BODY, arguments, outputs, at), at, totals, True)

    for i in tl.static_range(len(totals)):
        _finish(totals[i], sums[i], _tile(grid, right, below, batch, 0), right, below, grid)


@triton.jit
def _tile(grid: Summed, right: tl.tensor, below: tl.tensor, batch: tl.tuple, step: tl.tensor) -> At:
    if grid.DOWNWARDS:
        below = below * grid.steps + step
    else:
        right = right * grid.steps + step
    column = (right * grid.COLUMNS + tl.arange(0, grid.COLUMNS))[None, :]
    row = (below * grid.ROWS + tl.arange(0, grid.ROWS))[:, None]
    coords = (column,) + coordinates(row, grid.row_divisors, 0) + batch
    # Rounding down shows Triton that the mask holds for whole vectors.
    return At(row, coords, row < grid.rows, column < grid.columns // grid.UNIT * grid.UNIT, ())


@triton.jit
def _edge(grid: Summed, right: tl.tensor, below: tl.tensor, batch: tl.tuple) -> At:
    """The tile of the columns that are left over after the last whole UNIT."""
    at = _tile(grid, right, below, batch, 0)
    column = (grid.columns // grid.UNIT * grid.UNIT + tl.arange(0, grid.UNIT))[None, :]
    return At(at.index, (column,) + at.coords[1:], at.row_mask, (column < grid.columns) & (right == 0), ())


@triton.jit
def _add(sums: tl.tuple, values: tl.tuple, at: At, totals: tl.tuple, BY_ROW: tl.constexpr) -> tl.tuple:
    """Adds one tile to the running sums. BY_ROW sums each row first, for a tile of a different width."""
    added = ()  # type: tl.tuple
    for i in tl.static_range(len(totals)):
        value = sum_of(values, totals[i].operand.positions[0])
        before = sums[i]
        terms = combining.terms_of(value, at.row_mask & at.column_mask, before.dtype, totals[i].COMBINER)
        if BY_ROW:
            before = combining.along(before, 1, totals[i].COMBINER.PAIR)
            terms = combining.along(terms, 1, totals[i].COMBINER.PAIR)
        added = added + (totals[i].COMBINER.PAIR(before, terms),)
    return added


@triton.jit
def _finish(total: Total, sums: tl.tensor, at: At, right: tl.tensor, below: tl.tensor, grid: Summed) -> None:
    """Reduces a tile of running sums along the summed axes, and stores it."""
    one = tl.full([1, 1], 1, tl.int1)
    if grid.DOWNWARDS:
        sums = combining.along(sums, 0, total.COMBINER.PAIR)
    if total.over_columns:
        sums = combining.along(sums, 1, total.COMBINER.PAIR)
    coords = (right if total.over_columns else at.coords[0],) + at.coords[1:] + (below,)
    row_mask = one if grid.DOWNWARDS else at.row_mask
    column_mask = one if total.over_columns else at.column_mask
    store(total.operand, At(at.index, coords, row_mask, column_mask, ()), sums)
